"""What a score is: how it is counted from pixels, and how it follows from the counts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.tally import MetricState

Pixels = TypeVar("Pixels")


@dataclass
class Counts:
    """Where the scores of one image are counted.

    Attributes:
        tally: Its tables run on over all images.
        edges: Metres, the ends of the distance bands.
        row: What is kept of this image alone, by the name of the column.
    """

    tally: MetricState
    device: torch.device
    edges: tuple[float, ...] = ()
    row: dict[str, Tensor] = field(default_factory=dict)

    def add(self, column: str, amount: Tensor) -> None:
        """Adds a small int64 or float64 tensor to a column of the row."""
        self.row[column] = self.row[column] + amount if column in self.row else amount

    def column(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A column of the row, to be added to in place. It starts as zeros."""
        if name not in self.row:
            self.row[name] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.row[name]

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The same for a total over all images, which may be large."""
        return self.tally.table(name, shape, dtype, self.device)


@dataclass(frozen=True)
class Counted:
    """All that was counted for one task. `edges` are as in `Counts`."""

    rows: Rows
    tally: MetricState
    edges: tuple[float, ...]

    @property
    def pixels(self) -> int:
        return int(self.rows["pixels"].sum(dtype=np.int64))

    @cached_property
    def ranks(self) -> Array:
        """float64 (bins, 2): the right and the wrong pixels, from the most certain to the least. A bin is a tie."""
        return np.asfortranarray(self.tally.histogram.filled()[1].cpu().numpy(), np.float64)


@dataclass(frozen=True)
class Formula:
    """A number that follows from the rows, and so can be had per image, with an interval and in paired comparisons.

    Attributes:
        column: Where the rows lack it, the number is undefined.
        value: float64 (sets,), one for each set of images in the pool; NaN where undefined.
    """

    column: str
    value: Callable[[Rows, Pool], Array]

    def __call__(self, rows: Rows, pool: Pool) -> Array:
        return self.value(rows, pool) if self.column in rows else pool.mean(np.full(len(rows.ids), np.nan))


def per_pixel(column: str, index: int | None = None) -> Formula:
    """The sum of a column, or of its entry `index`, divided by the number of valid pixels."""

    def value(rows: Rows, pool: Pool) -> Array:
        return ratio(pool.total(rows[column] if index is None else rows[column][:, index]), pool.total(rows["pixels"]))

    return Formula(column, value)


@dataclass(frozen=True)
class Score(Generic[Pixels]):
    """
    Attributes:
        name: In `scores=` and in scores.json.
        count: Called for one part of an image after another. Scores that name the same function share its calls.
        finish: Called once after an image's last part.
        formula: Gives the entry `name`.
        entries: Gives further entries of the task's block, or in place of a formula: curves, and what needs a table.
        ranked: Whether `entries` reads `Counted.ranks`.
    """

    name: str
    better: Literal["higher", "lower"]
    count: Callable[[Pixels, Counts], None] | None = None
    finish: Callable[[Counts], None] | None = None
    formula: Formula | None = None
    entries: Callable[[Counted], dict[str, Any]] | None = None
    ranked: bool = False


def count_scores(scores: Iterable[Score[Pixels]], pixels: Pixels, counts: Counts) -> None:
    for count in dict.fromkeys(score.count for score in scores if score.count):
        count(pixels, counts)


def finish_scores(scores: Iterable[Score[Pixels]], counts: Counts) -> None:
    for finish in dict.fromkeys(score.finish for score in scores if score.finish):
        finish(counts)
