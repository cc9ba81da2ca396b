"""The accumulated state of one task's metrics: totals of a fixed size, and a row per image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.metrics.pixels import add_at, pixel_chunks
from segdepth.metrics.rows import Array, PackedRows, Row

_MAX_BINS = 2**20
_EXACT_KEYS = 2**16
_WIDEST_BIN = 2**13


def _keys(values: Tensor) -> Tensor:
    """int32 with the order of the float32 values; neighbouring floats get neighbouring keys."""
    bits = (values + 0.0).view(torch.int32)  # adding zero turns −0 into 0
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


class FineHistogram:
    """Bins of consecutive float32 values, as narrow as the range seen so far allows.

    Values that span every decade keep 12 bits of their mantissa, and values that crowd together keep all. The highest
    values get a bin each, since AUPR hangs on their order and entropy piles up under its ceiling. The bins follow from
    the two extremes alone, so the order of the data makes no difference.
    """

    def __init__(self) -> None:
        self.span: tuple[int, int] | None = None  # the least and the greatest key
        self._shift, self._first, self._knee = 0, 0, 0  # keys from the knee upwards are not merged
        self._counts = torch.zeros(2, 0, dtype=torch.int64, device="cpu")  # all pixels, and the wrong ones

    def add(self, uncertainty: Tensor, of_wrong: Tensor) -> None:
        """Counts pixels by their float32 (N,) uncertainty. `of_wrong` (M,) repeats the values of the wrong ones."""
        if len(uncertainty) == 0:
            return
        extremes = torch.stack(uncertainty.aminmax())
        if extremes.isnan().any():
            raise SegdepthError("An uncertainty is NaN. Score again with check=True to learn which input causes it.")
        low, high = _keys(extremes).tolist()
        self._counts = self._counts.to(uncertainty.device)
        self._cover(low, high)
        for (values,) in pixel_chunks(uncertainty):
            add_at(self._counts[0], self._bins(_keys(values)))
        for (values,) in pixel_chunks(of_wrong):
            add_at(self._counts[1], self._bins(_keys(values)))

    def filled(self) -> tuple[Tensor, Tensor]:
        """The bins in use, ascending: their least keys, int64 (N,), and their right and wrong pixels, int64 (N, 2)."""
        used = self._counts[0].nonzero()[:, 0]
        pixels, wrong = (counts.index_select(0, used) for counts in self._counts)
        merged = used.clamp(max=(self._knee >> self._shift) - self._first)
        return (merged + self._first) * 2**self._shift + (used - merged), torch.stack([pixels - wrong, wrong], 1)

    def absorb(self, span: tuple[int, int], keys: Tensor, counts: Tensor) -> None:
        """Adds what another histogram, with that span, gave as `filled`."""
        self._cover(*span)
        self._put(keys, counts)

    def _cover(self, low: int, high: int) -> None:
        if self.span is not None:
            low, high = min(low, self.span[0]), max(high, self.span[1])
        self.span = (low, high)
        shift = next(shift for shift in range(32) if (high >> shift) - (low >> shift) < _MAX_BINS)
        knee = (high - _EXACT_KEYS) // _WIDEST_BIN * _WIDEST_BIN
        first = min(low, knee) >> shift
        if (shift, first, knee) != (self._shift, self._first, self._knee) or self._counts.numel() == 0:
            earlier = self.filled()
            self._shift, self._first, self._knee = shift, first, knee
            self._counts = self._counts.new_zeros(2, (knee >> shift) - first + _EXACT_KEYS + _WIDEST_BIN)
            self._put(*earlier)

    def _put(self, keys: Tensor, counts: Tensor) -> None:
        device = self._counts.device
        bins, (right, wrong) = self._bins(keys.to(device)), counts.to(device).T
        add_at(self._counts[0], bins, right + wrong)
        add_at(self._counts[1], bins, wrong)

    def _bins(self, keys: Tensor) -> Tensor:
        merged = keys.clamp(max=self._knee)
        return (keys - merged).add_(merged >> self._shift).sub_(self._first)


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
