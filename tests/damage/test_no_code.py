"""Opening a model, a checkpoint or a prediction never runs code from it."""

import json
import pickle
import shutil
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
from evaluation import scenes
from lightning_fabric.plugins import Precision

import segdepth
from segdepth import SegdepthError
from segdepth.api.evaluation import score
from segdepth.storage.arrays import read_arrays
from segdepth.training.checkpoint import State


class Payload:
    """Unpickling it makes a folder."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.mkdir, ()


@pytest.fixture
def payload(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # a cluster's profile may set it
    payload = Payload(tmp_path / "ran")
    pickle.loads(pickle.dumps(payload))
    payload.marker.rmdir()  # so it does work
    yield payload
    assert not payload.marker.exists()


def save_zipped(content, file):
    torch.save(content, file)


def save_as_before_torch_1_6(content, file):
    torch.save(content, file, _use_new_zipfile_serialization=False)


def save_bare(content, file):
    file.write_bytes(pickle.dumps(content, 2))


SAVERS = pytest.mark.parametrize("save", [save_zipped, save_as_before_torch_1_6, save_bare])


@SAVERS
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "shard.pt"])
def test_the_weights_of_transformers(payload, mit, tmp_path, save, name):
    shutil.copy(mit / "config.json", tmp_path)
    save({"weight": payload}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": "shard.pt"}}))
    for opening in (segdepth.load, segdepth.build):
        with pytest.raises(SegdepthError, match=f"{name}.*other than tensors"):
            opening(str(tmp_path))


@pytest.mark.parametrize("pattern", ["member-0.safetensors", "encoder-*/model.safetensors"])
def test_the_weights_of_a_model_folder(payload, trained, tmp_path, pattern):
    file = next(shutil.copytree(trained, tmp_path / "model").glob(pattern))
    torch.save({"weight": payload}, file)
    with pytest.raises(SegdepthError, match="other than tensors"):
        segdepth.load(tmp_path / "model")


@SAVERS
def test_a_checkpoint_of_training(payload, mit, tmp_path, save):
    network = tiny.network(mit)
    save({"format": 1, "weights": payload}, tmp_path / "checkpoint-0.pt")
    with pytest.raises(SegdepthError, match="is damaged"):
        State(network, torch.optim.SGD(network.parameters()), Precision()).restore(tmp_path / "checkpoint-0.pt")


@pytest.mark.parametrize("kind", ["segformer", "homemade"])
def test_the_code_that_a_configuration_names(payload, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask
    folder = tmp_path / "model"
    tiny.checkpoint(folder, task="ForSemanticSegmentation")
    (folder / "own.py").write_text(f"import os\nos.mkdir({str(payload.marker)!r})\n")
    names = ["AutoConfig", "AutoModel", "AutoBackbone", "AutoModelForSemanticSegmentation", "AutoImageProcessor"]
    code = {"auto_map": dict.fromkeys(names, "own.Own"), "trust_remote_code": True}
    config = json.loads((folder / "config.json").read_text()) | code | {"model_type": kind}
    (folder / "config.json").write_text(json.dumps(config | {"_attn_implementation": "someone/kernel"}))
    (folder / "preprocessor_config.json").write_text(json.dumps(code))
    for opening in (segdepth.load, segdepth.build):
        with nullcontext() if kind == "segformer" else pytest.raises(SegdepthError, match="transformers does not know"):
            opening(str(folder))


@pytest.mark.parametrize("form", ["array of objects", "field of objects", "entry", "whole file"])
def test_a_saved_prediction(payload, tmp_path, form):
    data = scenes.write_dataset(tmp_path / "data", scenes.frames(), ["a"])
    file = scenes.write_predictions(tmp_path / "saved", scenes.frames(), ["a"]) / "a.npz"
    if form == "whole file":
        file.write_bytes(pickle.dumps(payload))
    elif form == "entry":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("depth.npy", pickle.dumps(payload))
    else:
        np.savez(file, depth=np.array([(payload,)], object if form == "array of objects" else [("a", object)]))
    with pytest.raises(SegdepthError, match=r"a\.npz"):
        score(file.parent, data)
    with pytest.raises(SegdepthError, match=r"a\.npz"):
        read_arrays(file)  # which also reads stored scores, their pictures and unfinished counts
