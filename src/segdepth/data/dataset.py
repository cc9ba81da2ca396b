"""A dataset and its splits, whatever their layout on disk."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import overload

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.scene import Example
from segdepth.data.frame import ExampleFiles
from segdepth.data.listing import natural_key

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
