"""How well uncertainty ranks the errors of either task. What is undefined is NaN."""

from typing import Any

import numpy as np
import torch

from segdepth.metrics.rows import Array, ratio
from segdepth.metrics.score import Counted, Score

_COVERAGES = np.arange(1, 101) / 100


def auroc(counts: Array) -> Array:
    """From counts as in `Counted.ranks`. It also takes leading axes, and keeps them."""
    right, wrong = counts[..., 0], counts[..., 1]
    beaten = right.cumsum(-1) - right / 2
    return ratio((wrong * beaten).sum(-1), right.sum(-1) * wrong.sum(-1))


def _aupr(counted: Counted) -> dict[str, Any]:
    wrong, pixels = counted.ranks[::-1, 1], counted.ranks[::-1].sum(1)
    return {"aupr": ratio((wrong * wrong.cumsum() / pixels.cumsum()).sum(), wrong.sum())}


def _aurc(counted: Counted) -> dict[str, Any]:
    """With its curve: the error rate of the most certain 1 %, 2 %, … of the pixels."""
    wrong, pixels = counted.ranks[:, 1], counted.ranks.sum(1)
    wrong_before, before = (np.append(0.0, each.cumsum()) for each in (wrong, pixels))
    # The risk j pixels into a bin is (wrong_before + j·rate) / (before + j), whose sum over j has a closed form.
    harmonic = np.diff(torch.digamma(torch.from_numpy(before + 1)).numpy())
    risks = wrong + (wrong_before[:-1] - wrong / pixels * before[:-1]) * harmonic
    kept = _COVERAGES * before[-1]
    curve = {"coverage": _COVERAGES, "risk": ratio(np.interp(kept, before, wrong_before), kept)}
    return {"aurc": ratio(risks.sum(), before[-1]), "risk_coverage": curve}


SCORES: tuple[Score[Any], ...] = (
    Score("auroc", "higher", entries=lambda counted: {"auroc": auroc(counted.ranks)}, ranked=True),
    Score("aupr", "higher", entries=_aupr, ranked=True),
    Score("aurc", "lower", entries=_aurc, ranked=True),
)
