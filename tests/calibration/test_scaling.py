import pytest
import torch

import segdepth
from segdepth.calibration.scaling import TEMPERATURE_BOUNDS, best_temperature, fit_scales
from segdepth.data.layouts import open_dataset
from segdepth.models.folder import open_model


def test_a_calibrated_model_needs_no_further_calibration_on_its_frames(trained, streets):
    model, split = open_model(trained), open_dataset(streets).split("train")
    frames = split.subset(split.ids.index(id) for id in model.frames.calibration)
    predictor = segdepth.load(trained, device="cpu")
    again = fit_scales(predictor.engine, frames)
    assert abs(model.calibration.variance_scale - 1) > 0.5
    assert (again["temperature"], again["variance_scale"]) == pytest.approx((1, 1), abs=0.01)

    prediction = predictor.batch(torch.stack([example.image for example in frames]))
    truth = torch.stack([example.depth for example in frames])
    squares = ((prediction.depth - truth).square() / prediction.depth_var)[(truth >= 0.5) & (truth <= 80)]
    assert squares.mean().item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("temperature", [0.6, 1, 2.5])
def test_finds_the_temperature_that_the_labels_were_drawn_at(temperature, caplog):
    chance = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(40_000, 6, generator=chance)
    labels = torch.multinomial((logits / temperature).softmax(1), 1, generator=chance)[:, 0]
    assert best_temperature(logits.softmax(1), labels) == pytest.approx(temperature, rel=0.02)
    assert not caplog.text


@pytest.mark.parametrize("probs", [[0.7, 0.3], [1.0, 1e-20]])
@pytest.mark.parametrize("label", [0, 1])
def test_pixels_that_are_all_right_or_all_wrong_stop_at_a_bound_with_a_warning(probs, label, caplog):
    assert best_temperature(torch.tensor([probs] * 10), torch.full((10,), label)) == TEMPERATURE_BOUNDS[label]
    assert "stops at its bound" in caplog.text
