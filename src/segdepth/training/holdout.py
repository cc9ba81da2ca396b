"""Dividing the train split into parts, and the statistics that training needs of them."""

import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from segdepth.calibration.conformal import frames_needed
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.core.progress import task
from segdepth.data.dataset import Split
from segdepth.models.model import SeenFrames
from segdepth.storage.fingerprint import tensors_digest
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


_THREADS = 4


@dataclass(frozen=True)
class DatasetStats:
    """
    Attributes:
        digest: Changes with any pixel of any frame, truth included, and with the classes and the depth range.
        class_pixels: For each class, in the frames that are trained on.
        mean_depth: Metres, likewise; 0 without depth.
        usual_size: Height and width of the frame among those whose shape is the median.
    """

    frames: SeenFrames
    digest: str
    class_pixels: tuple[int, ...]
    mean_depth: float
    usual_size: tuple[int, int]


def dataset_stats(parts: Parts, domain: Domain) -> DatasetStats:
    """`domain` has the tasks that are going to be trained; each must have some truth."""
    seen: dict[str, dict[str, str]] = {name: {} for name in vars(parts)}
    class_pixels, depth_sum, depth_pixels = torch.zeros(len(domain.classes), dtype=torch.int64), 0.0, 0
    digest, sizes = repr((domain.classes, domain.depth_range)), []
    with task("Reading the frames", sum(map(len, vars(parts).values()))) as advance:
        for name, part in vars(parts).items():
            for scene in read_examples_ahead(part):
                seen[name][scene.id] = scene.digest()
                truths = {key: truth for key in ("labels", "depth") if (truth := getattr(scene, key)) is not None}
                digest = tensors_digest(truths, [digest, scene.id, seen[name][scene.id]])
                if name == "train":
                    sizes.append((scene.image.shape[0], scene.image.shape[1]))
                if name == "train" and domain.classes and scene.labels is not None:
                    class_pixels += torch.bincount(scene.labels.flatten() - VOID, minlength=len(class_pixels) + 1)[1:]
                if name == "train" and domain.depth_range and scene.depth is not None:
                    valid = valid_depth(scene.depth, domain.depth_range)
                    depth_sum += float(scene.depth.where(valid, 0).sum(dtype=torch.float64))
                    depth_pixels += int(valid.sum())
                advance()
    for truth, wanted, pixels in (
        ("label", domain.classes, class_pixels.sum()),
        ("depth", domain.has_depth, depth_pixels),
    ):
        if wanted and not pixels:
            raise SegdepthError(
                f"None of the {len(parts.train)} frames to train on has a valid {truth}. "
                "Run `segdepth data check`, or leave that task out of the recipe's tasks."
            )
    usual = sorted(sizes, key=lambda size: size[0] / size[1])[len(sizes) // 2]
    return DatasetStats(
        SeenFrames(**seen), digest[:20], tuple(class_pixels.tolist()), depth_sum / max(1, depth_pixels), usual
    )


def read_examples_ahead(split: Split) -> Iterator[Example]:
    # A few at a time, since map() would read ahead without bound.
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(split), _THREADS):
            yield from pool.map(split.__getitem__, range(start, min(start + _THREADS, len(split))))
