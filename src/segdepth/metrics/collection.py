"""The running metrics behind `Scorer`, `score`, `evaluate`, studies and validation."""

import logging
import zlib
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segdepth.core.config import differences
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.metrics.alignment import align_depth, require_alignment
from segdepth.metrics.coverage import alarm_scores, count_alarms, count_class_coverage, count_depth_coverage
from segdepth.metrics.depth import count_depth
from segdepth.metrics.pixels import (
    BackgroundWorker,
    is_worth_a_thread,
    on_host,
    second_thread,
    subsample,
    to_host,
    working_device,
)
from segdepth.metrics.plausibility import check_predicted_depth, count_depth_evidence, count_void
from segdepth.metrics.results import FORMAT, Result
from segdepth.metrics.rows import Array, Row, Rows, is_named, resampling_units
from segdepth.metrics.score import Counts, PixelErrors
from segdepth.metrics.segmentation import count_segmentation
from segdepth.metrics.settings import SCORES, TASKS, THRESHOLDED, Scoring
from segdepth.metrics.state import Basis, MetricState, Snapshot
from segdepth.metrics.summary import task_scores, to_json
from segdepth.metrics.thresholds import count_certain, count_jointly, joint_scores
from segdepth.metrics.validation import TWO_CLASSES

log = logging.getLogger(__name__)

_MOST_PENDING = 256  # images whose counts may wait on an accelerator

# The map of a prediction that each measure of uncertainty needs, beyond the classes or the depth.
_NEEDED_MAP = {
    "segmentation": {"own": "class_uncertainty", "aleatoric": "entropy_epistemic", "epistemic": "entropy_epistemic"},
    "depth": {
        "own": "depth_uncertainty",
        "total": "depth_var",
        "relative": "depth_var",
        "aleatoric": "depth_var_epistemic",
        "epistemic": "depth_var_epistemic",
    },
}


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


@dataclass
class _TaskCounts:
    """One task on one batch. The joint scores need its errors and its thresholds."""

    row: dict[str, Tensor]
    errors: PixelErrors | None
    cuts: Tensor | None = None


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
        self._pending: list[_Pending] = []

    @property
    def states(self) -> dict[str, MetricState]:
        """All that has been counted. Rows that wait on an accelerator are fetched first, in one transfer."""
        self._fetch()
        return self._states

    def has(self, task: str, image: str) -> bool:
        """Return whether an id has been counted for a task."""
        return image in self._states[task].rows or any(
            each.part == task and image in each.ids for each in self._pending
        )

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
        has_repeats = len(set(batch.ids)) < len(batch.ids) or any(self.has(t, i) for t in TASKS for i in batch.ids)
        if len(batch.ids) > 1 and (on_host(batch.device) or has_repeats):
            for image in batch.images():
                self.add_batch(image)
            return
        prediction, source, truths = batch.prediction, batch.sources[0], self._new_truths(batch)
        bases = {task: self._basis(task, prediction, source) for task in truths}
        if "depth" in truths:
            self.scoring.depth_window(truths["depth"].shape[1:], source)  # refuse before anything is counted
        for task, basis in bases.items():
            self._states[task].basis = basis
        jointly = (
            len(truths) == 2 and all(each.measure for each in bases.values()) and bool(self.scoring.wanted("joint"))
        )
        counted = self._count_tasks(prediction, truths, jointly, source)
        rows = {task: each.row | {"_truth": subsample(truths[task])} for task, each in counted.items()}
        if jointly:
            rows["joint"] = self._joint_row(counted["segmentation"], counted["depth"], source)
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
        units, unit = resampling_units(
            {image: each for image, each in originals.items() if image in images}, self.groups
        )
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

    def aligned(self, prediction: Prediction, truth: Tensor, source: str = "The prediction") -> Prediction:
        """Return a batch with its depth as it is scored against (B, H, W) metres."""
        if self.scoring.align is None:
            return prediction
        window = self.scoring.depth_window(truth.shape[1:], source)
        return align_depth(prediction, truth, self.depth_range, window, self.scoring.align)

    @torch.inference_mode()
    def pixel_errors(self, task: str, prediction: Prediction, truth: Tensor) -> tuple[PixelErrors, str | None]:
        """Return the errors of a batch of one at its full size, and the name of their uncertainty. Nothing is counted.

        Depth must have been `aligned`. Without an uncertainty, the name is None and the map is zero.
        """
        source, counts = "The prediction", Counts({}, truth.device, 1)
        measure = self._basis(task, prediction, source).measure
        if task == "segmentation":
            errors = count_segmentation(
                prediction,
                truth,
                counts,
                scores=(),
                classes=len(self.domain.classes),
                bins=1,
                measure=measure or "confidence",
                worker=BackgroundWorker(),
                source=source,
            )
        else:
            cropped, window = torch.zeros_like(truth), self.scoring.depth_window(truth.shape[1:], source)
            cropped[0][window] = truth[0][window]
            if measure is None:
                prediction = replace(prediction, depth_uncertainty=torch.zeros_like(truth))
            errors = count_depth(
                prediction,
                cropped,
                counts,
                scores=(),
                depth_range=self.depth_range,
                window=(slice(None), slice(None)),
                measure=measure or "own",
            )
        assert errors is not None
        return errors, measure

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
        """Move the pending rows to their states."""
        pending, self._pending = self._pending, []
        has_nan = False
        for batch, columns in zip(pending, to_host([each.columns for each in pending]) if pending else (), strict=True):
            has_nan |= bool(np.isnan(columns.pop("_extremes", 0)).any())
            for index, image in enumerate(batch.ids):
                self._store(batch, image, {name: column[index, ...] for name, column in columns.items()})
        if has_nan:
            raise SegdepthError("An uncertainty is NaN. Score again with check=True to learn which input causes it.")

    def _store(self, batch: _Pending, image: str, row: Row) -> None:
        """Keep an image's row, without the columns that start with an underscore: they only serve checks."""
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

    def _basis(self, task: str, prediction: Prediction, source: str) -> Basis:
        """Choose the uncertainty to score, and refuse a prediction that cannot be counted with it."""
        if task == "segmentation" and len(self.domain.classes) == 1:
            raise SegdepthError(
                f"{self.domain.name or 'The data'} has one class, so every pixel would count as right. Name the "
                f"background as a class too, and label its pixels. {TWO_CLASSES}"
            )
        if task == "depth":
            require_alignment(prediction.depth_kind, self.scoring.align, source)
        only_labels = task == "segmentation" and not prediction.has_classes
        has_variance = task == "depth" and prediction.depth_var is not None
        measure: str | None = self.scoring.depth_uncertainty if task == "depth" else self.scoring.class_uncertainty
        if measure == "auto" and getattr(prediction, _NEEDED_MAP[task]["own"]) is not None:
            measure = "own"
        elif measure == "auto":
            measure = "total" if has_variance or (task == "segmentation" and not only_labels) else None
        key = "probs" if only_labels and measure not in (None, "own") else _NEEDED_MAP[task].get(measure or "")
        if key is not None and getattr(prediction, key) is None:
            remedy = "Give it, or several samples," if key.endswith("epistemic") else "Give it,"
            raise SegdepthError(
                f"{source} has no {key}, which the {task} uncertainty {measure!r} needs. {remedy} or score another "
                "uncertainty."
            )
        basis = Basis(measure, has_variance, only_labels)
        self._states[task].require(basis, source)
        return basis

    def _count_tasks(
        self, prediction: Prediction, truths: Mapping[str, Tensor], jointly: bool, source: str
    ) -> dict[str, _TaskCounts]:
        """Count the tasks of one batch, on two threads where that is faster."""
        # ACE is the one score that is enough work to keep a second thread busy once it is done with the depth.
        has_ace = "ace" in self.scoring.wanted("segmentation")
        if len(truths) == 2 and has_ace and is_worth_a_thread(truths["depth"], prediction.depth):
            with second_thread() as worker:
                wait = worker.submit(partial(self._count_depth, prediction, truths["depth"], jointly, source))
                classes = self._count_classes(prediction, truths["segmentation"], jointly, source, worker)
                wait = worker.submit(partial(self._count_uncertainty, "depth", wait(), jointly))
                return {"segmentation": self._count_uncertainty("segmentation", classes, jointly), "depth": wait()}
        counted = {}
        if "segmentation" in truths:
            counts = self._count_classes(prediction, truths["segmentation"], jointly, source, BackgroundWorker())
            counted["segmentation"] = self._count_uncertainty("segmentation", counts, jointly)
            del counts  # frees its sorted values before the depth is counted
        if "depth" in truths:
            counts = self._count_depth(prediction, truths["depth"], jointly, source)
            counted["depth"] = self._count_uncertainty("depth", counts, jointly)
        return counted

    def _count_classes(
        self, prediction: Prediction, labels: Tensor, jointly: bool, source: str, worker: BackgroundWorker
    ) -> _TaskCounts:
        counts = Counts(self._states["segmentation"].tables, labels.device, len(labels))
        errors = count_segmentation(
            prediction,
            labels,
            counts,
            scores=[each for each in self.scoring.chosen("segmentation") if prediction.has_classes or not each.count],
            classes=len(self.domain.classes),
            bins=self.scoring.bins,
            measure=self._needed_measure("segmentation", jointly),
            worker=worker,
            source=source,
        )
        counts.add("_void", labels[0].numel() - counts.row["pixels"])
        if prediction.calibration:
            count_class_coverage(prediction, labels, counts)
        count_alarms(prediction, counts)
        return _TaskCounts(counts.row, errors)

    def _count_depth(self, prediction: Prediction, truth: Tensor, jointly: bool, source: str) -> _TaskCounts:
        assert prediction.depth is not None
        window, edges = self.scoring.depth_window(truth.shape[1:], source), self.scoring.band_edges(self.depth_range)
        counts = Counts(self._states["depth"].tables, truth.device, len(truth), edges)
        for name, values in (("_predicted", prediction.depth), ("_actual", truth)):
            counts.add(name, subsample(values.to(truth.device)[(slice(None), *window)]))
        count_alarms(prediction, counts)
        prediction = self.aligned(prediction, truth, source)
        errors = count_depth(
            prediction,
            truth,
            counts,
            scores=self.scoring.chosen("depth"),
            depth_range=self.depth_range,
            window=window,
            measure=self._needed_measure("depth", jointly),
        )
        if prediction.calibration:
            count_depth_coverage(prediction, truth, self.depth_range, window, counts)
        return _TaskCounts(counts.row, errors)

    def _is_ranked(self, task: str) -> bool:
        return any(score.ranked for score in self.scoring.chosen(task))

    def _needed_measure(self, task: str, jointly: bool) -> str | None:
        """Return the task's measure of uncertainty, or None if no wanted score needs it."""
        basis = self._states[task].basis
        is_needed = jointly or self._is_ranked(task) or self.scoring.wanted(task) & {*THRESHOLDED, "ause"}
        return basis.measure if basis and is_needed else None

    def _count_uncertainty(self, task: str, counts: _TaskCounts, jointly: bool) -> _TaskCounts:
        """Add the ranking and threshold counts of one task."""
        row, errors, wanted = counts.row, counts.errors, self.scoring.wanted(task)
        if errors is None:
            return counts
        stores_thresholds = not wanted.isdisjoint(THRESHOLDED) or {"auroc", "intervals"} <= wanted
        if stores_thresholds or jointly:  # first, since its sort spares the host's histogram its cache misses
            certain, cuts = count_certain(errors, self.scoring, task)
        if self._is_ranked(task):
            self._states[task].histogram.add(*errors.values)
            row["_extremes"] = errors.values[0].extremes
        if not stores_thresholds and not jointly:
            return _TaskCounts(row, None)
        if stores_thresholds:
            row |= {"certain": certain, "cuts": cuts[:, 0]}
        return _TaskCounts(row, replace(errors), cuts)  # the copy frees the sorted values

    def _joint_row(self, classes: _TaskCounts, depth: _TaskCounts, source: str) -> dict[str, Tensor]:
        assert classes.errors and depth.errors and classes.cuts is not None and depth.cuts is not None
        inside = classes.errors[self.scoring.depth_window(classes.errors.valid.shape[1:], source)]
        rules = len(self.scoring.rules("joint"))
        return {"certain": count_jointly(inside, classes.cuts[..., :rules], depth.errors, depth.cuts[..., :rules])}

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
