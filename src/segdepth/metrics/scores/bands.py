"""The errors of depth, by the true distance."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from segdepth.metrics.buckets import Buckets
from segdepth.metrics.depth_pixels import DepthPixels, within
from segdepth.metrics.pixels import add_at, sum_at
from segdepth.metrics.rows import ratio
from segdepth.metrics.score import Counted, Counts, Score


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
