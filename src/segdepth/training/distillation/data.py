"""The frames, unlabelled images and batches that a student trains on."""

import logging
import math
import random
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from segdepth.core.devices import derive_seed
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, command, setting
from segdepth.core.example import Example
from segdepth.core.transforms import Transform
from segdepth.data.dataset import ExampleFiles, ExampleSource, Locate, MapFile, Split
from segdepth.data.images import read_image
from segdepth.inference.sources import name_images
from segdepth.training.data import FrameView, TrainBatch, TrainDataset, View, focal_lengths, stack_fields
from segdepth.training.distillation.recipe import StudentRecipe
from segdepth.training.holdout import Parts, divide_like, photograph_digests, require_training_frames
from segdepth.training.recipe import Recipe
from segdepth.training.stats import read_frames

log = logging.getLogger(__name__)


def find_unlabelled(sources: Sequence[Path]) -> list[tuple[str, Path]]:
    """Return each image with its id, as `predict` finds them. Different folders may have the same ids."""
    return [named for source in sources for named in name_images([source]).items()]


def student_parts(
    split: Split, images: Sequence[tuple[str, Path]], domain: Domain, recipe: Recipe, uses: Mapping[str, str]
) -> tuple[Parts, int]:
    """Return the parts, and how many frames at the end of the training part have no ground truth.

    Args:
        images: Further images to train on, from `find_unlabelled`.
        uses: How the teacher used each frame that it has seen, by digest.
    """
    frames, _ = read_frames([split], domain, "Looking for the teacher's frames")
    digests = [frames[id].digest for id in split.ids]
    labelled = [frames[id].has_truth for id in split.ids]
    parts = divide_like(split, recipe, uses, photograph_digests(split, digests), labelled)
    files = _new_images(split, images, {*digests, *(digest for digest, use in uses.items() if use != "training")})
    require_training_frames(len(parts.train) + len(files), len(parts.validation), len(parts.calibration))
    if recipe.calibrate and not any(frames[id].has_truth for id in parts.calibration.ids):
        raise SegdepthError(
            f"calibrate = true needs frames with truth that the teacher has not seen, and the split {split.name!r} "
            f"has none. Pass {setting('calibrate', False)}, and run {command('calibrate')} on other frames."
        )
    ids = sorted(parts.train.ids, key=lambda id: not frames[id].has_truth)
    train = replace(split, ids=(*ids, *files), locate=_WithImages(split.locate, files))
    return parts._replace(train=train), len(files) + sum(not frames[id].has_truth for id in ids)


def _new_images(split: Split, images: Sequence[tuple[str, Path]], known: Container[str]) -> dict[str, Path]:
    """Return the images by a unique id, without copies and without those whose digest is `known`."""
    if not images:
        return {}
    files = {str(index): file for index, (_, file) in enumerate(images)}
    numbered = Split(split.name, split.domain, tuple(files), _WithImages(split.locate, files))
    frames, _ = read_frames([numbered], split.domain, "Reading the images")
    new: dict[str, tuple[str, Path]] = {}
    for frame, (id, file) in zip(frames.values(), images, strict=True):
        if frame.digest not in known:
            new.setdefault(frame.digest, (f"unlabelled/{id} ({frame.digest[:8]})", file))
    if len(new) < len(images):
        log.info(
            "%d of the %d unlabelled images are left out: they are copies of others, frames of the split, "
            "or frames that the teacher held out.",
            len(images) - len(new),
            len(images),
        )
    return dict(new.values())


@dataclass(frozen=True)
class _WithImages:
    """Locates the files of a split's frames, and of some further images."""

    others: Locate
    files: Mapping[str, Path]

    def __call__(self, id: str) -> ExampleSource:
        return ExampleFiles(id, MapFile(self.files[id], read_image)) if id in self.files else self.others(id)


class StudentBatch(TrainBatch):
    """A batch with a bool `mask` (B, H, W) that is false in the padding."""

    def __init__(self, images: Tensor, labels: Tensor, depth: Tensor, focal: Tensor, mask: Tensor) -> None:
        super().__init__(images, labels, depth, focal)
        self.mask = mask


@dataclass(frozen=True)
class _MaskedExample(Example):
    mask: Tensor = field(kw_only=True)


@dataclass(frozen=True)
class StudentDataset(TrainDataset):
    """The last `unlabelled` frames of the split have no truth. An epoch is one pass over the others."""

    recipe: StudentRecipe
    unlabelled: int

    @property
    def epoch_steps(self) -> int:
        return self._labelled().epoch_steps

    def schedule(self, seed: int, first_step: int, shape_seed: int = 0) -> Iterator[list[FrameView]]:
        """Yield batches that all have the same number of unlabelled images, which have their own epochs."""
        labelled = self._labelled()
        batches, first = labelled.schedule(seed, first_step), len(labelled.split)
        if not (slots := self.recipe.batch_size - labelled.recipe.batch_size):
            return batches
        others = self._part(self.split[first:], batch_size=slots, epochs=self.recipe.epochs * self.epoch_steps)
        pairs = zip(batches, others.schedule(derive_seed(seed, "unlabelled"), first_step, seed), strict=False)
        return ([*views, *((first + frame, view) for frame, view in more)] for views, more in pairs)

    def _labelled(self) -> TrainDataset:
        """The dataset of the labelled frames, with their part of the batch size."""
        frames = len(self.split) - self.unlabelled
        slots = unlabelled_slots(self.recipe, frames, self.unlabelled)
        return self._part(self.split[:frames] if frames else self.split, batch_size=self.recipe.batch_size - slots)

    def _part(self, split: Split, **changes: int) -> TrainDataset:
        """Return a dataset for some of the frames, with these changes to the recipe."""
        recipe = self.recipe.model_copy(update=changes)
        return TrainDataset(split, self.domain, recipe, self.multiple, focal_range=self.focal_range)

    def _augment(self, example: Example, view: View, transform: Transform) -> Example:
        example, content = super()._augment(example, view, transform), transform.content
        mask = torch.zeros(transform.size, dtype=torch.bool)
        mask[content] = True
        if (strength := self.recipe.distill.jitter) and not self.recipe.augment.views:
            example.image[content] = jitter(example.image[content], strength, derive_seed(example.id, repr(view)))
        return _MaskedExample(**vars(example), mask=mask)

    @staticmethod
    def _collate(examples: list[Example]) -> TrainBatch:
        images, labels, depth, mask = stack_fields(examples, "image", "labels", "depth", "mask")
        return StudentBatch(images, labels, depth, focal_lengths(examples), mask)


def unlabelled_slots(recipe: StudentRecipe, labelled: int, unlabelled: int) -> int:
    """Return how many images of a batch are unlabelled: their share of all images, up to the recipe's limit."""
    if not labelled or not unlabelled:
        return 0
    size, share = recipe.batch_size, recipe.distill.unlabelled
    if not (most := math.floor(round(size * share, 9))):
        raise SegdepthError(
            f"distill.unlabelled = {share:g} of batch_size = {size} leaves no place in a batch for the {unlabelled} "
            "unlabelled images. Raise either."
        )
    return min(most, math.ceil(size * unlabelled / (labelled + unlabelled)))


def jitter(image: Tensor, strength: float, seed: int) -> Tensor:
    """Scale the brightness, contrast and saturation of uint8 (H, W, 3) by 1 ± `strength`, and shift its hue."""
    rng, picture = random.Random(seed), Image.fromarray(image.contiguous().numpy())
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = enhancer(picture).enhance(rng.uniform(1 - strength, 1 + strength))
    turn = round(255 * rng.uniform(-strength, strength))
    hue, *rest = picture.convert("HSV").split()
    picture = Image.merge("HSV", [hue.point(lambda value: (value + turn) % 255), *rest])
    return torch.from_numpy(np.array(picture.convert("RGB")))
