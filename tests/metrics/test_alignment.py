"""Scoring depth that is only known up to a scale, or a scale and a shift."""

import numpy as np
import pytest
import torch
from metrics import brute_force
from metrics.made_up import DEPTH_RANGE, only, predictions, scorer, scores
from pytest import approx

from segdepth import Prediction, SegdepthError

BATCH = only(predictions(images=3, size=(9, 14)), "depth", "depth_var", "true_depth")
TRUTH, VALID = BATCH["true_depth"], brute_force.depth(BATCH, DEPTH_RANGE)[1]
KNOWN = np.where(VALID, TRUTH, 1000.0)  # what is predicted without a truth must not move the fit
FACTORS = np.array([0.01, 3, 900])[:, None, None]


@pytest.mark.parametrize(
    ("align", "depth"),
    [
        ("scale", FACTORS * KNOWN),
        ("affine", FACTORS * (KNOWN - 4)),
        ("inverse-affine", FACTORS * (1 / KNOWN + 0.2)),
        ("inverse-affine", FACTORS / (1 / KNOWN + 0.2)),
    ],
)
def test_each_image_is_fitted_by_itself(align, depth):
    found = scores({"depth": depth, "true_depth": TRUTH}, align=align)["depth"]
    assert (found["aligned"], found["delta1"], found["rmse"]) == (align, 1, approx(0, abs=1e-3))


@pytest.mark.parametrize("align", ["scale", "affine"])
def test_the_fit_is_least_squares_and_the_variance_follows_it(align):
    fitted = {key: values.astype(np.float64) for key, values in BATCH.items()}
    for depth, variance, truth, valid in zip(fitted["depth"], fitted["depth_var"], TRUTH, VALID, strict=True):
        design = np.stack([depth[valid], np.full(valid.sum(), float(align == "affine"))], 1)
        scale, shift = np.linalg.lstsq(design, truth[valid])[0]
        depth[:], variance[:] = scale * depth + shift, scale**2 * variance
    found, expected = scores(BATCH, align=align)["depth"], scores(fitted)["depth"]
    assert only(found, "rmse", "nll", "auroc") == approx(only(expected, "rmse", "nll", "auroc"), rel=1e-4)
    assert "aligned" not in expected


def test_the_variance_of_inverse_depth_becomes_square_metres():
    random = np.random.default_rng(0)
    truth = random.uniform(2, 5, (2, 20, 30))
    depth = truth * (1 + 1e-3 * random.normal(size=truth.shape))
    expected = scores({"depth": depth, "depth_var": (1e-3 * depth) ** 2, "true_depth": truth})["depth"]["nll"]
    for given in (5 / depth, 5 * depth):
        found = scores({"depth": given, "depth_var": (1e-3 * given) ** 2, "true_depth": truth}, align="inverse-affine")
        assert found["depth"]["nll"] == approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "align", "suitable"),
    [("relative", None, "scale"), ("inverse", None, "inverse-affine"), ("inverse", "affine", "inverse-affine")],
)
def test_depth_that_is_not_metric_needs_the_right_alignment(kind, align, suitable):
    batch = {"prediction": Prediction(depth=torch.from_numpy(KNOWN), depth_kind=kind), "true_depth": TRUTH}
    with pytest.raises(SegdepthError, match=f'align="{suitable}"'):
        scores(batch, align=align)
    assert scores(batch, align=suitable)["depth"]["pixels"] == VALID.sum()


def test_a_logger_learns_of_the_alignment():
    for align, flag in (("scale", 1), (None, None)):
        counting = scorer(align=align, scores="rmse")
        counting.update(**BATCH)
        assert counting.flat().get("depth/aligned") == flag


def test_a_scale_does_not_hide_inverse_depth():
    with pytest.raises(SegdepthError, match='align="inverse-affine"'):
        scores({"depth": 1 / KNOWN, "true_depth": TRUTH}, align="scale")


def test_silog_per_image_ignores_each_images_scale_and_the_ratio_states_it():
    factors = np.array([1.2, 1.6, 2])[:, None, None]
    found = scores({"depth": factors * BATCH["depth"], "true_depth": TRUTH})["depth"]
    gaps = [
        np.log(depth[valid] / truth[valid])
        for depth, truth, valid in zip(factors * BATCH["depth"], TRUTH, VALID, strict=True)
    ]
    assert found["silog_per_image"] == approx(100 * np.mean([gap.std() for gap in gaps]))
    assert found["scale_ratio"] == approx(np.exp(np.concatenate(gaps).mean()))
