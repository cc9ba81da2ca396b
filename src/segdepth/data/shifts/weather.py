"""Fog and rain, which grow with depth. Like Foggy Cityscapes, they act on the stored RGB values."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from segdepth.core.errors import SegdepthError
from segdepth.core.scene import Example
from segdepth.data.shifts.camera import to_bytes
from segdepth.data.shifts.distance import dense_depth
from segdepth.data.shifts.streaks import streaks

# The median depth of a street, in metres. It turns the paper's β of 0.005, 0.01 and 0.02 into grades.
STREET_DEPTH = 25.0
# For each level, RainCityscapes' α and β in 1/m and its d1 in metres; then our streaks' mean opacity.
_RAIN = {1: (0.01, 0.005, 45.0, 0.025), 2: (0.02, 0.01, 23.0, 0.05), 3: (0.03, 0.015, 9.0, 0.085)}
RAIN_LEVELS = tuple(_RAIN)


def no_depth(kind: str, lack: str) -> SegdepthError:
    return SegdepthError(
        f"--shift {kind} is computed from the true depth, and {lack}. "
        "Add the depth, or choose noise, blur, dark or jpeg, which need none."
    )


@dataclass(frozen=True)
class Fog:
    """
    Attributes:
        beta: The attenuation, in 1/m.
        median_depth: The dataset's, in metres.
        sky_class: The label of the sky, if it has one.
    """

    beta: float
    median_depth: float
    sky_class: int | None

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        return to_bytes(self._veiled(scene, self._depth(scene)))

    def _depth(self, scene: Example) -> np.ndarray:
        if scene.depth is None:
            raise no_depth(type(self).__name__.lower(), f"the frame {scene.id} has none")
        return dense_depth(scene, self.sky_class, self.median_depth)

    def _veiled(self, scene: Example, depth: np.ndarray) -> np.ndarray:
        light = airlight(scene.image.numpy())
        values = scene.image.numpy() - light
        values *= np.exp(-self.beta * depth.astype(np.float64))[..., None]
        values += light
        return values


@dataclass(frozen=True)
class Rain(Fog):
    """Fog as its veil, with streaks in front.

    Attributes:
        alpha: How the streaks fade with depth, in 1/m.
        near, far: Between which depths they fade, in metres.
        cover: Their mean opacity before they fade.
    """

    alpha: float
    near: float
    far: float
    cover: float

    @classmethod
    def at_level(cls, level: int, scale: float, median_depth: float, sky_class: int | None) -> "Rain":
        """One of the paper's levels, with every length multiplied by `scale`."""
        alpha, beta, near, cover = _RAIN[level]
        # Without the far end no rain would fall in front of the sky.
        return cls(beta / scale, median_depth, sky_class, alpha / scale, near * scale, 50 * scale, cover)

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        depth = self._depth(scene)
        values = self._veiled(scene, depth)
        opacity = streaks(depth.shape, self.cover, rng) * np.exp(-self.alpha * depth.clip(self.near, self.far))
        values += (255 - values) * opacity[..., None]
        return to_bytes(values)


def airlight(image: np.ndarray) -> np.ndarray:
    """float32 (3,), 0 to 255: the colour of fog in a uint8 (H, W, 3) image, from its palest patches."""
    step = 1 + max(image.shape) // 256
    small = image[::step, ::step]
    dark_channel = ndimage.minimum_filter(small.min(2), size=5, mode="constant")
    colour = small[dark_channel >= np.quantile(dark_channel, 0.999)].mean(0)
    # The palest patch may be a painted wall or a burnt-out window, and fog is a light grey all the same.
    return (colour.mean().clip(160, 225) + 0.25 * (colour - colour.mean())).astype(np.float32)
