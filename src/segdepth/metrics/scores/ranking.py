"""How well uncertainty ranks the errors of either task. What is undefined is NaN."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.pixel_errors import PixelErrors
from segdepth.metrics.pixels import Buckets, at_most, ordered, pixel_chunks, quantiles, select, sum_at
from segdepth.metrics.rows import Array, ratio
from segdepth.metrics.score import Counted, Counts, DepthPixels, Formula, Score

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


_STEPS = 50


def count_ause(verdicts: PixelErrors, error: Tensor, counts: Counts) -> None:
    """`error` is float (H, W), metres, without its sign."""
    total = counts.table("sparsification", (2, _STEPS + 1), torch.float64)
    if len(verdicts.counted[0]) == 0:
        counts.add("ause", total.new_tensor(math.nan))
        return
    curves = torch.stack([_by_uncertainty(verdicts, error), _by_error(ordered(error, verdicts.valid))])
    total += curves
    counts.add("ause", torch.trapezoid(curves[0] - curves[1], dx=1 / _STEPS))


def _by_uncertainty(verdicts: PixelErrors, error: Tensor) -> Tensor:
    ascending, _ = verdicts.ascending
    cuts = quantiles(ascending, _STEPS)[1:]
    step, squares = Buckets(cuts), error.new_zeros(_STEPS + 1, dtype=torch.float64)
    for uncertainty, errors, valid in pixel_chunks(verdicts.uncertainty, error, verdicts.valid):
        sum_at(squares, step(select(uncertainty, valid)), select(errors, valid).double().square_())
    return _curve(squares[:-1], at_most(cuts, ascending))


def _by_error(ascending: Tensor) -> Tensor:
    kept = at_most(quantiles(ascending, _STEPS)[1:], ascending)
    runs = ascending.tensor_split(kept[:-1].tolist())
    return _curve(torch.stack([_squares(run) for run in runs]), kept)


def _squares(errors: Tensor) -> Tensor:
    sums = (piece.double().square().sum() for (piece,) in pixel_chunks(errors))
    return sum(sums, errors.new_zeros((), dtype=torch.float64))


def _curve(squares: Tensor, kept: Tensor) -> Tensor:
    """float64 (steps + 1,), metres: the RMSE that is left as ever more of the highest-ranked pixels are removed.

    From the lowest step upwards, `squares` has the squared errors in each, and `kept` the pixels up to its end.
    """
    rmse = (squares.cumsum(0) / kept).sqrt_()
    return torch.cat([rmse.flip(0), rmse.new_zeros(1)])


def _mean_curves(counted: Counted) -> dict[str, Any]:
    curves = np.full((2, _STEPS + 1), np.nan)
    if "ause" in counted.rows:
        curves = ratio(counted.tally.array("sparsification"), np.count_nonzero(counted.rows["pixels"]))
    return {"sparsification": {"removed": np.arange(_STEPS + 1) / _STEPS, "rmse": curves[0], "oracle": curves[1]}}


_FORMULA = Formula("ause", lambda rows, pool: pool.mean(rows["ause"]))
AUSE: Score[DepthPixels] = Score("ause", "lower", formula=_FORMULA, entries=_mean_curves)
