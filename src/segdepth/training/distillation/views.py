"""What a student trains on: batches with unlabelled images in them, colour jitter, and a mask of the padding."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.scene import Example
from segdepth.core.seeding import derive_seed
from segdepth.data.dataset import Split
from segdepth.training.batches import Pick, TrainBatch, TrainDataset, stacked
from segdepth.training.distillation.recipe import StudentRecipe
from segdepth.training.views import View, shown_part


class StudentBatch(TrainBatch):
    """bool `shown` (B, H, W) is false in the padding."""

    def __init__(self, images: Tensor, labels: Tensor, depth: Tensor, shown: Tensor) -> None:
        super().__init__(images, labels, depth)
        self.shown = shown


@dataclass(frozen=True)
class _Padded(Example):
    shown: Tensor = field(kw_only=True)


@dataclass(frozen=True)
class StudentDataset(TrainDataset):
    """The last `unlabelled` frames of the split have no truth. An epoch is one pass over the others."""

    recipe: StudentRecipe
    unlabelled: int

    @property
    def epoch_steps(self) -> int:
        return self._labelled().epoch_steps

    def schedule(self, seed: int, first_step: int) -> Iterator[list[Pick]]:
        """Every batch has the same number of unlabelled images, which go through epochs of their own."""
        labelled = self._labelled()
        batches, first = labelled.schedule(seed, first_step), len(labelled.split)
        if not (slots := self.recipe.batch_size - labelled.recipe.batch_size):
            return batches
        others = self._part(self.split[first:], batch_size=slots, epochs=self.recipe.epochs * self.epoch_steps)
        pairs = zip(batches, others.schedule(derive_seed(seed, "unlabelled"), first_step), strict=False)
        return ([*picks, *((first + frame, view) for frame, view in more)] for picks, more in pairs)

    def _labelled(self) -> TrainDataset:
        frames = len(self.split) - self.unlabelled
        slots = unlabelled_slots(self.recipe, frames, self.unlabelled)
        return self._part(self.split[:frames] if frames else self.split, batch_size=self.recipe.batch_size - slots)

    def _part(self, split: Split, **changes: int) -> TrainDataset:
        return TrainDataset(split, self.domain, self.recipe.model_copy(update=changes), self.multiple)

    def _render(self, scene: Example, view: View, size: tuple[int, int], crop: tuple[int, int]) -> Example:
        rendered, part = super()._render(scene, view, size, crop), shown_part(view, size, crop)
        shown = torch.zeros(crop, dtype=torch.bool)
        shown[part] = True
        if (strength := self.recipe.distill.jitter) and not self.recipe.augment.views:
            rendered.image[part] = jitter(rendered.image[part], strength, derive_seed(scene.id, repr(view)))
        return _Padded(**vars(rendered), shown=shown)

    @staticmethod
    def _collate(scenes: list[Example]) -> TrainBatch:
        return StudentBatch(*stacked(scenes, "image", "labels", "depth", "shown"))


def unlabelled_slots(recipe: StudentRecipe, labelled: int, unlabelled: int) -> int:
    """How many images of a batch are set aside for the unlabelled: their share of all, up to the recipe's share."""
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
    """uint8 (H, W, 3) with brightness, contrast and saturation times 1 ± `strength`, and the hue ± that many turns."""
    chance, picture = random.Random(seed), Image.fromarray(image.contiguous().numpy())
    for quality in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = quality(picture).enhance(chance.uniform(1 - strength, 1 + strength))
    turn = round(255 * chance.uniform(-strength, strength))
    hue, *rest = picture.convert("HSV").split()
    picture = Image.merge("HSV", [hue.point(lambda value: (value + turn) % 255), *rest])
    return torch.from_numpy(np.array(picture.convert("RGB")))
