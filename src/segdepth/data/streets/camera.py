"""A level pinhole camera on a car."""

import math
from dataclasses import dataclass

import numpy as np

from segdepth.data.streets.solids import Floats


@dataclass(frozen=True)
class CarCamera:
    """
    Attributes:
        x: Metres to the right of the middle of the road. It stands at z = 0.
        height: Metres above the road.
        yaw: Radians to the right of the street's direction.
        horizon: Its height in the image, as a share from the top.
        focal: The focal length, as a share of the image's diagonal.
    """

    x: float
    height: float
    yaw: float
    horizon: float
    focal: float

    def focal_pixels(self, size: tuple[int, int]) -> float:
        return self.focal * math.hypot(*size)

    def view(self, size: tuple[int, int]) -> Floats:
        """float64 (4, 4), from the street to homogeneous (column, row, 1 / depth, 1)."""
        focal, column, row = self.focal_pixels(size), (size[1] - 1) / 2, self.horizon * size[0] - 0.5
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        lens = np.array([[focal, 0, column, 0], [0, -focal, row, 0], [0, 0, 0, 1], [0, 0, 1, 0]])
        pose = [[cos, 0, -sin, -cos * self.x], [0, 1, 0, -self.height], [sin, 0, cos, -sin * self.x], [0, 0, 0, 1]]
        return lens @ np.array(pose)

    def rays(self, size: tuple[int, int]) -> Floats:
        """float32 (3, H·W): how far each pixel's ray moves in x, y and z for a metre of depth."""
        row, column = np.indices(size, dtype=np.float32).reshape(2, -1)
        back = np.linalg.inv(self.view(size))[:3].astype(np.float32)
        return back[:, 0:1] * column + back[:, 1:2] * row + back[:, 3:4]
