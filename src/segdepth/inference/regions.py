"""The table of an image's connected regions of one class."""

import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from scipy import ndimage

from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.inference.points import require_replaceable
from segdepth.storage.files import write_csv


@dataclass(frozen=True)
class Region:
    """Pixels of one class that touch, if only at a corner. What the model cannot give is None.

    Attributes:
        label, name: The class's index and name.
        pixels, share: How many pixels it has, and what share of the image that is.
        left, top, width, height: Its bounding box, in pixels.
        distance: Metres along the optical axis: the median of its depths.
        distance_low, distance_high: The medians of the two ends of their intervals.
        labels_trusted, depth_trusted: The shares of its pixels that these masks keep.
    """

    label: int
    name: str
    pixels: int
    share: float
    left: int
    top: int
    width: int
    height: int
    distance: float | None
    distance_low: float | None
    distance_high: float | None
    labels_trusted: float | None
    depth_trusted: float | None


class Regions(list[Region]):
    """The regions of an image, the largest first."""

    def save(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a CSV file with a line for each region.

        Args:
            overwrite: Also replace a file that is not one of segdepth's tables of regions.
        """
        header = [field.name for field in fields(Region)]
        if not overwrite:
            require_replaceable(Path(file), ",".join(header))
        write_csv(Path(file), header, map(astuple, self))


def find_regions(prediction: Prediction, min_share: float) -> Regions:
    """Return the connected regions of each class in one image. This implements `Prediction.regions`."""
    if prediction.labels is None:
        raise SegdepthError("Regions need a model that predicts classes, and this one does not.")
    if prediction.domain is None or prediction.labels.ndim != 2:
        raise SegdepthError("regions takes a predictor's result for one image. For a batch, use prediction[i].regions.")
    if not isinstance(min_share, int | float) or not 0 <= min_share <= 1:
        raise SegdepthError(f"min_share={min_share!r} is not possible. Give a share of the image, from 0 to 1.")
    maps = [prediction.depth, prediction.depth_low, prediction.depth_high]
    if prediction.depth_kind != "metric":
        maps = [None, None, None]
    depths = [None if values is None else values.cpu().numpy() for values in maps]
    masks = [None if m is None else m.cpu().numpy() for m in (prediction.labels_trusted, prediction.depth_trusted)]
    labels, regions = prediction.labels.cpu().numpy(), Regions()
    for label, box, inside in _components(labels, min_share * labels.size):
        (rows, columns), pixels = box, int(inside.sum())
        distance, low, high = (None if m is None else round(float(np.median(m[box][inside])), 4) for m in depths)
        labels_trusted, depth_trusted = (None if m is None else round(float(m[box][inside].mean()), 4) for m in masks)
        region = Region(
            label=label,
            name=prediction.domain.classes[label],
            pixels=pixels,
            share=round(pixels / labels.size, 8),
            left=columns.start,
            top=rows.start,
            width=columns.stop - columns.start,
            height=rows.stop - rows.start,
            distance=distance,
            distance_low=low,
            distance_high=high,
            labels_trusted=labels_trusted,
            depth_trusted=depth_trusted,
        )
        regions.append(region)
    regions.sort(key=lambda region: -region.pixels)
    return regions


def _components(labels: np.ndarray, min_pixels: float) -> Iterator[tuple[int, tuple[slice, slice], np.ndarray]]:
    """Yield the class of each region that is large enough, its bounding box, and its mask within that box."""
    for label in np.flatnonzero(np.bincount(labels.ravel()) >= max(min_pixels, 1)).tolist():
        numbered, _ = ndimage.label(labels == label, np.ones((3, 3)))
        sizes = np.bincount(numbered.ravel())
        for number, box in enumerate(ndimage.find_objects(numbered), 1):
            if sizes[number] >= min_pixels:
                yield label, box, numbered[box] == number
