"""The highest uncertainty up to which few enough pixels are wrong."""

import numpy as np
from numpy.typing import NDArray

from segdepth.calibration.conformal import EDGES

# Below this share, the risk rests on the pixels of too few images, and the mask would be of no use.
LEAST_KEPT = 0.01


class Risks:
    """For every threshold, sums over images of the pixels kept, of the wrong ones among them, and of their products."""

    def __init__(self) -> None:
        self.frames = self.pixels = 0
        self.sums = np.zeros((5, len(EDGES)))

    def add(self, counts: NDArray[np.int64], wrong_counts: NDArray[np.int64]) -> None:
        """One image's `histogram` of uncertainties: for all its pixels with a truth, and for the wrong ones."""
        if pixels := int(counts.sum()):
            kept, wrong = (each.cumsum()[:-1].astype(np.float64) for each in (counts, wrong_counts))
            self.frames, self.pixels = self.frames + 1, self.pixels + pixels
            self.sums += kept, wrong, kept * kept, kept * wrong, wrong * wrong

    def bound(self) -> NDArray[np.float64]:
        """For every threshold, the share wrong among the kept plus its standard error over images; inf if few are."""
        kept, wrong, kept_kept, kept_wrong, wrong_wrong = self.sums
        divisor = kept.clip(min=1)
        risk = wrong / divisor
        residuals = (wrong_wrong - 2 * risk * kept_wrong + risk**2 * kept_kept).clip(min=0)
        error = np.sqrt(residuals * self.frames / max(1, self.frames - 1)) / divisor
        return np.where(kept >= LEAST_KEPT * self.pixels, risk + error, np.inf)

    def threshold(self, risk: float) -> tuple[float | None, float]:
        """The highest whose `bound` is within `risk`, or None, and the share of the pixels that it keeps."""
        met = np.flatnonzero(self.bound() <= risk)
        if not len(met):
            return None, 0.0
        # Past the highest uncertainty that was seen nothing is known, so the threshold stops there.
        kept = self.sums[0]
        index = int(np.searchsorted(kept, kept[met[-1]]))
        return float(EDGES[index]), float(kept[index] / self.pixels)
