"""The interface between a model and the rest of the library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from segdepth.core.calibration import FeatureLevel
from segdepth.core.camera import Camera
from segdepth.core.prediction import DepthKind
from segdepth.core.sample import Sample
from segdepth.models.encoder import Encoder
from segdepth.models.preprocess import Preprocess

T = TypeVar("T")


class FeatureSource(Protocol):
    """Supplies a frozen encoder's feature maps without always running it, as a cache does."""

    def features(self, encoder: Encoder, pixels: Tensor) -> Sequence[Tensor]: ...


@dataclass(frozen=True, eq=False)
class Inputs:
    """A batch as members receive it. What several members need, such as a frozen encoder's maps, is computed once.

    Attributes:
        images: uint8 (B, H, W, 3), on the members' device.
        preprocess: That of the model whose member is asked.
        camera: That of all the images; None if it is unknown.
        scale: Multiplies both sides of the working size.
    """

    images: Tensor
    preprocess: Preprocess = field(default_factory=Preprocess)
    cache: FeatureSource | None = None
    camera: Camera | None = None
    scale: float = 1
    _shared: dict[Hashable, Any] = field(default_factory=dict)  # large, and dropped with the inputs
    _summaries: dict[Hashable, Any] = field(default_factory=dict)  # small, and kept for each window too

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the images."""
        return self.images.shape[1], self.images.shape[2]

    def pixels(self, multiple: int) -> Tensor:
        """Return float32 (B, 3, h, w) from 0 to 1 at the working size, whose sides are multiples of `multiple`."""
        return self.shared(multiple, lambda: self.preprocess.prepare(self.images, multiple, self.scale))

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which runs only for the first member that asks for `key`."""
        return _remember(self._shared, (self.preprocess, key), compute)

    def summary(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Like `shared`, for a result so small that it is also kept for every window of the images."""
        return _remember(self._summaries, (self.preprocess, key), compute)

    def window(self, rows: slice, columns: slice) -> "Inputs":
        """Return a part of the images, to be taken at its own size."""
        summaries = self._summaries.setdefault((rows.start, rows.stop, columns.start, columns.stop), {})
        images = self.images[:, rows, columns]
        camera = self.camera and self.camera.cropped(rows.start, columns.start, images.shape[1], images.shape[2])
        return Inputs(images, cache=self.cache, camera=camera, scale=self.scale, _summaries=summaries)

    def scaled(self, scale: float) -> "Inputs":
        """Return the inputs at another scale of the working size. Members that ask for the same one share it."""
        if scale == self.scale:
            return self
        return self.shared(("scaled", scale), lambda: replace(self.with_images(self.images), scale=scale))

    def flipped(self) -> "Inputs":
        """Return the images and their camera mirrored from left to right. Members share them."""
        camera = self.camera and self.camera.flipped()
        return self.shared("flipped", lambda: replace(self.with_images(self.images.flip(2)), camera=camera))

    def with_images(self, images: Tensor) -> "Inputs":
        """Return inputs for other images of the same size, which share nothing with these."""
        return replace(self, images=images, _shared={}, _summaries={})


def _remember(results: dict[Hashable, Any], key: Hashable, compute: Callable[[], T]) -> T:
    if key not in results:
        results[key] = compute()
    return results[key]


class Member(nn.Module, ABC):
    """One member of an ensemble: anything that draws samples of classes, depth or both for a batch of images.

    Attributes:
        is_capturable: Whether a replay of its tensor operations, without its Python code, gives its samples.
    """

    is_capturable: bool = False

    @property
    @abstractmethod
    def classes(self) -> int:
        """How many classes it predicts; 0 for none."""

    @property
    @abstractmethod
    def has_depth(self) -> bool:
        """Whether it predicts depth."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where it expects its inputs."""

    @property
    def depth_kind(self) -> DepthKind:
        """What its depth maps hold."""
        return "metric"

    @property
    def is_stochastic(self) -> bool:
        """Whether its samples are random draws, as those of MC dropout are."""
        return False

    @property
    def focal_range(self) -> tuple[float, float] | None:
        """The focal lengths that it was trained on, in pixels at its input; None if it does not use the camera."""
        return None

    @abstractmethod
    def samples(self, inputs: Inputs, draws: int, seed: int) -> Iterator[Sample]:
        """Yield its samples. A stochastic member makes `draws` of them, which depend only on the seed and the image."""

    def pooled_features(self, inputs: Inputs, level: FeatureLevel) -> Tensor | None:
        """Return float32 (B, C) features of that `level` for out-of-distribution detection, or None if it has none."""
        return None

    def describe_sampling(self, draws: int) -> str:
        """Return how it is sampled, in words; empty for a single pass."""
        return ""

    def describe_input(self, preprocess: Preprocess) -> str:
        """Return the size at which it sees an image under its model's `preprocess`, in words."""
        return preprocess.describe()

    def weights_digest(self) -> str | None:
        """Return a hash of weights that are not stored with its model; None if it has no such weights to tell."""
        return None

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of everything that decides its outputs."""
