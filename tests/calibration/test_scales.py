import pytest
import torch

import segdepth
from segdepth.calibration.scaling import fit_scales
from segdepth.data.layouts import open_dataset
from segdepth.models.folder import open_model


def test_a_calibrated_model_needs_no_further_calibration_on_its_frames(trained, streets):
    model, split = open_model(trained), open_dataset(streets).split("train")
    frames = split.subset(split.ids.index(id) for id in model.frames.calibration)
    predictor = segdepth.load(trained, device="cpu")
    again = fit_scales(predictor, frames)
    assert abs(model.calibration.variance_scale - 1) > 0.5
    assert (again.temperature, again.variance_scale) == pytest.approx((1, 1), abs=0.01)

    prediction = predictor.batch(torch.stack([scene.image for scene in frames]))
    truth = torch.stack([scene.depth for scene in frames])
    squares = ((prediction.depth - truth).square() / prediction.depth_var)[(truth >= 0.5) & (truth <= 80)]
    assert squares.mean().item() == pytest.approx(1, abs=1e-3)


def test_without_truth_nothing_is_fitted(trained, streets, caplog):
    assert fit_scales(segdepth.load(trained), open_dataset(streets).split()[:0]) is None
    assert "stays uncalibrated" in caplog.text
