"""Training batches and their augmentation. They follow from the seed and the step, so resuming needs no state."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from segdepth.core.devices import derive_seed
from segdepth.core.domain import Domain
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.data.dataset import Split
from segdepth.models.preprocess import round_side
from segdepth.training.recipe import Recipe


@dataclass(frozen=True)
class View:
    """One way to look at a scene.

    Attributes:
        scale: On the model's working size.
        down, across: From 0 to 1, where the crop lies in the scaled scene, or a smaller scene in the crop.
    """

    scale: float = 1
    down: float = 0.5
    across: float = 0.5
    flip: bool = False

    @classmethod
    def draw(cls, seed: int, scales: tuple[float, float], flip: float) -> "View":
        chance = random.Random(seed)
        return cls(chance.uniform(*scales), chance.random(), chance.random(), chance.random() < flip)


def augment_example(
    scene: Example, view: View, size: tuple[int, int], crop: tuple[int, int], scale_depth: bool = False
) -> Example:
    """The scene at `size` × the view's scale, cropped or padded to `crop`, with both truths; padding is black and void.

    Truth is copied from the nearest pixel, never interpolated, so sparse depth gains no values between its points.
    """
    height, width = scene.image.shape[:2]
    rows = _Axis.of(height, size[0] * view.scale, crop[0], view.down)
    columns = _Axis.of(width, size[1] * view.scale, crop[1], view.across)
    image = torch.zeros(*crop, 3, dtype=torch.uint8)
    labels, depth = torch.full(crop, VOID, dtype=torch.int16), torch.zeros(crop)

    box = columns.begin, rows.begin, columns.end, rows.end
    shown = len(columns.nearest), len(rows.nearest)
    resized = Image.fromarray(scene.image.numpy()).resize(shown, Image.Resampling.BILINEAR, box)
    image[rows.target, columns.target] = torch.from_numpy(np.array(resized))
    for result, truth in ((labels, scene.labels), (depth, scene.depth)):
        if truth is not None:
            result[rows.target, columns.target] = truth.index_select(0, rows.nearest).index_select(1, columns.nearest)
    if scale_depth:
        depth /= view.scale
    if view.flip:
        image, labels, depth = image.flip(1), labels.flip(1), depth.flip(1)
    return Example(scene.id, image, labels, depth)


def shown_part(view: View, size: tuple[int, int], crop: tuple[int, int]) -> tuple[slice, slice]:
    """The rows and columns that `augment_example` fills; the rest is padding."""
    rows = _Axis.of(1, size[0] * view.scale, crop[0], view.down).target
    columns = _Axis.of(1, size[1] * view.scale, crop[1], view.across).target
    return rows, slice(crop[1] - columns.stop, crop[1] - columns.start) if view.flip else columns


@dataclass(frozen=True)
class _Axis:
    """The stretch from `begin` to `end` of the source fills `target` in the crop."""

    begin: float
    end: float
    nearest: Tensor
    target: slice

    @classmethod
    def of(cls, source: int, scaled: float, crop: int, position: float) -> "_Axis":
        length = max(1, round(scaled))
        shown = min(length, crop)
        shift = round(position * abs(length - crop))
        skipped, padding = (shift, 0) if length > crop else (0, shift)
        nearest = (2 * torch.arange(skipped, skipped + shown) + 1) * source // (2 * length)
        begin, end = skipped * source / length, (skipped + shown) * source / length
        return cls(begin, end, nearest, slice(padding, padding + shown))


Pick = tuple[int, View]  # a frame's index, and how to look at it


class TrainBatch:
    """uint8 `images` (B, H, W, 3), int16 `labels` (B, H, W) with VOID, and float32 `depth` (B, H, W) with 0.

    It is no dataclass, because Fabric would cast a dataclass's depths to half precision.
    """

    def __init__(self, images: Tensor, labels: Tensor, depth: Tensor) -> None:
        self.images, self.labels, self.depth = images, labels, depth

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in vars(self).values()))

    def pin_memory(self) -> Self:
        return type(self)(*(tensor.pin_memory() for tensor in vars(self).values()))

    def chunks(self, count: int) -> list[Self]:
        parts = zip(*(tensor.chunk(count) for tensor in vars(self).values()), strict=True)
        return [type(self)(*part) for part in parts]


@dataclass(frozen=True)
class TrainDataset(Dataset[Example]):
    """The frames of a split as the recipe crops them, for an encoder that takes multiples of `multiple`."""

    split: Split
    domain: Domain
    recipe: Recipe
    multiple: int

    def __getitem__(self, pick: Pick) -> Example:
        scene, recipe = self.split[pick[0]], self.recipe
        if scene.depth is not None:
            valid = valid_depth(scene.depth, self.domain.depth_range) if self.domain.depth_range else None
            scene = replace(scene, depth=None if valid is None else scene.depth.where(valid, 0))
        size = recipe.input.working_size(scene.image.shape[0], scene.image.shape[1], self.multiple)
        crop = round_side(recipe.crop[0], self.multiple), round_side(recipe.crop[1], self.multiple)
        return self._render(scene, pick[1], size, crop)

    @property
    def epoch_steps(self) -> int:
        return steps_per_epoch(len(self.split), self.recipe.batch_size)

    def schedule(self, seed: int, first_step: int) -> Iterator[list[Pick]]:
        """The global batch of each step from `first_step` on. An epoch's last batch is filled up from its first."""
        frames, steps, size = len(self.split), self.epoch_steps, self.recipe.batch_size
        for epoch in range(first_step // steps, self.recipe.epochs):
            order = random.Random(derive_seed(seed, "order", epoch)).sample(range(frames), frames)
            order = list(islice(cycle(order), steps * size))
            for step in range(max(0, first_step - epoch * steps), steps):
                slots = range(step * size, (step + 1) * size)
                yield [self._pick(order[slot], derive_seed(seed, "view", epoch, slot)) for slot in slots]

    def fixed(self, frame: int, number: int) -> Pick:
        """A view that all members and seeds share, so that its features are cached once. The first two are unscaled."""
        augment = self.recipe.augment
        view = View.draw(derive_seed(self.split.ids[frame], number), augment.scale, augment.flip)
        unscaled = number < (2 if augment.flip else 1)
        return frame, replace(view, scale=1 if unscaled else view.scale, flip=bool(augment.flip and number % 2))

    def load(self, batches: Iterable[Sequence[Pick]], device: torch.device) -> Iterator[TrainBatch]:
        loader = DataLoader(
            self,
            batch_sampler=batches,  # type: ignore[arg-type]
            num_workers=self.recipe.workers,
            collate_fn=self._collate,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return (batch.to(device) for batch in loader)

    def _pick(self, frame: int, seed: int) -> Pick:
        augment = self.recipe.augment
        if augment.views:
            return self.fixed(frame, seed % augment.views)
        return frame, View.draw(seed, augment.scale, augment.flip)

    def _render(self, scene: Example, view: View, size: tuple[int, int], crop: tuple[int, int]) -> Example:
        return augment_example(scene, view, size, crop, self.recipe.augment.scale_depth)

    @staticmethod
    def _collate(scenes: list[Example]) -> TrainBatch:
        return TrainBatch(*stacked(scenes, "image", "labels", "depth"))


def steps_per_epoch(frames: int, batch_size: int) -> int:
    return math.ceil(frames / batch_size)


def stacked(scenes: Sequence[Example], *names: str) -> list[Tensor]:
    return [torch.stack([getattr(scene, name) for scene in scenes]) for name in names]
