"""A split at a lower resolution, for work that has to be cheap and reads each frame many times."""

from dataclasses import dataclass, field
from typing import Any, overload
from weakref import WeakValueDictionary

import numpy as np
import torch
from PIL import Image

from segdepth.core.scene import Example, nearest
from segdepth.data.dataset import Split

_KEPT_PIXELS = 2**27  # in all splits together: 1.2 GB with both truths


class _Kept(dict[str, Example]):
    def __init__(self) -> None:
        self.pixels = 0
        _all_kept[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()  # another process reads for itself


_all_kept: WeakValueDictionary[int, _Kept] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class DownscaledSplit(Split):
    """No scene is taller than `height`. As many as fit a fixed budget stay in memory once they are read."""

    height: int
    kept: _Kept = field(default_factory=_Kept, repr=False)

    @classmethod
    def of(cls, split: Split, height: int) -> "DownscaledSplit":
        return cls(split.name, split.domain, split.ids, split.locate, height)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Split: ...
    def __getitem__(self, index: int | slice) -> Example | Split:
        if isinstance(index, slice):
            return super().__getitem__(index)
        if self.ids[index] in self.kept:
            return self.kept[self.ids[index]]
        scene = shrink(super().__getitem__(index), self.height)
        if sum(kept.pixels for kept in _all_kept.values()) < _KEPT_PIXELS:
            self.kept[scene.id] = scene
            self.kept.pixels += scene.image.shape[0] * scene.image.shape[1]
        return scene


def shrink(scene: Example, height: int) -> Example:
    """The image is averaged, and the truth is copied from the nearest pixel. The aspect ratio is kept."""
    before = scene.image.shape[:2]
    if before[0] <= height:
        return scene
    after = height, max(1, round(before[1] * height / before[0]))
    rows, columns = map(nearest, before, after)
    image = Image.fromarray(scene.image.numpy()).resize(after[::-1], Image.Resampling.BILINEAR)
    labels, depth = (None if truth is None else truth[rows[:, None], columns] for truth in (scene.labels, scene.depth))
    return Example(scene.id, torch.from_numpy(np.array(image)), labels, depth, original=scene.digest())
