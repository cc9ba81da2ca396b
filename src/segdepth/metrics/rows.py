"""The row of counts and sums that is kept for each image, and pooling and resampling of rows."""

import itertools
import math
import uuid
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Row = dict[str, Array]

REPLICATES = 1000
_MAX_WEIGHTS = 2**18
_UNNAMED = "\0"
_FEWEST_GROUPS, _BLOCKS = 5, 10
_arrivals = itertools.count()


def new_id() -> str:
    """Return a unique id for an image that came without one. These ids sort in the order of their making."""
    return f"{_UNNAMED}{next(_arrivals):012d}{uuid.uuid4().hex}"


def is_named(image: str) -> bool:
    """Return whether the id was given by the user, and not by `new_id`."""
    return not image.startswith(_UNNAMED)


def ratio(part: ArrayLike, whole: ArrayLike) -> Array:
    """Divide in float64, with NaN where `whole` is 0."""
    return np.asarray(np.divide(part, np.where(np.equal(whole, 0), np.nan, whole)))


@dataclass(frozen=True)
class Rows:
    """The rows of one task as columns, each with the images along its first axis."""

    ids: list[str]
    columns: dict[str, Array]

    @classmethod
    def of(cls, rows: Mapping[str, Row]) -> "Rows":
        """Stack rows in an order that does not depend on their arrival, so that no resampling does."""
        ids = sorted(filter(is_named, rows))
        ids += sorted((image for image in rows if not is_named(image)), key=lambda image: _sort_key(rows[image]))
        columns = {name: np.empty((len(ids), *each.shape), each.dtype) for name, each in rows[ids[0]].items()}
        for index, row in enumerate(map(rows.__getitem__, ids)):
            # A run that a later release resumed may have a new column for only some images. That score is then null.
            columns = {name: column for name, column in columns.items() if name in row}
            for name, column in columns.items():
                np.copyto(column[index, ...], row[name])
        return cls(ids, columns)

    @property
    def groups(self) -> Array:
        """int (images,), from 0 without gaps. Images with one number are not independent, and are drawn together."""
        return self.columns.get("group", np.arange(len(self.ids)))

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    def grouped(self, keys: ArrayLike) -> "Rows":
        """Return the same rows, with the images that have equal keys in one group."""
        distinct, groups = np.unique(keys, return_inverse=True)
        return self if len(distinct) == len(self.ids) else Rows(self.ids, self.columns | {"group": groups})

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns


def _sort_key(row: Row) -> list[list[float]]:
    # Counts go first because rounding cannot reorder them.
    return [
        row[name].ravel()[:8].tolist() for name in sorted(row, key=lambda name: (row[name].dtype.kind != "i", name))
    ]


@dataclass(frozen=True)
class Pool:
    """Sets of images. What its methods return has one entry per set along the first axis.

    Attributes:
        weights: float64 (sets, images): how often each set holds each image. None makes each image a set.
    """

    weights: Array | None

    @classmethod
    def whole(cls, images: int) -> "Pool":
        return cls(np.ones((1, images)))

    def total(self, values: Array) -> Array:
        """Return the float64 sum of (images, ...) over each set."""
        return values.astype(np.float64) if self.weights is None else np.tensordot(self.weights, values, 1)

    def mean(self, values: Array) -> Array:
        """Return the mean over those images of each set where the value is not NaN."""
        defined = ~np.isnan(values)
        return ratio(self.total(np.where(defined, values, 0)), self.total(defined))


def resampling_units(originals: Mapping[str, str], groups: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Return the unit that the bootstrap draws each image with, by id, and "images", "groups" or "blocks".

    A few groups, such as two videos, are too few to draw from, so they are cut into blocks of consecutive frames.

    Args:
        originals: By id, in the order of the frames: the photograph that each was made from.
        groups: By id, for the images that belong to one.
    """
    members: dict[tuple[str, str], list[str]] = {}
    for original, image in {original: image for image, original in originals.items()}.items():
        members.setdefault(("group", groups[image]) if image in groups else ("image", original), []).append(original)
    count = sum(map(len, members.values()))
    if len(members) == count:
        return dict(originals), "images" if count == len(originals) else "groups"
    length = count if len(members) >= _FEWEST_GROUPS else max(2, math.ceil(count / _BLOCKS))
    units: dict[str, str] = {}
    for frames in members.values():
        blocks = math.ceil(len(frames) / length)
        units |= {frame: f"{frames[0]}/{index * blocks // len(frames)}" for index, frame in enumerate(frames)}
    kind = "groups" if len(set(units.values())) == len(members) else "blocks"
    return {image: units[original] for image, original in originals.items()}, kind


def resamples(rows: Rows) -> Iterator[Pool]:
    """Yield `REPLICATES` bootstrap draws of the groups of images, some at a time. Equal groups give equal draws."""
    generator, groups, count = np.random.default_rng(0), rows.groups, rows.group_count
    step = max(1, _MAX_WEIGHTS // len(groups))
    for start in range(0, REPLICATES, step):
        draws = generator.integers(count, size=(min(step, REPLICATES - start), count))
        yield Pool(np.stack([np.bincount(draw, minlength=count)[groups] for draw in draws]).astype(np.float64))


def interval(values: Array, groups: int) -> list[float] | None:
    """Return the middle 95 % of the replicates in which the score is defined, or None for one group of images."""
    defined = values[np.isfinite(values)]
    return None if groups < 2 or len(defined) == 0 else np.quantile(defined, [0.025, 0.975]).tolist()


class PackedRows(MutableMapping[str, Row]):
    """Rows by image id, packed into one buffer. Reading a row gives a copy.

    Dicts of arrays would be many small allocations between each image's large temporaries. That fragments the heap, and
    the process would grow by far more than the rows.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._places: dict[str, tuple[int, np.dtype]] = {}
        self._layouts: dict[np.dtype, np.dtype] = {}  # so that equal ones are one object

    def copy(self) -> "PackedRows":
        other = PackedRows()
        other._buffer, other._places, other._layouts = self._buffer.copy(), dict(self._places), dict(self._layouts)
        return other

    def __setitem__(self, image: str, row: Row) -> None:
        layout = np.dtype([(name, each.dtype, each.shape) for name, each in row.items()], align=True)
        self._places[image] = len(self._buffer), self._layouts.setdefault(layout, layout)
        record = np.zeros((), layout)
        for name, each in row.items():
            record[name] = each
        self._buffer += record.tobytes()

    def __getitem__(self, image: str) -> Row:
        start, layout = self._places[image]
        record = np.ndarray((), layout, self._buffer[start : start + layout.itemsize])
        return {name: record[name] for name in layout.names or ()}

    def __delitem__(self, image: str) -> None:
        del self._places[image]

    def __contains__(self, image: object) -> bool:
        return image in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
