"""The calibration of depth, on simulated frames."""

import pytest
import torch

from segdepth.calibration.depth import DepthPixels, fit_depth
from segdepth.core.calibration import Calibration, CalibrationTargets
from segdepth.core.example import Example
from segdepth.core.fusion import fuse
from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample

SIZE = (20, 30)


def frames(seed, bias=1.0, noise=1.0, count=40):
    """A sample whose variance ranks its errors but is four times too small, and the true depth."""
    generator = torch.Generator().manual_seed(seed)
    depth = 1 + 4 * torch.rand(count, *SIZE, generator=generator)
    deviation = 0.02 + 0.1 * torch.rand(depth.shape, generator=generator)
    truth = bias * depth * (2 * noise * deviation * torch.randn(depth.shape, generator=generator)).exp()
    return Sample(depth=depth, depth_var=(deviation * depth).square()), truth


def pixels(samples, truth):
    fused, image = fuse(samples, SIZE), torch.zeros(*SIZE, 3, dtype=torch.uint8)
    return [DepthPixels.of(Example(str(i), image, depth=each), fused[i], (0, 99), 400) for i, each in enumerate(truth)]


def reached(fitted, samples, truth):
    calibration = Calibration(**dict(fitted))
    prediction = Prediction(**vars(fuse(samples, SIZE, calibration)) | {"calibration": calibration})
    covered = (prediction.depth_low <= truth) & (truth <= prediction.depth_high)
    wrong = (prediction.depth / truth).log().abs() >= 0.2231
    return covered.float().mean().item(), wrong[prediction.depth_trusted].float().mean().item()


@pytest.mark.parametrize("bias", [1, 0.6, 1.5])
def test_a_bias_of_scale_is_removed_and_the_targets_hold_on_later_frames(bias):
    sample, truth = frames(0, bias)
    fitted = fit_depth([pixels([sample], truth)], CalibrationTargets(), "depths")
    assert fitted.depth_scale == (1 if bias == 1 else pytest.approx(bias, rel=0.01))
    assert (fitted.variance_scale, fitted.variance_floor) == (pytest.approx(4.3, rel=0.05), 0)
    sample, truth = frames(1, bias, count=200)
    coverage, risk = reached(fitted, [sample], truth)
    assert 0.9 <= coverage <= 0.94 and 0.08 < risk <= 0.105


def test_one_calibration_for_several_lenses_holds_through_the_worst():
    lenses = [frames(0), frames(1, noise=1.6)]
    fitted = fit_depth([pixels([sample], truth) for sample, truth in lenses], CalibrationTargets(), "depths")
    sample, truth = frames(2, noise=1.6, count=200)
    coverage, risk = reached(fitted, [sample], truth)
    assert 0.9 <= coverage <= 0.94 and risk <= 0.11


@pytest.mark.parametrize(("noise", "zoom_risk", "risk"), [(1.1, 0.2, 0.05), (2, 0.2, 0.2), (2, 0, 0.05)])
def test_a_longer_lens_gets_the_zoom_risk_only_if_it_would_keep_few_depths(noise, zoom_risk, risk):
    def fit(noise, own_lens=None):
        sample, truth = frames(0, noise=noise)
        targets = CalibrationTargets(depth_risk=0.05, zoom_risk=zoom_risk)
        return fit_depth([pixels([sample], truth)], targets, "depths", own_lens)

    own = fit(1).depth_trust
    fitted = fit(noise, own)
    assert fitted.depth_trust.risk == risk
    assert fitted.depth_trust.kept > fit(noise).depth_trust.kept or risk == 0.05
    assert fitted.depth_trust.threshold <= own.threshold or risk == 0.05
    sample, truth = frames(1, noise=noise, count=200)
    assert reached(fitted, [sample], truth)[1] <= risk + 0.005


def test_the_first_lens_sets_the_scale_and_the_intervals_still_hold_through_the_others():
    lenses = [frames(0, 0.8), frames(1, 1.5)]
    fitted = fit_depth([pixels([sample], truth) for sample, truth in lenses], CalibrationTargets(), "depths")
    assert fitted.depth_scale == pytest.approx(0.8, rel=0.01)
    sample, truth = frames(2, 1.5, count=200)
    assert reached(fitted, [sample], truth)[0] >= 0.89


def test_a_single_pass_without_a_variance_gets_a_constant_relative_one():
    sample, truth = frames(0)
    fitted = fit_depth([pixels([Sample(depth=sample.depth)], truth)], CalibrationTargets(depth_risk=0.2), "depths")
    assert fitted.variance_floor == pytest.approx((truth / sample.depth).log().square().mean().item(), rel=0.03)
    sample, truth = frames(1, count=200)
    assert 0.9 <= reached(fitted, [Sample(depth=sample.depth)], truth)[0] <= 0.94


def test_samples_without_a_variance_get_one_from_their_disagreement_and_a_floor():
    generator = torch.Generator().manual_seed(0)
    spread = 0.1 * torch.rand(60, *SIZE, generator=generator)
    truth = 2 * ((3 * spread.square() + 0.05**2).sqrt() * torch.randn(spread.shape, generator=generator)).exp()
    samples = [Sample(depth=2 * (1 + sign * spread)) for sign in (-1, 1)]
    fitted = fit_depth([pixels(samples, truth)], CalibrationTargets(), "depths")
    assert (fitted.variance_scale, fitted.variance_floor) == pytest.approx((3, 0.05**2), rel=0.1)
