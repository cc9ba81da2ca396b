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
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.core.progress import track
from segdepth.data.dataset import ExampleFiles, Locate, MapFile, Split
from segdepth.data.images import read_image
from segdepth.inference.sources import name_images
from segdepth.training.data import Pick, TrainBatch, TrainDataset, View, shown_part, stacked
from segdepth.training.distillation.recipe import StudentRecipe
from segdepth.training.holdout import Parts, divide_as_before, read_examples_ahead
from segdepth.training.recipe import Recipe

log = logging.getLogger(__name__)


def find_unlabelled(sources: Sequence[Path], out: Path) -> list[tuple[str, Path]]:
    """Each image with its id, as `predict` finds them. Different folders may have the same ids."""
    return [named for source in sources for named in name_images([source], out).items()]


def student_parts(
    split: Split, images: Sequence[tuple[str, Path]], domain: Domain, recipe: Recipe, uses: Mapping[str, str]
) -> tuple[Parts, int]:
    """The parts, and how many frames at the end of the training part have no truth.

    Args:
        uses: What the teacher did with each frame that it has seen, by digest.
    """
    scenes = track(read_examples_ahead(split), "Looking for the teacher's frames", len(split))
    found = {scene.id: (scene.digest(), _has_truth(scene, domain)) for scene in scenes}
    digests, labelled = zip(*(found[id] for id in split.ids), strict=True)
    parts = divide_as_before(split, recipe.holdout, [uses.get(digest) for digest in digests], labelled)
    if recipe.calibrate and not any(found[id][1] for id in parts.calibration.ids):
        raise SegdepthError(
            f"calibrate = true needs frames with truth that the teacher has not seen, and the split {split.name!r} "
            "has none. Pass --set calibrate=false, and run `segdepth calibrate` on other frames."
        )
    if seen := sum(uses.get(found[id][0]) == "training" for id in parts.validation.ids):
        log.warning("The teacher was trained on %d validation frames, so the scores in the log are too good.", seen)

    files = _new_images(split, images, {*digests, *(digest for digest, use in uses.items() if use != "training")})
    ids = sorted(parts.train.ids, key=lambda id: not found[id][1])
    train = replace(split, ids=(*ids, *files), locate=_WithImages(split.locate, files))
    return replace(parts, train=train), len(files) + sum(not found[id][1] for id in ids)


def _has_truth(scene: Example, domain: Domain) -> bool:
    if domain.classes and scene.labels is not None and (scene.labels != VOID).any():
        return True
    return bool(domain.depth_range and scene.depth is not None and valid_depth(scene.depth, domain.depth_range).any())


def _new_images(split: Split, images: Sequence[tuple[str, Path]], known: Container[str]) -> dict[str, Path]:
    """Without copies, and without the `known` digests. An id has a part of the digest, which makes it unique."""
    if not images:
        return {}
    files = {str(index): file for index, (_, file) in enumerate(images)}
    plain = Split(split.name, split.domain, tuple(files), _WithImages(split.locate, files))
    new: dict[str, tuple[str, Path]] = {}
    for scene, (id, file) in zip(
        track(read_examples_ahead(plain), "Reading the images", len(plain)), images, strict=True
    ):
        if (digest := scene.digest()) not in known:
            new.setdefault(digest, (f"unlabelled/{id} ({digest[:8]})", file))
    if len(new) < len(images):
        log.warning(
            "%d of the %d unlabelled images are left out: they are copies of others, frames of the split, "
            "or frames that the teacher held out.",
            *(len(images) - len(new), len(images)),
        )
    return dict(new.values())


@dataclass(frozen=True)
class _WithImages:
    others: Locate
    files: Mapping[str, Path]

    def __call__(self, id: str) -> ExampleFiles:
        return ExampleFiles(id, MapFile(self.files[id], read_image)) if id in self.files else self.others(id)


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
