"""The pinhole camera that took an image."""

import copy
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from segdepth.core.camera_files import read_intrinsics, split_matrix
from segdepth.core.errors import SegdepthError, argument

_NARROWEST, _WIDEST = 0.2, 150.0  # degrees across the longer side
_MAX_FOCAL_RATIO = 4
_MAX_OFFSET = 1000  # of the principal point, in image sides: a small crop can lie far from it
_OFF_CENTRE = 0.06  # the share of a side by which a whole image's principal point may miss the centre


@dataclass(frozen=True, init=False)
class Camera:
    """Pinhole intrinsics in pixels, for images of `width` × `height`. The top left pixel's centre is (0, 0).

    Attributes:
        fx, fy: The focal lengths. `fy` defaults to `fx`.
        cx, cy: The principal point. Default: the image's centre. It may lie outside a cropped image.
        source: Where it came from, for the outputs to say. It does not count when cameras are compared.
        size_known: False for a bare matrix. `width` and `height` are then estimated from the principal point, and
            `for_image` replaces them.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    source: str = field(compare=False)
    size_known: bool = field(init=False, repr=False)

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
        width, height = _side("width", width), _side("height", height)
        vars(self).update(
            fx=_finite("fx", fx),
            fy=_finite("fy", fx if fy is None else fy),
            cx=_finite("cx", (width - 1) / 2 if cx is None else cx),
            cy=_finite("cy", (height - 1) / 2 if cy is None else cy),
            width=width,
            height=height,
            source=source,
            size_known=True,
        )
        self._check_plausible()

    @classmethod
    def from_fov(cls, degrees: float, *, width: int, height: int) -> Self:
        """Return the camera with that horizontal field of view."""
        focal = _side("width", width) / 2 / math.tan(math.radians(check_fov(degrees)) / 2)
        return cls(focal, width=width, height=height, source="fov")

    @classmethod
    def from_matrix(cls, matrix: Any, *, width: int | None = None, height: int | None = None) -> Self:
        """Return the camera of a 3×3 matrix. Without a size, it fits images whose centre is near its (cx, cy)."""
        return cls.from_intrinsics(*split_matrix(matrix), width=width, height=height, source="argument")

    @classmethod
    def from_intrinsics(
        cls, fx: float, fy: float | None, cx: float | None, cy: float | None, *, width: Any, height: Any, source: str
    ) -> Self:
        """Return a camera whose `width` and `height` may both be None, as a bare matrix's are."""
        if width is not None or height is not None:
            return cls(fx, fy, cx, cy, width=width, height=height, source=source)
        if cx is None or cy is None or min(cx, cy) <= 1:
            raise SegdepthError(
                f"The camera has no image size, and its principal point ({cx}, {cy}) is not the middle of an image "
                f"in pixels. {_SIZE_REMEDY}"
            )
        estimated = cls(fx, fy, cx, cy, width=round(2 * cx + 1), height=round(2 * cy + 1), source=source)
        return estimated._with(size_known=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, width: int | None = None, height: int | None = None) -> Self:
        """Read a camera file of ROS, OpenCV or Open3D, or a 3×3 matrix as text or NPY. Strong distortion is refused.

        Args:
            width, height: The size of the images that were calibrated, for a file that does not say.
        """
        path = Path(path)
        try:
            intrinsics, stored_size = read_intrinsics(path)
            size = stored_size or (width, height)
            return cls.from_intrinsics(*intrinsics, width=size[0], height=size[1], source=path.name)
        except SegdepthError as error:
            raise SegdepthError(f"{path}: {error}") from None

    @property
    def matrix(self) -> np.ndarray:
        """The intrinsic matrix, float64 (3, 3)."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def fov(self) -> float:
        """The horizontal field of view in degrees."""
        return _angle(self.width, self.fx)

    @property
    def relative_focal(self) -> float:
        """The focal length divided by the root of the image's area. Resizing keeps it, and cropping raises it."""
        return math.sqrt(self.fx * self.fy / (self.width * self.height))

    def describe(self) -> str:
        """Return the camera in words, with its source."""
        return f"{self.fov:.1f}° across, focal length {self.fx:.1f} px at {self.width}×{self.height} ({self.source})"

    def to_json(self) -> dict[str, Any]:
        """Return the arguments that make this camera. Saved as JSON, they are a file for `read`."""
        return {key: getattr(self, key) for key in ("fx", "fy", "cx", "cy", "width", "height", "source")}

    def fits(self, height: int, width: int) -> bool:
        """Return whether `for_image` accepts an image of that size."""
        if self.size_known:
            return same_shape((self.height, self.width), (height, width))
        return max(abs((self.cx + 0.5) / width - 0.5), abs((self.cy + 0.5) / height - 0.5)) <= _OFF_CENTRE

    def for_image(self, height: int, width: int) -> Self:
        """Return the camera for a scaled copy of its images, and refuse an image of another shape."""
        if not self.fits(height, width):
            raise SegdepthError(self._mismatch(height, width))
        if self.size_known:
            return self.resized(height, width)
        return self._with(width=width, height=height, size_known=True)

    def resized(self, height: int, width: int) -> Self:
        """Return the camera of the image after resizing it."""
        if (height, width) == (self.height, self.width):
            return self
        across, down = width / self.width, height / self.height
        cx, cy = (self.cx + 0.5) * across - 0.5, (self.cy + 0.5) * down - 0.5
        return self._with(fx=self.fx * across, fy=self.fy * down, cx=cx, cy=cy, width=width, height=height)

    def cropped(self, top: int, left: int, height: int, width: int) -> Self:
        """Return the camera of a part of the image. A negative corner pads it."""
        return self._with(cx=self.cx - left, cy=self.cy - top, width=width, height=height)

    def flipped(self) -> Self:
        """Return the camera of the image mirrored from left to right."""
        return self._with(cx=self.width - 1 - self.cx)

    def _with(self, **changes: Any) -> Self:
        """Return a changed copy, unchecked: a tile or a padded image may have any field of view."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _check_plausible(self) -> None:
        given = f"The camera has fx = {self.fx:g} and fy = {self.fy:g} for {self.width}×{self.height} pixels"
        if min(self.fx, self.fy) <= 0:
            raise SegdepthError(f"{given}. Give positive focal lengths, in pixels.")
        widest = max(_angle(self.width, self.fx), _angle(self.height, self.fy))
        if not _NARROWEST <= widest <= _WIDEST + 1e-9:
            raise SegdepthError(
                f"{given}, a view of {widest:.4g}°, and the limits are {_NARROWEST:g}° and {_WIDEST:g}°. Give focal "
                "lengths in pixels: millimetres × the image's width in pixels / the sensor's width in millimetres."
            )
        if max(self.fx / self.fy, self.fy / self.fx) > _MAX_FOCAL_RATIO:
            raise SegdepthError(f"{given}, but the two are nearly equal in any real camera. Correct them.")
        if max(abs(self.cx), abs(self.cy)) > _MAX_OFFSET * max(self.width, self.height):
            raise SegdepthError(f"{given}, and its principal point is ({self.cx:g}, {self.cy:g}). Give it in pixels.")

    def _mismatch(self, height: int, width: int) -> str:
        """Return the error message for an image whose size does not fit this camera."""
        name = "The camera" if self.source == "argument" else f"The camera ({self.source})"
        if not self.size_known:
            return (
                f"{name} has no image size, and its principal point ({self.cx:g}, {self.cy:g}) is far from the middle "
                f"of this image of {width}×{height} pixels, so it is probably for another size. {_SIZE_REMEDY}"
            )
        turned = " The image seems to be turned: swap fx with fy, and width with height."
        return (
            f"{name} is for images of {self.width}×{self.height} pixels, and the image has {width}×{height}: "
            f"another shape.{turned if self.fits(width, height) else ''} "
            "Give the camera of the image as it is now, after any cropping or turning."
        )


_SIZE_REMEDY = (
    "Give the size that was calibrated too, as in a YAML file with the keys fx, fy, cx, cy, width and height."
)


def check_fov(degrees: float) -> float:
    """Return a horizontal field of view, or refuse it. Values up to π are taken for radians."""
    value = _finite("field of view", degrees)
    if not math.pi < value <= _WIDEST:
        raise SegdepthError(
            f"{argument('fov', value)} is no field of view. Give degrees across the image's width, above 3.2 and up "
            f"to {_WIDEST:g}. For a longer lens, give the focal length in pixels with {argument('camera')}."
        )
    return value


def same_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """Return whether two sizes are scaled copies of each other, to within a pixel of the smaller."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)


def _angle(side: int, focal: float) -> float:
    return math.degrees(2 * math.atan2(side / 2, focal))


def _finite(name: str, value: Any) -> float:
    """Convert a camera parameter to a float, and refuse one that is not a finite number."""
    try:
        number = math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise SegdepthError(f"The camera's {name} is {value!r:.40}. Give a finite number.")
    return number


def _side(name: str, value: Any) -> int:
    """Convert an image's width or height to an int, and refuse one that is not a positive whole number."""
    number = _finite(name, value)
    if not number.is_integer() or not 1 <= number <= 1e9:
        raise SegdepthError(f"The camera's {name} is {number:g}. Give the image's {name} as a whole number of pixels.")
    return int(number)
