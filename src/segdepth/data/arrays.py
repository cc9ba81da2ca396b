"""The numbers in NPY, PFM and picture files, exactly as they are stored."""

import math
import re
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_pixels
from segdepth.data.images import open_picture
from segdepth.data.listing import require_file

MAP_ENDINGS = (".png", ".tif", ".tiff", ".bmp", ".webp", ".npy", ".pfm")
_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?[\d.]+(?:[eE][-+]?\d+)?)[ \t]*\r?\n")


def read_map(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The values of a label or depth file, (H, W) or (H, W, 3), and its palette, uint8 (256, 3), if it has one."""
    start = _first_bytes(path)
    if start.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        return read_npy(path), None
    if start.startswith((b"Pf", b"PF")):
        return _read_pfm(path, start), None
    with open_picture(path) as picture:
        _require_exact(picture, path)
        ImageOps.exif_transpose(picture, in_place=True)
        values = np.asarray(picture)
        if values.ndim == 3:
            values = values[..., 0] if values.shape[2] == 2 else values[..., :3]
        return values, _palette(picture)


def read_npy(path: Path) -> np.ndarray:
    """Numbers shaped (H, W) or (H, W, 3). A leading or trailing axis of length 1 is dropped."""
    require_file(path)
    try:
        # Mapping the file reads only its header, checks its length, and refuses pickles.
        with warnings.catch_warnings(action="ignore"):
            stored = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # the header is Python source, so its parser fails in many ways
        raise SegdepthError(f"Cannot read {path} as NPY: {error}. Write it again with numpy.save.") from error
    values = np.asarray(stored)
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[..., 0] if values.shape[2] == 1 else values[0]
    if values.dtype.kind not in "biuf" or values.ndim < 2 or values.shape[2:] not in ((), (3,)) or values.size == 0:
        raise SegdepthError(
            f"{path} holds {stored.dtype} with the shape {stored.shape}. Save one frame of numbers, height first."
        )
    check_pixels(values.shape[0], values.shape[1], path)
    return values.copy()


def _first_bytes(path: Path) -> bytes:
    require_file(path)
    try:
        with path.open("rb") as file:
            return file.read(128)
    except OSError as error:
        raise SegdepthError(f"Cannot read {path}: {error.strerror}.") from error


def _read_pfm(path: Path, start: bytes) -> np.ndarray:
    header = _PFM_HEADER.match(start)
    if header is None:
        raise SegdepthError(f"{path} has a damaged PFM header: {start[:24]!r}. Write it again.")
    width, height = int(header[2]), int(header[3])
    check_pixels(height, width, path)
    shape = (height, width, 3) if header[1] == b"F" else (height, width)
    needed, found = 4 * math.prod(shape), path.stat().st_size - header.end()
    if needed != found or not needed:
        raise SegdepthError(f"{path} has {found} bytes of data for {width}×{height} pixels. Copy or write it again.")
    # The sign of the scale gives the byte order, and the bottom row comes first.
    order = "<" if header[4].startswith(b"-") else ">"
    return np.fromfile(path, f"{order}f4", offset=header.end()).reshape(shape)[::-1]


def _require_exact(picture: Image.Image, path: Path) -> None:
    if picture.format in ("JPEG", "MPO"):
        raise SegdepthError(f"{path} is a JPEG, which changes values. Export labels and depth again, as PNG.")
    # Pillow keeps only the high byte of 16-bit files that have several channels.
    if len(picture.getbands()) > 1 and any(";16" in str(tile[3]) for tile in getattr(picture, "tile", ())):
        raise SegdepthError(f"{path} has several channels of 16 bits. Save it with one channel.")
    if picture.mode in ("CMYK", "YCbCr", "LAB"):
        raise SegdepthError(f"{path} is a {picture.mode} picture. Save it with one channel, or as RGB.")


def _palette(picture: Image.Image) -> np.ndarray | None:
    if picture.mode not in ("P", "PA"):
        return None
    entries = picture.getpalette() or []
    return np.array((entries + [0] * 768)[:768], np.uint8).reshape(256, 3)
