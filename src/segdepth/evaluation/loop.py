"""The loop over a split that `evaluate` and `score` share."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from segdepth.core.digests import json_digest, tensors_digest
from segdepth.core.errors import SegdepthError
from segdepth.core.output import OutputFolder
from segdepth.core.prediction import Prediction
from segdepth.core.progress import task
from segdepth.core.scene import Scene
from segdepth.core.stopping import Stopped, stop_requested
from segdepth.data.dataset import Split
from segdepth.evaluation.environment import describe_environment
from segdepth.evaluation.state import read_state, write_state
from segdepth.metrics.checks import check_values
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.pixels import working_device
from segdepth.metrics.results import SCORES_FILE, read_result
from segdepth.metrics.scoreboard import Scoreboard
from segdepth.metrics.settings import TASKS, Scoring
from segdepth.metrics.summary import summarise, to_json

log = logging.getLogger(__name__)

Predict = Callable[[Scene], Prediction | Estimate]
_STATE_FILE = "state.npz"
_SECONDS_BETWEEN_SAVES = 20
_DIGESTED_SCENES = 8


def claim_settings(split: Split, scoring: Scoring) -> dict[str, Any]:
    """What a result depends on besides the predictions, for `claim`: a change in it must not be resumed."""
    data = _data(split) | {
        "frames": json_digest(split.ids),
        "content": _content(split),
        "classes": json_digest(split.domain.classes),
        "depth_range": split.domain.depth_range,
    }
    return to_json({"data": data, **scoring.model_dump()})


def score_split(
    split: Split, predict: Predict, scoring: Scoring, out: OutputFolder, extra: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Scores each scene, writes the result, and returns the content of scores.json with `extra` at its top level.

    Work that `out` already holds is resumed, or returned if it is finished. `predict` answers without a batch axis and
    at the scene's size. A task is scored on the scenes that have its truth, if the predictions have it too.
    """
    if out.has(SCORES_FILE):
        log.info("%s is finished already. Pass --overwrite to score again.", out.path)
    else:
        score_together(split, lambda scene: [predict(scene)], scoring, {out: extra or {}})
    return read_result(out.path).scores


def score_together(
    split: Split,
    predict: Callable[[Scene], Iterable[Prediction | Estimate]],
    scoring: Scoring,
    extras: Mapping[OutputFolder, Mapping[str, Any]],
) -> None:
    """As `score_split`, for several results from one pass: `predict` answers once for each folder, in their order."""
    boards = {out: _resume(split, scoring, out) for out in extras if not out.has(SCORES_FILE)}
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
            advance()
            # A frame without truth is no progress: it would come again after every stop.
            stops = stop_requested() and any(scene.id in board.images() for board in boards.values())
            if stops or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES * math.sqrt(len(boards)):
                for out, board in boards.items():
                    write_state(out.file(_STATE_FILE), board.snapshot())
                saved = time.monotonic()
            if stops:
                raise Stopped("Scoring was saved and stopped.")
    for out, board in boards.items():
        _finish(board, split, out, extras[out])


def _resume(split: Split, scoring: Scoring, out: OutputFolder) -> Scoreboard:
    board = Scoreboard(split.domain, scoring)
    if out.has(_STATE_FILE):
        board.absorb(read_state(out.file(_STATE_FILE)), out.file(_STATE_FILE))
    return board


def _finish(board: Scoreboard, split: Split, out: OutputFolder, extra: Mapping[str, Any]) -> None:
    _report_gaps(board, split)
    result = summarise(board, board.scoring, {frame.id: frame.original or frame.id for frame in split.frames()})
    about = {"data": _data(split), "environment": describe_environment(), **extra}
    replace(result, scores=result.scores | to_json(about)).write(out)
    if out.has(_STATE_FILE):
        out.file(_STATE_FILE).unlink()


def _data(split: Split) -> dict[str, Any]:
    return {"name": split.domain.name, "split": split.name}


def _content(split: Split) -> str:
    """Changes with the files and with how they are read, such as their unit, but not when they are moved or copied."""
    parts = (part for frame in split.frames() for part in (frame.image, frame.labels, frame.depth) if part)
    scenes = [
        tensors_digest({role: value for role, value in vars(scene).items() if isinstance(value, torch.Tensor)})
        for scene in split[:: 1 + (len(split) - 1) // _DIGESTED_SCENES]
    ]
    return json_digest([scenes, [part.path.stat().st_size for part in parts]])


def _add(board: Scoreboard, scene: Scene, estimate: Prediction | Estimate) -> None:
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


def _report_gaps(board: Scoreboard, split: Split) -> None:
    if not board.images():
        raise SegdepthError(
            f"No frame of the split {split.name!r} has the truth for a task that was predicted and has a score asked "
            f"for; {split.domain.name} has {split.domain.tasks or 'no truth'}. Choose other data, or other scores."
        )
    for name in TASKS:
        if 0 < (count := len(board.tallies[name].rows)) < len(split):
            log.warning("%s is scored on %d of %d frames; the others lack its truth.", name.title(), count, len(split))
