"""Images from files, PIL and arrays, as upright 8-bit RGB."""

import io
import os
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.limits import check_pixels
from segdepth.data.decoding import IMAGE_ENDINGS, UNREADABLE, File, decode, decoding_errors, file_name
from segdepth.data.exif import exif_camera
from segdepth.data.listing import natural_key, walk

ImageSource = str | os.PathLike[str] | IO[bytes] | Image.Image | np.ndarray | Tensor
MEDIA_ENDINGS = (*IMAGE_ENDINGS, *UNREADABLE)
_DARKEST_16_BIT = 2**14  # a 16-bit image that stays below this probably uses only 8 to 14 of its bits


class UnknownBitsError(SegdepthError):
    """A 16-bit image seems to use fewer bits. `cause` is the message without its remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause


def read_image(source: ImageSource, bits: int | None = None) -> Tensor:
    """Return an image as uint8 (H, W, 3), RGB and upright. Alpha is dropped.

    Args:
        source: A path, an open binary file, a PIL image, or an array or tensor shaped (H, W, 3), (3, H, W) or (H, W).
            Arrays hold uint8, uint16, or floats from 0 to 1.
        bits: How many bits of a 16-bit image are used, from 8 to 16.
    """
    if bits is not None and (type(bits) is not int or not 8 <= bits <= 16):
        raise SegdepthError(f"{argument('bits', bits)} is not possible. Give a whole number from 8 to 16.")
    if isinstance(source, np.ndarray | Tensor):
        return _from_array(source, bits)
    if isinstance(source, Image.Image):
        with decoding_errors("the PIL image"):
            check_pixels(source.height, source.width, "The PIL image")
            return _to_rgb(_samples(ImageOps.exif_transpose(source)), bits, "The PIL image")
    source = _as_file(source)
    raster = decode(source)
    with decoding_errors(file_name(source)):
        values = _samples(raster.pixels) if isinstance(raster.pixels, Image.Image) else raster.pixels
    return _to_rgb(values / raster.maximum if raster.maximum else values, bits, file_name(source))


def read_photo(source: ImageSource, bits: int | None = None) -> tuple[Tensor, Camera | None]:
    """Return the image as `read_image` does, and the camera from its EXIF tags if they give one."""
    if isinstance(source, np.ndarray | Tensor):
        return read_image(source, bits), None
    photo = source if isinstance(source, Image.Image) else _as_file(source)
    image = read_image(photo, bits)
    return image, exif_camera(photo, image.shape[0], image.shape[1])


def find_images(folder: Path) -> list[Path]:
    """Return the images at any depth below `folder`, in natural order, without hidden and system files.

    Videos and other media that cannot be read are included, so that `read_image` names them and none is skipped.
    """
    names = (name for name in walk(folder) if name.lower().endswith(MEDIA_ENDINGS))
    return [folder / name for name in sorted(names, key=natural_key)]


def _as_file(source: str | os.PathLike[str] | IO[bytes]) -> File:
    if isinstance(source, str | os.PathLike):
        return Path(source)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise SegdepthError(
            f"An image is a path, a file opened with 'rb', a PIL image or an array, not a {type(source).__name__}."
        )
    return source if source.seekable() else io.BytesIO(source.read())


def _samples(picture: Image.Image) -> np.ndarray:
    """Return a PIL image's pixels as an array, keeping 16-bit and float values."""
    # Pillow's conversion to RGB clips the integer and float modes at 255, which turns a 16-bit picture white.
    if picture.mode.startswith("I") or picture.mode in ("F", "RGB"):
        return np.array(picture)
    return np.array(picture.convert("RGB"))


def _from_array(array: np.ndarray | Tensor, bits: int | None) -> Tensor:
    shape, kind = tuple(array.shape), str(array.dtype).removeprefix("torch.")
    channels_last = len(shape) == 3 and (shape[2] == 3 or (shape[2] in (1, 4) and shape[0] != 3))
    channels_first = len(shape) == 3 and not channels_last and shape[0] in (1, 3, 4)
    known_type = kind in ("uint8", "uint16", ">u2") or "float" in kind
    if not known_type or 0 in shape or not (len(shape) == 2 or channels_last or channels_first):
        raise SegdepthError(
            f"The image is {kind} with the shape {shape}. Give uint8 values from 0 to 255 or floats from 0 to 1, "
            "shaped (H, W, 3), (3, H, W) or (H, W)."
        )
    if channels_first:
        array = array.swapaxes(0, 1).swapaxes(1, 2)
    check_pixels(array.shape[0], array.shape[1], "The image")
    if isinstance(array, np.ndarray):
        return _to_rgb(array, bits, "The image")
    if kind == "uint8" and array.shape[2:] == (3,):
        return array.contiguous()  # stays on its device
    array = array.detach().cpu()
    return _to_rgb((array.float() if array.is_floating_point() else array).numpy(), bits, "The image")


def _to_rgb(values: np.ndarray, bits: int | None, name: str) -> Tensor:
    """Convert grey or RGB samples, (H, W) or (H, W, channels) with or without alpha, to uint8 (H, W, 3)."""
    values = np.atleast_3d(values)
    values = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
    if values.dtype != np.uint8:
        values = _to_8_bits(values, bits, name)
    if values.shape[2] == 1:
        values = values.repeat(3, 2)
    # torch takes neither a read-only array nor the negative strides of `bgr[..., ::-1]`.
    usable = values.flags.writeable and values.flags.c_contiguous and min(values.strides) > 0
    return torch.from_numpy(values if usable else values.copy())


def _to_8_bits(values: np.ndarray, bits: int | None, name: str) -> np.ndarray:
    lowest, highest = values.min(), values.max()
    if values.dtype.kind == "f":
        levels = np.rint(values * 255)
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise SegdepthError(
                f"{name} holds values from {lowest:g} to {highest:g}, and floats must run from 0 (black) to 1 (white). "
                "Scale it to that range without normalising it, or use 8 bits."
            )
        return levels.astype(np.uint8)
    used = bits or 16
    if lowest < 0 or highest >= 2**used:
        remedy = "Correct the number of bits" if bits else "Save it with 8 or 16 bits"
        raise SegdepthError(f"{name} holds values from {lowest} to {highest}, which do not fit {used} bits. {remedy}.")
    # Multiples of 257 are 8-bit values stretched to 16 bits, so such an image is really dark.
    if bits is None and highest < _DARKEST_16_BIT and (values % 257).any():
        likely = next(count for count in (8, 10, 12, 14) if highest < 2**count)
        raise UnknownBitsError(
            f"{name} is stored with 16 bits, but its brightest value is {highest}, so it probably uses {likely}.",
            f"Give the camera's bits, as in {argument('bits', likely)}, or 16 if the image is really that dark.",
        )
    return (values >> (used - 8)).astype(np.uint8)
