"""The calibration of classes, on simulated frames."""

import pytest
import torch

from segdepth.calibration.classes import TEMPERATURE_BOUNDS, ClassPixels, best_temperature, fit_classes
from segdepth.core.calibration import Calibration, CalibrationTargets
from segdepth.core.example import Example
from segdepth.core.fusion import fuse
from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample

POLE = 3


def frames(count, seed):
    """Logits (count, 4, 30, 40) and labels. Three classes are nearly always right, and half of the poles are not."""
    generator = torch.Generator().manual_seed(seed)
    predicted = torch.randint(3, (count, 30, 40), generator=generator)
    predicted[:, :, :2] = POLE
    margin = 2 + 4 * torch.rand(predicted.shape, generator=generator)
    logits = margin[:, None] * torch.nn.functional.one_hot(predicted, 4).permute(0, 3, 1, 2)
    chance = torch.where(predicted == POLE, (margin < 5) * 0.66, 0.02)
    labels = torch.where(torch.rand(predicted.shape, generator=generator) < chance, (predicted + 1) % 3, predicted)
    labels[:, :2, 2:6] = POLE  # and these poles are missed
    return logits, labels


def calibrated(logits, labels, later_logits, count=10**6, **targets):
    fused, image = fuse([Sample(logits=logits)], (30, 40)), torch.zeros(30, 40, 3, dtype=torch.uint8)
    pixels = [ClassPixels.of(Example(str(i), image, each), fused[i], count) for i, each in enumerate(labels)]
    calibration = Calibration(**fit_classes(pixels, CalibrationTargets(**targets)))
    later = fuse([Sample(logits=later_logits)], (30, 40), calibration)
    return Prediction(**vars(later) | {"calibration": calibration})


@pytest.mark.parametrize("count", [10**6, 600], ids=["all pixels", "a sample"])
def test_the_risk_holds_for_each_predicted_class_although_one_threshold_would_trust_everything(count):
    logits, labels = frames(200, seed=1)
    prediction = calibrated(*frames(40, seed=0), logits, count)
    wrong = prediction.labels != labels
    assert wrong.float().mean() < 0.1 < 0.4 < wrong[prediction.labels == POLE].float().mean()
    for index in range(4):
        own = prediction.labels == index
        assert wrong[own & prediction.labels_trusted].float().mean() <= 0.1
        assert prediction.labels_trusted[own].float().mean() > (0.2 if index == POLE else 0.99)
    assert prediction.calibration.class_trust.kept == pytest.approx(
        prediction.labels_trusted.float().mean().item(), abs=0.01
    )


@pytest.mark.parametrize("places", [3, 40])
def test_doubtful_labels_are_not_trusted_on_the_strength_of_a_few_easy_places(places):
    logits, labels = torch.zeros(40, 4, 30, 40), torch.zeros(40, 30, 40, dtype=torch.long)
    logits[:, 0] = 6
    logits[:places, POLE, :, :20], labels[:places, :, :20] = 12, POLE
    logits[:, :, 0, 39] = torch.tensor([0, 0, 0, 0.5])  # in every frame, one doubtful pole that is none
    prediction = calibrated(logits, labels, logits)
    assert prediction.labels_trusted[labels == POLE].all()
    assert prediction.labels_trusted[:, 0, 39].any() == (places == 40)


def test_a_class_without_evidence_is_not_trusted():
    logits, labels = frames(40, seed=0)
    logits[2:, POLE] = -9
    prediction = calibrated(logits, labels, frames(5, seed=1)[0])
    assert not prediction.labels_trusted[prediction.labels == POLE].any()


@pytest.mark.parametrize("per_class", [False, True])
def test_the_sets_cover_each_true_class_on_request(per_class):
    logits, labels = frames(100, seed=1)
    prediction = calibrated(*frames(40, seed=0), logits, per_class=per_class)
    covered = prediction.class_sets.gather(1, labels[:, None])[:, 0].float()
    assert covered.mean() >= 0.9
    assert all(covered[labels == index].mean() >= 0.9 for index in range(4)) == per_class
    assert prediction.set_size.float().mean() < 2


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
