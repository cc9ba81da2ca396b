"""Rows by id, packed into one buffer.

As dicts of arrays they would be many small allocations between each image's large temporaries. Those then no longer fit
into the gaps, and the process grows by far more than the rows.
"""

from collections.abc import Iterator, MutableMapping

import numpy as np

from segdepth.metrics.rows import Row


class PackedRows(MutableMapping[str, Row]):
    """Reading a row gives a copy."""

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
