"""The scoring loop that `evaluate`, `score` and studies share, and the state file from which it resumes."""

import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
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
from segdepth.metrics.collection import MetricCollection, ScoredBatch, frame_source
from segdepth.metrics.results import Result, flatten_rows, gather_rows
from segdepth.metrics.rows import Array, Pool, Rows
from segdepth.metrics.settings import TASKS, Scoring
from segdepth.metrics.state import Basis, Snapshot
from segdepth.metrics.summary import plain_scores, to_json
from segdepth.metrics.validation import check_finite
from segdepth.storage.arrays import read_versioned, write_arrays

log = logging.getLogger(__name__)

STATE_FORMAT = 1
STATE_FILE = "state.npz"
_SECONDS_BETWEEN_SAVES = 20

Predict = Callable[[Example], Prediction]
PredictBatches = Callable[[Split], Iterable[tuple[Sequence[Example], Prediction]]]
PredictMany = Callable[[Split], Iterable[tuple[Sequence[Example], Iterable[Prediction]]]]


def score_split(
    split: Split,
    predict: PredictBatches,
    scoring: Scoring,
    *,
    uses: Mapping[str, str] | None = None,
    state: Path | None = None,
    check: bool = True,
) -> Result:
    """Score the predictions for a split. Each task is scored on the examples that have its ground truth.

    Args:
        predict: Yields the subset that it is given in batches: examples of one size, and their batched prediction.
        uses: What the model used an image for, such as "training", by the image's digest. The scores count these
            images under "seen".
        state: A file in which the counts are saved now and then, and from which they are resumed.
        check: Whether to refuse predicted depth that is clearly not in metres.
    """

    def predict_one(subset: Split) -> Iterable[tuple[Sequence[Example], list[Prediction]]]:
        return ((examples, [prediction]) for examples, prediction in predict(subset))

    return score_many(split, predict_one, scoring, [state], uses=uses, check=check)[0]


def score_many(
    split: Split,
    predict: PredictMany,
    scoring: Scoring,
    states: Sequence[Path | None],
    *,
    uses: Mapping[str, str] | None = None,
    check: bool = True,
) -> list[Result]:
    """Score several models in one pass, as `score_split` does one. `predict` gives a prediction for each state."""
    collections = [MetricCollection(split.domain, scoring) for _ in states]
    saved = {state: collection for state, collection in zip(states, collections, strict=True) if state}
    seen = _resume(saved)
    done = set.intersection(*(collection.images() for collection in collections))
    if done:
        log.info("Resuming after %d of %d frames.", len(done), len(split))
    remaining = split.subset(
        index
        for index, frame in enumerate(split.frames())
        if frame.id not in done and (frame.has("labels") or frame.has("depth"))
    )
    last_save = time.monotonic()
    with task("Scoring", len(done) + len(remaining), len(done)) as advance:
        for examples, predictions in predict(remaining):
            for collection, prediction in zip(collections, predictions, strict=True):
                check_finite(prediction, [frame_source(example.id) for example in examples])
                for batch in _with_truth(examples, prediction):
                    collection.add_batch(batch)
            for example in examples:
                if uses and example.truth() and (use := uses.get(example.digest())):
                    seen[example.id] = use
                advance()
            # A batch that added nothing is no progress: it would come first again after every stop.
            stop = stop_requested() and not collections[0].images().isdisjoint(example.id for example in examples)
            if stop or time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES * math.sqrt(len(collections)):
                for state, collection in saved.items():
                    write_state(state, collection.snapshot(), seen)
                last_save = time.monotonic()
            if stop:
                raise Stopped("Scoring was saved and stopped.")
    return [_summarise(collection, split, None if uses is None else seen, check) for collection in collections]


def annotate(result: Result, details: Mapping[str, Any]) -> Result:
    """Return the result with `details` added to the top level of its scores."""
    return replace(result, scores=result.scores | to_json(dict(details)))


def _with_truth(examples: Sequence[Example], prediction: Prediction) -> Iterator[ScoredBatch]:
    """Yield a batch with its truth, in runs of examples that have the same kinds of it."""
    start = 0
    for kinds, run in groupby([(each.id, each.truth()) for each in examples], key=lambda each: list(each[1])):
        ids, truths = zip(*run, strict=True)
        stacked = {kind: torch.stack([truth[kind] for truth in truths]) for kind in kinds}
        part = prediction[start : start + len(ids)]
        yield ScoredBatch(ids, part, stacked.get("labels"), stacked.get("depth"), list(map(frame_source, ids)))
        start += len(ids)


def _summarise(collection: MetricCollection, split: Split, seen: Mapping[str, str] | None, check: bool) -> Result:
    """Compute the result from the counts, and refuse a split of which no frame could be scored."""
    if not collection.images():
        raise SegdepthError(
            f"No frame of the split {split.name!r} has the truth for a task that was predicted and has a score asked "
            f"for; {split.domain.name} has {split.domain.tasks or 'no truth'}. Choose other data, or other scores."
        )
    originals = {frame.id: frame.original or frame.id for frame in split.frames()}
    collection.groups = {frame.id: frame.group for frame in split.frames() if frame.group}
    result = collection.compute(originals=originals, check=check)
    for name in TASKS:
        if name in result.rows and (count := len(result.rows[name].ids)) < len(split):
            log.warning("%s is scored on %d of %d frames; the others lack its truth.", name.title(), count, len(split))
    details: dict[str, Any] = {"data": {"name": split.domain.name, "split": split.name}}
    if seen is not None:
        details["seen"] = dict(Counter(seen.values()).most_common())
    if seen and (unseen := _unseen_scores(result, seen)):
        details["unseen"] = unseen
    return annotate(result, details | {"environment": describe_environment()})


def _unseen_scores(result: Result, seen: Collection[str]) -> dict[str, Any]:
    """Return each task's headline scores on the images that the model has not seen, where there are any."""
    scores = {}
    for name in TASKS:
        if (rows := result.rows.get(name)) and any(unseen := [image not in seen for image in rows.ids]):
            wanted = [score.name for score in result.scoring.chosen(name)]
            values = plain_scores(rows, Pool(np.array([unseen], np.float64)), wanted)
            scores[name] = {"images": sum(unseen)} | {score: value[0] for score, value in values.items()}
    return scores


def _resume(collections: Mapping[Path, MetricCollection]) -> dict[str, str]:
    """Add the counts of each state file to its collection. Return the use of each seen image so far, by its id."""
    seen: dict[str, str] = {}
    for state, collection in collections.items():
        if state.exists():
            snapshots, seen_before = read_state(state)
            collection.absorb(snapshots, state)
            seen |= seen_before
    return seen


def write_state(path: Path, snapshots: Mapping[str, Snapshot], seen: Mapping[str, str]) -> None:
    """Write the counts so far, and the use of each image among them that the model has seen, by its id."""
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
    """Read a state file: the counts by task, and how the model has used each image that it has seen, by id."""
    arrays = read_versioned(path, STATE_FORMAT)
    try:
        layout, seen = (json.loads(arrays[name].item()) for name in ("layout", "seen"))
        return {part: _snapshot(arrays, part, **each) for part, each in layout.items()}, seen
    except (KeyError, TypeError, ValueError) as error:
        raise SegdepthError(f"{path} is damaged ({error!r}). Delete it, and scoring starts anew.") from error


def _snapshot(arrays: dict[str, Array], part: str, basis: list[Any] | None, shapes: dict[str, list[int]]) -> Snapshot:
    """Rebuild the counts of one task from the arrays of a state file."""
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
