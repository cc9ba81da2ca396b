"""Saved predictions, predictions.json, and stored scores."""

import shutil

import numpy as np
import pytest
import tiny
from damage import mutations
from evaluation import scenes
from PIL import Image

import segdepth
from segdepth.data.check import open_split
from segdepth.evaluation import saved
from segdepth.evaluation.comparison import compare_folders
from segdepth.inference.predict import predict_files
from segdepth.metrics.settings import Scoring
from segdepth.report import results as report

BATCH = scenes.frames()


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return open_split(scenes.write_dataset(tmp_path_factory.mktemp("data"), BATCH, scenes.IDS[:2]))


@pytest.mark.parametrize("form", ["fused", "samples"])
def test_a_saved_prediction(withstands, split, tmp_path, monkeypatch, form):
    monkeypatch.setattr(saved, "report_result", lambda *_: None)  # drawing would take nearly all of the time
    probs, depth, variance = (np.asarray(BATCH[key][0]) for key in scenes.PREDICTED)
    file = tmp_path / "saved/a.npz"
    file.parent.mkdir()
    if form == "fused":
        own = {"class_uncertainty": depth, "depth_uncertainty": depth}
        parts = {"entropy_epistemic": 0 * depth, "depth_var_epistemic": variance / 2}
        np.savez(file, format=1, probs=probs, depth=depth, depth_var=variance, **own, **parts)
    else:
        np.savez_compressed(file, logits=np.stack([probs, -probs])[..., ::2, ::2], depth=np.stack([depth, 2 * depth]))

    def score():
        saved.score_saved(file.parent, split[:1], Scoring(), tmp_path / "out", overwrite=True)

    withstands(score, file, mutations.of_arrays(file.read_bytes(), 12))


def test_the_index_of_a_folder_of_predictions(withstands, mit, tmp_path):
    predictor, images = segdepth.Predictor(tiny.network(mit)), {"a": tmp_path / "a.png"}
    Image.new("RGB", (32, 32)).save(images["a"])

    def predict():
        assert predict_files(predictor, images, tmp_path / "out", overview=False).failed == 0

    predict()
    file = tmp_path / "out/predictions.json"
    withstands(predict, file, mutations.of_json(file.read_bytes(), 40))


@pytest.fixture(scope="module")
def result(split, tmp_path_factory):
    root = tmp_path_factory.mktemp("result")
    saved.score_saved(scenes.write_predictions(root / "saved", BATCH), split, Scoring(), root / "first")
    return root / "first"


@pytest.mark.parametrize("name", ["scores.json", "images.npz", "exhibits.npz"])
def test_a_stored_result(withstands, result, tmp_path, monkeypatch, name):
    monkeypatch.setattr(report, "write_report", lambda *_: None)  # as above
    file = shutil.copytree(result, tmp_path / "second") / name
    damage = (mutations.of_json if name == "scores.json" else mutations.of_arrays)(file.read_bytes(), 12)
    withstands(lambda: compare_folders([file.parent, result], tmp_path / "out", overwrite=True), file, damage)
