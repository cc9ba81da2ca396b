"""Conformal risk control with the image as the unit, since the pixels of an image are far from independent."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Scores are counted at the next of these, under half a per cent higher, so a threshold errs on the safe side.
EDGES = torch.logspace(-5, 5, 5001, dtype=torch.float32)
ROUNDING = 1e-9  # 1 − 0.9 is less than 0.1


def frames_needed(rate: float) -> int:
    """The least n with 1 / (n + 1) ≤ rate: with fewer frames, no threshold can promise to fail that rarely."""
    return max(1, math.ceil(1 / rate - ROUNDING) - 1)


def histogram(scores: Tensor) -> NDArray[np.int64]:
    """How many of the float32 scores (N,) round up to each of `EDGES` and, last, how many are higher or NaN."""
    cells = torch.bucketize(scores, EDGES.to(scores.device))
    return torch.bincount(cells, minlength=len(EDGES) + 1).cpu().numpy()


class Misses:
    """For every threshold, the sum over images of the share of pixels whose score is above it."""

    def __init__(self) -> None:
        self.frames = 0
        self.total = np.zeros(len(EDGES))

    def add(self, counts: NDArray[np.int64]) -> None:
        """One image's `histogram`. An image without pixels does not count."""
        if pixels := counts.sum():
            self.frames += 1
            self.total += (pixels - counts.cumsum()[:-1]) / pixels

    def threshold(self, level: float) -> float | None:
        """The least with (n·R + 1) / (n + 1) ≤ 1 − level, for the mean share R missed in n images. None if none."""
        enough = np.flatnonzero(self.total + 1 <= (1 - level) * (self.frames + 1) + ROUNDING)
        return float(EDGES[enough[0]]) if len(enough) else None


def frame_threshold(scores: Tensor, rate: float) -> float:
    """What a further frame's score exceeds with a chance of at most `rate`, from `frames_needed` scores or more."""
    rank = math.ceil((1 - rate) * (len(scores) + 1) - ROUNDING)
    return float(scores.sort().values[max(rank, 1) - 1])
