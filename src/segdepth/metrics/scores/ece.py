"""The expected calibration error of the top label, and its reliability curve."""

from typing import Any

import numpy as np
import torch

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.pixels import sum_at
from segdepth.metrics.rows import Array, ratio
from segdepth.metrics.score import Counted, Counts, Formula, Score


def _count(pixels: ClassPixels, counts: Counts) -> None:
    sums = counts.column("confidence", (pixels.classes, pixels.bins, 3), torch.float64)
    sum_at(sums, pixels.outcome, pixels.exact_confidence)


def _finish(counts: Counts) -> None:
    """Leaves (3, bins) as `_ece` takes it. Only the table keeps the predicted classes apart."""
    outcomes, confidence = counts.row["outcomes"][..., 1:].double(), counts.row.pop("confidence")[..., 1:]
    by_class = torch.stack([outcomes.sum(2), outcomes[..., 0], confidence.sum(2)], 1)
    counts.table("reliability", by_class.shape, torch.float64).add_(by_class)
    counts.add("reliability", by_class.sum(0))


def _ece(table: Array) -> Array:
    """From float64 (..., 3, bins): the pixels, the right ones and the summed confidence of each bin."""
    return ratio(np.abs(table[..., 1, :] - table[..., 2, :]).sum(-1), table[..., 0, :].sum(-1))


def _curves(counted: Counted) -> dict[str, Any]:
    pixels, right, confidence = counted.rows["reliability"].sum(0)
    reliability = {
        "edges": np.arange(len(pixels) + 1) / len(pixels),
        "pixels": pixels.astype(np.int64),
        "accuracy": ratio(right, pixels),
        "confidence": ratio(confidence, pixels),
    }
    return {"reliability": reliability, "per_class": {"ece": _ece(counted.tally.array("reliability"))}}


_FORMULA = Formula("reliability", lambda rows, pool: _ece(pool.total(rows["reliability"])))
ECE = Score("ece", "lower", _count, _finish, _FORMULA, _curves)
