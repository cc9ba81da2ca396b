"""The scores of depth: its errors, and how well its variance describes them."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from segdepth.core.calibration import LEAST_DEPTH
from segdepth.metrics.pixels import Buckets, add_at, sum_at
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import Counted, Counts, DepthPixels, Formula, Score, per_pixel, within


def _count_logs(pixels: DepthPixels, counts: Counts) -> None:
    gap = pixels.depth.double().clamp(min=LEAST_DEPTH).div_(pixels.exact_truth.clamp(min=LEAST_DEPTH)).log_()
    counts.add("logs", torch.stack([gap.sum(), gap @ gap]))


def _rmse(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("squared")(rows, pool))


def _rmse_per_image(rows: Rows, pool: Pool) -> Array:
    return pool.mean(np.sqrt(ratio(rows["squared"], rows["pixels"])))


def _rmse_log(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("logs", 1)(rows, pool))


def _silog(rows: Rows, pool: Pool) -> Array:
    variance = per_pixel("logs", 1)(rows, pool) - per_pixel("logs", 0)(rows, pool) ** 2
    return 100 * np.sqrt(variance.clip(min=0))


SCORES: tuple[Score[DepthPixels], ...] = (
    Score("rmse", "lower", formula=Formula("squared", _rmse)),
    Score("rmse_per_image", "lower", formula=Formula("squared", _rmse_per_image)),
    Score("abs_rel", "lower", formula=per_pixel("relative")),
    Score("rmse_log", "lower", _count_logs, formula=Formula("logs", _rmse_log)),
    Score("silog", "lower", _count_logs, formula=Formula("logs", _silog)),
    *(Score(f"delta{power}", "higher", formula=per_pixel("within", power - 1)) for power in (1, 2, 3)),
)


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


@lru_cache(maxsize=4)
def _bands(edges: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Buckets:
    return Buckets(torch.tensor(edges[1:-1], dtype=dtype, device=device), right=True)


def _count(pixels: DepthPixels, counts: Counts) -> None:
    bands, band = len(counts.edges) - 1, _bands(counts.edges, pixels.truth.dtype, counts.device)(pixels.truth)
    table = counts.table("bands", (4, bands), torch.float64)
    sum_at(table[1], band, pixels.squared)
    sum_at(table[2], band, pixels.relative)
    by_verdict = table.new_zeros(2, bands, dtype=torch.int64)
    add_at(by_verdict, band.add_(within(pixels.factor).view(torch.uint8), alpha=bands))
    table[0] += by_verdict.sum(0)
    table[3] += by_verdict[1]


def _entries(counted: Counted) -> dict[str, Any]:
    pixels, squared, relative, right = counted.tally.array("bands")
    bands = {
        "edges": counted.edges,
        "pixels": pixels.astype(np.int64),
        "rmse": np.sqrt(ratio(squared, pixels)),
        "abs_rel": ratio(relative, pixels),
        "delta1": ratio(right, pixels),
    }
    return {"bands": bands}


BANDS = Score("bands", "lower", _count, entries=_entries)
