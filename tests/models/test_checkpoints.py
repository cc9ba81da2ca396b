"""Checkpoints as transformers saves them."""

import errno
import json
import shutil
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RemoteEntryNotFoundError, RepositoryNotFoundError
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import SegformerImageProcessorPil

import segdepth
from segdepth import SegdepthError
from segdepth.models import hub
from segdepth.models.folder import open_model

NAMES = dict(enumerate(["road", "car", "<b>&_=1+1"]))


@pytest.fixture
def stock(tmp_path):
    return tiny.checkpoint(tmp_path, task="ForSemanticSegmentation", id2label=NAMES)


@torch.no_grad()
def stock_probs(model, image, processor):
    logits = model(processor(Image.fromarray(image.numpy()), return_tensors="pt").pixel_values).logits
    return F.interpolate(logits, image.shape[:2], mode="bilinear", align_corners=False).softmax(1)[0]


def as_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("form", ["safetensors", "bin", "shards", "names in memory"])
def test_a_segformer_gives_the_probabilities_of_transformers(stock, tmp_path, form):
    if form == "bin":
        as_bin(tmp_path)
    elif form != "safetensors":
        (tmp_path / "model.safetensors").unlink()
        stock.save_pretrained(
            tmp_path, **{"max_shard_size": "20KB"} if form == "shards" else {"save_original_format": False}
        )
    image, predictor = tiny.images(1, 97, 131)[0], segdepth.load(tmp_path)
    expected = stock_probs(stock, image, SegformerImageProcessorPil(do_resize=False))
    assert expected.std((1, 2)).min() > 0.01
    torch.testing.assert_close(predictor(image).probs.cpu(), expected, atol=1e-4, rtol=0)
    assert predictor.domain.classes == tuple(NAMES.values())
    assert predictor(image).depth is None


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"height": 64, "width": 80}},
        {"size": 160, "resample": 3, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]},
        {"do_resize": False, "do_normalize": False},
        {"do_resize": False, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 60, 60]},
    ],
)
def test_its_preprocessor_file_is_followed(stock, tmp_path, settings):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = tiny.images(1, 97, 131)[0]
    expected = stock_probs(stock, image, SegformerImageProcessorPil(**settings))
    torch.testing.assert_close(segdepth.load(tmp_path)(image).probs.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["decode_head.linear_c.2.proj.bias", "segformer.encoder.layer_norm.1.weight"])
def test_a_missing_tensor_is_an_error(stock, tmp_path, name):
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SegdepthError, match="lacks"):
        segdepth.load(tmp_path)


def test_truncated_weights_are_named(stock, tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SegdepthError, match=r"model\.safetensors is missing, cut short"):
        segdepth.load(tmp_path)


@pytest.mark.parametrize("values", [{"num_encoder_blocks": 2}, {"depths": [1, 1, 1, 1]}])
def test_no_stored_layer_is_silently_left_out(tmp_path, values):
    tiny.checkpoint(tmp_path, task="ForSemanticSegmentation", depths=[1, 2, 1, 1])
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | values))
    with pytest.raises(SegdepthError, match=r"more layers than its config\.json says"):
        segdepth.load(tmp_path)


@pytest.mark.parametrize("family", ["Segformer", "ResNet"])
def test_a_classifier_is_pointed_to_training_and_works_as_an_encoder(tmp_path, family):
    tiny.checkpoint(tmp_path, family)
    with pytest.raises(SegdepthError, match=r"ForImageClassification.*settings=\{\"encoder\""):
        segdepth.load(tmp_path)
    assert segdepth.build(str(tmp_path), classes=3).encoder.channels == (8, 8, 16, 16)


@pytest.mark.parametrize("kind", ["oneformer", "depth_pro", "made-up"])
def test_a_model_that_is_not_loaded_and_is_no_encoder_is_pointed_to_wrap(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(SegdepthError, match=rf"{kind}.*segdepth\.wrap") as refusal:
        segdepth.load(tmp_path)
    assert "encoder" not in str(refusal.value).replace(str(tmp_path), "")


def test_the_advice_for_a_sigmoid_gives_a_predictor(tmp_path):
    model = tiny.checkpoint(tmp_path, task="ForSemanticSegmentation", num_labels=1)
    with pytest.raises(SegdepthError, match=r"sigmoid.*segdepth\.wrap.*torch\.cat\(\[1 - p, p\], 1\)"):
        segdepth.load(tmp_path)

    def advised(x):
        p = model(x).logits.sigmoid()
        return {"probs": torch.cat([1 - p, p], 1)}

    assert segdepth.wrap(advised, classes=2)(tiny.images()[0]).probs.shape == (2, 64, 96)


@pytest.mark.parametrize(
    ("folder", "config", "size", "mode", "expected"),
    [
        ("segformer-b0-finetuned-cityscapes-1024-1024", {}, 512, "windows", (1024, 1024)),
        ("segformer-b5-finetuned-cityscapes-1024-1024", {}, 1024, "windows", (1024, 1024)),
        ("segformer-b0-finetuned-cityscapes-512-1024", {}, 512, "resize", (512, 1024)),
        ("segformer-b0-finetuned-cityscapes-1024-1024", {}, 256, "stretch", (256, 256)),
        ("segformer-b0-finetuned-ade-512-512", {}, 512, "stretch", (512, 512)),
        ("copy", {"num_labels": 19}, 512, "windows", (1024, 1024)),
        ("fine-tuned", {"num_labels": 5}, 512, "stretch", (512, 512)),
    ],
)
def test_a_cityscapes_checkpoint_works_at_its_authors_size(tmp_path, folder, config, size, mode, expected):
    tiny.checkpoint(folder := tmp_path / folder, task="ForSemanticSegmentation", **config)
    parent = {"_name_or_path": "nvidia/segformer-b0-finetuned-cityscapes-1024-1024"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | parent))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    preprocess = open_model(folder).preprocess
    assert (preprocess.mode, preprocess.size) == (mode, expected)


def test_imagenet_weights_come_from_the_hub_with_their_licence(tmp_path, monkeypatch, caplog):
    remote, local = tmp_path / "remote", tmp_path / "local"
    stock = tiny.checkpoint(remote)
    as_bin(remote)  # the published MiT weights have no safetensors file
    local.mkdir()

    def download(name, file):
        assert name == "nvidia/mit-b0"
        if not (remote / file).exists():
            raise hub_error(RemoteEntryNotFoundError, 404)
        return shutil.copy(remote / file, local)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
    encoder = segdepth.build("mit-b0", classes=3).encoder
    torch.testing.assert_close(encoder.backbone.state_dict(), stock.segformer.state_dict(), atol=0, rtol=0)
    assert "non-commercial" in caplog.text


def hub_error(kind, status):
    return kind(f"{status} Client Error.", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (ConnectionError("no route"), "could not be downloaded .*no route.*the network"),
        (hub_error(GatedRepoError, 401), "Accept its licence at .*/someone/segformer, then log in"),
        (hub_error(RepositoryNotFoundError, 401), "Check the name. If the model is private, log in"),
        (hub_error(HfHubHTTPError, 403), "denies access.*log in"),
        (hub_error(RemoteEntryNotFoundError, 404), "lacks the config.json.*segdepth score"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space.*HF_HOME"),
    ],
)
def test_a_failed_download_names_its_own_cause(monkeypatch, error, remedy):
    def download(*_):
        raise error

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(SegdepthError, match=remedy) as refusal:
        segdepth.load("someone/segformer")
    assert "someone/segformer" in str(refusal.value)


def test_a_preprocessor_file_that_is_not_cached_yet_is_fetched(stock, tmp_path, monkeypatch):
    def download(_, file):
        if file == "preprocessor_config.json":
            (tmp_path / file).write_text('{"size": 64}')
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(
        hub, "try_to_load_from_cache", lambda _, f: str(tmp_path / f) if (tmp_path / f).exists() else None
    )
    assert open_model("someone/segformer").preprocess.size == (64, 64)
