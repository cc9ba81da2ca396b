"""The area under the sparsification error. It ranks the pixels of a whole image, so it is not counted in parts."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.buckets import Buckets
from segdepth.metrics.depth_pixels import DepthPixels
from segdepth.metrics.pixels import at_most, ordered, pixel_chunks, quantiles, select, sum_at
from segdepth.metrics.rows import ratio
from segdepth.metrics.score import Counted, Counts, Formula, Score
from segdepth.metrics.verdicts import PixelErrors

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
