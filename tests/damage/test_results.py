"""Saved predictions, predictions.json, and stored scores."""

import json
import shutil

import numpy as np
import pytest
import tiny
from damage import mutations
from evaluation import scenes
from PIL import Image

import segdepth
from segdepth.api import evaluation
from segdepth.data.check import open_split
from segdepth.inference.job import Job
from segdepth.inference.predict import predict_files

BATCH = scenes.frames()


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return open_split(scenes.write_dataset(tmp_path_factory.mktemp("data"), BATCH, scenes.IDS[:2]))


@pytest.mark.parametrize("form", ["fused", "samples"])
def test_a_saved_prediction(withstands, split, tmp_path, form):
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
        evaluation.score(file.parent, split[:1], images=False)

    withstands(score, file, mutations.of_arrays(file.read_bytes(), 12))


def test_the_index_of_a_folder_of_predictions(withstands, mit, tmp_path):
    predictor, images = segdepth.Predictor(tiny.network(mit)), {"a": tmp_path / "a.png"}
    Image.new("RGB", (32, 32)).save(images["a"])

    def predict():
        assert predict_files(predictor.engine, images, tmp_path / "out", Job(extras=frozenset())).failed == 0

    predict()
    file = tmp_path / "out/predictions.json"
    withstands(predict, file, mutations.of_json(file.read_bytes(), 40))


def test_the_index_beside_predictions_that_are_scored(withstands, split, tmp_path):
    file = scenes.write_predictions(tmp_path, BATCH) / "predictions.json"
    models = {"m": {"name": "net", "classes": scenes.NAMES}}
    file.write_text(json.dumps({"format": 1, "models": models, "images": {"a": {"model": "m"}}}))

    def score():
        evaluation.score(tmp_path, split, images=False, scores="miou")

    withstands(score, file, mutations.of_json(file.read_bytes(), 20))


@pytest.fixture(scope="module")
def result(split, tmp_path_factory):
    root = tmp_path_factory.mktemp("result")
    evaluation.score(scenes.write_predictions(root / "saved", BATCH), split, out=root / "first")
    return root / "first"


@pytest.mark.parametrize("name", ["scores.json", "images.npz", "exhibits.npz"])
def test_a_stored_result(withstands, result, tmp_path, monkeypatch, name):
    monkeypatch.setattr("segdepth.report.results.write_report", lambda *_: None)  # it would take most of the time
    file = shutil.copytree(result, tmp_path / "second") / name
    damage = (mutations.of_json if name == "scores.json" else mutations.of_arrays)(file.read_bytes(), 12)
    withstands(lambda: evaluation.compare([file.parent, result], tmp_path / "out", overwrite=True), file, damage)
