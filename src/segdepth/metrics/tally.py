"""Everything that is remembered of one task: totals of a fixed size, and a row per image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.metrics.histogram import FineHistogram
from segdepth.metrics.packed import PackedRows
from segdepth.metrics.rows import Array, Row


class Basis(NamedTuple):
    """What the scores of a task rest on. Images that differ in it cannot be pooled."""

    measure: str | None
    has_variance: bool = False

    def __str__(self) -> str:
        measure = f"the uncertainty {self.measure!r}" if self.measure else "no uncertainty"
        return measure + (" and a variance" if self.has_variance else "")


@dataclass
class Snapshot:
    """A tally on the host and without its empty cells, to be stored or sent."""

    basis: Basis | None
    rows: Mapping[str, Row]
    totals: dict[str, tuple[tuple[int, ...], Array, Array]]  # the shape, the flat cells in use and their values
    histogram: tuple[tuple[int, int], Array, Array] | None  # the span, the keys and the counts

    @property
    def nbytes(self) -> int:
        tables = [*self.totals.values(), *([self.histogram] if self.histogram else [])]
        arrays = [array for table in tables for array in table[1:]]
        return sum(array.nbytes for array in arrays + [each for row in self.rows.values() for each in row.values()])


@dataclass
class MetricState:
    basis: Basis | None = None
    rows: PackedRows = field(default_factory=PackedRows)
    totals: dict[str, Tensor] = field(default_factory=dict)
    histogram: FineHistogram = field(default_factory=FineHistogram)

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The running total `name` on `device`, to be added to in place. It starts as zeros."""
        table = self.totals[name] if name in self.totals else torch.zeros(shape, dtype=dtype, device=device)
        self.totals[name] = table.to(device)
        return self.totals[name]

    def array(self, name: str) -> Array:
        return self.totals[name].cpu().numpy()

    def require(self, basis: Basis | None, source: object) -> None:
        """Refuses what cannot be pooled with the images so far."""
        if None not in (basis, self.basis) and basis != self.basis:
            raise SegdepthError(
                f"{source} has {basis}, but earlier images had {self.basis}. Give the same maps for every image."
            )

    def snapshot(self) -> Snapshot:
        totals: dict[str, Any] = {}
        for name, table in self.totals.items():
            cells = table.view(-1).nonzero()[:, 0]
            totals[name] = (tuple(table.shape), cells.cpu().numpy(), table.view(-1)[cells].cpu().numpy())
        keys, counts = (each.cpu().numpy() for each in self.histogram.filled())
        histogram = None if self.histogram.span is None else (self.histogram.span, keys, counts)
        return Snapshot(self.basis, self.rows.copy(), totals, histogram)

    def add(self, other: Snapshot) -> None:
        """Takes in the counts of other images."""
        self.basis = self.basis or other.basis
        self.rows.update(other.rows)
        self._shift(other, 1)

    def remove(self, other: Snapshot) -> None:
        """Undoes `add`."""
        for image in other.rows:
            del self.rows[image]
        self._shift(other, -1)

    def _shift(self, other: Snapshot, sign: int) -> None:
        for name, (shape, cells, values) in other.totals.items():
            amounts = torch.from_numpy(sign * values)
            device = self.totals.get(name, amounts).device
            table = self.table(name, shape, amounts.dtype, device)
            table.view(-1).index_add_(0, torch.from_numpy(cells).to(device), amounts.to(device))
        if other.histogram is not None:
            span, keys, counts = other.histogram
            self.histogram.absorb(span, torch.from_numpy(keys), torch.from_numpy(sign * counts))


def to_row(**values: Tensor) -> Row:
    """Brings an image's counts and sums to the host. No image has 2³¹ pixels, so counts need only 32 bits."""
    small = {name: value if value.is_floating_point() else value.int() for name, value in values.items()}
    return {name: value.cpu().numpy().copy() for name, value in small.items()}
