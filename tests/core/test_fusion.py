import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy

from segdepth import SegdepthError
from segdepth.core.calibration import Calibration
from segdepth.core.fusion import ClassAccumulator, fuse, fuse_growing
from segdepth.core.sample import Sample
from segdepth.core.transforms import upsample

MAPS = ("labels", "probs", "entropy", "entropy_epistemic", "depth", "depth_var", "depth_var_epistemic")


def draws(count, seed=0, classes=4):
    chance = torch.Generator().manual_seed(seed)
    raw = 3 * torch.randn(count, 2, classes + 2, 5, 7, generator=chance)
    return [Sample(logits=r[:, 2:], depth=r[:, 0], depth_var=r[:, 1], activation="relu") for r in raw]


def enlarged(maps, size):
    return F.interpolate(maps.double(), size, mode="bilinear", align_corners=False).numpy()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_upsamples_then_activates_then_averages(count):
    samples, size = draws(count), (19, 30)
    probs = np.stack([softmax(enlarged(s.logits, size), axis=1) for s in samples])
    means = np.stack([np.maximum(enlarged(s.depth[:, None], size)[:, 0], 0) for s in samples])
    variances = np.stack([np.logaddexp(0, enlarged(s.depth_var[:, None], size)[:, 0]) for s in samples])
    expected = {
        "probs": probs.mean(0),
        "labels": probs.mean(0).argmax(1),
        "entropy": entropy(probs.mean(0), axis=1),
        "entropy_aleatoric": entropy(probs, axis=2).mean(0),
        "entropy_epistemic": entropy(probs.mean(0), axis=1) - entropy(probs, axis=2).mean(0),
        "depth": means.mean(0),
        "depth_var": variances.mean(0) + means.var(0),
        "depth_var_aleatoric": variances.mean(0),
        "depth_var_epistemic": means.var(0),
    }
    fused = fuse(samples, size)
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(fused, name), values, atol=2e-5, err_msg=name)


def test_members_a_millimetre_apart_at_80_metres_keep_their_variance():
    fused = fuse([Sample(depth=torch.full((1, 2, 2), 80 + step)) for step in (-0.001, 0.001) * 5], (2, 2))
    assert fused.depth_var_epistemic.mean().item() == pytest.approx(1e-6, rel=0.02)


def test_a_logarithmic_head_gives_metres_and_square_metres():
    sample = Sample(depth=torch.tensor([[[4.0]]]).log(), depth_var=torch.tensor([[[0.01]]]).log(), activation="exp")
    fused = fuse([sample], (1, 1))
    assert (fused.depth.item(), fused.depth_var.item()) == pytest.approx((4, 0.16))


def test_a_temperature_acts_on_the_mean_and_keeps_the_labels():
    plain, tempered = (fuse(draws(3), (9, 9), fitted) for fitted in (None, Calibration(temperature=2)))
    expected = softmax(plain.probs.double().log().numpy() / 2, axis=1)
    np.testing.assert_allclose(tempered.probs, expected, atol=1e-6)
    np.testing.assert_allclose(tempered.entropy, entropy(expected, axis=1), atol=1e-5)
    assert torch.equal(tempered.labels, plain.labels)
    torch.testing.assert_close(tempered.entropy_epistemic / tempered.entropy, plain.entropy_epistemic / plain.entropy)


def test_a_variance_scale_acts_on_both_parts():
    plain, scaled = (fuse(draws(3), (9, 9), fitted) for fitted in (None, Calibration(variance_scale=3)))
    torch.testing.assert_close(scaled.depth_var, 3 * plain.depth_var)
    torch.testing.assert_close(scaled.depth_var_epistemic, 3 * plain.depth_var_epistemic)
    assert torch.equal(scaled.depth, plain.depth)


def test_a_large_map_is_fused_in_chunks_to_the_same_result():
    calibration = Calibration(temperature=1.5, variance_scale=2)
    whole, chunked = (fuse(draws(3), (37, 41), calibration, limit) for limit in (10**6, 3000))
    assert len(list(chunked.prob_chunks())) > 1
    for name in MAPS:
        torch.testing.assert_close(getattr(chunked, name), getattr(whole, name), atol=2e-5, rtol=1e-5)


def test_probabilities_beyond_the_limit_are_refused_only_when_asked_for():
    fused = fuse([Sample(logits=torch.empty(1, 4096, 5, 7, device="meta"))], (600, 600))[0]
    assert fused.labels.shape == (600, 600)
    with pytest.raises(SegdepthError, match="4096 classes × 600×600"):
        _ = fused.probs


def test_a_prediction_can_be_pickled():
    fused = fuse(draws(2), (6, 6))[1]
    copy = pickle.loads(pickle.dumps(fused))
    assert all(torch.equal(getattr(copy, name), getattr(fused, name)) for name in MAPS)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 60), st.integers(1, 60), st.data())
def test_a_chunk_equals_those_rows_of_the_whole(height, width, tall, wide, data):
    start = data.draw(st.integers(0, tall - 1))
    rows = slice(start, data.draw(st.integers(start + 1, tall)))
    maps = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    for given_maps in (maps, maps.to(memory_format=torch.channels_last), maps.double()):  # the last as on a GPU
        chunk = upsample(given_maps, (tall, wide), rows)
        np.testing.assert_allclose(chunk, enlarged(maps, (tall, wide))[..., rows, :], atol=2e-5)


def test_one_pass_gives_the_fusion_of_each_number_of_samples():
    samples = draws(5)
    for count, grown in zip((1, 2, 5), list(fuse_growing(iter(samples), (9, 13), {1, 2, 5})), strict=True):
        expected = fuse(samples[:count], (9, 13))
        assert all(torch.equal(getattr(grown, name), getattr(expected, name)) for name in MAPS)


@pytest.mark.parametrize("spread", [1, 10, 1000])
@pytest.mark.parametrize("size", [(19, 30), (70, 4000)], ids=["one chunk", "several chunks"])
def test_neighbours_that_disagree_by_any_amount_are_fused_exactly(spread, size):
    samples = [Sample(logits=spread * sample.logits) for sample in draws(2)]
    probs = np.stack([softmax(enlarged(sample.logits, size), axis=1) for sample in samples])
    fused, tolerance = fuse(samples, size), max(2e-5, 1e-6 * spread)
    np.testing.assert_allclose(fused.probs, probs.mean(0), atol=tolerance)
    np.testing.assert_allclose(fused.entropy_aleatoric, entropy(probs, axis=2).mean(0), atol=tolerance)


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo().min])
@pytest.mark.parametrize("size", [(5, 7), (20, 28)])
def test_a_class_that_is_masked_out_counts_as_absent(masked, size):
    [sample] = draws(1)
    logits = torch.cat([sample.logits, torch.full_like(sample.logits[:, :1], masked)], 1)
    found, expected = fuse([Sample(logits=logits)], size), fuse([sample], size)
    torch.testing.assert_close((found.probs[:, :-1], found.entropy), (expected.probs, expected.entropy))


@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("size", [(19, 30), (5, 30), (5, 7), (2, 3)])
def test_the_cpu_path_agrees_with_the_definition(size, count, temperature):
    samples, definition = draws(count), ClassAccumulator(size)
    samples[0].logits[:, 1] = -torch.inf
    for sample in samples:
        definition.add(sample)
    fused = fuse(samples, size, Calibration(temperature=temperature))
    found = fused.probs, fused.labels, fused.entropy, fused.entropy_epistemic
    torch.testing.assert_close(found, definition.finish(temperature), atol=2e-5, rtol=1e-4)


def test_a_sample_without_a_variance_is_activated_too():
    assert fuse([Sample(depth=torch.tensor([[[4.0]]]).log(), activation="exp")], (1, 1)).depth.item() == pytest.approx(
        4
    )
