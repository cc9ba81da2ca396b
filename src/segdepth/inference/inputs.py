"""A batch of images, and what members can share of the work on it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from segdepth.core.reference import pooled_features
from segdepth.inference.cache import FeatureCache
from segdepth.models.encoder import Encoder
from segdepth.models.intake import Preprocess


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
