import json

import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.core.calibration import Calibration
from segdepth.data.layouts import open_dataset
from segdepth.storage.resources import DEFAULT_MODEL, bundled_models
from segdepth.training.recipe import read_recipe

FOLDER = bundled_models()[DEFAULT_MODEL]
STORED = json.loads((FOLDER / "model.json").read_text(encoding="utf-8"))


def test_it_is_small_and_came_from_the_recipe_that_ships(cli):
    assert sum(file.stat().st_size for file in FOLDER.iterdir()) < 15e6
    assert STORED["recipe"] == read_recipe("nyuv2-cpu").model_dump(mode="json")
    assert len(STORED["frames"]["calibration"]) == 80
    fitted = Calibration(**STORED["calibration"])
    assert (fitted.class_sets.level, fitted.depth_interval.level, fitted.familiarity.false_alarms) == (0.9, 0.9, 0.05)
    assert all(trust.risk == 0.1 and trust.kept > 0.5 for trust in (fitted.class_trust, fitted.depth_trust))
    assert "indoors only" in cli("show", DEFAULT_MODEL).out


@pytest.mark.hub
def test_predict_needs_no_model_to_be_named(cli, tmp_path):
    Image.fromarray(tiny.images(1, 200, 150)[0].numpy()).save(tmp_path / "photo.jpg")
    assert cli("predict", tmp_path / "photo.jpg", "--out", tmp_path / "out").code == 0
    assert Image.open(tmp_path / "out/photo.depth.png").size == (150, 200)
    assert json.loads((tmp_path / "out/predictions.json").read_text())["images"]["photo"]["unfamiliar"] is True


@pytest.mark.hub
def test_it_understands_frames_that_it_was_not_trained_on(nyuv2):
    split, predictor = open_dataset(nyuv2).split("train"), segdepth.load()
    scenes = [split[split.ids.index(id)] for id in list(STORED["frames"]["calibration"])[15::20]]
    prediction = predictor.batch(torch.stack([scene.image for scene in scenes])).cpu()
    labels, depth = (torch.stack([getattr(scene, name) for scene in scenes]) for name in ("labels", "depth"))
    assert (prediction.labels == labels)[labels >= 0].float().mean() > 0.7
    assert (prediction.depth / depth).log().abs().median() < 0.15
    for part in ("entropy_aleatoric", "entropy_epistemic", "depth_var_aleatoric", "depth_var_epistemic"):
        assert getattr(prediction, part).mean() > 1e-3
