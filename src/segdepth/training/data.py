"""Training batches and their augmentation. They follow from the seed and the step, so resuming needs no state."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from segdepth.core.devices import derive_seed
from segdepth.core.domain import Domain
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.core.transforms import Transform
from segdepth.data.dataset import Split
from segdepth.models.preprocess import round_side
from segdepth.training.recipe import Recipe


@dataclass(frozen=True)
class View:
    """The random parameters of one augmentation. Its repr seeds the colour jitter, so its names must not change.

    Attributes:
        scale: The factor on the model's working size.
        down, across: From 0 to 1, where the crop lies in the scaled image, or a smaller image in the crop.
    """

    scale: float = 1
    down: float = 0.5
    across: float = 0.5
    flip: bool = False

    @classmethod
    def draw(cls, seed: int, scales: tuple[float, float], flip: float) -> "View":
        rng = random.Random(seed)
        return cls(rng.uniform(*scales), rng.random(), rng.random(), rng.random() < flip)

    def transform(self, source: tuple[int, int], size: tuple[int, int], crop: tuple[int, int]) -> Transform:
        """Return the transform that resizes from `source` to `size` × the scale, and crops or pads to `crop`."""
        height, width = (max(1, round(side * self.scale)) for side in size)
        offset = round(self.down * (crop[0] - height)), round(self.across * (crop[1] - width))
        return Transform(source, resized=(height, width), size=crop, offset=offset, flip=self.flip)


FrameView = tuple[int, View]  # a frame's index, and its augmentation


class TrainBatch:
    """uint8 `images` (B, H, W, 3), int16 `labels` (B, H, W) with VOID, and float32 `depth` (B, H, W) with 0.

    It is not a dataclass, because Fabric would cast a dataclass's depths to half precision.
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
    """The augmented frames of a split. Each has labels and depth, all void and unknown where the frame has none.

    Attributes:
        domain: With the tasks that are trained.
        multiple: The encoder takes sides that are multiples of this.
    """

    split: Split
    domain: Domain
    recipe: Recipe
    multiple: int

    def __getitem__(self, key: FrameView) -> Example:
        example, view, recipe = self.split[key[0]], key[1], self.recipe
        source = example.image.shape[0], example.image.shape[1]
        crop = round_side(recipe.crop[0], self.multiple), round_side(recipe.crop[1], self.multiple)
        transform = view.transform(source, recipe.input.working_size(*source, self.multiple), crop)
        return self._augment(example, view, transform)

    @property
    def epoch_steps(self) -> int:
        return steps_per_epoch(len(self.split), self.recipe.batch_size)

    def schedule(self, seed: int, first_step: int) -> Iterator[list[FrameView]]:
        """Yield the global batch of each step from `first_step` on. An epoch's last batch is filled from its first."""
        frames, steps, size = len(self.split), self.epoch_steps, self.recipe.batch_size
        for epoch in range(first_step // steps, self.recipe.epochs):
            order = random.Random(derive_seed(seed, "order", epoch)).sample(range(frames), frames)
            order = list(islice(cycle(order), steps * size))
            for step in range(max(0, first_step - epoch * steps), steps):
                slots = range(step * size, (step + 1) * size)
                yield [self._draw_view(order[slot], derive_seed(seed, "view", epoch, slot)) for slot in slots]

    def fixed_view(self, frame: int, number: int) -> FrameView:
        """Return a view that all members and seeds share, so that it is cached once. The first two are unscaled."""
        augment = self.recipe.augment
        view = View.draw(derive_seed(self.split.ids[frame], number), augment.scale, augment.flip)
        unscaled = number < (2 if augment.flip else 1)
        return frame, replace(view, scale=1 if unscaled else view.scale, flip=bool(augment.flip and number % 2))

    def load(self, batches: Iterable[Sequence[FrameView]], device: torch.device) -> Iterator[TrainBatch]:
        """Yield these batches on `device`, read by the recipe's workers."""
        loader = DataLoader(
            self,
            batch_sampler=batches,  # type: ignore[arg-type]
            num_workers=self.recipe.workers,
            collate_fn=self._collate,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return (batch.to(device) for batch in loader)

    def _draw_view(self, frame: int, seed: int) -> FrameView:
        augment = self.recipe.augment
        if augment.views:
            return self.fixed_view(frame, seed % augment.views)
        return frame, View.draw(seed, augment.scale, augment.flip)

    def _augment(self, example: Example, view: View, transform: Transform) -> Example:
        example = transform(example)
        labels, depth = torch.full(transform.size, VOID, dtype=torch.int16), torch.zeros(transform.size)
        if self.domain.classes and example.labels is not None:
            labels = example.labels
        if self.domain.depth_range and example.depth is not None:
            depth = example.depth.where(valid_depth(example.depth, self.domain.depth_range), 0)
        if self.recipe.augment.scale_depth:
            depth /= view.scale
        return replace(example, labels=labels, depth=depth)

    @staticmethod
    def _collate(examples: list[Example]) -> TrainBatch:
        return TrainBatch(*stack_fields(examples, "image", "labels", "depth"))


def steps_per_epoch(frames: int, batch_size: int) -> int:
    return math.ceil(frames / batch_size)


def stack_fields(examples: Sequence[Example], *names: str) -> list[Tensor]:
    return [torch.stack([getattr(example, name) for example in examples]) for name in names]
