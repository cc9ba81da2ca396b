"""Running totals over a split's ground truth, for `data.check`."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.example import VOID, Example, valid_depth

# Depths are counted in bins 0.2 % wide, from a micrometre to a million kilometres.
_BINS_PER_DECADE, _FIRST_DECADE, _DECADES = 1000, -6, 15
_BINS = _BINS_PER_DECADE * _DECADES


@dataclass
class Summary:
    """What the frames of a split hold, in constant memory.

    Attributes:
        groups: How many groups the frames form, or None if they are independent.
        sizes: The (height, width) of the smallest and of the largest image; empty before the first.
        cameras: Those with the narrowest and the widest view; empty if no frame has one.
        label_counts: int64 (1 + C,): void pixels, then those of each class.
        void_beside_class: Whether some mask has both void and a class other than the first.
        nearest, farthest: Metres, over every known depth, whether or not it is inside the domain's range.
        valid_depths: Pixels whose depth is inside that range, out of `depth_pixels`.
    """

    domain: Domain
    groups: int | None = None
    frames: int = 0
    with_labels: int = 0
    with_depth: int = 0
    with_camera: int = 0
    sizes: tuple[tuple[int, int], ...] = ()
    cameras: tuple[Camera, ...] = ()
    void_beside_class: bool = False
    nearest: float = math.inf
    farthest: float = 0.0
    valid_depths: int = 0
    depth_pixels: int = 0
    label_counts: Tensor = field(init=False)
    _depth_counts: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.label_counts = torch.zeros(1 + len(self.domain.classes), dtype=torch.int64)
        self._depth_counts = torch.zeros(_BINS, dtype=torch.int64)

    def add(self, example: Example) -> None:
        """Count a whole frame."""
        self.frames += 1
        height, width, _ = example.image.shape
        sizes = sorted([*self.sizes, (height, width)], key=lambda size: (math.prod(size), size))
        self.sizes = (sizes[0], sizes[-1])
        if example.camera is not None:
            self.with_camera += 1
            cameras = sorted([*self.cameras, example.camera], key=lambda camera: camera.fov)
            self.cameras = (cameras[0], cameras[-1])
        self.add_labels(example.labels)
        self.add_depth(example.depth)

    def add_labels(self, labels: Tensor | None) -> None:
        """Count a mask, int16 (H, W)."""
        if labels is None:
            return
        counts = torch.bincount(labels.flatten() - VOID, minlength=len(self.label_counts))
        self.with_labels += 1
        self.label_counts += counts
        self.void_beside_class |= bool(counts[0] and counts[2:].any())

    def add_depth(self, depth: Tensor | None) -> None:
        """Count a depth map, float32 (H, W), in metres."""
        if depth is None:
            return
        self.with_depth += 1
        self.depth_pixels += depth.numel()
        known = torch.from_numpy(depth.numpy()[depth.numpy() > 0])  # several times faster than torch's masking
        if len(known):
            self.valid_depths += int(valid_depth(known, self.domain.depth_range or ANY_DEPTH).count_nonzero())
            self.nearest, self.farthest = min(self.nearest, float(known.min())), max(self.farthest, float(known.max()))
            bins = known.log10_().sub_(_FIRST_DECADE).mul_(_BINS_PER_DECADE).clamp_(0, _BINS - 1).short()
            self._depth_counts += torch.bincount(bins, minlength=_BINS)

    @property
    def absent_classes(self) -> list[str]:
        counts = self.label_counts[1:].tolist()
        return [name for name, count in zip(self.domain.classes, counts, strict=True) if not count]

    @property
    def looks_black_and_white(self) -> bool:
        """Return whether void seems to stand where a class should, as when 255 marks the object."""
        if not self.label_counts[0]:
            return False
        if len(self.domain.classes) == 2:
            return bool(self.absent_classes) or not self.void_beside_class
        return not self.label_counts[2:].any()

    @property
    def share_outside_range(self) -> float:
        """Return the share of the known depths that are outside the domain's range."""
        return 1 - self.valid_depths / self.known_depths if self.known_depths else 0.0

    @property
    def known_depths(self) -> int:
        return int(self._depth_counts.sum())

    @property
    def median_depth(self) -> float:
        """Return the median of the known depths in metres, to about 0.1 %. There must be at least one."""
        middle = int(torch.searchsorted(self._depth_counts.cumsum(0), (self.known_depths + 1) // 2))
        return min(max(10 ** ((middle + 0.5) / _BINS_PER_DECADE + _FIRST_DECADE), self.nearest), self.farthest)
