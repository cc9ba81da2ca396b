"""What must not change the scores."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from metrics.made_up import assert_same, leaves, only, part, predictions, scorer, scores

from segdepth.metrics.order import select
from segdepth.metrics.ranking import FineHistogram
from segdepth.metrics.settings import SCORES

BATCH = predictions(images=5, size=(9, 14))
NAMED = BATCH | {"ids": np.array(["a", "b", "c", "d", "e"])}


@pytest.fixture(scope="module")
def expected():
    return scores(NAMED)


@settings(max_examples=8, phases=[Phase.generate])
@given(st.permutations(range(5)), st.lists(st.integers(0, 5), max_size=3), st.booleans(), st.booleans())
def test_order_batch_size_and_merging_change_nothing(order, cuts, merging, named):
    batch, whole = NAMED if named else BATCH, scorer()
    for indices in np.split(np.array(order), sorted(cuts)):
        counting = scorer() if merging else whole
        counting.update(**part(batch, indices))
        if merging:
            whole.merge(counting)
    assert_same(whole.compute(), scores(batch))


@given(st.lists(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=4), min_size=1, max_size=4))
def test_a_histogram_depends_on_its_values_alone_and_keeps_their_order(groups):
    whole, stepwise, merged = FineHistogram(), FineHistogram(), FineHistogram()
    everything = torch.tensor([value for group in groups for value in group])

    def add(histogram, values):
        masks = torch.ones_like(values, dtype=torch.bool), values > everything.median()
        histogram.add(*(select(values[None], mask[None]) for mask in masks))

    add(whole, everything)
    for values in map(torch.tensor, groups):
        alone = FineHistogram()
        for histogram in (alone, stepwise):
            add(histogram, values)
        merged.merge(alone.span, *alone.filled())
    keys, counts = whole.filled()
    for other in (stepwise, merged):
        assert [each.tolist() for each in other.filled()] == [keys.tolist(), counts.tolist()]
    assert counts.sum() == len(everything)
    assert not counts[: counts[:, 0].nonzero().max(), 1].any()


def test_an_id_counts_once_for_each_task(expected):
    counting = scorer()
    for indices in ([0, 1, 1], [2, 0, 3, 4], [4]):
        counting.update(**part(NAMED, indices))
    assert_same(counting.compute(), expected)

    apart = scorer()
    apart.update(**only(NAMED, "probs", "labels", "ids"))
    apart.update(**only(NAMED, "depth", "depth_var", "true_depth", "ids"))
    assert_same(apart.compute(), expected | {"joint": None})


def test_numbers_name_images_however_they_are_held():
    counting = scorer(scores=["rmse"])
    for ids in (torch.arange(5), np.arange(5), range(5), list(torch.arange(5)), list("01234")):
        counting.update(**BATCH, ids=ids)
    assert counting.compute()["images"] == 5


def test_computing_copying_and_resetting_leave_no_trace(expected):
    counting = scorer()
    counting.update(**predictions(seed=9, images=1))
    counting.reset()
    with torch.inference_mode():
        counting.update(**part(NAMED, slice(2)))
    counting.compute()
    counting = copy.deepcopy(counting)
    counting.update(**part(NAMED, slice(2, 5)))
    assert_same(counting.compute(), expected)


def test_one_pass_counts_both_protocols(expected):
    counting = scorer()
    counting.update(**NAMED)
    paper = counting.compute("paper")
    assert_same(paper, scores(NAMED, protocol="paper"))
    changed = {name for name, value in paper["depth"].items() if value != expected["depth"][name]}
    assert changed == {"thresholds", "patches", "percentiles", "intervals"}


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        read_only,
        np.asfortranarray,
        lambda array: array[..., ::-1].copy()[..., ::-1],
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: torch.tensor(array, requires_grad=array.dtype.kind == "f"),
        lambda array: array.astype(np.uint8) if array.dtype.kind == "i" else array,
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_layout_of_the_input_changes_nothing_and_it_is_left_alone(expected, convert):
    converted = {key: convert(values.copy()) for key, values in BATCH.items()}
    assert_same(scores(converted | only(NAMED, "ids")), expected, 1e-7)
    assert all(values.tolist() == BATCH[key].tolist() for key, values in converted.items())


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_accelerator_gives_the_scores_of_the_cpu(expected, device):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"there is no {device} device")
    on_device = {key: torch.from_numpy(values).to(device) for key, values in BATCH.items()}
    assert_same(scores(NAMED | on_device), expected, 1e-5)


def test_counting_follows_the_device_of_its_input(expected):
    counting = scorer()
    with torch.device("meta"):  # a tensor made without a device would now hold no values
        counting.update(**NAMED)
    assert_same(counting.compute(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_scored_in_full(dtype):
    halves = {key: torch.from_numpy(BATCH[key]).to(dtype) for key in ("probs", "depth", "depth_var")}
    widened = {key: values.float() for key, values in halves.items()}
    with torch.autocast("cpu", torch.bfloat16):
        found = scores(BATCH | halves)
    assert_same(found, scores(BATCH | widened, check=False))


@pytest.mark.parametrize("name", [f"{task}.{name}" for task in ("segmentation", "depth") for name in SCORES[task][:-1]])
def test_a_score_is_the_same_alone(expected, name):
    task, _, score = name.partition(".")
    found = scores(NAMED, scores=[name])
    assert [key for key in ("segmentation", "depth", "joint") if found[key]] == [task]
    assert set(found[task]) & set(SCORES[task]) == {score}
    assert leaves(found[task]).items() <= leaves(expected[task]).items()


def test_the_joint_scores_and_an_interval_are_the_same_alone(expected):
    assert scores(NAMED, scores=["joint"])["joint"] == expected["joint"]
    found = scores(NAMED, scores=["auroc", "intervals"])["depth"]["intervals"]
    assert found == only(expected["depth"]["intervals"], "auroc")


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


def test_the_work_for_other_scores_is_skipped():
    costly = {"neg_", "log_", "scatter_add_", "searchsorted", "trapezoid"}  # of entropy, NLL, ACE, thresholds and AUSE
    with Operations() as every:
        scorer().update(**BATCH)
    with Operations() as few:
        scorer(scores=["miou", "ece", "rmse"]).update(**BATCH)
    assert costly <= every.names
    assert not costly & few.names
