"""A photo's camera, from its EXIF tags."""

import logging
import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image

from segdepth.core.camera import Camera, same_shape

log = logging.getLogger(__name__)

_FILM_DIAGONAL = 43.27  # millimetres, of a frame of 36×24
_SENSOR_SHAPES = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9)
_SHAPE_TOLERANCE = 0.02
_NO_ZOOM = 1.05


def exif_camera(photo: Path | IO[bytes] | Image.Image, height: int, width: int) -> Camera | None:
    """Return the camera for the upright photo of that size, or None if its tags are missing or unreliable."""
    with suppress(Exception):  # damaged tags fail in many ways, and leave the picture usable
        if isinstance(photo, Image.Image):
            return _camera(photo.getexif(), height, width)
        with Image.open(photo) as picture:
            # Pillow would decode a whole PNG again, to look for tags after its pixels.
            if picture.format != "PNG" or "exif" in picture.info:
                return _camera(picture.getexif(), height, width)
    return None


def _camera(exif: Image.Exif, height: int, width: int) -> Camera | None:
    """Return the camera from the 35 mm equivalent focal length, or None if it is missing or unreliable."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    equivalent = tags.get(ExifTags.Base.FocalLengthIn35mmFilm)
    if not equivalent:
        return None
    if _is_cropped(tags, height, width):
        _warn_once("was cropped")
        return None
    # Apple counts digital zoom in the focal length. Other makers may or may not.
    if (
        tags.get(ExifTags.Base.DigitalZoomRatio, 1) > _NO_ZOOM
        and "apple" not in exif.get(ExifTags.Base.Make, "").lower()
    ):
        _warn_once("was taken with digital zoom")
        return None
    return Camera(equivalent * math.hypot(width, height) / _FILM_DIAGONAL, width=width, height=height, source="EXIF")


def _is_cropped(tags: dict[int, Any], height: int, width: int) -> bool:
    """Return whether the shape is not the recorded one, or is no camera's, since editors update the recorded size."""
    short, long = sorted((height, width))
    recorded = sorted(tags.get(tag, 0) for tag in (ExifTags.Base.ExifImageHeight, ExifTags.Base.ExifImageWidth))
    if all(recorded) and not same_shape((recorded[0], recorded[1]), (short, long)):
        return True
    return not any(math.isclose(long / short, shape, rel_tol=_SHAPE_TOLERANCE) for shape in _SENSOR_SHAPES)


@cache
def _warn_once(reason: str) -> None:
    log.warning(f"A photo {reason}, so the focal length in its EXIF tags is not used. Give its camera if you know it.")
