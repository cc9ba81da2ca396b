"""Datasets, their splits, and the files of each example."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, overload
from weakref import WeakValueDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segdepth.core.config import S
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example, nearest
from segdepth.data.listing import natural_key


@dataclass(frozen=True)
class MapFile:
    """
    Attributes:
        path: The file of an image, a mask or a depth map.
        read: Gives that part of a `Example` from `path`.
        remedy: What to tell the user if a file is missing.
        needs: Further files that `read` opens.
    """

    path: Path
    read: Callable[[Path], Tensor]
    remedy: str = "Restore the file."
    needs: tuple[Path, ...] = ()

    @property
    def missing(self) -> list[Path]:
        return [path for path in (self.path, *self.needs) if not path.exists()]


@dataclass(frozen=True)
class ExampleFiles:
    """A scene on disk.

    Attributes:
        name: Stands in for the image's file name where frames share one file.
        original: Names the photograph that it was made from, where a split has several versions of one.
    """

    id: str
    image: MapFile
    labels: MapFile | None = None
    depth: MapFile | None = None
    name: str = ""
    original: str = ""

    @property
    def image_name(self) -> str:
        return self.name or self.image.path.stem

    def missing(self) -> Iterator[str]:
        """One message for each file that is not there."""
        for role, part in self._parts().items():
            for path in part.missing:
                owner = f"frame {self.id}" if role == "image" else self.image.path
                yield f"{path} is missing, and is needed for the {role} of {owner}. {part.remedy}"

    def inspect(self) -> tuple[Example | None, list[str]]:
        """The scene if nothing is wrong with it, and a message for each thing that is."""
        problems, maps = list(self.missing()), {}
        for role, part in self._parts().items():
            try:
                if not part.missing:
                    maps[role] = part.read(part.path)
            except SegdepthError as error:
                problems.append(str(error))
        problems.extend(self._mismatches(maps))
        return None if problems else Example(self.id, maps["image"], maps.get("labels"), maps.get("depth")), problems

    def _parts(self) -> dict[str, MapFile]:
        parts = {"image": self.image, "labels": self.labels, "depth": self.depth}
        return {role: part for role, part in parts.items() if part is not None}

    def _mismatches(self, maps: dict[str, Tensor]) -> Iterator[str]:
        if "image" not in maps:
            return
        height, width = maps["image"].shape[:2]
        for role, values in maps.items():
            if values.shape[:2] != (height, width):
                remedy = "Save both at one size."
                if values.shape == (width, height):
                    remedy = "An image is turned upright by its EXIF tag, so turn its truth upright too."
                yield (
                    f"{self._parts()[role].path} has {values.shape[1]}×{values.shape[0]} pixels, "
                    f"but its image {self.image.path} has {width}×{height}. {remedy}"
                )


Locate = Callable[[str], ExampleFiles]
# The ids of a split in any order, and a picklable function that finds the files of each.
Index = tuple[Iterable[str], Locate]


@dataclass(frozen=True, eq=False)
class Split(Sequence[Example]):
    """Scenes that are read from disk when they are asked for. It can be sent to a DataLoader's workers."""

    name: str
    domain: Domain = field(repr=False)
    ids: tuple[str, ...] = field(repr=False)
    locate: Locate = field(repr=False)

    @cached_property
    def image_names(self) -> tuple[str, ...]:
        """Each image's file name without its ending."""
        return tuple(frame.image_name for frame in self.frames())

    def frames(self) -> Iterator[ExampleFiles]:
        return map(self.locate, self.ids)

    def subset(self, indices: Iterable[int]) -> "Split":
        """The scenes at `indices`, in that order."""
        return replace(self, ids=tuple(self.ids[index] for index in indices))

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "Example | Split":
        if isinstance(index, slice):
            return replace(self, ids=self.ids[index])
        scene, problems = self.locate(self.ids[index]).inspect()
        if scene is None:
            raise SegdepthError("\n".join(problems))
        return scene


@dataclass(frozen=True, eq=False)
class Dataset:
    """
    Attributes:
        root: Where it is, for messages.
        indexes: For each split's name, a function that lists it.
        default_split: The split that is scored when none is named.
    """

    root: Path
    domain: Domain = field(repr=False)
    indexes: Mapping[str, Callable[[], Index]] = field(repr=False)
    default_split: str = "test"

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.indexes)

    def split(self, name: str | None = None) -> Split:
        """The frames of one split, in the natural order of their ids."""
        name = self.default_split if name is None else name
        if name not in self.indexes:
            close = difflib.get_close_matches(name, self.splits, n=1) or self.splits[-1:]
            raise SegdepthError(
                f"{self.root} has no split {name!r}. It has: {', '.join(self.splits)}. "
                f"Add the split, or name one of those, as in --split {close[0]}."
            )
        ids, locate = self.indexes[name]()
        ordered = tuple(sorted(ids, key=natural_key))
        if not ordered:
            raise SegdepthError(f"The split {name!r} of {self.root} has no frames. Add some, or use another split.")
        return Split(name, self.domain, ordered, locate)


@dataclass(frozen=True)
class Layout(Generic[S]):
    """
    Attributes:
        name: The value of `layout` in a dataset.toml. Forms of one dataset share it.
        recognises: Whether a path holds this layout, or some of it. It is quick and reads no file.
        options: The keys that may stand beside `layout`, all with defaults.
        open: Takes the recognised paths: one, or two where both a dataset.toml's `root` and its own folder are.
    """

    name: str
    recognises: Callable[[Path], bool]
    options: type[S]
    open: Callable[[Sequence[Path], S], Dataset]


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
