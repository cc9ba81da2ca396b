"""What a score is: the pixels that it sees, how it counts them, and its formula."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from segdepth.core.devices import row_chunks
from segdepth.core.fusion import top_class
from segdepth.metrics.pixels import holds
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.state import MetricState


class ClassPixels:
    """Some pixels of one image. What not every score needs is computed on first use. Change nothing in place.

    The void pixels are among them, since removing them costs more than counting them with the weight 0.

    Attributes:
        classes: Their number, C.
        probs: float32 (C, N).
        valid: bool (N,), the pixels that have a label.
        labels: int32 (N,), and 0 where void.
        confidence: float32 (N,), the highest probability.
        predicted: int32 (N,), the first class that has it.
        wrong: bool (N,), the valid pixels whose predicted class is not their label.
    """

    def __init__(self, probs: Tensor, labels: Tensor, bins: int) -> None:
        """From (C, rows, W), and integer (rows, W) labels that are negative where void. `bins` are ECE's."""
        confidence, predicted = top_class(probs.transpose(0, 1)[:, :, None])  # threads share the rows of a batch
        self.confidence, self.predicted = confidence.flatten(), predicted.flatten().int()
        self.classes, self.bins, self.probs = len(probs), bins, probs.flatten(1)
        self.valid, self.labels = holds(labels.flatten(), operator.ge, 0), labels.flatten().int().clamp(min=0)
        self.wrong = holds(self.predicted, operator.ne, self.labels) & self.valid

    @cached_property
    def weights(self) -> Tensor:
        """int64 (N,): 1 where valid and 0 where void."""
        return self.valid.long()

    @cached_property
    def exact_weights(self) -> Tensor:
        """The same in float64."""
        return self.valid.view(torch.uint8).double()

    @cached_property
    def outcome(self) -> Tensor:
        """int32 (N,), a cell of a (C, bins, 3) table: by predicted class, by confidence, and void, right or wrong."""
        group = self.predicted
        if self.bins > 1:
            group = self.confidence_bin(self.bins).add_(self.predicted, alpha=self.bins)
        return (self.valid.view(torch.uint8) + self.wrong.view(torch.uint8)).int().add_(group, alpha=3)

    @cached_property
    def exact_confidence(self) -> Tensor:
        """float64 (N,)."""
        return self.confidence.double()

    @cached_property
    def of_label(self) -> Tensor:
        """float32 (N,), the probability of the label."""
        return self.probs.gather(0, self.labels.long()[None])[0]

    def confidence_bin(self, bins: int) -> Tensor:
        """int32 (N,), a new tensor. The bins are equal and include their lower edge, and the last also includes 1."""
        return (self.exact_confidence * bins).int().clamp_(0, bins - 1)

    def row_chunks(self) -> Iterator[slice]:
        """Slices of the N pixels whose probabilities fit the cache, with a few temporaries."""
        return row_chunks(len(self.labels), self.classes, self.probs.device)

    def over_classes(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """(N,), by a function from probabilities (C, n) to (n,), which gets one band at a time."""
        return torch.cat([reduce(self.probs[:, band]) for band in self.row_chunks()])

    def total(self, values: Tensor) -> Tensor:
        """float64 (): the sum of finite (N,) values over the valid pixels."""
        return values.double() @ self.exact_weights


DELTA = 1.25


@dataclass(frozen=True)
class DepthPixels:
    """Some valid pixels of one image. What not every score needs is computed on first use. Change nothing in place.

    Attributes:
        depth: float (N,), metres, as predicted.
        truth: float (N,), metres.
        factor: float (N,), the larger of their two ratios.
        variance: float (N,), square metres; None if the prediction has none.
    """

    depth: Tensor
    truth: Tensor
    factor: Tensor
    variance: Tensor | None

    @cached_property
    def error(self) -> Tensor:
        """float64 (N,), metres, without its sign."""
        return (self.depth.double() - self.exact_truth).abs_()

    @cached_property
    def squared(self) -> Tensor:
        """float64 (N,), the error's square."""
        return self.error * self.error

    @cached_property
    def relative(self) -> Tensor:
        """float64 (N,), the error ÷ the truth."""
        return self.error / self.exact_truth

    @cached_property
    def exact_truth(self) -> Tensor:
        """float64 (N,), metres."""
        return self.truth.double()


def factor(depth: Tensor, truth: Tensor) -> Tensor:
    """The larger of the two ratios. It keeps the inputs' precision, in which 1 / 0.8 is 1.25 as its author meant."""
    return torch.maximum(depth, truth).div_(torch.minimum(depth, truth).clamp_(min=0).abs_())


def within(factors: Tensor, power: int = 1) -> Tensor:
    """bool, shaped as `factors`: where δ of that power is met."""
    return holds(factors, operator.lt, DELTA**power)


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
