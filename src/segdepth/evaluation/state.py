"""The counts of an unfinished run on disk."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from segdepth.core.arrays import read_versioned, write_arrays
from segdepth.core.errors import SegdepthError
from segdepth.metrics.results import flatten_rows, gather_rows
from segdepth.metrics.rows import Array, Rows
from segdepth.metrics.tally import Basis, Snapshot

STATE_FORMAT = 1


def write_state(path: Path, snapshots: Mapping[str, Snapshot], seen: Mapping[str, str]) -> None:
    """`seen` has the use that the model made of each frame so far that it has seen, by id."""
    arrays: dict[str, Any] = {"format": np.array(STATE_FORMAT)}
    layout = {}
    for part, snapshot in snapshots.items():
        if snapshot.rows:
            arrays |= flatten_rows(Rows.of(snapshot.rows), part)
        for name, (_, cells, values) in snapshot.totals.items():
            arrays |= {f"{part}/cells/{name}": cells, f"{part}/values/{name}": values}
        if snapshot.histogram is not None:
            arrays |= dict(zip(_histogram_keys(part), snapshot.histogram, strict=True))
        layout[part] = {"basis": snapshot.basis, "shapes": {name: each[0] for name, each in snapshot.totals.items()}}
    write_arrays(path, arrays | {"layout": np.array(json.dumps(layout)), "seen": np.array(json.dumps(seen))})


def read_state(path: Path) -> tuple[dict[str, Snapshot], dict[str, str]]:
    arrays = read_versioned(path, STATE_FORMAT)
    try:
        layout, seen = (json.loads(arrays[name].item()) for name in ("layout", "seen"))
        return {part: _snapshot(arrays, part, **each) for part, each in layout.items()}, seen
    except (KeyError, TypeError, ValueError) as error:
        raise SegdepthError(f"{path} is damaged ({error!r}). Delete it, and scoring starts anew.") from error


def _snapshot(arrays: dict[str, Array], part: str, basis: list[Any] | None, shapes: dict[str, list[int]]) -> Snapshot:
    rows = gather_rows(arrays, part) or Rows([], {})
    by_id = {
        image: {name: np.asarray(column[index]) for name, column in rows.columns.items()}
        for index, image in enumerate(rows.ids)
    }
    totals = {
        name: (tuple(shape), arrays[f"{part}/cells/{name}"], arrays[f"{part}/values/{name}"])
        for name, shape in shapes.items()
    }
    span, keys, counts = _histogram_keys(part)
    histogram = (tuple(arrays[span].tolist()), arrays[keys], arrays[counts]) if span in arrays else None
    return Snapshot(Basis(*basis) if basis else None, by_id, totals, histogram)


def _histogram_keys(part: str) -> list[str]:
    return [f"{part}/histogram/{name}" for name in ("span", "keys", "counts")]
