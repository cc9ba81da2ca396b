"""The pinhole camera that took an image."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from segdepth.core.errors import SegdepthError


@dataclass(frozen=True, init=False)
class Camera:
    """Pinhole intrinsics in pixels, for images of `width` × `height`. The top left pixel's centre is (0, 0).

    Attributes:
        fx, fy: The focal lengths. `fy` defaults to `fx`.
        cx, cy: The principal point. Default: the image's centre.
        source: Where it came from, for the outputs to say. It does not count when cameras are compared.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    source: str = field(compare=False)

    def __init__(
        self,
        fx: float,
        fy: float | None = None,
        cx: float | None = None,
        cy: float | None = None,
        *,
        width: int,
        height: int,
        source: str = "argument",
    ) -> None:
        vars(self).update(
            fx=float(fx),
            fy=float(fx if fy is None else fy),
            cx=float((width - 1) / 2 if cx is None else cx),
            cy=float((height - 1) / 2 if cy is None else cy),
            width=int(width),
            height=int(height),
            source=source,
        )

    @classmethod
    def from_fov(cls, degrees: float, *, width: int, height: int) -> Self:
        """Return the camera with that horizontal field of view."""
        return cls(width / 2 / math.tan(math.radians(degrees) / 2), width=width, height=height, source="fov")

    @property
    def relative_focal(self) -> float:
        """The focal length divided by the root of the image's area. Resizing keeps it, and cropping raises it."""
        return math.sqrt(self.fx * self.fy / (self.width * self.height))

    def for_image(self, height: int, width: int) -> Self:
        """Return the camera for a scaled copy of its images, and refuse an image of another shape."""
        if abs(height * self.width - width * self.height) > max(self.width, self.height):
            raise SegdepthError(
                f"The camera is for images of {self.width}×{self.height} pixels, and the image has {width}×{height}: "
                "another shape. Give the camera of the image as it is now, after any cropping or turning."
            )
        return self.resized(height, width)

    def resized(self, height: int, width: int) -> Self:
        """Return the camera of the image after resizing it."""
        across, down = width / self.width, height / self.height
        cx, cy = (self.cx + 0.5) * across - 0.5, (self.cy + 0.5) * down - 0.5
        return replace(self, fx=self.fx * across, fy=self.fy * down, cx=cx, cy=cy, width=width, height=height)

    def cropped(self, top: int, left: int, height: int, width: int) -> Self:
        """Return the camera of a part of the image. A negative corner pads it."""
        return replace(self, cx=self.cx - left, cy=self.cy - top, width=width, height=height)

    def flipped(self) -> Self:
        """Return the camera of the image mirrored from left to right."""
        return replace(self, cx=self.width - 1 - self.cx)
