"""Each shortcut against the plain way to the same answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from metrics import brute_force
from metrics.made_up import DEPTH_RANGE, assert_same, only, predictions, scores
from pytest import approx

from segdepth.core import devices as bands
from segdepth.core.errors import SegdepthError
from segdepth.metrics import pixels
from segdepth.metrics import pixels as aside
from segdepth.metrics.pixels import Buckets
from segdepth.metrics.thresholds import _deviation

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


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_a_sort_that_threads_share_is_a_sort(monkeypatch, threads):
    monkeypatch.setattr(pixels, "_LEAST_PER_THREAD", 10)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    values = torch.randn(2001, generator=torch.manual_seed(0)).round(decimals=2)
    chosen = torch.arange(2001) % 7 > 0
    first, second = pixels.ordered(values, chosen), pixels.ordered(values, ~chosen)
    assert first.tolist() == sorted(values[chosen].tolist())
    assert pixels.merged(first, second).tolist() == sorted(values.tolist())


@pytest.mark.parametrize("count", [1, 2, 3, 10, 99, 1000])
@pytest.mark.parametrize("shape", [np.exp, np.round, lambda x: -np.exp(3 * x), np.sign])
def test_the_coarse_search_finds_the_deviation_at_any_rank(count, shape):
    values = np.sort(shape(np.random.default_rng(count).normal(size=count))).astype(np.float32)
    centre = np.median(values.astype(np.float64))
    expected = np.sort(np.abs(values - centre))
    for rank in {0, count // 3, (count - 1) // 2, count // 2, count - 1}:
        assert _deviation(torch.from_numpy(values), torch.tensor(centre), rank) == expected[rank]


@pytest.mark.parametrize("values", [50, 700, 5000])
def test_the_size_of_the_bands_changes_nothing(monkeypatch, values):
    batch = predictions(images=2, size=(23, 30))
    expected = scores(batch)
    monkeypatch.setattr(bands, "_CPU_VALUES", values)
    assert_same(scores(batch), expected, 1e-7)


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
    table = torch.ones(2, 3, dtype=torch.float64)
    pixels.sum_at(table, torch.from_numpy(cells), torch.from_numpy(amounts))
    assert table.flatten().tolist() == approx(1 + np.bincount(cells, amounts, 6), rel=1e-12)


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(aside, "_LEAST_PIXELS", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    after = torch.get_num_threads()
    with ThreadPoolExecutor(1) as pool:
        of_a_new_thread = pool.submit(torch.get_num_threads).result()
    torch.set_num_threads(before)
    assert (after, of_a_new_thread) == (3, 3)


def test_a_second_thread_takes_one_job_at_a_time_on_its_share_of_the_threads(three_threads):
    release, here = threading.Event(), threading.get_ident()
    with aside.second_thread() as other, ThreadPoolExecutor(1) as users:
        first = other.offer(lambda: (release.wait(30), threading.get_ident() != here, torch.get_num_threads()))
        assert other.offer(threading.get_ident)() == here
        assert (torch.get_num_threads(), users.submit(torch.get_num_threads).result()) == (2, 3)
        release.set()
        assert first() == (True, True, 1)
        assert other.offer(threading.get_ident)() != here


def test_an_accelerator_is_used_from_one_thread_only(three_threads):
    assert aside.pays(torch.ones(1), torch.ones(1))
    assert not aside.pays(torch.ones(1), torch.ones(1, device="meta"))


def test_tasks_counted_side_by_side_give_the_same_scores(three_threads, monkeypatch):
    found = scores(predictions())
    monkeypatch.setattr(aside, "_LEAST_PIXELS", 2**30)
    assert_same(found, scores(predictions()))


@pytest.mark.parametrize("key", ["probs", "depth_var"])
def test_an_error_in_either_task_arrives_and_leaves_the_threads_as_they_were(three_threads, key):
    batch = predictions(images=1)
    batch[key][:] = np.nan
    with pytest.raises(SegdepthError, match="uncertainty is NaN"):
        scores(batch, check=False)
