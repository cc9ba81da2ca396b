import numpy as np
import pytest
import torch
from scipy import stats

from segdepth.core.domain import Domain
from segdepth.core.prediction import Prediction
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.settings import Scoring
from segdepth.report.study.results import BootstrapScore, bootstrap_scores


def test_several_runs_without_noise_in_the_images_give_students_interval():
    values = [0.50, 0.53, 0.51, 0.56]
    score = BootstrapScore({seed: np.full(1001, value) for seed, value in enumerate(values)})
    assert score.value == pytest.approx(np.mean(values))
    assert score.interval == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=1e-3)


def test_a_difference_is_paired_and_takes_the_seeds_that_both_have():
    noise = np.random.default_rng(0).normal(size=1001)
    first, second = BootstrapScore({0: noise + 0.01, 1: noise + 9}), BootstrapScore({0: noise, 2: noise})
    assert second.side(second.value) == 0
    assert (first - second).interval == pytest.approx([0.01, 0.01])
    assert ((first - second).side(), (second - first).side()) == (1, -1)
    assert not first - BootstrapScore() and (first - BootstrapScore()).cell is None


def test_on_other_frames_equal_draws_do_not_cancel():
    score = BootstrapScore({0: np.append(0, np.random.default_rng(0).normal(size=1000))})
    assert (score - score.unpaired()).value == 0
    assert (score - score.unpaired()).interval == pytest.approx(stats.norm(scale=2**0.5).interval(0.95), abs=0.25)


def test_a_rule_is_set_against_the_percentile_that_keeps_as_many_pixels():
    generator, metrics = (
        torch.Generator().manual_seed(0),
        MetricCollection(Domain("", depth_range=(0.1, 10)), Scoring()),
    )
    variances, wrong = [], []
    for image in range(6):
        variance = torch.rand(40, 50, generator=generator) ** (1 + image) + 0.01
        depth = 2 + variance.sqrt() * torch.randn(40, 50, generator=generator).clamp(-1.9, 1.9)
        metrics.add(
            str(image),
            Prediction(depth=depth, depth_var=variance),
            None,
            torch.full((40, 50), 2.0),
        )
        variances.append(variance.flatten().numpy())
        wrong.append((torch.maximum(depth / 2, 2 / depth) >= 1.25).flatten().numpy())
    variances, wrong = np.stack(variances), np.stack(wrong)
    kept = (variances <= variances.mean(1, keepdims=True)).mean()
    uncertain = variances > np.quantile(variances, kept, axis=1, keepdims=True)

    scores = bootstrap_scores(metrics.compute(), "depth", "masked")
    assert scores["thresholds/mean/at_equal_share"][0] == pytest.approx(uncertain[wrong].mean(), abs=3e-3)
    assert abs(scores["thresholds/mean/p_uncertain_inaccurate"][0] - uncertain[wrong].mean()) > 6e-3
    assert scores["thresholds/median/at_equal_share"] == pytest.approx(
        scores["thresholds/median/p_uncertain_inaccurate"]
    )
