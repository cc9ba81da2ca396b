"""The smooth ECE."""

import numpy as np
import torch

from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.pixels import add_at
from segdepth.metrics.score import Counted, Counts, Score

_BINS = 2**13


def _count(pixels: ClassPixels, counts: Counts) -> None:
    """Sums confidence minus correctness in equal bins of confidence."""
    right = (pixels.valid ^ pixels.wrong).view(torch.uint8).double()
    residuals = (pixels.exact_confidence * pixels.exact_weights).sub_(right)
    add_at(counts.table("residuals", (_BINS,), torch.float64), pixels.confidence_bin(_BINS), residuals)


def _smece(counted: Counted) -> float:
    if counted.pixels == 0:
        return np.nan
    # Beside its mirror image the signal has period 2, and a circular convolution applies the reflected kernel.
    residuals = counted.tally.array("residuals")
    spectrum = np.fft.rfft(np.concatenate([residuals, residuals[::-1]]) / counted.pixels)
    frequencies = np.pi * np.arange(len(spectrum))

    def error(width: float) -> float:
        return float(np.abs(np.fft.irfft(spectrum * np.exp(-0.5 * (frequencies * width) ** 2))).sum() / 2)

    low, high = 0.0, 1.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if error(middle) > middle else (low, middle)
    return error(high)


SMECE = Score("smece", "lower", _count, entries=lambda counted: {"smece": _smece(counted)})
