"""The accumulated state of one task's metrics: tables of a fixed size, and a row per image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.metrics.ranking import FineHistogram
from segdepth.metrics.rows import Array, PackedRows, Row, Rows
from segdepth.metrics.score import Totals


class Basis(NamedTuple):
    """The uncertainty that a task is scored with. Images that differ in it cannot be pooled."""

    measure: str | None
    has_variance: bool = False
    only_labels: bool = False

    def __str__(self) -> str:
        measure = f"the uncertainty {self.measure!r}" if self.measure else "no uncertainty"
        if self.only_labels:
            return f"labels without probabilities, and {measure}"
        return measure + (" and a variance" if self.has_variance else "")


@dataclass
class Snapshot:
    """A `MetricState` on the host and without its empty cells, to be stored or sent."""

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
    """What has been counted for "segmentation", "depth" or "joint"."""

    basis: Basis | None = None
    rows: PackedRows = field(default_factory=PackedRows)
    tables: dict[str, Tensor] = field(default_factory=dict)
    histogram: FineHistogram = field(default_factory=FineHistogram)

    def totals(self, rows: Rows, edges: tuple[float, ...]) -> Totals:
        """Return the counts as the formulas take them. `rows` are this state's rows, stacked."""
        tables = {name: table.cpu().numpy() for name, table in self.tables.items()}
        return Totals(rows, tables, edges, self.histogram.ranks())

    def require(self, basis: Basis | None, source: object) -> None:
        """Refuse counts that cannot be pooled with the images so far."""
        if None not in (basis, self.basis) and basis != self.basis:
            raise SegdepthError(
                f"{source} has {basis}, but earlier images had {self.basis}. Give the same maps for every image."
            )

    def snapshot(self) -> Snapshot:
        """Return a compact copy on the host."""
        totals = {}
        for name, table in self.tables.items():
            cells = table.view(-1).nonzero()[:, 0]
            totals[name] = (tuple(table.shape), cells.cpu().numpy(), table.view(-1)[cells].cpu().numpy())
        keys, counts = (each.cpu().numpy() for each in self.histogram.filled())
        histogram = None if self.histogram.span is None else (self.histogram.span, keys, counts)
        return Snapshot(self.basis, self.rows.copy(), totals, histogram)

    def add(self, other: Snapshot) -> None:
        """Add the counts of other images."""
        self.basis = self.basis or other.basis
        self.rows.update(other.rows)
        self._add_tables(other, sign=1)

    def remove(self, other: Snapshot) -> None:
        """Undo `add`."""
        for image in other.rows:
            del self.rows[image]
        self._add_tables(other, sign=-1)

    def _add_tables(self, other: Snapshot, sign: int) -> None:
        for name, (shape, cells, values) in other.totals.items():
            amounts = torch.from_numpy(sign * values)
            if name not in self.tables:
                self.tables[name] = amounts.new_zeros(shape)
            table = self.tables[name]
            table.view(-1).index_add_(0, torch.from_numpy(cells).to(table.device), amounts.to(table.device))
        if other.histogram is not None:
            span, keys, counts = other.histogram
            self.histogram.merge(span, torch.from_numpy(keys), torch.from_numpy(sign * counts))
