import pytest
import torch

from segdepth.calibration.scaling import BOUNDS, best_temperature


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
    assert best_temperature(torch.tensor([probs] * 10), torch.full((10,), label)) == BOUNDS[label]
    assert "stops at its bound" in caplog.text
