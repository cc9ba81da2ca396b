"""The definition of a score: how it counts pixels, and how its value follows from the counts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.pixels import select, sort_
from segdepth.metrics.rows import Array, Pool, Row, Rows, ratio

Pixels = TypeVar("Pixels")

_ROUNDING = 1e-6


@dataclass
class Counts:
    """The counters that the scores of one task add to while an image is scored.

    Attributes:
        tables: Running totals over all images, by name.
        edges: The ends of the distance bands, in metres.
        row: The counts of this image alone, by column name.
    """

    tables: dict[str, Tensor]
    device: torch.device
    edges: tuple[float, ...] = ()
    row: dict[str, Tensor] = field(default_factory=dict)

    def add(self, column: str, amount: Tensor) -> None:
        """Add a small int64 or float64 tensor to a column of the image's row."""
        self.row[column] = self.row[column] + amount if column in self.row else amount

    def column(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a column of the image's row, to be added to in place. It starts as zeros."""
        if name not in self.row:
            self.row[name] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.row[name]

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a total over all images, to be added to in place. It starts as zeros, and may be large."""
        table = self.tables[name] if name in self.tables else torch.zeros(shape, dtype=dtype, device=self.device)
        self.tables[name] = table.to(self.device)
        return self.tables[name]


def host_row(row: dict[str, Tensor]) -> Row:
    """Copy an image's counts and sums to the host. No image has 2³¹ pixels, so counts are kept in 32 bits."""
    small = {name: value if value.is_floating_point() else value.int() for name, value in row.items()}
    return {name: value.cpu().numpy().copy() for name, value in small.items()}


@dataclass(frozen=True)
class Totals:
    """Everything that was counted for one task, over all images.

    Attributes:
        tables, edges: As in `Counts`.
        ranks: float64 (bins, 2), the right and the wrong pixels from the most certain bin to the least. The pixels of
            one bin are tied.
    """

    rows: Rows
    tables: dict[str, Array]
    edges: tuple[float, ...]
    ranks: Array

    @property
    def pixels(self) -> int:
        return int(self.rows["pixels"].sum(dtype=np.int64))


@dataclass(frozen=True)
class Formula:
    """A score as a function of the per-image rows. It gets per-image values, an interval and paired comparisons.

    Attributes:
        column: The score is undefined if the rows lack this column.
        value: Returns float64 (sets,), one value for each set of images in the pool, and NaN where undefined.
    """

    column: str
    value: Callable[[Rows, Pool], Array]

    def __call__(self, rows: Rows, pool: Pool) -> Array:
        return self.value(rows, pool) if self.column in rows else pool.mean(np.full(len(rows.ids), np.nan))


def per_pixel(column: str, index: int | None = None) -> Formula:
    """Return the formula that divides the sum of a column, or of its entry `index`, by the number of valid pixels."""

    def value(rows: Rows, pool: Pool) -> Array:
        return ratio(pool.total(rows[column] if index is None else rows[column][:, index]), pool.total(rows["pixels"]))

    return Formula(column, value)


@dataclass(frozen=True)
class Score(Generic[Pixels]):
    """One score of segmentation or depth.

    Attributes:
        name: Its name in `scores=` and in scores.json.
        count: Called for each chunk of an image. A function that several scores share is called only once.
        finish: Called after the last chunk of an image.
        formula: Gives the entry `name` of scores.json.
        entries: Gives further entries, such as curves, or the score itself if it needs more than the rows.
        ranked: Whether `entries` reads `Totals.ranks`.
    """

    name: str
    better: Literal["higher", "lower"]
    count: Callable[[Pixels, Counts], None] | None = None
    finish: Callable[[Counts], None] | None = None
    formula: Formula | None = None
    entries: Callable[[Totals], dict[str, Any]] | None = None
    ranked: bool = False


def count_scores(scores: Iterable[Score[Pixels]], pixels: Pixels, counts: Counts) -> None:
    """Call each distinct `count` of the scores on one chunk of an image."""
    for count in dict.fromkeys(score.count for score in scores if score.count):
        count(pixels, counts)


def finish_scores(scores: Iterable[Score[Pixels]], counts: Counts) -> None:
    """Call each distinct `finish` of the scores."""
    for finish in dict.fromkeys(score.finish for score in scores if score.finish):
        finish(counts)


@dataclass(frozen=True)
class PixelErrors:
    """Which pixels of an image are wrong and how uncertain they are, in one form for both tasks.

    Attributes:
        uncertainty: float32 (H, W), higher where less certain.
        valid: bool (H, W), the pixels that have ground truth.
        wrong: bool (H, W), the valid pixels that are inaccurate.
    """

    uncertainty: Tensor
    valid: Tensor
    wrong: Tensor

    @cached_property
    def values(self) -> tuple[Tensor, Tensor]:
        """The uncertainties of the valid pixels and those of the wrong ones, float32 (N,) and (M,), in any order."""
        return select(self.uncertainty, self.valid), select(self.uncertainty, self.wrong)

    @cached_property
    def ascending(self) -> tuple[Tensor, Tensor]:
        """`values`, sorted in place."""
        return sort_(self.values[0]), sort_(self.values[1])

    def __getitem__(self, window: tuple[slice, slice]) -> "PixelErrors":
        return PixelErrors(self.uncertainty[window], self.valid[window], self.wrong[window])

    def under(self, protocol: str) -> "PixelErrors":
        """Apply a protocol. The paper's counts every pixel, and one without truth as inaccurate."""
        if protocol == "masked":
            return self
        return PixelErrors(self.uncertainty, torch.ones_like(self.valid), self.wrong | ~self.valid)

    def without_rounding_noise(self, scale: float, share: float = math.inf) -> "PixelErrors":
        """Make the uncertainty constant if it varies only by rounding, which would otherwise rank the pixels.

        Args:
            scale: The magnitude of the numbers that the uncertainty was computed from, if it can be far smaller.
            share: The most that rounding can change the uncertainty by, relative to itself.
        """
        values, _ = self.values
        if len(values) == 0:
            return self
        low, high = torch.stack(values.aminmax()).tolist()
        rounding = _ROUNDING * (abs(high) + scale)
        if not 0 < high - low <= rounding or (high - low) / share > abs(high):
            return self
        noise = (self.uncertainty - high).abs_() <= rounding
        return replace(self, uncertainty=self.uncertainty.masked_fill(noise, high))
