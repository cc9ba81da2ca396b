"""Checkpoints for segmentation and depth, against the processors and post-processing of transformers itself."""

import json
import re
import shutil

import pytest
import stock
import tiny
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import segdepth
from segdepth import SegdepthError
from segdepth.core.batch import Batch

SHAPES = [(75, 131), (120, 70)]


@torch.no_grad()
def run(model, processor, image, **options):
    inputs = processor(Image.fromarray(image.numpy()), return_tensors="pt", **options)
    return model(**inputs)


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize(
    "make", [stock.upernet, stock.beit, stock.data2vec, stock.dpt_semantic, stock.mobilevit, stock.mobilenet]
)
def test_semantic_segmentation(make, tmp_path):
    model, processor = stock.save(make, tmp_path)
    predictor = segdepth.load(tmp_path, device="cpu")
    for shape in SHAPES:
        image = tiny.images(1, *shape)[0]
        expected = F.interpolate(run(model, processor, image).logits, shape, mode="bilinear").softmax(1)[0]
        assert expected.std((1, 2)).max() > 1e-3
        torch.testing.assert_close(predictor(image).probs, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("make", [stock.mask2former, stock.maskformer, stock.eomt, stock.eomt_padded])
def test_universal_segmentation(make, tmp_path):
    model, processor = stock.save(make, tmp_path)
    predictor = segdepth.load(tmp_path, device="cpu")
    for shape in SHAPES:
        image = tiny.images(1, *shape)[0]
        output = run(model, processor, image)
        size = (64, 64) if make is stock.eomt_padded else shape
        [found] = processor.post_process_semantic_segmentation(output, [size], return_segmentation_scores=True)
        scores = found.segmentation_scores
        if make is stock.eomt_padded:  # its semantic post-processing leaves the padding in
            [scores] = processor.unpad_image(scores[None], [shape], processor.size)
        expected = scores / scores.sum(0)
        assert expected.std((1, 2)).max() > 1e-3
        torch.testing.assert_close(predictor(image).probs, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (stock.depth_anything, "inverse"),
        (stock.depth_anything_metric, "metric"),
        (stock.dpt_depth, "inverse"),
        (stock.glpn, "metric"),
    ],
)
def test_depth(make, kind, tmp_path):
    model, processor = stock.save(make, tmp_path)
    predictor = segdepth.load(tmp_path, device="cpu")
    for shape in SHAPES:
        image = tiny.images(1, *shape)[0]
        [expected] = processor.post_process_depth_estimation(run(model, processor, image), [shape])
        expected, found = expected["predicted_depth"], predictor(image)
        assert expected.std() > 0.01
        torch.testing.assert_close(found.depth.clamp(min=0), expected.clamp(min=0), atol=1e-3, rtol=1e-3)
        assert found.depth_kind == predictor.engine.depth_kind == kind


@pytest.mark.parametrize(("make", "margins"), [(stock.zoedepth, (18, 18, 24, 24)), (stock.dpt_padded, (4, 5, 4, 5))])
def test_depth_loses_the_processors_padding(make, margins, tmp_path):
    """ZoeDepth's own post-processing needs torchvision, and DPT's leaves the padding in."""
    model, processor = stock.save(make, tmp_path)
    image, (top, bottom, left, right) = tiny.images(1, 75, 131)[0], margins
    padded = run(model, processor, image).predicted_depth[None]
    padded = F.interpolate(padded, (75 + top + bottom, 131 + left + right), mode="bicubic")
    expected = padded[0, 0, top:-bottom, left:-right]
    assert expected.std() > 1e-3
    torch.testing.assert_close(segdepth.load(tmp_path, device="cpu")(image).depth, expected, atol=1e-4, rtol=1e-3)


def test_the_working_size_is_recorded_and_can_be_changed(tmp_path):
    model, processor = stock.save(stock.depth_anything, tmp_path)
    image, predictor = tiny.images(1, 75, 131)[0], segdepth.load(tmp_path, device="cpu", size=(112, 112))
    output = run(model, processor, image, size=stock.square(112))
    [expected] = processor.post_process_depth_estimation(output, [(75, 131)])
    torch.testing.assert_close(predictor(image).depth, expected["predicted_depth"], atol=1e-3, rtol=1e-3)
    assert "a height of 112 or a width of 112 pixels" in predictor.engine.describe()["input"]
    assert segdepth.load(tmp_path, size="whole")(image).depth.shape == (75, 131)


@pytest.mark.parametrize(
    "make", [stock.upernet, stock.beit, stock.mask2former, stock.eomt, stock.depth_anything, stock.glpn, stock.zoedepth]
)
def test_each_takes_scales_and_tiny_images_and_offers_features_without_its_processor_file_too(make, tmp_path):
    stock.save(make, tmp_path)
    state = torch.get_rng_state()
    for _ in range(2):
        predictor = segdepth.load(tmp_path, device="cpu", scales=[1, 1.5])
        assert predictor(tiny.images(1, 9, 70)[0]).image.shape == (9, 70, 3)
        found = predictor(tiny.images()[0])
        assert (found.entropy_epistemic if found.depth is None else found.depth_var_epistemic).max() > 0
        features = [predictor.engine.pooled_features(Batch(tiny.images(2, *shape))) for shape in SHAPES]
        assert features[0].shape == features[1].shape
        (tmp_path / "preprocessor_config.json").unlink(missing_ok=True)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_processor_file_in_the_form_of_an_older_release(tmp_path):
    stock.save(stock.dpt_depth, tmp_path)
    expected = segdepth.load(tmp_path)(tiny.images()[0]).depth
    older = {"feature_extractor_type": "DPTFeatureExtractor", "size": 64, "size_divisor": None}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(older))
    assert torch.equal(segdepth.load(tmp_path)(tiny.images()[0]).depth, expected)


def test_a_swin_backbone_may_lack_the_last_norm_which_older_releases_did_not_have(tmp_path):
    stock.save(stock.mask2former, tmp_path)
    image, tensors = tiny.images()[0], load_file(file := tmp_path / "model.safetensors")
    expected = segdepth.load(tmp_path)(image).probs
    kept = {name: each for name, each in tensors.items() if not re.search(r"(encoder|swin)\.layernorm\.", name)}
    assert len(kept) == len(tensors) - 2
    save_file(kept, file)
    assert torch.equal(segdepth.load(tmp_path)(image).probs, expected)


def test_a_size_that_the_architecture_cannot_take_is_named(tmp_path):
    stock.save(stock.dpt_depth, tmp_path)
    with pytest.raises(SegdepthError, match=r"64x96.*only squares.*size="):
        segdepth.load(tmp_path, size=(64, 96))(tiny.images()[0])
    assert segdepth.load(tmp_path, scales=[0.8, 1.1])(tiny.images()[0]).depth_var.max() > 0


def test_a_dpt_may_lack_the_layer_that_it_never_runs_and_may_be_declared_metric(tmp_path):
    stock.save(stock.dpt_depth, tmp_path)
    image, file = tiny.images()[0], tmp_path / "model.safetensors"
    expected = segdepth.load(tmp_path)(image).depth
    save_file({name: each for name, each in load_file(file).items() if "0.residual_layer1" not in name}, file)
    edit(tmp_path / "config.json", depth_estimation_type="metric")
    found = segdepth.load(tmp_path)(image)
    assert found.depth_kind == "metric"
    torch.testing.assert_close(found.depth, expected.clamp(min=0))


def test_no_code_that_a_checkpoint_names_is_run_or_fetched(tmp_path):
    stock.save(stock.upernet, tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    code = {"auto_map": {"AutoConfig": "own.A", "AutoBackbone": "own.B", "AutoImageProcessor": "own.C"}}
    edit(tmp_path / "config.json", **code, backbone_config=config["backbone_config"] | code)
    edit(tmp_path / "preprocessor_config.json", **code, image_processor_type="OwnImageProcessor")
    assert segdepth.load(tmp_path)(tiny.images()[0]).labels.shape == (64, 96)
    assert not (tmp_path / "ran").exists()
    edit(tmp_path / "config.json", backbone_config={"model_type": "timm_backbone", "backbone": "resnet18"})
    with pytest.raises(SegdepthError, match=r"timm.*segdepth\.wrap"):
        segdepth.load(tmp_path)


@pytest.mark.parametrize(
    "values", [{"size": {"height": 0}}, {"size": 10**6}, {"image_std": [0, 1, 1]}, {"resample": 9}]
)
def test_a_damaged_processor_file_is_named(tmp_path, values):
    stock.save(stock.beit, tmp_path)
    edit(tmp_path / "preprocessor_config.json", **values)
    with pytest.raises(SegdepthError, match=r"preprocessor_config\.json"):
        segdepth.load(tmp_path)


def test_the_command_line_calibrates_a_checkpoint_into_a_model_that_refers_to_it(cli, streets, tmp_path):
    checkpoint, model, image = tmp_path / "a/checkpoint", tmp_path / "a/model", tiny.images()[0]
    stock.save(stock.upernet, checkpoint, classes=10)
    assert cli("calibrate", checkpoint, "--data", streets, "--split", "train", "--out", model).code == 0
    assert {file.name for file in model.glob("*.*")} <= {
        "model.json",
        "member-0.json",
        "reference.safetensors",
        ".segdepth",
    }
    expected = segdepth.load(model)(image)
    assert expected.set_size is not None
    assert expected.unfamiliarity is not None
    assert (
        cli("evaluate", model, "--data", streets, "--out", tmp_path / "result", "--no-images", "--scores", "ece").code
        == 0
    )

    shutil.copytree(model, tmp_path / "copy")  # alone
    torch.testing.assert_close(segdepth.load(tmp_path / "copy")(image).probs, expected.probs)
    (tmp_path / "a").rename(tmp_path / "b")  # together
    torch.testing.assert_close(segdepth.load(tmp_path / "b/model")(image).probs, expected.probs)
    with pytest.raises(SegdepthError, match=r"not there.*`checkpoint` in .*member-0\.json"):
        segdepth.load(tmp_path / "copy")
    stock.save(stock.upernet, tmp_path / "b/checkpoint", classes=10, seed=1)
    with pytest.raises(SegdepthError, match=r"has changed.*calibrate again"):
        segdepth.load(tmp_path / "b/model")
