"""The resumable loop over a split that `evaluate` and `score` share."""

import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import Stopped, stop_requested, task
from segdepth.data.dataset import Split
from segdepth.evaluation.timing import describe_environment
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.pixels import working_device
from segdepth.metrics.results import SCORES_FILE, flatten_rows, gather_rows, read_result
from segdepth.metrics.rows import Array, Rows
from segdepth.metrics.settings import TASKS, Scoring
from segdepth.metrics.state import Basis, Snapshot
from segdepth.metrics.summary import summarise, to_json
from segdepth.metrics.validation import check_values
from segdepth.storage.arrays import read_versioned, write_arrays
from segdepth.storage.run_dir import RunDir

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


log = logging.getLogger(__name__)

Predict = Callable[[Example], Prediction | Estimate]
_STATE_FILE = "state.npz"
_SECONDS_BETWEEN_SAVES = 20


def score_split(
    split: Split,
    predict: Predict,
    scoring: Scoring,
    out: RunDir,
    extra: Mapping[str, Any],
    uses: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Scores each scene, writes the result, and returns the content of scores.json with `extra` at its top level.

    Work that `out` already holds is resumed, or returned if it is finished. `predict` answers without a batch axis and
    at the scene's size. A task is scored on the scenes that have its truth, if the predictions have it too.
    `uses` has what the model did with each frame that it has seen, by digest; scores.json counts them under "seen".
    """
    if out.has(SCORES_FILE):
        log.info("%s is finished already. Pass --overwrite to score again.", out.path)
    score_ensembles(split, lambda scene: [predict(scene)], scoring, {out: extra}, uses)
    return read_result(out.path).scores


def score_ensembles(
    split: Split,
    predict: Callable[[Example], Iterable[Prediction | Estimate]],
    scoring: Scoring,
    extras: Mapping[RunDir, Mapping[str, Any]],
    uses: Mapping[str, str] | None = None,
) -> None:
    """As `score_split`, for several results from one pass: `predict` answers once for each folder, in their order."""
    boards, seen = _resume(split, scoring, [out for out in extras if not out.has(SCORES_FILE)])
    done = set.intersection(*(board.images() for board in boards.values())) if boards else set(split.ids)
    if done and boards:
        log.info("Resuming after %d of %d frames.", len(done), len(split))
    saved = time.monotonic()
    with task("Scoring", len(split), len(done)) as advance:
        for scene in split.subset(index for index, image in enumerate(split.ids) if image not in done):
            if scene.labels is not None or scene.depth is not None:
                for out, estimate in zip(extras, predict(scene), strict=True):
                    if out in boards:
                        _add(boards[out], scene, estimate)
            if uses and (use := uses.get(scene.digest())):
                seen[scene.id] = use
            advance()
            # A frame without truth is no progress: it would come again after every stop.
            stops = stop_requested() and any(scene.id in board.images() for board in boards.values())
            if stops or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES * math.sqrt(len(boards)):
                for out, board in boards.items():
                    write_state(out.file(_STATE_FILE), board.snapshot(), seen)
                saved = time.monotonic()
            if stops:
                raise Stopped("Scoring was saved and stopped.")
    counted = {} if uses is None else {"seen": dict(Counter(seen.values()).most_common())}
    for out, board in boards.items():
        _finish(board, split, out, {**counted, **extras[out]})
    for out in extras:  # also one that was killed just after it had finished
        if out.has(_STATE_FILE):
            out.file(_STATE_FILE).unlink()


def _resume(
    split: Split, scoring: Scoring, outs: Iterable[RunDir]
) -> tuple[dict[RunDir, MetricCollection], dict[str, str]]:
    """The counts so far for each folder, and the use of each seen frame among them by its id."""
    boards, seen = {out: MetricCollection(split.domain, scoring) for out in outs}, dict[str, str]()
    for out, board in boards.items():
        if out.has(_STATE_FILE):
            snapshots, found = read_state(out.file(_STATE_FILE))
            board.absorb(snapshots, out.file(_STATE_FILE))
            seen |= found
    return boards, seen


def _finish(board: MetricCollection, split: Split, out: RunDir, extra: Mapping[str, Any]) -> None:
    _report_gaps(board, split)
    result = summarise(board, board.scoring, {frame.id: frame.original or frame.id for frame in split.frames()})
    about = {"data": {"name": split.domain.name, "split": split.name}, "environment": describe_environment(), **extra}
    replace(result, scores=result.scores | to_json(about)).write(out)


def _add(board: MetricCollection, scene: Example, estimate: Prediction | Estimate) -> None:
    device = torch.device("cpu")
    if isinstance(estimate, Prediction):
        source = f"The prediction for frame {scene.id!r}"
        maps = {
            key: value for key in ("entropy", "depth", "depth_var") if (value := getattr(estimate, key)) is not None
        }
        check_values(maps, (scene.image.shape[0], scene.image.shape[1]), source)
        estimate, device = Estimate.of_prediction(estimate, source), working_device(next(iter(maps.values())).device)
    labels, depth = (None if truth is None else truth.to(device) for truth in (scene.labels, scene.depth))
    board.add(scene.id, estimate, labels, depth)


def _report_gaps(board: MetricCollection, split: Split) -> None:
    if not board.images():
        raise SegdepthError(
            f"No frame of the split {split.name!r} has the truth for a task that was predicted and has a score asked "
            f"for; {split.domain.name} has {split.domain.tasks or 'no truth'}. Choose other data, or other scores."
        )
    for name in TASKS:
        if 0 < (count := len(board.tallies[name].rows)) < len(split):
            log.warning("%s is scored on %d of %d frames; the others lack its truth.", name.title(), count, len(split))
