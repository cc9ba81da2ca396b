"""The thresholds against brute force, and their promises in simulation."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

from segdepth.calibration.conformal import MiscoverageCurve, frame_threshold, frames_needed
from segdepth.calibration.ood import fit_detector
from segdepth.calibration.selective import RiskCurve, highest_threshold
from segdepth.core.calibration import Calibration, ConformalThreshold
from segdepth.core.prediction import Prediction


def images(rng, count):
    """Scores that hang together within an image. The small images are the hard ones, so pooling would mislead."""
    hardness = rng.lognormal(0, 0.8, count)
    return [(each * rng.exponential(1, 8 if each > 1.5 else 60)).astype(np.float32) for each in hardness]


def fitted(scores, level):
    return MiscoverageCurve(map(torch.from_numpy, scores)).threshold(level)


def brute_force(scores, level):
    for candidate in np.sort(np.concatenate(scores)):
        missed = sum(Fraction(int((each > candidate).sum()), len(each)) for each in scores)
        if (missed + 1) / (len(scores) + 1) <= 1 - Fraction(str(level)):
            return candidate
    return None


@pytest.mark.parametrize(("count", "level"), [(9, 0.9), (25, 0.9), (19, 0.95), (12, 0.5)])
def test_the_threshold_is_the_exact_one_rounded_up(count, level):
    scores = images(np.random.default_rng(count), count)
    exact = brute_force(scores, level)
    assert exact <= fitted([*scores, np.empty(0, np.float32)], level) <= 1.005 * exact


@pytest.mark.parametrize(("level", "needed"), [(0.9, 9), (0.95, 19), (0.99, 99), (0.7, 3)])
def test_one_frame_fewer_than_needed_promises_nothing(level, needed):
    scores = images(np.random.default_rng(0), needed)
    assert frames_needed(1 - level) == needed
    assert fitted(scores, level) is not None
    assert fitted(scores[1:], level) is None


def test_a_further_image_is_covered_on_average():
    rng, ours, pooled = np.random.default_rng(0), [], []
    for _ in range(150):
        scores, later = images(rng, 15), images(rng, 20)
        for found, threshold in ((ours, fitted(scores, 0.8)), (pooled, np.quantile(np.concatenate(scores), 0.8))):
            found.append(np.mean([(each <= threshold).mean() for each in later]))
    assert 0.8 <= np.mean(ours) <= 0.8 + 2 / 16
    assert np.mean(pooled) < 0.75


def test_an_interval_stays_positive_and_finite():
    calibration = Calibration(depth_interval=ConformalThreshold(level=0.9, frames=9, reach=2))
    depth, variance = torch.tensor([[0.0, 2, 2]]), torch.tensor([[100.0, 1, 0]])
    prediction = Prediction(depth=depth, depth_var=variance, calibration=calibration)
    assert 0 < prediction.depth_low[0, 0] < 1e-6 < 1e6 < prediction.depth_high[0, 0] < torch.inf
    assert prediction.depth_low[0, 1:].tolist() == pytest.approx([2 / np.e, 2])
    assert prediction.depth_high[0, 1:].tolist() == pytest.approx([2 * np.e, 2])


def judged(rng, count):
    """Uncertainties from 0 to 1, and errors that follow them more in some images than in others."""
    uncertainty = rng.random((count, 400)).astype(np.float32)
    return uncertainty, rng.random(uncertainty.shape) < 0.6 * uncertainty * rng.uniform(0.2, 1.8, (count, 1))


def threshold_and_share(uncertainty, wrong, risk):
    curve = RiskCurve((*image, 1) for image in zip(torch.from_numpy(uncertainty), torch.from_numpy(wrong), strict=True))
    threshold = highest_threshold([curve], risk)
    return threshold, curve.kept(threshold) / curve.pixels


def test_the_risk_keeps_a_margin_of_one_standard_error_over_images():
    rng = np.random.default_rng(0)
    uncertainty, wrong = judged(rng, 60)
    threshold, share = threshold_and_share(uncertainty, wrong, 0.1)
    kept, errors = (uncertainty <= threshold).sum(1), ((uncertainty <= threshold) & wrong).sum(1)
    draws = rng.integers(60, size=(4000, 60))
    spread = np.std(errors[draws].sum(1) / kept[draws].sum(1))
    assert share == kept.sum() / uncertainty.size
    assert spread > 0.005
    assert 0.1 - errors.sum() / kept.sum() == pytest.approx(spread, rel=0.15)


def test_a_risk_out_of_reach_keeps_nothing_and_an_easy_one_stops_at_what_was_seen():
    uncertainty, wrong = judged(np.random.default_rng(1), 20)
    assert threshold_and_share(uncertainty, ~wrong, 0.1) == (None, 0)
    assert threshold_and_share(uncertainty, wrong, 0.9) == (pytest.approx(1, abs=0.005), 1)


@pytest.mark.parametrize(("frames", "rate", "expected"), [(19, 0.05, 1 / 20), (80, 0.05, 4 / 81), (9, 0.25, 2 / 10)])
def test_false_alarms_when_each_frame_in_turn_is_the_further_one(frames, rate, expected):
    scores = torch.rand(frames + 1, generator=torch.Generator().manual_seed(0))
    flags = [score > frame_threshold(scores[scores != score], rate) for score in scores]
    assert np.mean(flags) == pytest.approx(expected)


def test_unfamiliarity_is_the_mahalanobis_distance():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 6)) @ rng.normal(size=(6, 6)) * np.geomspace(0.01, 100, 6) + 3
    covariance = np.cov(points[:30].T, bias=True) + 0.01 * np.diag(points[:30].var(0, ddof=1))
    expected = [mahalanobis(each, points[:30].mean(0), np.linalg.inv(covariance)) / 6**0.5 for each in points[30:]]
    reference = fit_detector(torch.from_numpy(points[:30]))
    np.testing.assert_allclose(reference.unfamiliarity(torch.from_numpy(points[30:]).float()), expected, rtol=1e-3)
    assert fit_detector(torch.ones(5, 3)).unfamiliarity(torch.eye(3)).isfinite().all()
