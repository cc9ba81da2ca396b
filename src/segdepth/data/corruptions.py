"""Faults of the camera, which need no depth."""

import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example

_JPEG_SIDE = 65_500


def to_bytes(values: np.ndarray) -> np.ndarray:
    """The nearest uint8 to floats on the scale of 0 to 255, which it overwrites."""
    return np.rint(values.clip(0, 255, out=values), out=values).astype(np.uint8)


@dataclass(frozen=True)
class Noise:
    """Gaussian, for each pixel and channel on its own. The deviation is a share of white."""

    deviation: float

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        values = rng.standard_normal(scene.image.shape, dtype=np.float32)
        values *= 255 * self.deviation
        values += scene.image.numpy()
        return to_bytes(values)


@dataclass(frozen=True)
class Blur:
    """Gaussian. The deviation is a share of the image's diagonal, so that resizing does not change the strength."""

    deviation: float

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        blur = ImageFilter.GaussianBlur(self.deviation * math.hypot(*scene.image.shape[:2]))
        return np.array(Image.fromarray(scene.image.numpy()).filter(blur))


@dataclass(frozen=True)
class Darkness:
    """Each stop halves the light, which is the stored value to the power of 2.2."""

    stops: float

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        return to_bytes(scene.image.numpy() * np.float32(0.5 ** (self.stops / 2.2)))


@dataclass(frozen=True)
class Compression:
    """A round trip through JPEG."""

    quality: int

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        if (side := max(scene.image.shape)) > _JPEG_SIDE:
            raise SegdepthError(
                f"--shift jpeg: {scene.id} has a side of {side} pixels, and JPEG holds {_JPEG_SIDE}. Cut it into tiles."
            )
        file = io.BytesIO()
        Image.fromarray(scene.image.numpy()).save(file, "JPEG", quality=self.quality)
        return np.array(Image.open(file))
