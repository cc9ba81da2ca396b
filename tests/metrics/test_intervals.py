"""Intervals over images, and the worst images."""

import numpy as np
import pytest
from metrics import brute_force
from metrics.made_up import DEPTH_RANGE, part, predictions, scores
from pytest import approx
from scipy import stats

from segdepth.metrics.rows import Rows, resamples

IMAGES = 24
BATCH = predictions(images=IMAGES, size=(16, 20)) | {"ids": np.array([f"{index:02}" for index in range(IMAGES)])}
BATCH["depth_var"] *= np.geomspace(0.01, 100, IMAGES, dtype=np.float32)[:, None, None]
VARIANCE, VALID, WRONG = brute_force.depth(BATCH, DEPTH_RANGE)


@pytest.fixture(scope="module")
def found():
    return scores(BATCH)


def rmse(images):
    return np.sqrt(np.mean((BATCH["depth"] - BATCH["true_depth"])[images][VALID[images]] ** 2))


def auroc(images):
    ranks, wrong = stats.rankdata(VARIANCE[images][VALID[images]]), WRONG[images][VALID[images]]
    return (ranks[wrong].mean() - (wrong.sum() + 1) / 2) / (~wrong).sum()


@pytest.mark.parametrize("score", [rmse, auroc])
def test_an_interval_matches_scipys_bootstrap_over_images(found, score):
    draws = stats.bootstrap([np.arange(IMAGES)], score, n_resamples=1000, method="percentile", random_state=1)
    low, high = map(float, draws.confidence_interval)
    assert found["depth"]["intervals"][score.__name__] == approx([low, high], abs=0.08 * (high - low))


def test_copies_of_one_image_have_no_spread_and_one_image_has_no_interval():
    copies = scores(part(BATCH, [3, 3, 3]) | {"ids": None})["segmentation"]
    for name in ("miou", "ece", "auroc"):
        assert copies["intervals"][name] == approx([copies[name]] * 2)
    assert set(scores(part(BATCH, [3]))["segmentation"]["intervals"].values()) == {None}


def test_the_worst_images_are_named(found):
    errors = {f"{index:02}": rmse([index]) for index in range(IMAGES)}
    worst = sorted(errors, key=errors.get, reverse=True)[:10]
    assert found["depth"]["worst"] == [{"id": image, "rmse": approx(errors[image])} for image in worst]
    _, valid, wrong = brute_force.classes(BATCH)
    assert int(found["segmentation"]["worst"][0]["id"]) == ((wrong & valid).sum((1, 2)) / valid.sum((1, 2))).argmax()


def test_draws_that_are_made_in_several_steps_are_those_of_one_step():
    pools = list(resamples(Rows([str(index) for index in range(600)], {})))
    draws = np.random.default_rng(0).integers(600, size=(1000, 600))
    assert len(pools) > 1
    expected = [np.bincount(draw, minlength=600) for draw in draws]
    np.testing.assert_array_equal(np.concatenate([pool.weights for pool in pools]), expected)
