import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from segdepth.selection.ranking import SHORTLIST, rank

NONE = torch.empty(0, 16)


def places(sizes, seed=0):
    """Return features in tight clusters of those sizes, and the cluster of each."""
    cluster = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(cluster), 16, generator=torch.Generator().manual_seed(seed))
    return F.normalize(torch.eye(16)[cluster] + 0.02 * noise), cluster


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_each_choice_lowers_the_weighted_distances_most(seed, known):
    generator = torch.Generator().manual_seed(seed)
    features, labelled = F.normalize(torch.randn(12 + known, 16, generator=generator)).split([12, known])
    uncertainty = torch.rand(12, generator=generator)

    def cost(chosen):
        return float((1 - features @ torch.cat([labelled, features[chosen]]).T).amin(1) @ uncertainty)

    order = [choice.index for choice in rank(features, uncertainty, labelled, 20)]
    assert sorted(order) == list(range(12))
    for step in range(12):
        assert cost(order[: step + 1]) <= min(cost([*order[:step], other]) for other in range(12)) + 1e-5


def test_without_uncertainty_each_place_gets_one_frame_the_largest_first():
    features, cluster = places([5, 200, 30, 1])
    choices = rank(features, torch.full((236,), torch.nan), NONE, 4)
    assert [(int(cluster[choice.index]), choice.represents) for choice in choices] == [
        (1, 200),
        (2, 30),
        (0, 5),
        (3, 1),
    ]
    assert choices[0].distance is None
    assert choices[1].distance > 0.8


def test_an_uncertain_place_comes_first_and_a_labelled_one_last():
    features, cluster = places([20, 20, 20])
    choices = rank(features, torch.tensor([9.0, 0.1, 0.5])[cluster], features[:1], 3)
    assert [int(cluster[choice.index]) for choice in choices] == [2, 1, 0]


def test_a_pool_beyond_the_shortlist_still_covers_its_small_places():
    features, cluster = places([5 * SHORTLIST, 12, 300])
    choices = rank(features.half(), torch.ones(len(features)), NONE.half(), 3)
    assert [(int(cluster[choice.index]), choice.represents) for choice in choices] == [
        (0, 5 * SHORTLIST),
        (2, 300),
        (1, 12),
    ]


def test_the_count_is_met_when_a_few_frames_hold_all_the_uncertainty():
    features, _ = places([SHORTLIST + 10])
    uncertainty = torch.zeros(len(features))
    uncertainty[[7, 70]] = 1e6
    order = [choice.index for choice in rank(features, uncertainty, NONE, 4)]
    assert len(set(order)) == 4
    assert set(order[:2]) == {7, 70}
