"""The rule that chooses frames: greedy k-medoids in the encoder's features, weighted by the model's uncertainty."""

from dataclasses import dataclass

import torch
from torch import Tensor

SHORTLIST = 4096  # frames whose distances to each other are held at once: 64 MB
_CHOSEN_PER_SHORTLIST = 1024
_FARTHEST = 2.0  # the largest cosine distance


@dataclass(frozen=True)
class Choice:
    """A chosen frame.

    Attributes:
        index: Among the unlabelled frames.
        distance: The cosine distance to the nearest frame that is labelled or was chosen before; None if there is none.
        represents: How many unlabelled frames, itself included, are nearer to it than to any other labelled or chosen.
    """

    index: int
    distance: float | None
    represents: int


def rank(features: Tensor, uncertainty: Tensor, labelled: Tensor, count: int) -> list[Choice]:
    """Choose up to `count` frames, the most useful first.

    Each is the frame that most lowers the sum, over all frames, of uncertainty times the distance to the nearest
    labelled or chosen frame. So it stands for many uncertain frames that nothing resembles yet, and is no outlier.

    Args:
        features: (N, C) of the unlabelled frames, each of length 1.
        uncertainty: (N,). NaN counts as 1, so that diversity alone decides.
        labelled: (M, C), the features of the frames that have labels already.
    """
    weights = uncertainty.nan_to_num(1.0, 1.0).clamp(min=1e-6)
    chosen: list[int] = []
    distances: list[float] = []
    while wanted := min(count, len(features)) - len(chosen):
        free = torch.ones(len(features), dtype=torch.bool)
        free[chosen] = False
        listed, listed_weights = _shortlist(free.nonzero()[:, 0], weights)
        nearest, _ = _nearest(features[listed], torch.cat([labelled, features[chosen]]))
        between = _distances(features[listed], features[listed])
        taken: list[int] = []
        for _ in range(min(wanted, len(listed), _CHOSEN_PER_SHORTLIST)):
            gains = (nearest - between).clamp_(min=0) @ listed_weights
            gains[taken] = -1
            best = int(gains.argmax())
            taken.append(best)
            distances.append(float(nearest[best]))
            nearest = torch.minimum(nearest, between[best])
        chosen += listed[taken].tolist()

    _, owners = _nearest(features, torch.cat([features[chosen], labelled]))
    owners[chosen] = torch.arange(len(chosen))
    represented = owners.bincount(minlength=len(chosen)).tolist()
    return [
        Choice(index, distances[place] if place or len(labelled) else None, represented[place])
        for place, index in enumerate(chosen)
    ]


def _shortlist(indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return at most `SHORTLIST` of the frames, at even steps of their summed weights, and the weight of each."""
    if len(indices) <= SHORTLIST:
        return indices, weights[indices]
    summed = weights[indices].double().cumsum(0)
    steps = (torch.arange(SHORTLIST) + 0.5) * summed[-1] / SHORTLIST
    places, hits = torch.searchsorted(summed, steps.double()).unique(return_counts=True)
    return indices[places], hits.float()


def _distances(some: Tensor, others: Tensor) -> Tensor:
    return (1 - some.float() @ others.float().T).clamp_(min=0)


def _nearest(features: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return each frame's distance to the nearest of `others`, and its index. Memory stays within the shortlist's."""
    if not len(others) or not len(features):
        return torch.full((len(features),), _FARTHEST), torch.zeros(len(features), dtype=torch.int64)
    others = others.float()
    found = [
        _distances(chunk, others).min(1)
        for chunk in features.split(max(1, SHORTLIST**2 // max(len(others), SHORTLIST)))
    ]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])
