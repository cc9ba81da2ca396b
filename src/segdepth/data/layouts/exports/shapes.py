"""Annotated shapes, and their pixels. Each kind is drawn as its own tool draws it."""

import base64
import io
import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from segdepth.data.decoding import decode

Size = tuple[int, int]  # height and width
Bounds = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,6}[0-O])+")
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # LabelMe's, in pixels
# For each of LabelMe's kinds of shape, the fewest and the most points.
_POINTS = {
    "polygon": (3, math.inf),
    "oriented_rectangle": (4, 4),
    "rotation": (4, 4),  # the same, in X-AnyLabeling
    "rectangle": (2, 4),
    "circle": (2, 2),
    "line": (2, 2),
    "linestrip": (2, math.inf),
    "point": (1, 1),
    "mask": (2, 2),
}


def as_points(coordinates: Any) -> np.ndarray:
    """Convert pairs of x and y, nested or in one list, to float64 (N, 2)."""
    values = np.array(coordinates, np.float64)
    if values.size % 2 or not np.isfinite(values).all():
        raise ValueError("coordinates must be pairs of finite numbers")
    return values.reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Shape(ABC):
    """A region of an image, and the name of its class."""

    label: str

    @abstractmethod
    def mask(self, size: Size) -> np.ndarray:
        """Return its pixels as bool (H, W). Raise a ValueError if it is damaged."""

    @abstractmethod
    def bounds(self, size: Size) -> Bounds:
        """Return a box around it, which may reach beyond the image."""


@dataclass(frozen=True, eq=False)
class Polygons(Shape):
    """The union of COCO or YOLO polygons.

    Attributes:
        outlines: Each float64 (N, 2): x and y, in pixels or, if `relative`, as shares of the width and height.
        is_box: Whether it is only the box around an object whose shape was not given.
    """

    outlines: tuple[np.ndarray, ...]
    relative: bool = False
    is_box: bool = False

    @classmethod
    def box(cls, label: str, left: float, top: float, width: float, height: float, relative: bool = False) -> Self:
        right, bottom = left + width, top + height
        return cls(label, (as_points([left, top, right, top, right, bottom, left, bottom]),), relative, is_box=True)

    def mask(self, size: Size) -> np.ndarray:
        outlines = [outline.ravel().tolist() for outline in self._in_pixels(size)]
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(outlines, *size))).astype(bool)

    def bounds(self, size: Size) -> Bounds:
        return _bounds(np.concatenate(self._in_pixels(size)))

    def _in_pixels(self, size: Size) -> list[np.ndarray]:
        return [outline * size[::-1] if self.relative else outline for outline in self.outlines]


@dataclass(frozen=True, eq=False)
class RunLengths(Shape):
    """A COCO mask. `counts` are the lengths of its runs down the columns, as numbers or compressed to text."""

    size: Size
    counts: list[int] | str

    def mask(self, size: Size) -> np.ndarray:
        if self.size != size:
            raise ValueError(f"a mask has {self.size[1]}×{self.size[0]} pixels, and its image {size[1]}×{size[0]}")
        # pycocotools checks little, and fills what the runs leave over from uninitialised memory.
        runs = {"size": list(size), "counts": self.counts}
        if isinstance(self.counts, list):
            if min(self.counts) >= 0 and sum(self.counts) == math.prod(size):
                return coco_mask.decode(coco_mask.frPyObjects(runs, *size)).astype(bool)
        elif _COMPRESSED_RUNS.fullmatch(self.counts):
            mask = coco_mask.decode(runs)
            if coco_mask.encode(mask)["counts"].decode() == self.counts:
                return mask.astype(bool)
        raise ValueError("the run lengths of a mask do not add up to its size")

    def bounds(self, size: Size) -> Bounds:
        return 0, 0, size[1], size[0]


@dataclass(frozen=True, eq=False)
class LabelMeShape(Shape):
    """A shape of LabelMe.

    Attributes:
        points: float64 (N, 2), x and y in pixels. A circle's are its centre and a point on its rim.
        picture: For the kind "mask", a PNG in base64 that starts at the first point.
    """

    kind: str
    points: np.ndarray
    picture: str = ""

    def __post_init__(self) -> None:
        if self.kind not in _POINTS:
            raise ValueError(f"the shape_type {self.kind!r} is none of {', '.join(_POINTS)}")
        fewest, most = _POINTS[self.kind]
        if not fewest <= len(self.points) <= most:
            raise ValueError(f"a {self.kind} of {self.label!r} has {len(self.points)} point(s)")

    def mask(self, size: Size) -> np.ndarray:
        canvas = Image.new("1", size[::-1])
        draw, points = ImageDraw.Draw(canvas), self.points.ravel().tolist()
        if self.kind in ("circle", "point"):
            draw.ellipse(self.bounds(size), fill=1, outline=1)
        elif self.kind == "rectangle":
            draw.rectangle(self.bounds(size), fill=1, outline=1)
        elif self.kind in ("line", "linestrip"):
            draw.line(points, fill=1, width=_LINE_WIDTH)
        elif self.kind == "mask":
            patch = np.atleast_3d(np.asarray(decode(io.BytesIO(base64.b64decode(self.picture))).pixels))
            canvas.paste(Image.fromarray(patch[..., 0] != 0), (int(points[0]), int(points[1])))
        else:
            draw.polygon(points, fill=1, outline=1)
        return np.asarray(canvas)

    def bounds(self, size: Size) -> Bounds:
        if self.kind not in ("circle", "point"):
            return _bounds(self.points)
        radius = math.dist(*self.points) if self.kind == "circle" else _POINT_RADIUS
        return _bounds(np.stack([self.points[0] - radius, self.points[0] + radius]))


def _bounds(points: np.ndarray) -> Bounds:
    (left, top), (right, bottom) = points.min(0).tolist(), points.max(0).tolist()
    return left, top, right, bottom
