"""How well one Gaussian, with the predicted depth and variance, describes the truth."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from segdepth.metrics.buckets import Buckets
from segdepth.metrics.depth_pixels import DepthPixels
from segdepth.metrics.pixels import add_at
from segdepth.metrics.rows import ratio
from segdepth.metrics.score import Counted, Counts, Score, per_pixel

_LEVELS = 100
_LEAST_VARIANCE = 1e-12


def _count_nll(pixels: DepthPixels, counts: Counts) -> None:
    if pixels.variance is not None:
        variance = pixels.variance.double().clamp(min=_LEAST_VARIANCE)
        z_squared = pixels.squared / variance
        counts.add("nll", (z_squared.sum() + variance.mul_(2 * math.pi).log_().sum()) / 2)


@lru_cache(maxsize=4)
def _levels(device: torch.device) -> Buckets:
    """From z² to the least level, in per cent, at which the central interval holds the truth."""
    return Buckets(2 * (torch.arange(_LEVELS, dtype=torch.float64, device=device) / _LEVELS).erfinv() ** 2)


def _count_coverage(pixels: DepthPixels, counts: Counts) -> None:
    table = counts.table("coverage", (_LEVELS + 1,), torch.int64)
    if pixels.variance is not None:
        add_at(table, _levels(counts.device)(pixels.squared / pixels.variance.double().clamp(min=_LEAST_VARIANCE)))


def _coverage(counted: Counted) -> dict[str, Any]:
    counts = counted.tally.array("coverage")
    levels, observed = np.arange(1, _LEVELS) / _LEVELS, ratio(counts.cumsum()[1:-1], counts.sum())
    return {"calibration_error": np.abs(observed - levels).mean(), "coverage": {"level": levels, "observed": observed}}


NLL = Score("nll", "lower", _count_nll, formula=per_pixel("nll"))
COVERAGE = Score("coverage", "lower", _count_coverage, entries=_coverage)
