"""Counting one batch: which scores its prediction allows, and the order in which they share their work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.metrics.alignment import align_depth, require_alignment
from segdepth.metrics.coverage import count_alarms, count_class_coverage, count_depth_coverage
from segdepth.metrics.depth import count_depth
from segdepth.metrics.pixels import (
    BackgroundWorker,
    is_worth_a_thread,
    second_thread,
    subsample,
)
from segdepth.metrics.score import Counts, PixelErrors
from segdepth.metrics.segmentation import count_segmentation
from segdepth.metrics.settings import TASKS, THRESHOLDED, Scoring
from segdepth.metrics.state import Basis, MetricState
from segdepth.metrics.thresholds import count_certain, count_jointly
from segdepth.metrics.validation import TWO_CLASSES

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


@dataclass
class _TaskCounts:
    """One task on one batch. The joint scores need its errors and its thresholds."""

    row: dict[str, Tensor]
    errors: PixelErrors | None
    cuts: Tensor | None = None


class BatchCounter:
    """Counts batches into the tables and histograms of `states`, which hold the tasks by name."""

    def __init__(self, domain: Domain, scoring: Scoring, states: Mapping[str, MetricState] | None = None) -> None:
        self.domain, self.scoring = domain, scoring
        self.depth_range = domain.depth_range or ANY_DEPTH
        self._states = states or {task: MetricState() for task in TASKS}

    def count(self, prediction: Prediction, truths: Mapping[str, Tensor], source: str) -> dict[str, dict[str, Tensor]]:
        """Count a batch against the (B, H, W) truth of some tasks. Return its rows by task, and "joint", on the device.

        Columns that start with an underscore are for checks, and are not to be stored.
        """
        bases = {task: self._basis(task, prediction, source) for task in truths}
        if "depth" in truths:
            self.scoring.depth_window(truths["depth"].shape[1:], source)  # refuse before anything is counted
        for task, basis in bases.items():
            self._states[task].basis = basis
        has_both = len(bases) == 2 and all(basis.measure for basis in bases.values())
        jointly = has_both and bool(self.scoring.wanted("joint"))
        counted = self._count_tasks(prediction, truths, jointly, source)
        rows = {task: each.row | {"_truth": subsample(truths[task])} for task, each in counted.items()}
        if jointly:
            rows["joint"] = self._joint_row(counted["segmentation"], counted["depth"], source)
        return rows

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
