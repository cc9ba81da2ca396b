"""`Prediction.save`, and the encoding of the files that it shares with `predict`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth import Prediction, SegdepthError
from segdepth.core.domain import Domain

IMAGE = torch.zeros(1, 2, 3, dtype=torch.uint8)


@pytest.fixture(scope="module")
def predictions(mit):
    return segdepth.Predictor(tiny.network(mit)).batch(tiny.images(2, 32, 40))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_it_writes_the_files_of_the_command(cli, trained, tmp_path):
    Image.fromarray(tiny.images(1, 32, 40)[0].numpy()).save(photo := tmp_path / "a.png")
    cli("predict", photo, "--model", trained, "--out", tmp_path / "command", "--arrays", "--device", "cpu")
    prediction = segdepth.load(trained, device="cpu")(photo)
    prediction.save(str(tmp_path / "python"), "a", arrays=True)
    expected = {file.name: file.read_bytes() for file in tmp_path.glob("command/a.*")}
    assert len(expected) >= 6 and contents(tmp_path / "python") == expected
    with pytest.raises(SegdepthError, match="`segdepth predict` has written 'a'"):
        prediction.save(tmp_path / "command", "a", overwrite=True)


def test_another_prediction_is_replaced_only_on_request_and_leaves_nothing_behind(predictions, tmp_path):
    predictions[0].save(tmp_path / "out", arrays=True)
    before = contents(tmp_path / "out")
    predictions[0].save(tmp_path / "out", overview=False)
    with pytest.raises(SegdepthError, match="overwrite=True"):
        predictions[1].save(tmp_path / "out")
    assert contents(tmp_path / "out") == before
    predictions[1].save(tmp_path / "out", overview=False, overwrite=True)
    predictions[1].save(tmp_path / "fresh", overview=False)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["a.depth.png", "a.npz"])
def test_a_users_file_is_never_replaced(predictions, tmp_path, name):
    predictions[0].save(tmp_path / "out", "a", overview=False)
    Image.new("L", (2, 2)).save(tmp_path / "a.depth.png")
    np.savez(tmp_path / "a.npz", depth=np.ones(2))
    shutil.copy(tmp_path / name, tmp_path / "out")
    before = contents(tmp_path / "out")
    with pytest.raises(SegdepthError, match=f"{name} was not written by segdepth"):
        predictions[1].save(tmp_path / "out", "a", arrays=True, overwrite=True)
    assert contents(tmp_path / "out") == before


def test_a_batch_and_a_name_outside_the_folder_are_refused(predictions, tmp_path):
    with pytest.raises(SegdepthError, match=r"prediction\[i\]"):
        predictions.save(tmp_path)
    for name in ("", "../a", str(tmp_path / "a"), 3):
        with pytest.raises(SegdepthError, match="no name inside the folder"):
            predictions[0].save(tmp_path / "out", name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("classes", "mode"), [(2, "P"), (255, "P"), (1000, "I;16")])
def test_labels_keep_their_indices(tmp_path, classes, mode):
    domain = Domain("", tuple(map(str, range(classes))))
    prediction = Prediction(torch.arange(classes)[None], torch.zeros(1, classes), image=IMAGE, domain=domain)
    prediction.save(tmp_path, "a", overview=False)
    picture = Image.open(tmp_path / "a.labels.png")
    assert (picture.mode, np.asarray(picture)[0].tolist()) == (mode, list(range(classes)))


def depth_prediction(largest, range_end):
    domain = Domain("", depth_range=(0, range_end))
    return Prediction(depth=torch.tensor([[0.0, largest]]), depth_var=torch.ones(1, 2), image=IMAGE, domain=domain)


@pytest.mark.parametrize(
    ("largest", "range_end", "step"),
    [(0, 10, 0.001), (65.5, np.inf, 0.001), (65.6, 10, 0.01), (1, 100, 0.01), (7e3, 10, 1)],
)
def test_the_step_holds_every_value_and_the_models_range(tmp_path, largest, range_end, step):
    depth_prediction(largest, range_end).save(tmp_path, "a", overview=False)
    picture = Image.open(tmp_path / "a.depth.png")
    assert (float(picture.text["step"]), np.asarray(picture).tolist()) == (step, [[0, round(largest / step)]])


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, -1])
def test_a_map_that_is_not_finite_is_refused(tmp_path, wrong):
    with pytest.raises(SegdepthError, match="depth_std of the image a is not finite"):
        replace(depth_prediction(1, 10), depth_var=torch.tensor([[1.0, wrong]])).save(tmp_path, "a")
    assert not any(tmp_path.iterdir())
