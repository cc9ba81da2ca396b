"""How far a lens is from a pinhole."""

import re

import numpy as np
from numpy.polynomial.polynomial import polyval

from segdepth.core.errors import SegdepthError

STRONG = 0.02  # displacement, as a share of the image's diagonal
_FISHEYE = re.compile("fisheye|equi|kannala|kb4|ftheta")
_RADIAL_TANGENTIAL = re.compile("^$|plumb|rational|radtan|radial|brown|pinhole|perspective|opencv|none")
_GRID = 33


def displacement(
    intrinsics: tuple[float, float, float, float], size: tuple[float, float], coefficients: np.ndarray, model: str
) -> float:
    """Return how far distortion moves the image's pixels: the 95th percentile, in pixels.

    The very corners are left out, because a fitted polynomial is least reliable there.

    Args:
        intrinsics: fx, fy, cx and cy.
        size: The image's height and width.
        coefficients: In OpenCV's order: k1, k2, p1, p2, k3 to k6 and s1 to s4, or k1 to k4 for a fisheye.
    """
    fx, fy, cx, cy = intrinsics
    x, y = np.meshgrid((np.linspace(0, size[1], _GRID) - cx) / fx, (np.linspace(0, size[0], _GRID) - cy) / fy)
    padded = np.pad(coefficients, (0, 12))
    with np.errstate(all="ignore"):
        if _FISHEYE.search(model.lower()):
            moved_x, moved_y = _fisheye(x, y, padded)
        elif _RADIAL_TANGENTIAL.search(model.lower()):
            moved_x, moved_y = _radial_tangential(x, y, padded)
        else:
            raise SegdepthError(
                f"Its lens model {model!r:.40} is unknown. Undistort the images, and give their pinhole camera. "
                "If they need none, add the key `distortion_model: none`."
            )
        return float(np.percentile(np.hypot((moved_x - x) * fx, (moved_y - y) * fy), 95))


def _radial_tangential(x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4 = coefficients[:12]
    r2 = x * x + y * y
    radial = polyval(r2, (1, k1, k2, k3)) / polyval(r2, (1, k4, k5, k6))
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + polyval(r2, (0, s1, s2)),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + polyval(r2, (0, s3, s4)),
    )


def _fisheye(x: np.ndarray, y: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply the equidistant fisheye model to normalised image coordinates."""
    radius = np.maximum(np.hypot(x, y), 1e-12)
    angle = np.arctan(radius)
    scale = angle * polyval(angle**2, (1, *coefficients[:4])) / radius
    return x * scale, y * scale
