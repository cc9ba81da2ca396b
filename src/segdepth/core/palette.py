"""Class colours that stay apart with any colour vision, as far as so many can."""

from functools import cache
from itertools import cycle, islice

import numpy as np

_MOST = 256  # more could not be told apart, so they repeat
_FIRST = (0, 114, 178)
_LIGHTNESS = (38, 90)  # darker would look hidden, and lighter unknown
# On linear RGB: ordinary vision, then protanopia, deuteranopia and tritanopia after Machado et al. (2009).
_VISIONS = np.array(
    [
        np.eye(3),
        [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
        [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
        [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
    ]
)
_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def palette(count: int) -> tuple[tuple[int, int, int], ...]:
    """RGB from 0 to 255. A longer palette begins with the shorter one."""
    return tuple(islice(cycle(_farthest_apart(min(count, _MOST))), count))


def appearances(colours: np.ndarray) -> np.ndarray:
    """CIELAB (visions, N, 3) of sRGB (N, 3) from 0 to 255."""
    shares = colours / 255
    linear = np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
    xyz = (linear @ _VISIONS.swapaxes(1, 2)).clip(0, 1) @ _TO_XYZ.T / _TO_XYZ.sum(1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)


@cache
def _farthest_apart(count: int) -> list[tuple[int, int, int]]:
    """Each next colour is the farthest from those before it, for the vision to which it is nearest."""
    levels = np.linspace(20, 240, 12).round()
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    lightness = appearances(colours)[0, :, 0]
    colours = np.concatenate([[_FIRST], colours[(lightness > _LIGHTNESS[0]) & (lightness < _LIGHTNESS[1])]])
    seen, nearest, chosen = appearances(colours), np.full(len(colours), np.inf), []
    for _ in range(count):
        index = nearest.argmax()
        nearest = np.minimum(nearest, np.linalg.norm(seen - seen[:, index, None], axis=-1).min(0))
        red, green, blue = map(int, colours[index])
        chosen.append((red, green, blue))
    return chosen
