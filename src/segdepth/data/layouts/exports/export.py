"""An export as its reader finds it, and the rules by which its annotations become labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from segdepth.core.domain import Colour
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.core.limits import check_pixels
from segdepth.data.dataset import MapFile
from segdepth.data.description import JoinKeys
from segdepth.data.images import read_image
from segdepth.data.layouts.exports.files import reading
from segdepth.data.layouts.exports.shapes import Polygons, Shape, Size
from segdepth.data.truth import LabelCode

# Stands for the pixels that no annotation covers, where a name of the export is expected.
UNANNOTATED = ""
IGNORED = "__ignore__"  # LabelMe's name for void
_MARGIN = 2  # pixels by which tools let a shape cross the border
_USUAL_SIZE = (480, 640)  # to apply that margin to relative coordinates without reading the image
_FARTHEST = 10  # image sizes; drawing takes memory in proportion to an outline's length


class ExportOptions(JoinKeys):
    """The keys that may stand beside an export's `layout`. docs/labelling.md explains each."""

    classes: tuple[str, ...] = ()
    mapping: dict[str, str] = Field(default_factory=dict)
    unannotated: str | None = None
    overlaps: Literal["last", "smallest"] = "last"
    boxes: Literal["void", "fill"] = "void"
    empty_images: Literal["keep", "skip"] = "keep"


@dataclass(frozen=True)
class Drawing:
    """The shapes of one image, in the order of `file`.

    Attributes:
        size: The image's, where the export states it.
        model_labelled: Whether these are pre-labels of `select`, in which a pixel without a shape is unknown.
    """

    file: Path
    shapes: Sequence[Shape]
    size: Size | None = None
    model_labelled: bool = False

    def labels(self, image: MapFile, indices: Mapping[str, int], options: ExportOptions) -> MapFile:
        """Return the labels' source. `indices` has the class index, or `VOID`, of each name of the export."""
        return MapFile(self.file, partial(self._draw, image, indices, options))

    def _draw(self, image: MapFile, indices: Mapping[str, int], options: ExportOptions, file: Path) -> Tensor:
        height, width = size = self.size or image.read(image.path).shape[:2]
        where = f"{file} (for {image.path.name})"
        check_pixels(height, width, where)
        unknown = self.model_labelled and options.unannotated is None
        labels = np.full(size, VOID if unknown else indices[UNANNOTATED], np.int16)
        with reading(where, "as an annotation"):
            shapes = [shape for shape in self.shapes if _is_drawn(shape, (height, width), where, options)]
            if options.overlaps == "smallest":
                shapes.sort(key=lambda shape: -shape.mask((height, width)).sum())
            # Void boxes come first, so that they hide no shape.
            for shape in sorted(shapes, key=lambda shape: not is_void_box(shape, options)):
                labels[shape.mask((height, width))] = VOID if is_void_box(shape, options) else indices[shape.label]
        return torch.from_numpy(labels)


def is_background(name: str) -> bool:
    """Return whether a class is the background, in any tool's spelling."""
    return name.strip("_").lower() == "background"


def is_void_box(shape: Shape, options: ExportOptions) -> bool:
    """Return whether a shape is only a bounding box, whose pixels are to be void."""
    return isinstance(shape, Polygons) and shape.is_box and options.boxes == "void"


def crosses_border(shape: Shape, size: Size | None) -> bool:
    """Return whether a shape is known to reach beyond its image, by more than rounding explains."""
    if size is None and not (isinstance(shape, Polygons) and shape.relative):
        return False
    height, width = size or _USUAL_SIZE
    left, top, right, bottom = shape.bounds((height, width))
    return max(-left, -top, right - width, bottom - height) > _MARGIN


def _is_drawn(shape: Shape, size: Size, where: str, options: ExportOptions) -> bool:
    """Return whether a shape touches the image. One that does not is refused, unless such shapes are accepted."""
    left, top, right, bottom = bounds = shape.bounds(size)
    touches = right >= 0 and bottom >= 0 and left <= size[1] and top <= size[0]
    if touches and max(map(abs, bounds)) <= _FARTHEST * max(size):
        return True
    if "shapes_outside" in options.accept:
        return False
    raise SegdepthError(
        f"{where}: a shape of {shape.label!r} spans x {left:g} to {right:g} and y {top:g} to {bottom:g}, "
        f"outside the image of {size[1]}×{size[0]} pixels. "
        'Correct it, or leave such shapes out with accept = ["shapes_outside"] in dataset.toml.'
    )


@dataclass(frozen=True)
class MaskFile:
    """The mask of one image.

    Attributes:
        names: The export's name for each stored value or colour.
        class_file: Where those names come from.
    """

    file: Path
    names: Mapping[int | Colour, str]
    class_file: Path

    def labels(self, image: MapFile, indices: Mapping[str, int], options: ExportOptions) -> MapFile:
        """Return the labels' source, as `Drawing.labels` does."""
        code = LabelCode(
            values={key: indices[name] for key, name in self.names.items() if isinstance(key, int)},
            colours={key: indices[name] for key, name in self.names.items() if isinstance(key, tuple)},
            remedy=f"Add the class to {self.class_file}, or export the masks again.",
        )
        return MapFile(self.file, code.read)


@dataclass(frozen=True)
class Frame:
    """An image with its annotation, and its split, which is "" if the export names none."""

    image: MapFile
    annotation: Drawing | MaskFile
    split: str = ""

    @property
    def is_model_labelled(self) -> bool:
        return isinstance(self.annotation, Drawing) and self.annotation.model_labelled


@dataclass(frozen=True)
class Export:
    """What a format's reader finds.

    Attributes:
        names: Of the classes, in the export's own order, used or not. They may repeat.
        colours: By name, where the export has some.
    """

    frames: Sequence[Frame]
    names: Sequence[str]
    colours: Mapping[str, Colour] = field(default_factory=dict)


def image_file(path: Path) -> MapFile:
    """Return the source of an image that an export names."""
    remedy = 'Export the images too, or leave such frames out with accept = ["missing_images"] in dataset.toml.'
    return MapFile(path, read_image, remedy)
