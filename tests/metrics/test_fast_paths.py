"""Each shortcut against the plain way to the same answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from metrics import brute_force
from metrics.made_up import DEPTH_RANGE, assert_same, only, predictions, scores
from pytest import approx
from scipy.stats import median_abs_deviation

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.metrics import pixels
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.order import Buckets, select
from segdepth.metrics.settings import Scoring

ODD = [0.0, -0.0, 1e-45, -1e-45, 1e-300, 3e38, 1e300, np.inf, -np.inf, -2.5]


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cuts", [[], [0.0], [-3, -1, 0.5, 0.5, 0.5001, 2, np.inf], np.geomspace(1e-3, 80, 50)])
def test_buckets_are_those_of_a_binary_search(cuts, dtype, right):
    cuts = torch.tensor(cuts, dtype=dtype)
    near = [cuts, cuts.nextafter(cuts + 1), cuts.nextafter(cuts - 1), cuts * 1.001]
    spread = torch.randn(5000, dtype=dtype, generator=torch.manual_seed(0)) ** 5
    values = torch.cat([*near, spread, torch.tensor(ODD, dtype=torch.float64).to(dtype)])
    expected = np.searchsorted(cuts.numpy(), values.numpy(), "right" if right else "left")
    assert Buckets(cuts, right)(values).tolist() == expected.tolist()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    after = torch.get_num_threads()
    with ThreadPoolExecutor(1) as pool:
        of_a_new_thread = pool.submit(torch.get_num_threads).result()
    torch.set_num_threads(before)
    assert (after, of_a_new_thread) == (3, 3)


@pytest.fixture(scope="module")
def large():
    """An image that is counted in several chunks, and on two threads if there are any."""
    return predictions(images=1, size=(1001, 1050), classes=2)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_a_sort_that_threads_share_is_a_sort(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    values = torch.randn(400_001, generator=torch.manual_seed(0)).round(decimals=2)
    chosen = torch.arange(400_001) % 7 > 0
    first, second = (select(values[None], mask[None]).sort() for mask in (chosen, ~chosen))
    assert np.array_equal(first.values[0], np.sort(values[chosen]))
    assert np.array_equal(first.merged(second).values[0], np.sort(values))


@pytest.mark.parametrize("count", [1, 2, 3, 10, 99, 1000])
@pytest.mark.parametrize("shape", [np.exp, np.round, lambda x: -np.exp(3 * x), np.sign])
def test_the_search_for_the_median_deviation_finds_it(count, shape):
    values = shape(np.random.default_rng(count).normal(size=count)).astype(np.float32)
    counting = MetricCollection(Domain(""), Scoring(scores=("thresholds",)))
    arrays = {"depth": torch.ones(1, count), "depth_uncertainty": torch.from_numpy(values[None])}
    counting.add("image", Prediction(**arrays), None, torch.ones(1, count))
    robust1 = counting.compute().rows["depth"]["cuts"][0, 2]
    assert robust1 == approx(np.median(values) + median_abs_deviation(values) / 0.6745, rel=1e-5, abs=1e-6)


def test_the_seams_between_chunks_change_nothing(large):
    found = scores(large, classes=2)
    assert_same(scores({key: values.swapaxes(-1, -2) for key, values in large.items()}, classes=2), found, 1e-7)
    for task, score, (_, valid, wrong) in (
        ("segmentation", "pixel_accuracy", brute_force.classes(large)),
        ("depth", "delta1", brute_force.depth(large, DEPTH_RANGE)),
    ):
        assert found[task][score] == approx(1 - wrong[valid].mean())


@pytest.mark.parametrize("size", [(1, 1), (3, 9), (10, 5)])
def test_incomplete_patches_count_with_the_pixels_that_they_have(size):
    batch = only(predictions(images=30, size=size), "depth", "depth_var", "true_depth")
    batch["depth"] *= 1.2  # about half the patches are then inaccurate
    batch["true_depth"][:, 0, 0] = 7  # the grid starts in the corner
    for protocol in ("masked", "paper"):
        found = scores(batch, protocol=protocol, scores=["patches"])["depth"]["patches"]["thresholds"]["robust1"]
        expected = brute_force.patch_scores(*brute_force.depth(batch, DEPTH_RANGE), brute_force.robust(1), protocol)
        assert found == approx(expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [0, 5, 1000, 1025])
def test_sums_in_copies_of_a_table_are_the_plain_sums(monkeypatch, threads, count):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    random = np.random.default_rng(0)
    cells, amounts = random.integers(6, size=count, dtype=np.int32), random.random(count)
    table = torch.ones(1, 2, 3, dtype=torch.float64)
    pixels.sum_at(table, torch.from_numpy(cells[None]), torch.from_numpy(amounts[None]))
    assert table.flatten().tolist() == approx(1 + np.bincount(cells, amounts, 6), rel=1e-12)


@pytest.mark.parametrize("count", [3, 1000])  # fewer and more pixels than cells
def test_counts_by_class_are_the_plain_counts(count):
    random = np.random.default_rng(0)
    cells, weights = (random.integers(high, size=(1, rows, count), dtype=np.int32) for high, rows in ((8, 3), (2, 1)))
    table = torch.ones(3, 8, dtype=torch.int64)
    pixels.count_by_class(table, torch.tensor(cells), torch.tensor(weights[0]))
    assert table.tolist() == [(1 + np.bincount(row, weights[0, 0], 8)).tolist() for row in cells[0]]


def test_a_second_thread_takes_one_job_at_a_time_on_its_share_of_the_threads(three_threads):
    release, here = threading.Event(), threading.get_ident()
    with pixels.second_thread() as other, ThreadPoolExecutor(1) as users:
        first = other.submit(lambda: (release.wait(30), threading.get_ident() != here, torch.get_num_threads()))
        assert other.submit(threading.get_ident)() == here
        assert (torch.get_num_threads(), users.submit(torch.get_num_threads).result()) == (2, 3)
        release.set()
        assert first() == (True, True, 1)
        assert other.submit(threading.get_ident)() != here


def test_an_accelerator_is_used_from_one_thread_only(three_threads):
    assert pixels.is_worth_a_thread(torch.ones(2**20), torch.ones(2**20))
    assert not pixels.is_worth_a_thread(torch.ones(2**20), torch.ones(2**20, device="meta"))


def test_tasks_counted_side_by_side_give_the_same_scores(three_threads, large):
    found = scores(large, classes=2)
    torch.set_num_threads(1)
    expected = scores(large, classes=2)
    torch.set_num_threads(3)
    assert_same(found, expected)


@pytest.mark.parametrize("key", ["probs", "depth_var"])
def test_an_error_in_either_task_arrives_and_leaves_the_threads_as_they_were(three_threads, large, key):
    with pytest.raises(SegdepthError, match="uncertainty is NaN"):
        scores(large | {key: large[key] * np.nan}, classes=2, scores=["ace", "auroc"], check=False)
