"""The running metrics behind `Scorer`, `score` and `evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from segdepth.core.config import differences
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.metrics.counting import class_basis, count_classes, count_depth, depth_basis, scored_window
from segdepth.metrics.coverage import count_class_coverage, count_depth_coverage
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.pixel_errors import PixelErrors
from segdepth.metrics.pixels import BackgroundWorker, pays, second_thread
from segdepth.metrics.rows import Row
from segdepth.metrics.settings import SCORES, TASKS, THRESHOLDED, Scoring
from segdepth.metrics.state import Basis, MetricState, Snapshot, to_row
from segdepth.metrics.thresholds import count_certain, count_jointly

_Pass = tuple[Row, PixelErrors | None]  # what one pass over a task's pixels leaves


class _Counted(NamedTuple):
    """One task on one image. The joint scores need its verdicts and its thresholds."""

    row: Row
    verdicts: PixelErrors | None = None
    cuts: Tensor | None = None


class MetricCollection:
    """A tally for each task and one for both. Classes in `unlabelled` have no IoU: their label means void."""

    def __init__(self, domain: Domain, scoring: Scoring, unlabelled: Sequence[int] = ()) -> None:
        self.domain, self.scoring, self.unlabelled = domain, scoring, list(unlabelled)
        self.depth_range = domain.depth_range or ANY_DEPTH
        self.tallies = {part: MetricState() for part in SCORES}

    def blank(self) -> "MetricCollection":
        return MetricCollection(self.domain, self.scoring, self.unlabelled)

    def images(self) -> set[str]:
        return {image for task in TASKS for image in self.tallies[task].rows}

    def bases(self, image: str, estimate: Estimate, labels: Tensor | None, depth: Tensor | None) -> dict[str, Basis]:
        """The tasks that this image would add to. Raises whatever `add` would, before anything is counted."""
        bases = {}
        if estimate.probs is not None and labels is not None and self._is_due("segmentation", image):
            bases["segmentation"] = class_basis(estimate, self.scoring)
        if estimate.depth is not None and depth is not None and self._is_due("depth", image):
            scored_window(depth.shape, self.scoring, estimate.source)
            bases["depth"] = depth_basis(estimate, self.scoring)
        for task, basis in bases.items():
            self.tallies[task].require(basis, estimate.source)
        return bases

    @torch.inference_mode()
    def add(self, image: str, estimate: Estimate, labels: Tensor | None, depth: Tensor | None) -> None:
        """Counts each task that has an estimate and a truth, unless it has seen this id, on the truth's device.

        Args:
            labels: integer (H, W), negative where void.
            depth: float32 or float64 (H, W), metres.
        """
        bases = self.bases(image, estimate, labels, depth)
        jointly = len(bases) == 2 and bases["depth"].measure is not None and bool(self.scoring.wanted("joint"))
        for task, basis in bases.items():
            self.tallies[task].basis = basis
        # ACE is the one score that is enough work to keep a second thread busy once it is done with the depth.
        if len(bases) == 2 and "ace" in self.scoring.wanted("segmentation") and pays(depth, estimate.depth):
            counted = self._count_side_by_side(estimate, labels, depth, jointly)
        else:
            passes = {
                "segmentation": partial(self._count_classes, estimate, labels, jointly, BackgroundWorker()),
                "depth": partial(self._count_depth, estimate, depth, jointly),
            }
            counted = {task: self._count_uncertainty(task, *passes[task](), jointly) for task in bases}
        for task, each in counted.items():
            self.tallies[task].rows[image] = each.row
        if jointly:
            self.tallies["joint"].rows[image] = self._joint_row(
                counted["segmentation"], counted["depth"], estimate.source
            )

    def snapshot(self) -> dict[str, Snapshot]:
        return {part: tally.snapshot() for part, tally in self.tallies.items()}

    @torch.inference_mode()
    def absorb(self, snapshots: Mapping[str, Snapshot], source: object) -> None:
        """Adds the counts of other images, made with the same settings."""
        for part, snapshot in snapshots.items():
            self.tallies[part].require(snapshot.basis, source)
            if twice := sorted(snapshot.rows.keys() & self.tallies[part].rows.keys()):
                raise SegdepthError(
                    f"{source} has counted {len(twice)} of the same images, such as {twice[0]!r}, and pooled counts "
                    "cannot be taken apart. Give each image to only one of them."
                )
        for part, snapshot in snapshots.items():
            self.tallies[part].add(snapshot)

    def require_alike(self, other: "MetricCollection", source: str) -> None:
        """Refuses a scoreboard that counts in another way."""
        ours, theirs = (
            {"classes": board.domain.classes, "depth_range": board.depth_range, **board.scoring.model_dump()}
            for board in (self, other)
        )
        if changes := differences(ours, theirs):
            raise SegdepthError(f"{source} has other settings: {'; '.join(changes)}. Create both with the same.")

    def _is_due(self, task: str, image: str) -> bool:
        return self.scoring.needs(task) and image not in self.tallies[task].rows

    def _is_ranked(self, task: str) -> bool:
        return any(score.ranked for score in self.scoring.chosen(task))

    def _is_judged(self, task: str, jointly: bool) -> bool:
        return jointly or self._is_ranked(task) or bool(self.scoring.wanted(task) & {*THRESHOLDED, "ause"})

    def _count_side_by_side(
        self, estimate: Estimate, labels: Tensor | None, depth: Tensor | None, jointly: bool
    ) -> dict[str, _Counted]:
        with second_thread() as aside:
            depth_pass = aside.offer(partial(self._count_depth, estimate, depth, jointly))
            class_pass = self._count_classes(estimate, labels, jointly, aside)
            of_depth = aside.offer(partial(self._count_uncertainty, "depth", *depth_pass(), jointly))
            return {"segmentation": self._count_uncertainty("segmentation", *class_pass, jointly), "depth": of_depth()}

    def _count_classes(
        self, estimate: Estimate, labels: Tensor | None, jointly: bool, aside: BackgroundWorker
    ) -> _Pass:
        assert labels is not None
        classes, tally = len(self.domain.classes), self.tallies["segmentation"]
        judge = self._is_judged("segmentation", jointly)
        row, verdicts = count_classes(estimate, labels, classes, self.scoring, tally, judge, aside)
        if "overlap" in row:
            row["overlap"][:, self.unlabelled] = 0
        if estimate.calibrated:
            row |= count_class_coverage(estimate.calibrated, labels)
        return row, verdicts

    def _count_depth(self, estimate: Estimate, truth: Tensor | None, jointly: bool) -> _Pass:
        assert truth is not None
        judge = self._is_judged("depth", jointly)
        row, verdicts = count_depth(estimate, truth, self.depth_range, self.scoring, self.tallies["depth"], judge)
        if estimate.calibrated:
            window = scored_window(truth.shape, self.scoring, estimate.source)
            row |= count_depth_coverage(estimate.calibrated, truth, self.depth_range, window)
        return row, verdicts

    def _count_uncertainty(self, task: str, row: Row, verdicts: PixelErrors | None, jointly: bool) -> _Counted:
        if verdicts is None:
            return _Counted(row)
        wanted = self.scoring.wanted(task)
        keeps_counts = not wanted.isdisjoint(THRESHOLDED) or {"auroc", "intervals"} <= wanted
        if self._is_ranked(task):  # where thresholds need the sort anyway, it spares the histogram its cache misses
            self.tallies[task].histogram.add(*(verdicts.ascending if keeps_counts else verdicts.counted))
        if not keeps_counts and not jointly:
            return _Counted(row)
        counts, cuts = count_certain(verdicts, self.scoring, task)
        if keeps_counts:
            row |= to_row(certain=counts, cuts=cuts[0])
        return _Counted(row, replace(verdicts), cuts)  # the copy lets go of the sorted values

    def _joint_row(self, classes: _Counted, depth: _Counted, source: str) -> Row:
        assert classes.verdicts and depth.verdicts and classes.cuts is not None and depth.cuts is not None
        inside = classes.verdicts[scored_window(classes.verdicts.valid.shape, self.scoring, source)]
        rules = len(self.scoring.rules("joint"))
        return to_row(certain=count_jointly(inside, classes.cuts[:, :rules], depth.verdicts, depth.cuts[:, :rules]))
