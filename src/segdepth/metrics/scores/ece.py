"""The expected calibration error of the top label, and its reliability curve."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.pixels import add_at
from segdepth.metrics.rows import Array, ratio
from segdepth.metrics.score import Counted, Counts, Formula, Score


def confidence_bin(confidence: Tensor, bins: int) -> Tensor:
    """int32, shaped as the float64 `confidence`. A bin includes its lower edge, and the last also includes 1."""
    return (confidence * bins).int().clamp_(0, bins - 1)


def _count(pixels: ClassPixels, counts: Counts) -> None:
    shape, confidence = (len(pixels.probs), counts.bins, 3), pixels.confidence.double()
    bins = confidence_bin(confidence, counts.bins).add_(pixels.predicted, alpha=counts.bins)
    cells = pixels.outcome.add(bins, alpha=3)
    add_at(counts.column("outcomes", shape, torch.int64), cells)
    add_at(counts.column("confidence", shape, torch.float64), cells, confidence)


def _finish(counts: Counts) -> None:
    """Leaves (3, bins) as `_ece` takes it. Only the table keeps the predicted classes apart."""
    outcomes, confidence = (counts.row.pop(name)[..., 1:].double() for name in ("outcomes", "confidence"))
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
