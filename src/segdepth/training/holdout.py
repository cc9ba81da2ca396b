"""Dividing a split into the parts for training, validation and calibration."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from segdepth.calibration.conformal import frames_needed_for
from segdepth.core.calibration import CalibrationTargets
from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import Split
from segdepth.training.recipe import AUTO_SHARE, Holdout, Recipe

RUN_LENGTH = 10  # neighbouring frames often show the same place, so they are held out together
AMPLE_FRAMES = 100  # with fewer to train on, at most half of a split may be held out
_POSITIONS = {"calibration": 0.25, "validation": 0.75}  # where in its block of the split a run lies
_DEFAULT_TARGETS = CalibrationTargets()

# From the indices of some frames to the name of the part of each one that is held out.
_Choose = Callable[[Sequence[int]], dict[int, str]]


class Parts(NamedTuple):
    train: Split
    validation: Split
    calibration: Split


def divide(
    split: Split, holdout: Holdout, targets: CalibrationTargets = _DEFAULT_TARGETS, digests: Sequence[str] = ()
) -> Parts:
    """Return disjoint parts that depend on no seed, or refuse if too little is left to train on.

    Frames with equal `digests` are copies. They count as one frame, and stay in one part.
    """
    keys = digests or split.ids
    held = _choose_with_copies(lambda indices: _choose(indices, holdout, targets), keys)
    sizes = Counter({key: held.get(index, "train") for index, key in enumerate(keys)}.values())
    require_training_frames(sizes["train"], sizes["validation"], sizes["calibration"])
    return _to_parts(split, held)


def divide_by_position(split: Split, holdout: Holdout) -> Parts:
    """Return the parts that follow from the frames' order alone: copies are not looked for, and "auto" is a tenth."""
    return _to_parts(split, _choose(range(len(split)), holdout.at_least(), _DEFAULT_TARGETS))


def divide_like(
    split: Split, recipe: Recipe, uses: Mapping[str, str], digests: Sequence[str], labelled: Sequence[bool]
) -> Parts:
    """Hold out what other models held out, and add labelled frames until the recipe's holdout is met.

    `uses` has how those models used each frame, by digest. A frame that they have seen is not added for calibration.
    """

    def choose(indices: Sequence[int]) -> dict[int, str]:
        held = {index: use for index in indices if (use := uses.get(digests[index])) in _POSITIONS}
        for part, count in _counts(recipe.holdout, recipe.calibration, len(indices)).items():
            free = [index for index in indices if labelled[index] and index not in held]
            if part == "calibration":
                free = [index for index in free if digests[index] not in uses]
            missing = count - list(held.values()).count(part)
            held |= dict.fromkeys(_take_runs(free, missing, _POSITIONS[part]), part)
        return held

    return _to_parts(split, _choose_with_copies(choose, digests))


def photograph_digests(split: Split, digests: Sequence[str]) -> list[str]:
    """Return each frame's digest, but one for all versions of a photograph, such as Roboflow's augmented copies."""
    first: dict[str, str] = {}
    pairs = zip(split.frames(), digests, strict=True)
    return [first.setdefault(frame.original, digest) if frame.original else digest for frame, digest in pairs]


def require_training_frames(train: int, validation: int, calibration: int) -> None:
    """Refuse parts of these sizes if they leave too few frames to train on."""
    total = train + validation + calibration
    if not _leaves_enough(total, validation + calibration):
        most = max(total // 2, total - AMPLE_FRAMES)
        raise SegdepthError(
            f"Of {total} different frames, {validation} are held out for validation and {calibration} for calibration, "
            f"which leaves {train} to train on. Hold out fewer (holdout.validation and holdout.calibration may take "
            f"{most} together), or add frames."
        )


def without_fold(split: Split, folds: int, member: int) -> Split:
    """Leave out every `folds`-th run of frames, starting at run `member`, so that members see different places."""
    if not folds or len(split) < folds:
        return split
    run = min(RUN_LENGTH, len(split) // folds)
    return split.subset(index for index in range(len(split)) if index // run % folds != member % folds)


def _leaves_enough(frames: int, held_out: int) -> bool:
    return frames - held_out >= min(held_out, AMPLE_FRAMES)


def _counts(holdout: Holdout, targets: CalibrationTargets, frames: int) -> dict[str, int]:
    """Return the size of each held-out part. Calibration comes first, so that it does not move with validation."""
    validation = _count(holdout.validation, frames)
    if holdout.calibration != "auto":
        calibration = _count(holdout.calibration, frames)
    else:
        affordable = [needed for needed in frames_needed_for(targets) if _leaves_enough(frames, validation + needed)]
        calibration = max([_count(AUTO_SHARE, frames), *affordable])
    only_shares = all(amount == "auto" or amount < 1 for _, amount in holdout)
    if only_shares and max(validation, calibration) == 1 and not _leaves_enough(frames, validation + calibration):
        return {"calibration": 0, "validation": 0}  # a share of two or three frames is none
    return {"calibration": calibration, "validation": validation}


def _count(amount: float, frames: int) -> int:
    return max(1, round(amount * frames)) if 0 < amount < 1 else int(amount)


def _choose(indices: Sequence[int], holdout: Holdout, targets: CalibrationTargets) -> dict[int, str]:
    held: dict[int, str] = {}
    for part, count in _counts(holdout, targets, len(indices)).items():
        free = [index for index in indices if index not in held]
        held |= dict.fromkeys(_take_runs(free, count, _POSITIONS[part]), part)
    return held


def _choose_with_copies(choose: _Choose, digests: Sequence[str]) -> dict[int, str]:
    """Choose among all frames. If a chosen one has a copy, choose among the distinct images, and add their copies."""
    held, occurrences = choose(range(len(digests))), Counter(digests)
    if all(occurrences[digests[index]] == 1 for index in held):
        return held
    first: dict[str, int] = {}
    for index, digest in enumerate(digests):
        first.setdefault(digest, index)
    held = choose(list(first.values()))
    return {index: held[first[digest]] for index, digest in enumerate(digests) if first[digest] in held}


def _to_parts(split: Split, held: Mapping[int, str]) -> Parts:
    indices: dict[str, list[int]] = {part: [] for part in Parts._fields}
    for index in range(len(split)):
        indices[held.get(index, "train")].append(index)
    return Parts(*map(split.subset, indices.values()))


def _take_runs(indices: Sequence[int], count: int, position: float) -> list[int]:
    """Return up to `count` indices: one run from each of several equal blocks, at `position` (0 to 1) in its block."""
    count = min(count, len(indices))
    runs = math.ceil(count / RUN_LENGTH)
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
    return taken
