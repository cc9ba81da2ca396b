"""The definition of a score: how it counts pixels, and how its value follows from the counts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.order import Selection, Sorted, select
from segdepth.metrics.pixels import on_host
from segdepth.metrics.rows import Array, Pool, Rows, ratio

Pixels = TypeVar("Pixels")

_ROUNDING = 1e-6


@dataclass
class Counts:
    """The counters that the scores of one task add to while a batch is scored.

    Attributes:
        tables: Running totals over all images, by name.
        images: The size of the batch, B.
        edges: The ends of the distance bands, in metres.
        row: The counts of each image of the batch, (B, ...), by column name.
    """

    tables: dict[str, Tensor]
    device: torch.device
    images: int
    edges: tuple[float, ...] = ()
    row: dict[str, Tensor] = field(default_factory=dict)

    def add(self, column: str, amount: Tensor) -> None:
        """Add a small int64 or float64 tensor (B, ...) to a column of the images' rows."""
        self.row[column] = self.row[column] + amount if column in self.row else amount

    def column(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a column of the images' rows, (B, *shape), to be added to in place. It starts as zeros."""
        if name not in self.row:
            self.row[name] = torch.zeros(self.images, *shape, dtype=dtype, device=self.device)
        return self.row[name]

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a total over all images, to be added to in place. It starts as zeros, and may be large."""
        table = self.tables[name] if name in self.tables else torch.zeros(shape, dtype=dtype, device=self.device)
        self.tables[name] = table.to(self.device)
        return self.tables[name]


@dataclass(frozen=True)
class Totals:
    """Everything that was counted for one task, over all images.

    Attributes:
        tables, edges: As in `Counts`.
        ranks: float64 (bins, 2), the right and the wrong pixels from the most certain bin to the least. The pixels of
            one bin are tied. There may be a million bins, so they stay on their device.
    """

    rows: Rows
    tables: dict[str, Array]
    edges: tuple[float, ...]
    ranks: Tensor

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
        better: None for a figure that only describes.
        count: Called for each chunk of a batch. A function that several scores share is called only once.
        finish: Called after the last chunk of a batch.
        formula: Gives the entry `name` of scores.json.
        entries: Gives further entries, such as curves, or the score itself if it needs more than the rows.
        ranked: Whether `entries` reads `Totals.ranks`.
    """

    name: str
    better: Literal["higher", "lower"] | None
    count: Callable[[Pixels, Counts], None] | None = None
    finish: Callable[[Counts], None] | None = None
    formula: Formula | None = None
    entries: Callable[[Totals], dict[str, Any]] | None = None
    ranked: bool = False


def count_scores(scores: Iterable[Score[Pixels]], pixels: Pixels, counts: Counts) -> None:
    """Call each distinct `count` of the scores on one chunk of a batch."""
    for count in dict.fromkeys(score.count for score in scores if score.count):
        count(pixels, counts)


def finish_scores(scores: Iterable[Score[Pixels]], counts: Counts) -> None:
    """Call each distinct `finish` of the scores."""
    for finish in dict.fromkeys(score.finish for score in scores if score.finish):
        finish(counts)


@dataclass(frozen=True)
class PixelErrors:
    """Which pixels of a batch are wrong and how uncertain they are, in one form for both tasks.

    Attributes:
        uncertainty: float32 (B, H, W), higher where less certain.
        valid: bool (B, H, W), the pixels that have ground truth.
        wrong: bool (B, H, W), the valid pixels that are inaccurate.
    """

    uncertainty: Tensor
    valid: Tensor
    wrong: Tensor

    @cached_property
    def values(self) -> tuple[Selection, Selection]:
        """The uncertainties of the valid pixels, and those of the wrong ones."""
        return select(self.uncertainty, self.valid), select(self.uncertainty, self.wrong)

    @cached_property
    def ascending(self) -> tuple[Sorted, Sorted]:
        """`values`, sorted."""
        return self.values[0].sort(), self.values[1].sort()

    def __getitem__(self, window: tuple[slice, slice]) -> "PixelErrors":
        inside = (slice(None), *window)
        return PixelErrors(self.uncertainty[inside], self.valid[inside], self.wrong[inside])

    def under(self, protocol: str) -> "PixelErrors":
        """Apply a protocol. The paper's counts every pixel, and one without truth as inaccurate."""
        if protocol == "masked":
            return self
        return PixelErrors(self.uncertainty, torch.ones_like(self.valid), self.wrong | ~self.valid)

    def without_rounding_noise(self, scale: float, share: float = math.inf) -> "PixelErrors":
        """Make an image's uncertainty constant if it varies only by rounding, which would otherwise rank the pixels.

        Args:
            scale: The magnitude of the numbers that the uncertainty was computed from, if it can be far smaller.
            share: The most that rounding can change the uncertainty by, relative to itself.
        """
        low, high = self.values[0].extremes.double()[:, :, None, None].unbind(1)
        spread, rounding = high - low, _ROUNDING * (high.abs() + scale)
        is_noise = (spread > 0) & (spread <= rounding) & (spread / share <= high.abs())
        if on_host(is_noise.device) and not is_noise:
            return self
        high = high.float()
        noise = ((self.uncertainty - high).abs_() <= rounding.float()) & is_noise
        return replace(self, uncertainty=torch.where(noise, high, self.uncertainty))
