"""The running metrics behind `Scorer`, `score`, `evaluate`, studies and validation."""

import logging
import zlib
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segdepth.core.config import differences
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.metrics.counting import BatchCounter
from segdepth.metrics.coverage import alarm_scores
from segdepth.metrics.pixels import (
    on_host,
    to_host,
    working_device,
)
from segdepth.metrics.plausibility import check_predicted_depth, count_depth_evidence, count_void
from segdepth.metrics.results import FORMAT, Result
from segdepth.metrics.rows import Array, Row, Rows, is_named, resampling_units
from segdepth.metrics.settings import SCORES, TASKS, Scoring
from segdepth.metrics.state import MetricState, Snapshot
from segdepth.metrics.summary import task_scores, to_json
from segdepth.metrics.thresholds import joint_scores

log = logging.getLogger(__name__)

_MOST_PENDING = 256  # images whose counts may wait on an accelerator


class ScoredBatch(NamedTuple):
    """Images of one size with their truth.

    Attributes:
        prediction: Batched, and at the size of the truth.
        labels: integer (B, H, W), negative where void.
        depth: float32 or float64 (B, H, W), metres.
        sources: Name the images in messages.
    """

    ids: Sequence[str]
    prediction: Prediction
    labels: Tensor | None
    depth: Tensor | None
    sources: Sequence[str]

    @property
    def device(self) -> torch.device:
        """The device on which it is counted: that of the prediction."""
        maps = (self.prediction.entropy, self.prediction.depth, self.labels, self.depth)
        return working_device(next((each.device for each in maps if each is not None), torch.device("cpu")))

    def only(self, tasks: Collection[str]) -> "ScoredBatch":
        """Return the batch without the truth of other tasks."""
        labels = self.labels if "segmentation" in tasks else None
        return self._replace(labels=labels, depth=self.depth if "depth" in tasks else None)

    def images(self) -> Iterator["ScoredBatch"]:
        """Yield each image as a batch of one."""
        for index in range(len(self.ids)):
            one = slice(index, index + 1)
            labels, depth = (None if truth is None else truth[one] for truth in (self.labels, self.depth))
            yield ScoredBatch(self.ids[one], self.prediction[one], labels, depth, self.sources[one])


class _Pending(NamedTuple):
    """The rows of one task and one batch, while they are on the device. `depth_range` is rounded as the truth is."""

    part: str
    ids: Sequence[str]
    columns: dict[str, Tensor]
    depth_range: Array


class MetricCollection:
    """Counts predictions against their truth, in a state for each task and one for both.

    Classes in `void_classes` have no IoU, because their label means void.

    Attributes:
        groups: By id, the name of the group that an image is resampled with, such as its video.
    """

    def __init__(self, domain: Domain, scoring: Scoring, void_classes: Sequence[int] = ()) -> None:
        self.domain, self.scoring, self.void_classes = domain, scoring, list(void_classes)
        self.depth_range = domain.depth_range or ANY_DEPTH
        self.groups: dict[str, str] = {}
        self._states = {part: MetricState() for part in SCORES}
        self._counter = BatchCounter(domain, scoring, self._states)
        self._pending: list[_Pending] = []

    @property
    def states(self) -> dict[str, MetricState]:
        """All that has been counted. Rows that wait on an accelerator are fetched first, in one transfer."""
        self._fetch()
        return self._states

    def has(self, task: str, image: str) -> bool:
        """Return whether an id has been counted for a task."""
        is_pending = any(each.part == task and image in each.ids for each in self._pending)
        return is_pending or image in self._states[task].rows

    def blank(self) -> "MetricCollection":
        """Return an empty collection with the same settings."""
        return MetricCollection(self.domain, self.scoring, self.void_classes)

    def images(self) -> set[str]:
        """Return the ids of the images that were counted for any task."""
        return {image for task in TASKS for image in self.states[task].rows}

    def add(self, image: str, prediction: Prediction, labels: Tensor | None, depth: Tensor | None) -> None:
        """Count one image, whose maps have no batch axis."""
        labels, depth = (None if truth is None else truth[None] for truth in (labels, depth))
        self.add_batch(ScoredBatch([image], prediction[None], labels, depth, [frame_source(image)]))

    @torch.inference_mode()
    def add_batch(self, batch: ScoredBatch) -> None:
        """Count each task that has a prediction and a truth, but for the ids that have been counted for it.

        An accelerator counts the whole batch in fixed shapes, and is not waited for.
        """
        is_counted = any(self.has(task, image) for task in TASKS for image in batch.ids)
        has_repeats = is_counted or len(set(batch.ids)) < len(batch.ids)
        if len(batch.ids) > 1 and (on_host(batch.device) or has_repeats):
            for image in batch.images():
                self.add_batch(image)
            return
        rows = self._counter.count(batch.prediction, self._new_truths(batch), batch.sources[0])
        precision = np.float64 if batch.depth is not None and batch.depth.dtype == torch.float64 else np.float32
        self._pending += [
            _Pending(part, batch.ids, row, np.array(self.depth_range, precision)) for part, row in rows.items()
        ]
        if on_host(batch.device) or sum(len(each.ids) for each in self._pending) > len(SCORES) * _MOST_PENDING:
            self._fetch()

    def compute(
        self, protocol: str | None = None, originals: Mapping[str, str] | None = None, check: bool = True
    ) -> Result:
        """Return the scores of all images so far.

        Args:
            protocol: Replaces the protocol of the settings. The counts serve both.
            originals: As `resampling_units` takes them. Default: every image is its own, in the order of the ids.
            check: Whether to refuse predicted depth that is evidently not in metres.
        """
        if check:
            check_predicted_depth(self.states["depth"], self.scoring.align)
        scoring = self.scoring.under(protocol)
        images = self.images()
        originals = originals or {image: image for image in sorted(images, key=lambda image: (len(image), image))}
        scored = {image: original for image, original in originals.items() if image in images}
        units, unit = resampling_units(scored, self.groups)
        rows = {part: Rows.of(state.rows) for part, state in self.states.items() if state.rows}
        rows = {part: each.grouped([units[image] for image in each.ids]) for part, each in rows.items()}
        scores: dict[str, Any] = {"format": FORMAT, "protocol": scoring.protocol, "images": len(images)}
        scores["resampled"] = {"unit": unit, "count": len(set(units.values()))}
        for task in TASKS:
            scores[task] = self._task_scores(task, rows[task], scoring) if task in rows else None
        scores["joint"] = joint_scores(rows["joint"], scoring) if "joint" in rows else None
        scores |= alarm_scores(ChainMap(self.states["depth"].rows, self.states["segmentation"].rows), units)
        scores["settings"] = scoring.model_dump()
        return Result(to_json(scores), rows)

    def snapshot(self) -> dict[str, Snapshot]:
        """Return a compact copy of every state, to be stored or sent."""
        return {part: state.snapshot() for part, state in self.states.items()}

    @torch.inference_mode()
    def absorb(self, snapshots: Mapping[str, Snapshot], source: object) -> None:
        """Add the counts of other images, made with the same settings."""
        for part, snapshot in snapshots.items():
            self.states[part].require(snapshot.basis, source)
            if twice := sorted(snapshot.rows.keys() & self.states[part].rows.keys()):
                raise SegdepthError(
                    f"{source} has counted {len(twice)} of the same images, such as {twice[0]!r}, and pooled counts "
                    "cannot be taken apart. Give each image to only one of them, under an id of its own."
                )
        for part, snapshot in snapshots.items():
            self.states[part].add(snapshot)

    def require_same_settings(self, other: "MetricCollection", source: str) -> None:
        """Refuse a collection that counts in another way."""
        ours, theirs = (
            {"classes": each.domain.classes, "depth_range": each.depth_range, **each.scoring.model_dump()}
            for each in (self, other)
        )
        if changes := differences(ours, theirs):
            raise SegdepthError(f"{source} has other settings: {'; '.join(changes)}. Create both with the same.")

    def _new_truths(self, batch: ScoredBatch) -> dict[str, Tensor]:
        """Return the truth of each task that is to be counted for this batch, on the prediction's device."""
        prediction = batch.prediction
        given = {
            "segmentation": batch.labels if prediction.has_classes or prediction.labels is not None else None,
            "depth": None if prediction.depth is None else batch.depth,
        }
        return {
            task: truth.to(batch.device, non_blocking=truth.is_cpu)
            for task, truth in given.items()
            if truth is not None and self.scoring.needs(task) and not self.has(task, batch.ids[0])
        }

    def _fetch(self) -> None:
        """Copy the pending per-image counts to the CPU, and add them to the totals."""
        pending, self._pending = self._pending, []
        has_nan = False
        for batch, columns in zip(pending, to_host([each.columns for each in pending]) if pending else (), strict=True):
            has_nan |= bool(np.isnan(columns.pop("_extremes", 0)).any())
            for index, image in enumerate(batch.ids):
                self._store(batch, image, {name: column[index, ...] for name, column in columns.items()})
        if has_nan:
            raise SegdepthError("An uncertainty is NaN. Score again with check=True to learn which input causes it.")

    def _store(self, batch: _Pending, image: str, row: Row) -> None:
        """Add an image's row to its state, and the samples in it to the checks."""
        state = self._states[batch.part]
        if "_truth" in row and is_named(image):  # tells a repeat of the image from another image under its id
            row["checksum"] = np.array(zlib.crc32(row["_truth"].tobytes()), np.int64)
        if batch.part == "segmentation":
            count_void(state, int(row["_void"]))
        if batch.part == "depth":
            count_depth_evidence(state, row["_predicted"], row["_actual"], batch.depth_range)
        if "overlap" in row:
            row["overlap"][:, self.void_classes] = 0
        state.rows[image] = {name: value for name, value in row.items() if not name.startswith("_")}

    def _task_scores(self, task: str, rows: Rows, scoring: Scoring) -> dict[str, Any]:
        state = self.states[task]
        assert state.basis is not None
        totals = state.totals(rows, scoring.band_edges(self.depth_range))
        header: dict[str, Any] = {"images": len(rows.ids), "pixels": totals.pixels, "uncertainty": state.basis.measure}
        if task == "segmentation":
            header["per_class"] = {"name": self.domain.classes, "pixels": rows["truth"].sum(0, dtype=np.int64)}
        else:
            header["range"] = self.depth_range
        if task == "depth" and scoring.align:
            header["aligned"] = scoring.align
        if state.basis.only_labels:
            header["only_labels"] = True
        if totals.pixels == 0:
            cause = "every label is void" if task == "segmentation" else f"no truth lies in {self.depth_range} metres"
            log.warning("No pixel counts for %s: %s.", task, cause)
        return task_scores(totals, scoring, task, header)


def frame_source(image: str) -> str:
    """Return what messages call the prediction for a frame."""
    return f"The prediction for frame {image!r}"
