"""Samplers: functions from a batch to a stream of samples. Those here wrap another sampler."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from segdepth.core.sample import Sample
from segdepth.core.transforms import upsample
from segdepth.models.member import Inputs
from segdepth.models.preprocess import FlipsAndScales

Sampler = Callable[[Inputs], Iterator[Sample]]

_CELL = 4  # pixels per cell of the stitched maps: the stride of the paper's decoder


@dataclass(frozen=True)
class Augmented:
    """Test-time augmentation: runs a sampler at each scale, and on the mirror image too if there are flips."""

    sampler: Sampler
    augmentation: FlipsAndScales

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        for scale in self.augmentation.scales:
            scaled = inputs.scaled(scale)
            yield from self.sampler(scaled)
            if self.augmentation.flips:
                for sample in self.sampler(scaled.flipped()):
                    mirrored: dict[str, Any] = {name: maps.flip(-1) for name, maps in sample.maps.items()}
                    yield replace(sample, **mirrored)


@dataclass(frozen=True)
class Windows:
    """Slides a sampler over a large image. Overlaps are blended before the activation, favouring window centres."""

    sampler: Sampler
    size: tuple[int, int]
    overlap: float

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        images = inputs.images
        height, width = images.shape[1:3]
        coverage = torch.zeros(_cells(height), _cells(width), device=images.device)
        canvases: list[Sample] = []
        for rows, columns in tiles(inputs, self.size, self.overlap):
            cells = (
                ...,
                slice(_cells(rows.start), _cells(rows.stop)),
                slice(_cells(columns.start), _cells(columns.stop)),
            )
            weight = _tent(coverage[cells])
            coverage[cells] += weight
            for index, sample in enumerate(self.sampler(inputs.window(rows, columns))):
                if index == len(canvases):
                    blank = {
                        name: maps.new_zeros(maps.shape[:-2] + coverage.shape) for name, maps in sample.maps.items()
                    }
                    canvases.append(replace(sample, **blank))  # type: ignore[arg-type]
                for name, maps in sample.maps.items():
                    canvases[index].maps[name][cells] += _resize(maps, weight) * weight
        while canvases:
            canvas = canvases.pop(0)
            for maps in canvas.maps.values():
                maps /= coverage
            yield canvas


def tiles(inputs: Inputs, size: tuple[int, int], overlap: float) -> Iterator[tuple[slice, slice]]:
    """Return the rows and columns of each window."""
    height, width = inputs.size
    return product(spans(height, size[0], overlap), spans(width, size[1], overlap))


def spans(length: int, window: int, overlap: float) -> list[slice]:
    """Return windows that cover `length`, evenly spaced. Each starts on a cell, so it may be a few pixels longer."""
    if length <= window:
        return [slice(0, length)]
    steps = math.ceil((length - window) / (window * (1 - overlap)))
    starts = [(length - window) * step // steps for step in range(steps + 1)]
    return [slice(start - start % _CELL, min(length, _CELL * _cells(start + window))) for start in starts]


def _cells(pixels: int) -> int:
    return math.ceil(pixels / _CELL)


def _tent(like: Tensor) -> Tensor:
    ramps = [torch.arange(1, length + 1, device=like.device, dtype=like.dtype) for length in like.shape]
    return torch.outer(*(torch.minimum(ramp, ramp.flip(0)) / len(ramp) for ramp in ramps))


def _resize(maps: Tensor, like: Tensor) -> Tensor:
    height, width = like.shape
    return upsample(maps.reshape(len(maps), -1, *maps.shape[-2:]), (height, width)).view(
        *maps.shape[:-2], height, width
    )
