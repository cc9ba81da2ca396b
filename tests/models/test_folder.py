import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import SegformerModel

import segdepth
from segdepth import SegdepthError
from segdepth.models import hub
from segdepth.models.encoder import create_encoder
from segdepth.models.folder import read_members, write_member
from segdepth.models.network import Architecture, Network
from segdepth.storage.run_dir import open_run_dir

IMAGE = tiny.images()[0]


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "mes modèles [1]")


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def test_a_copy_elsewhere_predicts_the_same(trained, model):
    state = torch.get_rng_state()
    assert torch.equal(segdepth.load(model)(IMAGE).probs, segdepth.load(trained)(IMAGE).probs)
    assert torch.equal(torch.get_rng_state(), state)
    assert {file.suffix for file in model.rglob("[!.]*") if file.is_file()} == {".json", ".safetensors", ".csv"}


def test_the_encoder_is_stored_under_the_hubs_names_which_transformers_converts(model, mit):
    published = {name.removeprefix("segformer.") for name in load_file(mit / "model.safetensors")}
    encoder = next(model.glob("encoder-*"))
    stored = set(load_file(encoder / "model.safetensors"))
    assert stored == published - {"classifier.weight", "classifier.bias"}
    # This release of transformers has other names in memory, as any later one may.
    stock, report = SegformerModel.from_pretrained(encoder, output_loading_info=True)
    assert not stored & stock.state_dict().keys()
    assert not report["missing_keys"]


@pytest.mark.parametrize("pattern", ["member-1.safetensors", "encoder-*/model.safetensors"])
@pytest.mark.parametrize("harm", ["missing", "reshaped", "truncated", "deleted"])
def test_damaged_weights_are_an_error_and_never_a_random_start(model, pattern, harm):
    file = next(model.glob(pattern))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name, tensor = tensors.popitem()
    save_file(tensors | ({} if harm == "missing" else {name: tensor.expand(2, *tensor.shape).clone()}), file)
    if harm == "truncated":
        file.write_bytes(file.read_bytes()[:-10])
    if harm == "deleted":
        file.unlink()
    with pytest.raises(SegdepthError, match=file.name if file.parent == model else file.parent.name):
        segdepth.load(model)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"format": 3}, "has format 3, and this segdepth reads up to 2. Upgrade"),
        ({"members": 3}, r"member-2\.json"),
        ({"classes": ["a"], "colours": []}, "names other classes"),
        ({"calibration": {"temperature": -1}}, r"calibration\.temperature = -1"),
    ],
)
def test_a_wrong_model_file_is_named(model, values, message):
    change(model / "model.json", **values)
    with pytest.raises(SegdepthError, match=message):
        segdepth.load(model)


def test_a_mistyped_path_is_not_looked_up_on_the_hub(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    (model.parent / "runs").mkdir()
    with pytest.raises(SegdepthError, match="runs/typo does not exist"):
        segdepth.load("runs/typo")


def test_the_temperature_is_used_and_joining_drops_it(trained, model, caplog):
    change(model / "model.json", calibration=None)
    plain = segdepth.load(model)(IMAGE).probs
    temperature = json.loads((trained / "model.json").read_text())["calibration"]["temperature"]
    assert abs(temperature - 1) > 0.05
    torch.testing.assert_close(segdepth.load(trained)(IMAGE).probs, (plain.log() / temperature).softmax(0))
    torch.testing.assert_close(segdepth.load(trained, model)(IMAGE).probs, plain)
    assert "calibration of pair is dropped" in caplog.text


def test_an_encoder_from_the_hub_is_stored_by_its_name_and_hash(tmp_path, monkeypatch):
    for seed, name in enumerate(["published", "other"]):
        tiny.checkpoint(tmp_path / name, "Dinov2", seed=seed)
    with monkeypatch.context() as patch:
        patch.setattr(hub, "try_to_load_from_cache", lambda _, file: str(tmp_path / "published" / file))
        network = Network(create_encoder("someone/vit", True).freeze(), Architecture(classes=2, depth=False))
        with open_run_dir(tmp_path / "model", "test", {}) as folder:
            write_member(folder, 0, network)
            write_member(folder, 1, network)
        patch.setenv("SEGDEPTH_ENCODER", str(tmp_path / "other"))  # meant for another model
        first, second = read_members(folder.path, 2)
    assert first.encoder is second.encoder
    assert not list(folder.path.glob("encoder-*"))

    def offline(*_):
        raise ConnectionError("no network")

    monkeypatch.setattr(hub, "hf_hub_download", offline)
    with pytest.raises(SegdepthError, match=r"needs the encoder someone/vit.*no network.*SEGDEPTH_ENCODER"):
        read_members(folder.path, 1)
    monkeypatch.setenv("SEGDEPTH_ENCODER", str(tmp_path / "other"))
    with pytest.raises(SegdepthError, match="their hash differs"):
        read_members(folder.path, 1)
    monkeypatch.setenv("SEGDEPTH_ENCODER", str(tmp_path / "published"))
    change(tmp_path / "published/config.json", num_attention_heads=4)  # the stored configuration holds
    assert read_members(folder.path, 1)[0].digest() == network.digest()


@pytest.mark.parametrize(
    ("pattern", "values", "message"),
    [
        ("model.json", {"samples": 10**9}, "samples = 1000000000"),
        ("model.json", {"depth_range": [5, 1]}, r"depth_range = \[5.0, 1.0\]"),
        ("model.json", {"recipe": {"epochs": [float("nan")]}}, "recipe.*finite number"),
        ("member-0.json", {"architecture": {"classes": 9, "depth": True, "neck": {"width": 4096}}}, "far larger"),
        ("encoder-*/config.json", {"mlp_ratios": [10**9] * 4}, "far larger network than its weights"),
        ("encoder-*/config.json", {"depths": [9000] * 4}, "far larger network than its weights"),
        ("encoder-*/config.json", {"depths": [10**9] * 4}, "the limit is 100,000"),
        ("encoder-*/config.json", {"strides": [10**9] * 4}, "cannot be built from its settings"),
    ],
)
def test_settings_that_make_no_sense_are_refused_before_they_cost_anything(model, pattern, values, message):
    change(next(model.glob(pattern)), **values)
    with pytest.raises(SegdepthError, match=message):
        segdepth.load(model)
