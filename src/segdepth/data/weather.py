"""Simulated fog and rain, which grow with depth. Like Foggy Cityscapes, they act on the stored RGB values."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from segdepth.core.domain import ANY_DEPTH
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example, valid_depth
from segdepth.data.dataset import Split

_SAMPLED_FRAMES = 32
_SAMPLED_PIXELS = 20_000  # of each frame, roughly
_OUTDOORS = 8.0  # metres of median depth, from which a dataset is taken to have a sky
_DIRECTIONS = [(math.sin(step * math.pi / 4), math.cos(step * math.pi / 4)) for step in range(8)]


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Round and clip floats on the scale of 0 to 255 to uint8. The input is overwritten."""
    return np.rint(values.clip(0, 255, out=values), out=values).astype(np.uint8)


def median_depth(split: Split) -> float | None:
    """Return the median valid depth of a few evenly spaced frames, in metres, or None if they have none."""
    by_id = sorted(range(len(split)), key=split.ids.__getitem__)
    count = min(len(split), _SAMPLED_FRAMES)
    samples = [np.empty(0)]
    for example in split.subset(by_id[(2 * step + 1) * len(split) // (2 * count)] for step in range(count)):
        if example.depth is not None:
            valid = example.depth[valid_depth(example.depth, split.domain.depth_range or ANY_DEPTH)]
            samples.append(valid[:: 1 + len(valid) // _SAMPLED_PIXELS].numpy().copy())
    values = np.concatenate(samples)
    # Four digits are more than the sample can tell, and they read well where they are recorded.
    return float(f"{np.median(values):.4g}") if values.size else None


def dense_depth(example: Example, sky_class: int | None, median: float) -> np.ndarray:
    """Return the true depth with its holes filled and an infinite sky, as float32 (H, W) in metres.

    A frame without any known depth lies at the dataset's `median`.
    """
    assert example.depth is not None
    image, depth = example.image.numpy(), example.depth.numpy().copy()
    known = valid_depth(example.depth, ANY_DEPTH).numpy()
    if sky_class is not None and example.labels is not None:
        sky = example.labels.numpy() == sky_class
    else:
        sky = _unlabelled_sky(image, known) if median >= _OUTDOORS else np.zeros_like(known)
    known &= ~sky
    holes = ~(known | sky)
    if holes.any():
        depth[holes] = _fill(image, depth, known, holes) if known.any() else median
    depth[sky] = np.inf
    return depth


def _unlabelled_sky(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return a mask of the regions that have no depth, are among the brighter half in blue, and reach the top edge."""
    regions, _ = ndimage.label(~known & (image[..., 2] >= np.median(image[..., 2])))
    return np.isin(regions, regions[0][regions[0] > 0])


def _fill(image: np.ndarray, depth: np.ndarray, known: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Return a depth for each hole pixel: a mean of known pixels around it, weighted by distance and colour.

    The nearest known pixel alone would give a halo, since a stereo hole beside an object belongs to its background.
    """
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    rows, columns = np.nonzero(holes)
    colours = image[rows, columns].astype(np.float32)
    radii = [max(2, share * math.hypot(*depth.shape)) for share in (0.005, 0.02)]
    total, weights = np.zeros((2, len(rows)))
    for down, across in {(0, 0)} | {(round(radius * y), round(radius * x)) for radius in radii for y, x in _DIRECTIONS}:
        y, x = nearest[:, (rows + down).clip(0, depth.shape[0] - 1), (columns + across).clip(0, depth.shape[1] - 1)]
        colour_distance = np.abs(image[y, x] - colours).sum(1, dtype=np.float64)
        weight = np.exp(-colour_distance / 20) / np.hypot(y - rows, x - columns)
        # Inverse depth is linear across a plane.
        total += weight / depth[y, x]
        weights += weight
    return weights / total


_LARGEST_DIAGONAL = 1600  # pixels; a larger image gets the pattern enlarged
# From far drops to near ones: length and width as shares of the diagonal, opacity, and share of the covered area.
_LAYERS = ((0.022, 0.0005, 0.3, 0.5), (0.045, 0.0008, 0.45, 0.35), (0.09, 0.0014, 0.5, 0.15))


def streaks(size: tuple[int, int], cover: float, rng: np.random.Generator) -> np.ndarray:
    """Draw rain streaks as opacity, float32 (H, W) from 0 to 1. Its mean is about `cover` at any size."""
    scale = min(1, _LARGEST_DIAGONAL / math.hypot(*size))
    canvas = (math.ceil(size[0] * scale), math.ceil(size[1] * scale))
    diagonal, wind = math.hypot(*canvas), rng.uniform(-0.3, 0.3)
    pattern = np.zeros(canvas, dtype=np.float32)
    for length, width, opacity, share in _LAYERS:
        # A streak is at least a pixel wide, so a small image gets fewer of them instead of a uniform haze.
        ink = opacity * max(1, 2.5 * width * diagonal)
        lines = _lines(canvas, max(2, length * diagonal), wind, cover * share / ink, rng)
        pattern += ink * ndimage.gaussian_filter(lines, width * diagonal)
    return np.array(Image.fromarray(pattern.clip(0, 1)).resize(size[::-1], Image.Resampling.BILINEAR))


def _lines(size: tuple[int, int], length: float, wind: float, mean: float, rng: np.random.Generator) -> np.ndarray:
    """Draw lines one pixel wide that fade at both ends, as float32 (H, W), enough to give it this mean."""
    height, width = size
    along = np.arange(-math.ceil(length), math.ceil(length) + 1)
    # Lines are also centred beyond the edges, or the edges would get less rain.
    count = rng.poisson(mean * (height + 2 * length) * (width + length) / (2 / 3 * length))
    draws = rng.random((5, count, 1))
    row = np.floor(draws[0] * (height + 2 * length) - length).astype(np.int64) + along
    column = draws[1] * (width + length) - length / 2 + along * (wind + 0.08 * (draws[2] - 0.5))
    brightness = (0.4 + 1.2 * draws[3]) * (1 - (2 * along / (length * (0.5 + draws[4]))) ** 2)

    seen = (brightness > 0) & (row >= 0) & (row < height) & (column >= -1) & (column < width)
    left, right_share = np.divmod(column[seen] + 1, 1)
    cell, cells = row[seen] * (width + 2) + left.astype(np.int64), height * (width + 2)
    lines = np.bincount(cell, brightness[seen] * (1 - right_share), cells)
    lines += np.bincount(cell + 1, brightness[seen] * right_share, cells)
    return lines.reshape(height, width + 2)[:, 1:-1].astype(np.float32)


# The median depth of a street, in metres. It turns the paper's β of 0.005, 0.01 and 0.02 into grades.
STREET_DEPTH = 25.0
# For each level, RainCityscapes' α and β in 1/m and its d1 in metres; then our streaks' mean opacity.
_RAIN = {1: (0.01, 0.005, 45.0, 0.025), 2: (0.02, 0.01, 23.0, 0.05), 3: (0.03, 0.015, 9.0, 0.085)}
RAIN_LEVELS = tuple(_RAIN)


def no_depth_error(kind: str, lack: str) -> SegdepthError:
    """Return the error for fog or rain on data without depth."""
    return SegdepthError(
        f"Simulated {kind} is computed from the true depth, and {lack}. "
        "Add the depth, or choose noise, blur, dark or jpeg, which need none."
    )


@dataclass(frozen=True)
class Fog:
    """Homogeneous fog, by the atmospheric scattering model.

    Attributes:
        beta: The attenuation, in 1/m.
        median_depth: The dataset's, in metres.
        sky_class: The label of the sky, if it has one.
    """

    beta: float
    median_depth: float
    sky_class: int | None

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        return to_bytes(self._fogged(example, self._depth(example)))

    def _depth(self, example: Example) -> np.ndarray:
        """Return the example's depth with its holes filled, and refuse an example without depth."""
        if example.depth is None:
            raise no_depth_error(type(self).__name__.lower(), f"the frame {example.id} has none")
        return dense_depth(example, self.sky_class, self.median_depth)

    def _fogged(self, example: Example, depth: np.ndarray) -> np.ndarray:
        """Return the image blended with the airlight by its depth, as floats (H, W, 3) from 0 to 255."""
        light = airlight(example.image.numpy())
        values = example.image.numpy() - light
        values *= np.exp(-self.beta * depth.astype(np.float64))[..., None]
        values += light
        return values


@dataclass(frozen=True)
class Rain(Fog):
    """Fog with rain streaks in front of it.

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
        """Return one of the paper's levels, with every length multiplied by `scale`."""
        alpha, beta, near, cover = _RAIN[level]
        # Without the far end no rain would fall in front of the sky.
        return cls(beta / scale, median_depth, sky_class, alpha / scale, near * scale, 50 * scale, cover)

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        depth = self._depth(example)
        values = self._fogged(example, depth)
        opacity = streaks(depth.shape, self.cover, rng) * np.exp(-self.alpha * depth.clip(self.near, self.far))
        values += (255 - values) * opacity[..., None]
        return to_bytes(values)


def airlight(image: np.ndarray) -> np.ndarray:
    """Estimate the colour of fog, float32 (3,) from 0 to 255, from the dark channel of a uint8 (H, W, 3) image."""
    step = 1 + max(image.shape) // 256
    small = image[::step, ::step]
    dark_channel = ndimage.minimum_filter(small.min(2), size=5, mode="constant")
    colour = small[dark_channel >= np.quantile(dark_channel, 0.999)].mean(0)
    # The palest patch may be a painted wall or a burnt-out window, and fog is a light grey all the same.
    return (colour.mean().clip(160, 225) + 0.25 * (colour - colour.mean())).astype(np.float32)
