"""mIoU and pixel accuracy."""

from typing import Any

import numpy as np
import torch

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import Counted, Counts, Formula, Score, per_pixel


def _finish(counts: Counts) -> None:
    """Leaves (2, C): the intersection and the union."""
    _, right, wrong = counts.row["outcomes"].sum(1).T
    counts.add("overlap", torch.stack([right, right + wrong + counts.row["missed"]]))


def _miou(rows: Rows, pool: Pool) -> Array:
    shared, either = pool.total(rows["overlap"]).swapaxes(0, 1)
    return ratio(np.nansum(ratio(shared, either), -1), (either > 0).sum(-1))


def _per_class(counted: Counted) -> dict[str, Any]:
    return {"per_class": {"iou": ratio(*counted.rows["overlap"].sum(0, dtype=np.int64))}}


MIOU: Score[ClassPixels] = Score("miou", "higher", None, _finish, Formula("overlap", _miou), _per_class)
PIXEL_ACCURACY: Score[ClassPixels] = Score("pixel_accuracy", "higher", formula=per_pixel("right"))
