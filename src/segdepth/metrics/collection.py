"""The running metrics behind `Scorer`, `score`, `evaluate`, studies and validation."""

import logging
import zlib
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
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
from segdepth.metrics.coverage import alarm_scores, count_class_coverage, count_depth_coverage
from segdepth.metrics.depth import count_depth
from segdepth.metrics.pixels import BackgroundWorker, is_worth_a_thread, second_thread, subsample, working_device
from segdepth.metrics.plausibility import check_predicted_depth, count_depth_evidence, count_void
from segdepth.metrics.results import FORMAT, Result
from segdepth.metrics.rows import Row, Rows, is_named
from segdepth.metrics.score import Counts, PixelErrors, host_row
from segdepth.metrics.segmentation import count_segmentation
from segdepth.metrics.settings import SCORES, TASKS, THRESHOLDED, Scoring
from segdepth.metrics.state import Basis, MetricState, Snapshot
from segdepth.metrics.summary import task_scores, to_json
from segdepth.metrics.thresholds import count_certain, count_jointly, joint_scores
from segdepth.metrics.validation import TWO_CLASSES

log = logging.getLogger(__name__)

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


class ScoredImage(NamedTuple):
    """The arguments of `MetricCollection.add`."""

    id: str
    prediction: Prediction
    labels: Tensor | None
    depth: Tensor | None
    source: str

    def only(self, tasks: Collection[str]) -> "ScoredImage":
        """Return the image without the truth of other tasks."""
        labels = self.labels if "segmentation" in tasks else None
        return self._replace(labels=labels, depth=self.depth if "depth" in tasks else None)


@dataclass
class _TaskCounts:
    """One task on one image. The joint scores need its errors and its thresholds."""

    row: Row
    errors: PixelErrors | None
    cuts: Tensor | None = None


class MetricCollection:
    """Counts predictions against their truth, image by image, in a state for each task and one for both.

    Classes in `void_classes` have no IoU, because their label means void.
    """

    def __init__(self, domain: Domain, scoring: Scoring, void_classes: Sequence[int] = ()) -> None:
        self.domain, self.scoring, self.void_classes = domain, scoring, list(void_classes)
        self.depth_range = domain.depth_range or ANY_DEPTH
        self.states = {part: MetricState() for part in SCORES}

    def blank(self) -> "MetricCollection":
        """Return an empty collection with the same settings."""
        return MetricCollection(self.domain, self.scoring, self.void_classes)

    def images(self) -> set[str]:
        """Return the ids of the images that were counted for any task."""
        return {image for task in TASKS for image in self.states[task].rows}

    @torch.inference_mode()
    def add(
        self, image: str, prediction: Prediction, labels: Tensor | None, depth: Tensor | None, source: str | None = None
    ) -> None:
        """Count each task that has a prediction and a truth, unless this id has been counted for it.

        Args:
            prediction: Without a batch axis, and at the size of the truth.
            labels: integer (H, W), negative where void.
            depth: float32 or float64 (H, W), metres.
            source: Names the image in messages.
        """
        source = source or f"The prediction for frame {image!r}"
        truths = self._new_truths(image, prediction, labels, depth)
        bases = {task: self._basis(task, prediction, source) for task in truths}
        if "depth" in truths:
            self.scoring.depth_window(truths["depth"].shape, source)  # refuse before anything is counted
        for task, basis in bases.items():
            self.states[task].basis = basis
        jointly = len(truths) == 2 and bases["depth"].measure is not None and bool(self.scoring.wanted("joint"))
        counted = self._count_tasks(prediction, truths, jointly, source)
        for task, counts in counted.items():
            if is_named(image):  # tells a repeat of the image from another image under its id
                counts.row["checksum"] = np.array(zlib.crc32(subsample(truths[task]).tobytes()), np.int64)
            self.states[task].rows[image] = counts.row
        if jointly:
            self.states["joint"].rows[image] = self._joint_row(counted["segmentation"], counted["depth"], source)

    def compute(
        self, protocol: str | None = None, originals: Mapping[str, str] | None = None, check: bool = True
    ) -> Result:
        """Return the scores of all images so far.

        Args:
            protocol: Replaces the protocol of the settings. The counts serve both.
            originals: By id. Images with the same entry are one draw of the bootstrap.
            check: Whether to refuse predicted depth that is evidently not in metres.
        """
        if check:
            check_predicted_depth(self.states["depth"])
        scoring = self.scoring.under(protocol)
        rows = {part: Rows.of(state.rows) for part, state in self.states.items() if state.rows}
        if originals is not None:
            rows = {part: each.grouped([originals[image] for image in each.ids]) for part, each in rows.items()}
        scores: dict[str, Any] = {"format": FORMAT, "protocol": scoring.protocol, "images": len(self.images())}
        for task in TASKS:
            scores[task] = self._task_scores(task, rows[task], scoring) if task in rows else None
        scores["joint"] = joint_scores(rows["joint"], scoring) if "joint" in rows else None
        scores |= alarm_scores(ChainMap(self.states["depth"].rows, self.states["segmentation"].rows), originals)
        scores["settings"] = scoring.model_dump()
        return Result(to_json(scores), rows)

    @torch.inference_mode()
    def pixel_errors(self, task: str, prediction: Prediction, truth: Tensor) -> tuple[PixelErrors, str | None]:
        """Return the errors of one image at its full size, and the name of their uncertainty. Nothing is counted.

        For depth without an uncertainty, the name is None and the map is zero.
        """
        source, counts = "The prediction", Counts({}, truth.device)
        measure = self._basis(task, prediction, source).measure
        if task == "segmentation":
            errors = count_segmentation(
                prediction,
                truth,
                counts,
                scores=(),
                classes=len(self.domain.classes),
                bins=1,
                measure=measure,
                worker=BackgroundWorker(),
                source=source,
            )
        else:
            cropped, window = torch.zeros_like(truth), self.scoring.depth_window(truth.shape, source)
            cropped[window] = truth[window]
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

    def _new_truths(
        self, image: str, prediction: Prediction, labels: Tensor | None, depth: Tensor | None
    ) -> dict[str, Tensor]:
        """Return the truth of each task that is to be counted for this image, on the prediction's device."""
        given = {
            "segmentation": labels if prediction.has_classes else None,
            "depth": None if prediction.depth is None else depth,
        }
        predicted = prediction.depth if prediction.entropy is None else prediction.entropy
        return {
            task: truth.to(working_device((truth if predicted is None else predicted).device))
            for task, truth in given.items()
            if truth is not None and self.scoring.needs(task) and image not in self.states[task].rows
        }

    def _basis(self, task: str, prediction: Prediction, source: str) -> Basis:
        """Choose the uncertainty to score, and refuse a prediction that cannot be counted with it."""
        if task == "segmentation" and len(self.domain.classes) == 1:
            raise SegdepthError(
                f"{self.domain.name or 'The data'} has one class, so every pixel would count as right. Name the "
                f"background as a class too, and label its pixels. {TWO_CLASSES}"
            )
        has_variance = task == "depth" and prediction.depth_var is not None
        measure: str | None = self.scoring.depth_uncertainty if task == "depth" else self.scoring.class_uncertainty
        if measure == "auto" and getattr(prediction, _NEEDED_MAP[task]["own"]) is not None:
            measure = "own"
        elif measure == "auto":
            measure = "total" if task == "segmentation" or has_variance else None
        key = _NEEDED_MAP[task].get(measure or "")
        if key is not None and getattr(prediction, key) is None:
            remedy = "Give it, or several samples," if key.endswith("epistemic") else "Give it,"
            raise SegdepthError(
                f"{source} has no {key}, which the {task} uncertainty {measure!r} needs. {remedy} or score another "
                "uncertainty."
            )
        basis = Basis(measure, has_variance)
        self.states[task].require(basis, source)
        return basis

    def _count_tasks(
        self, prediction: Prediction, truths: Mapping[str, Tensor], jointly: bool, source: str
    ) -> dict[str, _TaskCounts]:
        """Count the tasks of one image, on two threads where that is faster."""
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
        state = self.states["segmentation"]
        counts = Counts(state.tables, labels.device)
        errors = count_segmentation(
            prediction,
            labels,
            counts,
            scores=self.scoring.chosen("segmentation"),
            classes=len(self.domain.classes),
            bins=self.scoring.bins,
            measure=self._needed_measure("segmentation", jointly),
            worker=worker,
            source=source,
        )
        row = host_row(counts.row)
        count_void(state, labels.numel() - int(row["pixels"]))
        if "overlap" in row:
            row["overlap"][:, self.void_classes] = 0
        if prediction.calibration:
            row |= count_class_coverage(prediction, labels)
        return _TaskCounts(row, errors)

    def _count_depth(self, prediction: Prediction, truth: Tensor, jointly: bool, source: str) -> _TaskCounts:
        assert prediction.depth is not None
        state, window = self.states["depth"], self.scoring.depth_window(truth.shape, source)
        counts = Counts(state.tables, truth.device, self.scoring.band_edges(self.depth_range))
        errors = count_depth(
            prediction,
            truth,
            counts,
            scores=self.scoring.chosen("depth"),
            depth_range=self.depth_range,
            window=window,
            measure=self._needed_measure("depth", jointly),
        )
        row = host_row(counts.row)
        count_depth_evidence(state, prediction.depth[window], truth[window], self.depth_range)
        if prediction.calibration:
            row |= count_depth_coverage(prediction, truth, self.depth_range, window)
        return _TaskCounts(row, errors)

    def _is_ranked(self, task: str) -> bool:
        return any(score.ranked for score in self.scoring.chosen(task))

    def _needed_measure(self, task: str, jointly: bool) -> str | None:
        """Return the task's measure of uncertainty, or None if no wanted score needs it."""
        basis = self.states[task].basis
        is_needed = jointly or self._is_ranked(task) or self.scoring.wanted(task) & {*THRESHOLDED, "ause"}
        return basis.measure if basis and is_needed else None

    def _count_uncertainty(self, task: str, counts: _TaskCounts, jointly: bool) -> _TaskCounts:
        """Add the ranking and threshold counts of one task."""
        row, errors, wanted = counts.row, counts.errors, self.scoring.wanted(task)
        if errors is None:
            return counts
        stores_thresholds = not wanted.isdisjoint(THRESHOLDED) or {"auroc", "intervals"} <= wanted
        if self._is_ranked(task):  # where thresholds need the sort anyway, it spares the histogram its cache misses
            self.states[task].histogram.add(*(errors.ascending if stores_thresholds else errors.values))
        if not stores_thresholds and not jointly:
            return _TaskCounts(row, None)
        certain, cuts = count_certain(errors, self.scoring, task)
        if stores_thresholds:
            row |= host_row({"certain": certain, "cuts": cuts[0]})
        return _TaskCounts(row, replace(errors), cuts)  # the copy frees the sorted values

    def _joint_row(self, classes: _TaskCounts, depth: _TaskCounts, source: str) -> Row:
        assert classes.errors and depth.errors and classes.cuts is not None and depth.cuts is not None
        inside = classes.errors[self.scoring.depth_window(classes.errors.valid.shape, source)]
        rules = len(self.scoring.rules("joint"))
        certain = count_jointly(inside, classes.cuts[:, :rules], depth.errors, depth.cuts[:, :rules])
        return host_row({"certain": certain})

    def _task_scores(self, task: str, rows: Rows, scoring: Scoring) -> dict[str, Any]:
        state = self.states[task]
        assert state.basis is not None
        totals = state.totals(rows, scoring.band_edges(self.depth_range))
        header: dict[str, Any] = {"images": len(rows.ids), "pixels": totals.pixels, "uncertainty": state.basis.measure}
        if task == "segmentation":
            header["per_class"] = {"name": self.domain.classes, "pixels": rows["truth"].sum(0, dtype=np.int64)}
        else:
            header["range"] = self.depth_range
        if totals.pixels == 0:
            cause = "every label is void" if task == "segmentation" else f"no truth lies in {self.depth_range} metres"
            log.warning("No pixel counts for %s: %s.", task, cause)
        return task_scores(totals, scoring, task, header)
