"""Samplers: images in, a stream of samples out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Protocol

import torch
from torch import Tensor

from segdepth.core.devices import derive_seed, seeded
from segdepth.core.fusion import Sample, concatenate
from segdepth.core.ood import pooled_features
from segdepth.core.transforms import upsample
from segdepth.inference.cache import FeatureCache
from segdepth.models.encoder import Encoder
from segdepth.models.network import Network, predicting
from segdepth.models.preprocess import Preprocess


class Inputs:
    """Holds uint8 (B, H, W, 3) images. Each resizing and each frozen encoder runs once, whoever asks."""

    def __init__(self, images: Tensor, cache: FeatureCache | None = None) -> None:
        self.images, self.cache = images, cache
        self._pixels: dict[tuple[Preprocess, int], Tensor] = {}
        self._features: dict[tuple[Preprocess, Encoder], Sequence[Tensor]] = {}
        self._signatures: dict[tuple[Preprocess, Encoder], Tensor] = {}
        self._windows: dict[tuple[int, ...], dict[tuple[Preprocess, Encoder], Tensor]] = {}

    @cached_property
    def checksums(self) -> list[int]:
        """One number for each image, the same in any batch and on any device."""
        return self.images.sum((1, 2, 3), dtype=torch.int64).tolist()

    def pixels(self, intake: Preprocess, encoder: Encoder) -> Tensor:
        """float32 (B, 3, h, w) from 0 to 1, at the working size."""
        key = intake, encoder.multiple
        if key not in self._pixels:
            self._pixels[key] = intake.prepare(self.images, encoder.multiple)
        return self._pixels[key]

    def features(self, intake: Preprocess, encoder: Encoder) -> Sequence[Tensor]:
        """The encoder's maps, each (B, C, h, w)."""
        key = intake, encoder
        if key in self._features:
            return self._features[key]
        pixels = self.pixels(intake, encoder)
        maps = self.cache.features(encoder, pixels) if self.cache and encoder.frozen else encoder(pixels)
        self._signatures[key] = pooled_features(maps)
        if encoder.frozen:
            self._features[key] = maps
        return maps

    def pooled_features(self, intake: Preprocess, encoder: Encoder) -> Tensor:
        """float32 (B, C). The encoder runs only if `features` has not been asked yet."""
        if (intake, encoder) not in self._signatures:
            self.features(intake, encoder)
        return self._signatures[intake, encoder]

    def window(self, rows: slice, columns: slice) -> "Inputs":
        """A part of the images. Of the work on it, only the signatures are remembered."""
        part = Inputs(self.images[:, rows, columns], self.cache)
        part._signatures = self._windows.setdefault((rows.start, rows.stop, columns.start, columns.stop), {})
        return part


class Sampler(Protocol):
    def __call__(self, inputs: Inputs) -> Iterator[Sample]: ...


@dataclass(frozen=True)
class EveryHead:
    """A single pass for a network with one head per task, and a sub-ensemble for one with several."""

    network: Network
    intake: Preprocess

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        network = self.network
        with predicting(network):
            pixels, features = (
                inputs.pixels(self.intake, network.encoder),
                inputs.features(self.intake, network.encoder),
            )
            yield from network.decode(pixels, features, range(network.architecture.heads))


@dataclass(frozen=True)
class McDropout:
    """Passes with dropout active. An image's draws depend on the seed and on that image alone."""

    network: Network
    intake: Preprocess
    samples: int
    seed: int

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        with predicting(self.network, dropout=True):
            for draw in range(self.samples):
                yield concatenate([self._draw(inputs, image, draw) for image in range(len(inputs.images))])

    def _draw(self, inputs: Inputs, image: int, draw: int) -> Sample:
        encoder, one = self.network.encoder, slice(image, image + 1)
        pixels = inputs.pixels(self.intake, encoder)[one]
        features = [level[one] for level in inputs.features(self.intake, encoder)] if encoder.frozen else None
        with seeded(derive_seed(self.seed, inputs.checksums[image], draw), pixels.device):
            return self.network(pixels, draw % self.network.architecture.heads, features)


@dataclass(frozen=True)
class DeepEnsemble:
    """Every sample of every member, each with the same weight."""

    members: Sequence[Sampler]

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        for member in self.members:
            yield from member(inputs)


_CELL = 4  # pixels per cell of the stitched maps: the stride of the paper's decoder


@dataclass(frozen=True)
class Windows:
    """Blends each sample's maps where windows overlap, before the activation; a window's centre counts most."""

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
    """The rows and columns of each window."""
    height, width = inputs.images.shape[1:3]
    return product(spans(height, size[0], overlap), spans(width, size[1], overlap))


def spans(length: int, window: int, overlap: float) -> list[slice]:
    """Windows that cover `length`, evenly spaced. Each starts on a cell, so it may be a few pixels longer."""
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
