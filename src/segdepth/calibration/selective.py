"""Selective prediction: the highest uncertainty up to which few enough pixels are wrong."""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from segdepth.calibration.conformal import EDGES, frames_needed, histogram

log = logging.getLogger(__name__)

# Below this share, the risk rests on the pixels of too few images, and the mask would be of no use.
LEAST_KEPT = 0.01

# One image's float32 uncertainties (N,), whether each pixel is wrong, and how many pixels each stands for.
JudgedPixels = tuple[Tensor, Tensor, float]


class RiskCurve:
    """For every threshold, sums over images of the pixels kept, of the wrong ones among them, and of their products.

    Args:
        standard_errors: The margin of safety, in standard errors of the risk over images.
    """

    def __init__(self, images: Iterable[JudgedPixels], standard_errors: float = 1) -> None:
        self.frames, self.pixels, self.standard_errors = 0, 0.0, standard_errors
        self.sums = np.zeros((5, len(EDGES)))
        for uncertainty, is_wrong, weight in images:
            if len(uncertainty):
                kept, wrong = (weight * histogram(each).cumsum()[:-1] for each in (uncertainty, uncertainty[is_wrong]))
                self.frames, self.pixels = self.frames + 1, self.pixels + weight * len(uncertainty)
                self.sums += kept, wrong, kept * kept, kept * wrong, wrong * wrong

    @property
    def effective_frames(self) -> float:
        """Kish's effective sample size: far below `frames` if a few images hold most of the pixels."""
        return float(self.sums[0, -1] ** 2 / max(1, self.sums[2, -1]))

    def bound(self) -> NDArray[np.float64]:
        """Return each threshold's risk plus the margin; inf where too few pixels are kept."""
        kept, wrong, kept_kept, kept_wrong, wrong_wrong = self.sums
        divisor = kept.clip(min=1)
        risk = wrong / divisor
        residuals = (wrong_wrong - 2 * risk * kept_wrong + risk**2 * kept_kept).clip(min=0)
        error = np.sqrt(residuals * self.frames / max(1, self.frames - 1)) / divisor
        return np.where(kept >= max(1, LEAST_KEPT * self.pixels), risk + self.standard_errors * error, np.inf)

    def kept(self, threshold: float | None) -> float:
        """Return how many pixels one of `EDGES` keeps."""
        return 0.0 if threshold is None else float(self.sums[0, np.searchsorted(EDGES.numpy(), np.float32(threshold))])


def highest_threshold(curves: Sequence[RiskCurve], risk: float, limit: float = math.inf) -> float | None:
    """Return the highest threshold up to `limit` whose bound is within `risk` on every curve, or None."""
    met = np.flatnonzero((np.max([curve.bound() for curve in curves], 0) <= risk) & (EDGES.numpy() <= limit))
    if not len(met) or min(curve.frames for curve in curves) < frames_needed(risk):
        return None
    # Past the highest uncertainty that was seen nothing is known, so the threshold stops there.
    kept = np.sum([curve.sums[0] for curve in curves], 0)
    return float(EDGES[np.searchsorted(kept, kept[met[-1]])])


def warn_of_empty_mask(curves: Sequence[RiskCurve], risk: float, name: str) -> None:
    """Say why no threshold for `name` meets `risk`, and what would."""
    frames, needed = min(curve.frames for curve in curves), frames_needed(risk)
    if frames < needed:
        log.warning(
            f"Too few frames to trust any {name}: the risk {risk:g} needs at least {needed} with a truth, and "
            f"there are {frames}. The mask keeps nothing. Calibrate on more frames, or raise the risk."
        )
        return
    least = float(np.max([curve.bound() for curve in curves], 0).min())
    possible = f"; {math.ceil(1000 * least) / 1000:g} could" if risk < least < 0.99 else ""
    log.warning(
        f"The risk {risk:g} cannot be met for {name}, not even by keeping {100 * LEAST_KEPT:g} % of the "
        f"pixels{possible}. The mask keeps nothing. Raise the risk, or train a better model."
    )
