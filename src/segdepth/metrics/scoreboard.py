"""The running count behind `Scorer`, `score` and `evaluate`: images in, tallies out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.settings import differences
from segdepth.metrics.depth import count_depth, scored_window
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.measures import class_basis, depth_basis
from segdepth.metrics.promises import count_class_promises, count_depth_promises
from segdepth.metrics.rows import Row
from segdepth.metrics.segmentation import count_classes
from segdepth.metrics.settings import SCORES, TASKS, THRESHOLDED, Scoring
from segdepth.metrics.tally import Basis, Snapshot, Tally, to_row
from segdepth.metrics.thresholds import count_certain, count_jointly
from segdepth.metrics.verdicts import Verdicts


class Scoreboard:
    """A tally for each task and one for both. Classes in `unlabelled` have no IoU: their label means void."""

    def __init__(self, domain: Domain, scoring: Scoring, unlabelled: Sequence[int] = ()) -> None:
        self.domain, self.scoring, self.unlabelled = domain, scoring, list(unlabelled)
        self.depth_range = domain.depth_range or ANY_DEPTH
        self.tallies = {part: Tally() for part in SCORES}

    def blank(self) -> "Scoreboard":
        return Scoreboard(self.domain, self.scoring, self.unlabelled)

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
        judged = {}
        for task, basis in bases.items():
            tally = self.tallies[task]
            tally.basis = basis
            judge = jointly or self._is_ranked(task) or bool(self.scoring.wanted(task) & {*THRESHOLDED, "ause"})
            count, truth = (self._count_classes, labels) if task == "segmentation" else (self._count_depth, depth)
            assert truth is not None
            row, verdicts = count(estimate, truth, judge)
            if verdicts is not None:
                cuts = self._count_uncertainty(task, verdicts, row, jointly)
                verdicts = replace(verdicts)  # lets go of its sorted values before the next task makes its own
                judged[task] = verdicts, cuts
            tally.rows[image] = row
        if jointly:
            self.tallies["joint"].rows[image] = self._joint_row(judged, estimate.source)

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

    def require_alike(self, other: "Scoreboard", source: str) -> None:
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

    def _count_classes(self, estimate: Estimate, labels: Tensor, judge: bool) -> tuple[Row, Verdicts | None]:
        classes, tally = len(self.domain.classes), self.tallies["segmentation"]
        row, verdicts = count_classes(estimate, labels, classes, self.scoring, tally, judge)
        if "overlap" in row:
            row["overlap"][:, self.unlabelled] = 0
        if estimate.calibrated:
            row |= count_class_promises(estimate.calibrated, labels)
        return row, verdicts

    def _count_depth(self, estimate: Estimate, truth: Tensor, judge: bool) -> tuple[Row, Verdicts | None]:
        row, verdicts = count_depth(estimate, truth, self.depth_range, self.scoring, self.tallies["depth"], judge)
        if estimate.calibrated:
            window = scored_window(truth.shape, self.scoring, estimate.source)
            row |= count_depth_promises(estimate.calibrated, truth, self.depth_range, window)
        return row, verdicts

    def _count_uncertainty(self, task: str, verdicts: Verdicts, row: Row, jointly: bool) -> Tensor | None:
        """Extends the row. Returns the thresholds, if any were needed."""
        wanted = self.scoring.wanted(task)
        keeps_counts = not wanted.isdisjoint(THRESHOLDED) or {"auroc", "intervals"} <= wanted
        if self._is_ranked(task):  # where thresholds need the sort anyway, it spares the histogram its cache misses
            self.tallies[task].histogram.add(*(verdicts.ascending if keeps_counts else verdicts.counted))
        if not keeps_counts and not jointly:
            return None
        counts, cuts = count_certain(verdicts, self.scoring, task)
        if keeps_counts:
            row.update(to_row(certain=counts, cuts=cuts[0]))
        return cuts

    def _joint_row(self, judged: Mapping[str, tuple[Verdicts, Tensor | None]], source: str) -> Row:
        (classes, class_cuts), (depth, depth_cuts) = judged["segmentation"], judged["depth"]
        assert class_cuts is not None and depth_cuts is not None
        classes = classes[scored_window(classes.valid.shape, self.scoring, source)]
        rules = len(self.scoring.rules("joint"))
        return to_row(certain=count_jointly(classes, class_cuts[:, :rules], depth, depth_cuts[:, :rules]))
