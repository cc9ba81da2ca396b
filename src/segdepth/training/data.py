"""Training batches and their augmentation. They follow from the seed and the step, so resuming needs no state."""

import math
import multiprocessing
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from segdepth.core.devices import derive_seed
from segdepth.core.domain import Domain
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.core.transforms import BORDER_SHARE, Transform
from segdepth.data.dataset import Split
from segdepth.models.preprocess import round_side
from segdepth.training.recipe import Recipe

_MAX_AUTO_WORKERS = 6
_ROUNDING = 1.05  # by which a focal length can change when the sides are rounded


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


@dataclass(frozen=True)
class LensView(View):
    """A crop that stands for another camera. `scale` is its zoom, which grows if the crop would not fit otherwise.

    Attributes:
        aspect: The crop's width ÷ height; 0 for that of the recipe's crop.
        margin: The share of each side that it stays clear of.
        tells_camera: Whether the network is given the focal length.
    """

    aspect: float = 0
    margin: float = 0
    tells_camera: bool = True

    def crop_size(self, crop: tuple[int, int]) -> tuple[float, float]:
        """Return the height and width of this view, with the area of the recipe's `crop`."""
        if not self.aspect:
            return crop
        aspect = self.aspect if crop[1] >= crop[0] else 1 / self.aspect
        return math.sqrt(math.prod(crop) / aspect), math.sqrt(math.prod(crop) * aspect)

    def transform(self, source: tuple[int, int], size: tuple[int, int], crop: tuple[int, int]) -> Transform:
        scale = max(self.scale, *(crop[axis] / (size[axis] * (1 - 2 * self.margin)) for axis in (0, 1)))
        height, width = (max(round(size[axis] * scale), crop[axis]) for axis in (0, 1))
        top = self.margin * height + self.down * (height * (1 - 2 * self.margin) - crop[0])
        left = self.margin * width + self.across * (width * (1 - 2 * self.margin) - crop[1])
        offset = -min(round(top), height - crop[0]), -min(round(left), width - crop[1])
        return Transform(source, resized=(height, width), size=crop, offset=offset, flip=self.flip)


class _Lens(NamedTuple):
    aspect: float
    margin: float
    zoom_chance: float


# The kinds of `LensView`, which fixed views take in turn. Half show the frame nearly as it is. A margin removes
# what only this dataset has at its edges, such as NYUv2's white border.
_LENSES = (
    _Lens(0, 0, 0),
    _Lens(0, BORDER_SHARE, 0),
    _Lens(0, BORDER_SHARE, 1),
    _Lens(3 / 4, BORDER_SHARE, 0.5),
    _Lens(0, 0, 0),
    _Lens(16 / 9, BORDER_SHARE, 0.5),
    _Lens(0, BORDER_SHARE, 1),
    _Lens(9 / 16, BORDER_SHARE, 0.5),
    _Lens(0, BORDER_SHARE, 0),
    _Lens(0, BORDER_SHARE, 0.5),
)

FrameView = tuple[int, View]  # a frame's index, and its augmentation


class TrainBatch:
    """uint8 `images` (B, H, W, 3), int16 `labels` (B, H, W) with VOID, and float32 `depth` (B, H, W) with 0.

    `focal` is float32 (B,): the focal length in pixels that the network is told, or 0.
    It is not a dataclass, because Fabric would cast a dataclass's depths to half precision.
    """

    def __init__(self, images: Tensor, labels: Tensor, depth: Tensor, focal: Tensor) -> None:
        self.images, self.labels, self.depth, self.focal = images, labels, depth, focal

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
        focal_range: That of a network that uses the camera.
    """

    split: Split
    domain: Domain
    recipe: Recipe
    multiple: int
    focal_range: tuple[float, float] | None = field(default=None, kw_only=True)

    def __getitem__(self, key: FrameView) -> Example:
        example, view, recipe = self.split[key[0]], key[1], self.recipe
        source = example.image.shape[0], example.image.shape[1]
        size = recipe.input.working_size(*source, self.multiple)
        height, width = view.crop_size(recipe.crop) if isinstance(view, LensView) else recipe.crop
        if self.focal_range and example.camera:  # as in prediction, a wider lens than the network's is enlarged
            shortest_zoom = self.focal_range[0] / (example.camera.relative_focal * math.sqrt(math.prod(size)))
            view = replace(view, scale=view.scale * shortest_zoom) if shortest_zoom > _ROUNDING else view
        crop = round_side(height, self.multiple), round_side(width, self.multiple)
        return self._augment(example, view, view.transform(source, size, crop))

    @property
    def epoch_steps(self) -> int:
        return steps_per_epoch(len(self.split), self.recipe.batch_size)

    def schedule(self, seed: int, first_step: int, shape_seed: int = 0) -> Iterator[list[FrameView]]:
        """Yield the global batch of each step from `first_step` on. An epoch's last batch is filled from its first.

        Schedules with the same `shape_seed` have crops of the same shape in each step. Default: `seed`.
        """
        frames, steps, size = len(self.split), self.epoch_steps, self.recipe.batch_size
        for epoch in range(first_step // steps, self.recipe.epochs):
            order = random.Random(derive_seed(seed, "order", epoch)).sample(range(frames), frames)
            order = list(islice(cycle(order), steps * size))
            for step in range(max(0, first_step - epoch * steps), steps):
                slots = range(step * size, (step + 1) * size)
                seeds = {slot: derive_seed(seed, "view", epoch, slot) for slot in slots}
                if self._has_lenses:
                    numbers = self._lens_numbers(derive_seed(shape_seed or seed, "shape", epoch * steps + step))
                    yield [self._draw_lens(order[slot], seeds[slot], numbers) for slot in slots]
                else:
                    yield [self._draw_view(order[slot], seeds[slot]) for slot in slots]

    def fixed_view(self, frame: int, number: int) -> FrameView:
        """Return a view that all members and seeds share, so that it is cached once. The first two are unscaled."""
        augment = self.recipe.augment
        if self._has_lenses:
            return frame, self._lens_view(number, derive_seed(self.split.ids[frame], number))
        view = View.draw(derive_seed(self.split.ids[frame], number), augment.scale, augment.flip)
        unscaled = number < (2 if augment.flip else 1)
        return frame, replace(view, scale=1 if unscaled else view.scale, flip=bool(augment.flip and number % 2))

    def load(self, batches: Iterable[Sequence[FrameView]], device: torch.device) -> Iterator[TrainBatch]:
        """Yield these batches on `device`, read by the recipe's workers."""
        loader = DataLoader(
            self,
            batch_sampler=batches,  # type: ignore[arg-type]
            num_workers=self._workers(device),
            collate_fn=self._collate,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return (batch.to(device) for batch in loader)

    def _workers(self, device: torch.device) -> int:
        """Return the recipe's count. "auto" is the cores that an accelerator leaves idle, and none on a CPU."""
        if self.recipe.workers != "auto":
            return self.recipe.workers
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # Where workers are spawned, not forked, a script without a main guard would start itself again.
        if device.type == "cpu" or multiprocessing.get_all_start_methods()[0] != "fork":
            return 0
        return min(_MAX_AUTO_WORKERS, (cores - 1) // self.recipe.devices)

    def _draw_view(self, frame: int, seed: int) -> FrameView:
        augment = self.recipe.augment
        if augment.views:
            return self.fixed_view(frame, seed % augment.views)
        return frame, View.draw(seed, augment.scale, augment.flip)

    @property
    def _has_lenses(self) -> bool:
        return self.focal_range is not None and self.recipe.augment.zoom > 1

    def _lens_numbers(self, seed: int) -> list[int]:
        """Return the view numbers that have one randomly chosen shape, since a batch has only one."""
        numbers = range(self.recipe.augment.views or len(_LENSES))
        aspects = [_LENSES[number % len(_LENSES)].aspect for number in numbers]
        return [number for number in numbers if aspects[number] == aspects[seed % len(aspects)]]

    def _draw_lens(self, frame: int, seed: int, numbers: Sequence[int]) -> FrameView:
        augment, rng = self.recipe.augment, random.Random(derive_seed(seed, "lens"))
        number = rng.choice(numbers)
        view = self._lens_view(number, derive_seed(self.split.ids[frame], number) if augment.views else seed)
        return frame, replace(view, tells_camera=rng.random() >= augment.withhold_camera)

    def _lens_view(self, number: int, seed: int) -> LensView:
        augment, lens, rng = self.recipe.augment, _LENSES[number % len(_LENSES)], random.Random(seed)
        zoom = augment.zoom ** rng.random() if rng.random() < lens.zoom_chance else 1
        return LensView(zoom, rng.random(), rng.random(), rng.random() < augment.flip, lens.aspect, lens.margin)

    def _augment(self, example: Example, view: View, transform: Transform) -> Example:
        example = transform(example)
        labels, depth = torch.full(transform.size, VOID, dtype=torch.int16), torch.zeros(transform.size)
        if self.domain.classes and example.labels is not None:
            labels = example.labels
        if self.domain.depth_range and example.depth is not None:
            depth = example.depth.where(valid_depth(example.depth, self.domain.depth_range), 0)
        if self.recipe.augment.scale_depth:
            depth /= view.scale
        tells_camera = not isinstance(view, LensView) or view.tells_camera
        return replace(example, labels=labels, depth=depth, camera=example.camera if tells_camera else None)

    @staticmethod
    def _collate(examples: list[Example]) -> TrainBatch:
        images, labels, depth = stack_fields(examples, "image", "labels", "depth")
        return TrainBatch(images, labels, depth, focal_lengths(examples))


def steps_per_epoch(frames: int, batch_size: int) -> int:
    return math.ceil(frames / batch_size)


def focal_lengths(examples: Sequence[Example]) -> Tensor:
    """Return float32 (B,): each example's focal length in pixels, or 0 if it has no camera."""
    return torch.tensor([math.sqrt(each.camera.fx * each.camera.fy) if each.camera else 0.0 for each in examples])


def stack_fields(examples: Sequence[Example], *names: str) -> list[Tensor]:
    return [torch.stack([getattr(example, name) for example in examples]) for name in names]
