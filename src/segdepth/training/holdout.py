"""Which frames of the train split are trained on, and which are held out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from segdepth.calibration.conformal import frames_needed
from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import Split
from segdepth.training.recipe import Holdout, Recipe

log = logging.getLogger(__name__)

# Neighbouring frames often show the same place, so frames are held out in runs of about this length.
RUN = 10


@dataclass(frozen=True)
class Parts:
    train: Split
    validation: Split
    calibration: Split


def divide(split: Split, holdout: Holdout) -> Parts:
    """Disjoint parts that depend on no seed. The calibration part does not move when the validation part changes."""
    validation, calibration = (_count(amount, len(split)) for amount in (holdout.validation, holdout.calibration))
    if validation + calibration >= len(split):
        raise SegdepthError(
            f"holdout.validation = {holdout.validation:g} and holdout.calibration = {holdout.calibration:g} take "
            f"{validation + calibration} frames, and the split {split.name!r} has {len(split)}. Hold out fewer."
        )
    calibrating, rest = _take(range(len(split)), calibration, position=0.25)
    validating, rest = _take(rest, validation, position=0.75)
    return Parts(split.subset(rest), split.subset(validating), split.subset(calibrating))


def divide_as_before(split: Split, holdout: Holdout, uses: Sequence[str | None], labelled: Sequence[bool]) -> Parts:
    """What other models held out stays so, and `holdout` is met by adding labelled frames to that.

    `uses` has what those models did with each frame. A frame that they have seen is not added for calibration.
    """
    rest = [index for index, use in enumerate(uses) if use not in ("validation", "calibration")]
    held = {}
    for part, position in (("calibration", 0.25), ("validation", 0.75)):
        before = [index for index, use in enumerate(uses) if use == part]
        fit = [index for index in rest if labelled[index] and (part == "validation" or not uses[index])]
        wanted = _count(getattr(holdout, part), len(split)) - len(before)
        added, _ = _take(fit, max(0, min(wanted, len(fit))), position)
        held[part], rest = split.subset(sorted(before + added)), sorted(set(rest) - set(added))
    if not rest:
        raise SegdepthError(
            f"Of the {len(split)} frames of the split {split.name!r}, {len(held['validation'])} are held out for "
            f"validation and {len(held['calibration'])} for calibration, so none is left to train on. "
            "Lower holdout.validation and holdout.calibration, or use more frames."
        )
    return Parts(split.subset(rest), **held)


def warn_of_few_frames(recipe: Recipe, parts: Parts) -> None:
    """Calibration would say so only after the training, when no more frames can be held out."""
    targets = recipe.calibration
    needed = max(map(frames_needed, (1 - targets.level, targets.class_risk, targets.depth_risk, targets.false_alarms)))
    if recipe.calibrate and len(parts.calibration) < needed:
        log.warning(
            "%d frames are held out for calibration, and its targets need %d, so the model will lack some promises. "
            "For all of them, start again with --set holdout.calibration=%d.",
            *(len(parts.calibration), needed, needed),
        )


def without_fold(split: Split, folds: int, member: int) -> Split:
    """Members that see other places disagree more: each leaves out every `folds`-th run, starting at its own."""
    if not folds or len(split) < folds:
        return split
    run = min(RUN, len(split) // folds)
    return split.subset(index for index in range(len(split)) if index // run % folds != member % folds)


def _count(amount: float, frames: int) -> int:
    return max(1, round(amount * frames)) if 0 < amount < 1 else int(amount)


def _take(indices: Sequence[int], count: int, position: float) -> tuple[list[int], list[int]]:
    """One run from each of several equal blocks, at `position` (0 to 1) in it, and the indices that are left."""
    runs = math.ceil(count / RUN)
    taken: list[int] = []
    end = 0
    for run in range(runs):
        length = count * (run + 1) // runs - len(taken)
        first, stop = len(indices) * run // runs, len(indices) * (run + 1) // runs
        start = first + int((stop - first - length) * position)
        # When nearly all frames are taken, a run can be longer than its block.
        start = min(max(start, end), len(indices) - (count - len(taken)))
        end = start + length
        taken += indices[start:end]
    return taken, sorted(set(indices) - set(taken))
