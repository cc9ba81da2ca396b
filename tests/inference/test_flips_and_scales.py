"""Test-time augmentation, against single passes on mirrored images and at other working sizes."""

from dataclasses import replace

import pytest
import tiny
import torch

import segdepth
from segdepth.core.batch import Batch
from segdepth.core.camera import Camera
from segdepth.core.devices import seeded
from segdepth.inference.engine import Engine, open_engine
from segdepth.models.encoder import create_encoder
from segdepth.models.model import Model
from segdepth.models.network import Architecture, Network
from segdepth.models.overrides import with_augmentation
from segdepth.models.preprocess import Preprocess

CAMERA = Camera(fx=110, cx=30, width=96, height=64)


@pytest.fixture(scope="module")
def model(mit):
    """Its depth depends on the camera."""
    architecture = Architecture(classes=4, depth=True, neck={"width": 16}, focal_range=(40, 200))
    with seeded(0):
        return Model.of(tiny.enliven(Network(create_encoder(str(mit), False), architecture)).eval())


def predict(model, images, camera=CAMERA):
    return Engine([model]).predict(Batch(images, camera=camera))


@pytest.mark.parametrize("mode", ["whole", "resize", "windows", "stretch"])
def test_flips_average_the_image_and_its_mirror_image(model, mode):
    model, images = replace(model, preprocess=Preprocess(mode=mode, size=(48, 64))), tiny.images(2)
    plain, mirrored = predict(model, images), predict(model, images.flip(2), CAMERA.flipped())
    found = predict(with_augmentation(model, True, None), images)
    torch.testing.assert_close(found.probs, (plain.probs + mirrored.probs.flip(-1)) / 2)
    torch.testing.assert_close(found.depth, (plain.depth + mirrored.depth.flip(-1)) / 2)
    spread = ((plain.depth - mirrored.depth.flip(-1)) / 2) ** 2
    torch.testing.assert_close(found.depth_var_epistemic, spread, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", ["whole", "resize", "stretch"])
def test_scales_average_other_working_sizes_with_their_focal_lengths(model, mode):
    images = tiny.images()
    passes = [
        predict(replace(model, preprocess=Preprocess(mode=mode.replace("whole", "resize"), size=size)), images)
        for size in ((32, 48), (96, 144))
    ]
    model = replace(model, preprocess=Preprocess(mode=mode, size=(64, 96)))
    found = predict(with_augmentation(model, None, [1.5, 0.5]), images)
    torch.testing.assert_close(found.probs, (passes[0].probs + passes[1].probs) / 2)
    torch.testing.assert_close(found.depth, (passes[0].depth + passes[1].depth) / 2)


def test_they_are_stored_with_the_calibration_and_tell_results_apart(trained, streets, tmp_path, caplog):
    engine = open_engine([trained], device="cpu", flips=True, scales=[1, 1.5])
    assert engine.calibration is None
    assert "flips= changes the outputs" in caplog.text
    assert engine.describe()["method"] == "deep ensemble of 2 members; flips and scales 1, 1.5"
    calibrated = segdepth.calibrate(segdepth.Predictor.from_engine(engine), streets, "test", out=tmp_path / "model")
    assert calibrated.engine.models[0].augmentation == engine.models[0].augmentation
    assert open_engine([tmp_path / "model"], flips=True).calibration == calibrated.engine.calibration
    choices = [{}, {"flips": True}, {"scales": [1, 1.5]}, {"flips": True, "scales": [1, 1.5]}]
    engines = [open_engine([trained], **choice).with_calibration(None) for choice in choices]
    assert len({each.describe()["digest"] for each in engines}) == len(choices)


@pytest.mark.parametrize("scales", [[0], [float("nan")], [100], "large", 2])
def test_impossible_scales_are_refused(model, scales):
    with pytest.raises(segdepth.SegdepthError, match="scales"):
        with_augmentation(model, None, scales)
