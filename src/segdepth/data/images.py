"""Pictures as cameras and editors save them, to upright 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_PIXELS, check_pixels
from segdepth.data.listing import natural_key, require_file, walk

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")


def read_image(source: ImageSource) -> Tensor:
    """uint8 (H, W, 3), RGB and upright, from a file, a PIL image or a uint8 array (H, W, 3). Alpha is dropped."""
    if isinstance(source, np.ndarray | Tensor):
        return _from_array(source)
    if isinstance(source, Image.Image):
        with _decoding("the PIL image"):
            check_pixels(source.height, source.width, "The PIL image")
            return _from_array(_rgb(ImageOps.exif_transpose(source), "The PIL image"))
    if not isinstance(source, str | os.PathLike):
        raise SegdepthError(f"An image is a path, a PIL image or a uint8 array, not a {type(source).__name__}.")
    with open_picture(Path(source)) as picture:
        return decode_picture(picture, source)


def decode_picture(picture: Image.Image, source: object) -> Tensor:
    """As `read_image`, inside the block of `open_picture`."""
    ImageOps.exif_transpose(picture, in_place=True)
    return _from_array(_rgb(picture, source))


def find_images(folder: Path) -> list[Path]:
    """The images at any depth below `folder`, in natural order. Hidden files and system litter are passed over."""
    names = (name for name in walk(folder) if name.lower().endswith(IMAGE_ENDINGS))
    return [folder / name for name in sorted(names, key=natural_key)]


@contextmanager
def open_picture(path: Path) -> Iterator[ImageFile.ImageFile]:
    """The file with its header read and its size checked. Any failure to decode it in the block names the file."""
    require_file(path)
    with _decoding(path), Image.open(path, formats=_FORMATS) as picture:
        check_pixels(picture.height, picture.width, path)
        yield picture


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """Pillow warns of odd metadata, and of sizes that are within our own limit."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


@contextmanager
def _decoding(source: object) -> Iterator[None]:
    try:
        with quiet_pillow():
            yield
    except SegdepthError:
        raise
    except Image.DecompressionBombError as error:
        raise SegdepthError(
            f"{source} has too many pixels: the limit is {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise SegdepthError(
            f"{source} is damaged, or is no PNG, JPEG, TIFF, WebP or BMP image. Save it as one of those."
        ) from error
    except PermissionError as error:
        raise SegdepthError(f"Cannot read {source}: {error.strerror}.") from error
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types on damaged bytes
        raise SegdepthError(f"Cannot decode {source}: {error}. Copy or save it again.") from error


def _rgb(picture: Image.Image, source: object) -> np.ndarray:
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
    # Pillow's own conversion clips these modes at 255, which turns a 16-bit picture white.
    values = np.asarray(picture)
    white = 1 if picture.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise SegdepthError(
            f"{source} holds values from {values.min():g} to {values.max():g}, and white is {white} for its type. "
            "Save it with 8 or 16 bits."
        )
    grey = np.rint(values * 255) if picture.mode == "F" else values >> 8
    return grey.astype(np.uint8)[..., None].repeat(3, 2)


def _from_array(array: np.ndarray | Tensor) -> Tensor:
    shape, kind = tuple(array.shape), str(array.dtype).removeprefix("torch.")
    if kind != "uint8" or len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise SegdepthError(
            f"The image is {kind} with the shape {shape}. Give uint8 RGB values from 0 to 255, shaped (H, W, 3)."
        )
    check_pixels(shape[0], shape[1], "The image")
    if isinstance(array, Tensor):
        return array.contiguous()
    # torch takes neither a read-only array nor the negative strides of `bgr[..., ::-1]`.
    usable = array.flags.writeable and array.flags.c_contiguous and min(array.strides) > 0
    return torch.from_numpy(array if usable else array.copy())
