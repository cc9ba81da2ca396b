"""What the frames of a split hold, as totals whose size does not depend on their number."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.scene import VOID, Example, valid_depth

# Depths are counted in bins 0.2 % wide, from a micrometre to a million kilometres.
_BINS_PER_DECADE, _FIRST_DECADE, _DECADES = 1000, -6, 15
_BINS = _BINS_PER_DECADE * _DECADES


@dataclass
class Summary:
    """
    Attributes:
        sizes: The (height, width) of the smallest and of the largest image; empty before the first.
        label_counts: int64 (1 + C,): void pixels, then those of each class.
        nearest, farthest: Metres, over every known depth, whether or not it is inside the domain's range.
        valid_depths: Pixels whose depth is inside that range, out of `depth_pixels`.
    """

    domain: Domain
    frames: int = 0
    with_labels: int = 0
    with_depth: int = 0
    sizes: tuple[tuple[int, int], ...] = ()
    nearest: float = math.inf
    farthest: float = 0.0
    valid_depths: int = 0
    depth_pixels: int = 0
    label_counts: Tensor = field(init=False)
    _depth_counts: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.label_counts = torch.zeros(1 + len(self.domain.classes), dtype=torch.int64)
        self._depth_counts = torch.zeros(_BINS, dtype=torch.int64)

    def add(self, scene: Example) -> None:
        self.frames += 1
        sizes = sorted([*self.sizes, (scene.image.shape[0], scene.image.shape[1])], key=lambda s: (s[0] * s[1], s))
        self.sizes = (sizes[0], sizes[-1])
        if scene.labels is not None:
            self.with_labels += 1
            self.label_counts += torch.bincount(scene.labels.flatten() - VOID, minlength=len(self.label_counts))
        if scene.depth is not None:
            self._add_depth(scene.depth)

    @property
    def known_depths(self) -> int:
        return int(self._depth_counts.sum())

    @property
    def median_depth(self) -> float:
        """Metres, to about 0.1 %, over every known depth. There must be one."""
        middle = int(torch.searchsorted(self._depth_counts.cumsum(0), (self.known_depths + 1) // 2))
        return min(max(10 ** ((middle + 0.5) / _BINS_PER_DECADE + _FIRST_DECADE), self.nearest), self.farthest)

    def _add_depth(self, depth: Tensor) -> None:
        self.with_depth += 1
        self.depth_pixels += depth.numel()
        known = torch.from_numpy(depth.numpy()[depth.numpy() > 0])  # several times faster than torch's masking
        if len(known):
            self.valid_depths += int(valid_depth(known, self.domain.depth_range or ANY_DEPTH).count_nonzero())
            self.nearest, self.farthest = min(self.nearest, float(known.min())), max(self.farthest, float(known.max()))
            bins = known.log10_().sub_(_FIRST_DECADE).mul_(_BINS_PER_DECADE).clamp_(0, _BINS - 1).short()
            self._depth_counts += torch.bincount(bins, minlength=_BINS)
