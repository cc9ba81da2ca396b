"""Model folders, checkpoints of transformers, and the checkpoints of training."""

import io
import json
import shutil

import pytest
import tiny
import torch
from damage import mutations
from lightning_fabric.plugins import Precision
from safetensors.torch import load, save

import segdepth
from segdepth.core.calibration import Calibration, ConformalThreshold, OodThreshold, TrustThreshold
from segdepth.core.ood import MahalanobisDetector
from segdepth.models import hub
from segdepth.models.encoder import create_encoder
from segdepth.models.folder import finish_model, open_model, write_member
from segdepth.models.model import Model, SeenFrames
from segdepth.models.network import Architecture, Network
from segdepth.models.preprocess import Preprocess
from segdepth.storage.fingerprint import tensors_digest
from segdepth.storage.run_dir import open_run_dir
from segdepth.training.checkpoint import State
from segdepth.training.optimizer import make_optimizer
from segdepth.training.recipe import read_recipe

IMAGE = tiny.images(1, 32, 32)[0]


def write_model(path, encoder, **architecture):
    """With every part that a model folder can have."""
    network = Network(create_encoder(str(encoder), True), Architecture(classes=2, depth=True, **architecture))
    channels = network.encoder.channels[0]
    reference = MahalanobisDetector(torch.zeros(channels), torch.eye(channels))
    cover, trust = (
        ConformalThreshold(level=0.9, frames=9, reach=1),
        TrustThreshold(risk=0.1, frames=9, threshold=0.5, kept=0.5),
    )
    alarm = {"false_alarms": 0.1, "frames": 9, "threshold": 1, "reference": "training", "reference_frames": 9}
    parts = {"class_sets": cover, "depth_interval": cover, "class_trust": trust, "depth_trust": trust}
    calibration = Calibration(**parts, familiarity=OodThreshold(**alarm, sha256=tensors_digest(vars(reference))))
    preprocess, frames = Preprocess(mode="resize", size=(32, 32)), SeenFrames(train={"a": "0" * 20})
    model = Model("", (network,), Model.of(network).domain, preprocess, 2, frames, calibration, reference)
    with open_run_dir(path, "train", {}) as folder:
        write_member(folder, 0, network)
        finish_model(folder, model, {"epochs": 1})


@pytest.fixture(scope="module")
def originals(mit, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root / "mit", mit, mc_dropout=0.2)
    tiny.checkpoint(root / "encoder", "Dinov2")
    write_model(root / "vit", root / "encoder", neck={"width": 8, "stages": 1})
    member = json.loads(shutil.copytree(root / "vit", root / "frozen").joinpath("member-0.json").read_text())
    origin = {"name": str(root / "encoder"), "sha256": tensors_digest(hub.read_tensors(root / "encoder"))}
    member["encoder"]["weights"] = origin | {"config": json.loads((root / "encoder/config.json").read_text())}
    (root / "frozen/member-0.json").write_text(json.dumps(member))
    stock = tiny.checkpoint(root / "stock", task="ForSemanticSegmentation")
    preprocessor = {"size": {"height": 32, "width": 32}, "resample": 2, "rescale_factor": 0.004, "image_std": [1, 1, 1]}
    (root / "stock/preprocessor_config.json").write_text(json.dumps(preprocessor | {"image_mean": 0.5}))
    shutil.copytree(root / "stock", root / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    (root / "pickled/pytorch_model.bin").write_bytes(pickled(load((root / "stock/model.safetensors").read_bytes())))
    stock.save_pretrained(root / "sharded", max_shard_size="30kB")
    return root


def pickled(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def unpickled(content):
    return torch.load(io.BytesIO(content), weights_only=True)


def predict(folder):
    predictor = segdepth.load(folder, device="cpu")
    prediction = predictor(IMAGE)
    assert prediction.labels.shape == prediction.entropy.shape == (32, 32)
    assert prediction.labels_trusted is None or prediction.labels_trusted.shape == (32, 32)
    assert prediction.set_size is None or prediction.set_size.shape == (32, 32)
    json.dumps([predictor.engine.describe(), predictor.domain.classes], ensure_ascii=False).encode()


@pytest.fixture
def find(originals, tmp_path):
    def find(pattern):
        name = pattern.partition("/")[0]
        return shutil.copytree(originals / name, tmp_path / name), next(tmp_path.glob(pattern))

    return find


@pytest.mark.parametrize(
    "pattern",
    [
        "mit/model.json",
        "mit/member-0.json",
        "mit/encoder-*/config.json",
        "vit/member-0.json",
        "frozen/member-0.json",
        "vit/encoder-*/config.json",
        "stock/config.json",
        "stock/preprocessor_config.json",
        "sharded/model.safetensors.index.json",
    ],
)
def test_settings(withstands, find, pattern):
    folder, file = find(pattern)
    withstands(lambda: predict(folder), file, mutations.of_json(file.read_bytes(), 12))


@pytest.mark.parametrize(
    "pattern", ["mit/member-0.safetensors", "mit/reference.safetensors", "vit/encoder-*/model.safetensors"]
)
def test_weights(withstands, find, pattern):
    folder, file = find(pattern)
    content, changes = file.read_bytes(), [mutations.GONE, *mutations.TENSOR_CHANGES]
    encode = lambda tensors: save({name: tensor.contiguous() for name, tensor in tensors.items()})  # noqa: E731
    damages = mutations.of_bytes(content, 4), mutations.of_structure(load(content), encode, 8, changes)
    withstands(lambda: predict(folder), file, *damages)


def test_pickled_weights(withstands, find):
    folder, file = find("pickled/pytorch_model.bin")
    changes = [None, 1, [], *mutations.TENSOR_CHANGES, *mutations.ODD_TENSORS * 3]
    content = file.read_bytes()
    whole = [("a number as a name", pickled(unpickled(content) | {1: torch.ones(1)})), ("a list", pickled([]))]
    damages = whole, mutations.of_bytes(content, 4), mutations.of_structure(unpickled(content), pickled, 8, changes)
    withstands(lambda: predict(folder), file, *damages)


def test_a_checkpoint_of_training(withstands, originals, tmp_path):
    network, settings = open_model(originals / "vit").members[0], read_recipe("tiny").optimizer
    network.encoder.freeze()
    for parameter in network.parameters():
        parameter.grad = torch.ones_like(parameter)
    state, file = State(network, make_optimizer(network, settings), Precision(), 1), tmp_path / "checkpoint-0.pt"
    state.optimizer.step()
    state.best = state.weights()
    state.save(file)

    def resume():
        state = State(network, make_optimizer(network, settings), Precision())
        state.restore(file)
        state.optimizer.step()
        state.set_weights(state.best or state.weights())
        assert state.step >= 0

    content = file.read_bytes()
    values = [mutations.GONE, None, -1, float("inf"), "x", [], {}, {"a": 1}, *mutations.TENSOR_CHANGES]
    tops = mutations.of_structure(dict.fromkeys(unpickled(content)), lambda top: top, 20, values[1:8])
    tops = ((what, pickled(unpickled(content) | {k: v for k, v in top.items() if v is not None})) for what, top in tops)
    damages = mutations.of_bytes(content, 20), mutations.of_structure(unpickled(content), pickled, 20, values), tops
    withstands(resume, file, *damages)
