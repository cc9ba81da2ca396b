import json

import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.calibration.lenses import zoomed
from segdepth.core.calibration import Calibration
from segdepth.data.layouts import open_dataset
from segdepth.storage.resources import bundled_models
from segdepth.training.recipe import read_recipe

RECIPES = {"indoor": "nyuv2-lenses-base", "indoor-fast": "nyuv2-lenses"}


def stored(name):
    return json.loads((bundled_models()[name] / "model.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def held_out(nyuv2):
    ids, split = list(stored("indoor")["frames"]["calibration"]), open_dataset(nyuv2).split("train")
    assert set(ids) == set(stored("indoor-fast")["frames"]["calibration"])
    return [split[split.ids.index(id)] for id in ids[15::20]]


@pytest.mark.parametrize("name", bundled_models())
def test_it_is_small_and_came_from_the_recipe_that_ships(cli, name):
    assert sum(file.stat().st_size for file in bundled_models()[name].iterdir()) < 15e6
    recipe, model = read_recipe(RECIPES[name]), stored(name)
    assert model["recipe"] | {"calibration": None} == recipe.model_dump(mode="json") | {"calibration": None}
    assert len(model["frames"]["calibration"]) == 80
    fitted, targets = Calibration(**model["calibration"]), recipe.calibration
    kinect = fitted.lenses[0]
    assert fitted.class_sets.level == kinect.depth_interval.level == targets.level
    assert fitted.familiarity.false_alarms == targets.false_alarms
    assert (fitted.class_trust.risk, kinect.depth_trust.risk) == (targets.class_risk, targets.depth_risk)
    assert min(fitted.class_trust.kept, kinect.depth_trust.kept) > 0.5
    assert "indoors only" in cli("show", name).out


@pytest.mark.hub
def test_predict_needs_no_model_to_be_named(cli, tmp_path):
    Image.fromarray(tiny.images(1, 200, 150)[0].numpy()).save(tmp_path / "photo.jpg")
    assert cli("predict", tmp_path / "photo.jpg", "--out", tmp_path / "out").code == 0
    assert Image.open(tmp_path / "out/photo.depth.png").size == (150, 200)
    assert json.loads((tmp_path / "out/predictions.json").read_text())["images"]["photo"]["unfamiliar"] is True
    assert Image.open(tmp_path / "out/photo.labels_trusted.png").getbbox() is None


@pytest.mark.hub
@pytest.mark.parametrize("name", bundled_models())
def test_it_understands_frames_that_it_was_not_trained_on(held_out, name):
    images, labels, depth = (
        torch.stack([getattr(frame, name) for frame in held_out]) for name in ("image", "labels", "depth")
    )
    prediction = segdepth.load(name).batch(images, camera=held_out[0].camera).cpu()
    assert (prediction.labels == labels)[labels >= 0].float().mean() > 0.7
    assert (prediction.depth / depth).log().abs().median() < 0.15
    for part in ("entropy_aleatoric", "entropy_epistemic", "depth_var_aleatoric", "depth_var_epistemic"):
        assert getattr(prediction, part).mean() > 1e-3


@pytest.mark.hub
def test_its_metres_hold_through_a_longer_lens_and_an_unknown_one_widens_its_intervals(held_out):
    crops, predictor = [zoomed(frame, 2) for frame in held_out], segdepth.load("indoor-fast")
    images, depth = (torch.stack([getattr(crop, name) for crop in crops]) for name in ("image", "depth"))
    known, unknown = predictor.batch(images, camera=crops[0].camera).cpu(), predictor.batch(images[:1]).cpu()
    assert (known.depth / depth).log().median().abs() < 0.15  # a model for one lens is off by 0.34
    assert (unknown.depth_high / unknown.depth_low).median() > (known.depth_high / known.depth_low)[0].median()
