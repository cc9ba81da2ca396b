"""A stored result counts as done only for the same content, and stays whole until its replacement is complete."""

import os

import numpy as np
import pytest
import tiny
import torch
from evaluation.scenes import read, write_dataset, write_predictions
from metrics.made_up import CLASSES, predictions
from PIL import Image

import segdepth

IDS = [str(number) for number in range(20)]
BATCH = predictions(images=len(IDS), size=(32, 32))
QUICK = ["--scores", "miou,rmse"]


@pytest.fixture(scope="module")
def model(mit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    segdepth.Predictor(tiny.network(mit, classes=CLASSES, depth=False)).save(folder)
    return folder


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", BATCH, IDS)


@pytest.fixture
def saved(tmp_path):
    return write_predictions(tmp_path / "saved", BATCH, IDS)


@pytest.fixture
def run(cli, model, saved, data, tmp_path):
    def run(command, *more):
        source = model if command == "evaluate" else saved
        return cli(command, source, "--data", data, "--out", tmp_path / "out", *QUICK, *more)

    return run


def files(folder):
    return {path: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def stray_label(root, _):
    Image.new("L", (32, 32), 77).save(root / "data/labels/test/16.png")


def nan_in_a_prediction(root, _):
    np.savez(root / "saved/16.npz", **{key: BATCH[key][16] * np.nan for key in ("probs", "depth", "depth_var")})


def no_memory_in(function):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory") if function.startswith("torch") else MemoryError

    return lambda _, monkeypatch: monkeypatch.setattr(function, refuse)


@pytest.mark.parametrize(
    ("command", "spoil", "cause"),
    [
        ("evaluate", stray_label, "77"),
        ("evaluate", no_memory_in("torch.nn.functional.conv2d"), "Out of memory"),
        ("evaluate", no_memory_in("torch.nn.functional.interpolate"), "Out of memory. Give the network a smaller"),
        ("score", nan_in_a_prediction, "NaN"),
        ("score", no_memory_in("numpy.lib.format.read_array"), "Out of memory. Save the predictions"),
    ],
)
def test_a_failed_replacement_leaves_the_old_result(run, tmp_path, monkeypatch, command, spoil, cause):
    assert run(command).code == 0
    before = files(tmp_path / "out")
    spoil(tmp_path, monkeypatch)
    finished = run(command, "--overwrite")
    assert finished.code == 1
    assert cause in finished.err
    assert files(tmp_path / "out") == before
    assert tmp_path / "out/report.html" in before


def test_a_failed_comparison_leaves_the_old_one(run, cli, tmp_path, monkeypatch):
    run("score")
    compare = ["compare", tmp_path / "out", tmp_path / "out", "--out", tmp_path / "both"]
    assert cli(*compare).code == 0
    before = files(tmp_path / "both")
    no_memory_in("jinja2.Template.render")(tmp_path, monkeypatch)
    assert "Out of memory" in cli(*compare, "--protocol", "paper", "--overwrite").err
    assert files(tmp_path / "both") == before


def test_an_edit_that_keeps_an_image_s_size_and_date_is_seen(run, data, tmp_path):
    description = data / "dataset.toml"
    description.write_text(description.read_text().replace("_rgb.png", ".bmp"))
    for name in IDS:
        Image.new("RGB", (32, 32)).save(data / f"images/test/{name}.bmp")
    assert run("evaluate").code == 0
    assert "finished already" in run("evaluate").err
    before, image = read(tmp_path / "out"), data / "images/test/16.bmp"
    stat = image.stat()
    Image.fromarray(tiny.images(height=32, width=32)[0].numpy()).save(image)
    os.utime(image, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    finished = run("evaluate")
    assert (finished.code, image.stat().st_size) == (1, stat.st_size)
    assert "--overwrite" in finished.err
    assert run("evaluate", "--overwrite").code == 0
    assert read(tmp_path / "out")["segmentation"] != before["segmentation"]


@pytest.mark.parametrize("edited", ["saved/16.npz", "data/depth/test/16.npy"])
def test_an_edit_of_one_prediction_or_truth_is_seen(run, tmp_path, edited):
    assert run("score").code == 0
    if edited.endswith(".npy"):
        np.save(tmp_path / edited, BATCH["true_depth"][15])
    else:
        np.savez(tmp_path / edited, **{key: BATCH[key][15] for key in ("probs", "depth", "depth_var")})
    finished = run("score")
    assert finished.code == 1
    assert "other settings" in finished.err
