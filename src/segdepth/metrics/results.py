"""A result folder: the scores, and the per-image rows that intervals and comparisons need."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segdepth.core.errors import SegdepthError, argument
from segdepth.metrics.rows import Array, Pool, Rows
from segdepth.metrics.settings import SCORES, TASKS, Scoring
from segdepth.metrics.summary import headline_scores
from segdepth.storage.arrays import read_versioned, write_arrays
from segdepth.storage.defaults import parse_stored
from segdepth.storage.files import check_format, read_json, write_csv, write_json
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import RunDir, finish_replacement

FORMAT = 1
SCORES_FILE, _ROWS_FILE, _TABLE_FILE = "scores.json", "images.npz", "images.csv"


@dataclass(frozen=True)
class Result:
    """The scores of one run, and the per-image rows behind them.

    Attributes:
        scores: The content of scores.json.
        rows: By "segmentation", "depth" and "joint", for those that were scored.
    """

    scores: dict[str, Any]
    rows: dict[str, Rows]

    @property
    def scoring(self) -> Scoring:
        return parse_stored(Scoring, self.scores["settings"], SCORES_FILE)

    def write(self, out: RunDir) -> None:
        """Write the result's files. scores.json comes last, so that it marks a finished result."""
        arrays = {"format": np.array(FORMAT)}
        for part, rows in self.rows.items():
            arrays |= flatten_rows(rows, part)
        write_arrays(out.file(_ROWS_FILE), arrays | {"seal": np.array(_seal(self.scores, arrays))})
        self._write_table(out.file(_TABLE_FILE))
        write_json(out.file(SCORES_FILE), self.scores)

    def _write_table(self, path: Path) -> None:
        columns = {}
        for task, rows in self.rows.items():
            if task in TASKS:
                scores = {"pixels": rows["pixels"], **headline_scores(rows, Pool(None), self.scoring, task)}
                for repeated in ("rmse_per_image", "silog_per_image"):
                    scores.pop(repeated, None)
                for name, values in scores.items():
                    columns[f"{task}/{name}"] = dict(zip(rows.ids, values.tolist(), strict=True))
        for name, value in depth_conditions(self.scores["depth"]).items():
            columns[f"depth/{name}"] = dict.fromkeys(self.rows["depth"].ids, value)
        ids = sorted({image for rows in self.rows.values() for image in rows.ids})
        write_csv(path, ["id", *columns], ([image, *(each.get(image) for each in columns.values())] for image in ids))


def depth_conditions(block: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return how the ground truth was used to predict depth: "aligned" and "known_points", if any."""
    return {key: value for key, value in (block or {}).items() if key in ("aligned", "known_points")}


def resampled(result: Result, task: str) -> dict[str, Any]:
    """Return the "unit" that a task's intervals resample, "images", "groups" or "blocks", and their "count"."""
    rows = result.rows[task]
    unit = result.scores.get("resampled", {"unit": "groups"})["unit"]  # the first release did not record it
    return {"unit": unit if rows.group_count < len(rows.ids) else "images", "count": rows.group_count}


def flat_scores(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the finite numbers of scores.json by names such as "segmentation/miou", for a logger.

    Curves, intervals, settings and undefined scores are left out.
    """
    blocks = {name: scores.get(name) for name in (*SCORES, "unfamiliar")}
    flags = {"depth/aligned": 1.0} if "aligned" in depth_conditions(scores.get("depth")) else {}
    return dict(_numbers(blocks, "")) | flags


def _numbers(block: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in block.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield prefix + name, float(value)


def read_result(folder: Path) -> Result:
    """Read a result folder, and refuse one whose files were changed."""
    finish_replacement(folder)
    if not (folder / SCORES_FILE).is_file():
        raise SegdepthError(
            f"{folder} has no {SCORES_FILE}. Name the folder of a finished evaluation, or one that a Scorer saved."
        )
    scores = read_json(folder / SCORES_FILE)
    check_format(scores.get("format"), FORMAT, folder / SCORES_FILE)
    parse_stored(Scoring, scores.get("settings", "missing"), f"{folder / SCORES_FILE}, settings")
    arrays = read_versioned(folder / _ROWS_FILE, FORMAT)
    if str(arrays.pop("seal", None)) != _seal(scores, arrays):
        raise SegdepthError(
            f"{folder / _ROWS_FILE} does not belong to the {folder / SCORES_FILE} beside it, or one of them has been "
            f"changed. Score again, with {argument('overwrite', True)}."
        )
    return Result(scores, {part: each for part in SCORES if (each := gather_rows(arrays, part))})


def _seal(scores: Any, arrays: Mapping[str, Array]) -> str:
    """Return a digest of both files' content. Readers rely on every key and shape being as it was written."""
    described = {
        name: [each.dtype.str, each.shape, hashlib.sha256(each.tobytes()).hexdigest()] for name, each in arrays.items()
    }
    return json_digest([scores, described], 32)


def flatten_rows(rows: Rows, part: str) -> dict[str, Array]:
    """Return the rows as named arrays for an .npz file."""
    return {f"{part}/ids": np.array(rows.ids), **{f"{part}/rows/{name}": each for name, each in rows.columns.items()}}


def gather_rows(arrays: dict[str, Array], part: str) -> Rows | None:
    """Undo `flatten_rows`."""
    if f"{part}/ids" not in arrays:
        return None
    prefix = f"{part}/rows/"
    columns = {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
    return Rows(arrays[f"{part}/ids"].tolist(), columns)
