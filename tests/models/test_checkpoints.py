"""Checkpoints as transformers saves them."""

import json
import shutil

import pytest
import tiny
import torch
import torch.nn.functional as F
from huggingface_hub.errors import RemoteEntryNotFoundError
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


def test_a_classifier_is_no_finished_model(mit):
    with pytest.raises(SegdepthError, match="without SegFormer's decoder"):
        segdepth.load(mit)


def test_imagenet_weights_come_from_the_hub_with_their_licence(tmp_path, monkeypatch, caplog):
    remote, local = tmp_path / "remote", tmp_path / "local"
    stock = tiny.checkpoint(remote)
    as_bin(remote)  # the published MiT weights have no safetensors file
    local.mkdir()

    def download(name, file):
        assert name == "nvidia/mit-b0"
        if not (remote / file).exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        return shutil.copy(remote / file, local)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
    encoder = segdepth.build("mit-b0", classes=3).encoder
    torch.testing.assert_close(encoder.backbone.state_dict(), stock.segformer.state_dict(), atol=0, rtol=0)
    assert "non-commercial" in caplog.text


def test_a_hub_that_cannot_be_reached_gets_one_message(monkeypatch):
    def download(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(SegdepthError, match=r"someone/segformer .* could not be downloaded .*no route"):
        segdepth.load("someone/segformer")


def test_a_preprocessor_file_that_is_not_cached_yet_is_fetched(stock, tmp_path, monkeypatch):
    def download(_, file):
        if file == "preprocessor_config.json":
            (tmp_path / file).write_text('{"size": 64}')
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(
        hub, "try_to_load_from_cache", lambda _, f: str(tmp_path / f) if (tmp_path / f).exists() else None
    )
    assert open_model("someone/segformer").intake.size == (64, 64)
