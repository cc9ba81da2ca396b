"""Image and array files to NumPy arrays, through Pillow, tifffile and NumPy."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from segdepth.core.errors import SegdepthError, first_line
from segdepth.core.limits import MAX_PIXELS, check_pixels
from segdepth.data.listing import require_file

File = Path | IO[bytes]

# Pillow warns of odd metadata, and of sizes within our own limit. `catch_warnings` is not safe in loader threads.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Pillow recognises these, but has no decoder for them or may hand them to an outside program.
_REFUSED_FORMATS = {"EPS", "IPTC", "WMF", "MPEG", "BUFR", "GRIB", "HDF5"}
_HEIC_ENDINGS = (".heic", ".heif", ".hif")
_READABLE_FORMATS = {name for name in Image.registered_extensions().values() if name in Image.OPEN} - _REFUSED_FORMATS
_PILLOW_ENDINGS = sorted(ending for ending, name in Image.registered_extensions().items() if name in _READABLE_FORMATS)
_USUAL_ENDINGS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp", ".avif", *_HEIC_ENDINGS)
IMAGE_ENDINGS = tuple(dict.fromkeys([*_USUAL_ENDINGS, *_PILLOW_ENDINGS, ".mpo"]))
VIDEO_ENDINGS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".3gp")
_RAW_ENDINGS = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw")
# Media that cannot be read, by extension: what it is, and what to do about it.
UNREADABLE = {
    **dict.fromkeys(
        VIDEO_ENDINGS,
        "a video. Give it to `segdepth predict` or `predictor.stream`, "
        "or save its frames as images with `ffmpeg -i VIDEO %06d.png`",
    ),
    **dict.fromkeys(_RAW_ENDINGS, "a camera raw file. Develop it to JPEG, PNG or TIFF"),
    **dict.fromkeys((".eps", ".ps", ".wmf", ".emf"), "a vector drawing. Export it as PNG"),
    ".exr": "an OpenEXR file. Convert it to a float TIFF, as with `oiiotool IN.exr -d float -o OUT.tif`",
    ".hdr": "a Radiance HDR file. Convert it to TIFF",
    ".jxl": "a JPEG XL file. Convert it to PNG, as with `djxl IN.jxl OUT.png`",
    ".dcm": "a DICOM file. Export it as PNG or TIFF",
}

_LOSSLESS_FORMATS = {"PNG", "BMP", "DIB", "GIF", "PPM", "TGA", "PCX", "QOI", "SGI", "SUN"}
_LOSSLESS_TIFF = {"NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD", "PNG"}
_FIRST_IMAGE_FORMATS = {"MPO", "PSD"}  # the further images are a photo's previews and gain maps, or layers


@dataclass(frozen=True)
class Raster:
    """A decoded file, turned upright.

    Attributes:
        pixels: A PIL image, or the samples (H, W) or (H, W, channels) of a file that Pillow would not read exactly.
        format: For messages, such as "PNG" or "lossy WebP".
        lossless: Whether the format is sure to keep the values that were saved.
        maximum: The value of white, where the header gives an unusual one.
    """

    pixels: Image.Image | np.ndarray
    format: str
    lossless: bool
    maximum: int | None = None


def decode(file: File) -> Raster:
    """Decode a file that holds one image. Every error names the file."""
    with _open(file) as (stream, picture):
        if picture is None or picture.format == "TIFF":
            return _decode_tiff(stream, picture, file)
        if picture.format not in _FIRST_IMAGE_FORMATS:
            _require_one_page(getattr(picture, "n_frames", 1), file)
        if picture.format == "PPM":
            return _decode_netpbm(stream, picture, file)
        if picture.format == "PNG" and str(picture.tile[0].args).endswith(";16B") and picture.mode != "I;16":
            return _decode_deep_png(stream, picture)
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.format == "WEBP":
            lossless = _is_lossless_webp(stream)
            return Raster(picture, "WebP" if lossless else "lossy WebP", lossless)
        return Raster(picture, str(picture.format), picture.format in _LOSSLESS_FORMATS)


def image_size(file: File) -> tuple[int, int]:
    """Return the height and width from a file's header, before any EXIF rotation."""
    with _open(file) as (stream, picture):
        if picture is not None:
            return picture.height, picture.width
        page = _first_tiff_page(stream, file)
        return page.imagelength, page.imagewidth


def read_array(path: Path) -> np.ndarray:
    """Read an NPY file, or an NPZ file with one array, as (H, W) or (H, W, 3). Pickles are refused."""
    require_file(path)
    try:
        # Mapping an NPY file reads only its header, and checks its length.
        stored = _read_npz(path) if path.suffix.lower() == ".npz" else np.lib.format.open_memmap(path, mode="r")
    except SegdepthError:
        raise
    except Exception as error:  # the header is Python source, so its parser fails in many ways
        raise SegdepthError(
            f"Cannot read {path} as NPY or NPZ: {first_line(error)}. Write it again with numpy.save."
        ) from error
    values = drop_single_channel(np.asarray(stored))
    if values.dtype.kind not in "biuf" or values.ndim < 2 or values.shape[2:] not in ((), (3,)) or values.size == 0:
        raise SegdepthError(
            f"{path} holds {stored.dtype} with the shape {stored.shape}. Save one frame of numbers, height first."
        )
    check_pixels(values.shape[0], values.shape[1], path)
    return values.copy()


def drop_single_channel(values: np.ndarray) -> np.ndarray:
    """Return (H, W, 1) or (1, H, W) as (H, W), and any other shape as it is."""
    if values.ndim == 3 and values.shape[2] == 1:
        return values[..., 0]
    return values[0] if values.ndim == 3 and values.shape[0] == 1 else values


def file_name(file: File) -> str:
    """Return what messages call a path or an open file."""
    return str(file if isinstance(file, Path) else getattr(file, "name", "The open file"))


@contextmanager
def decoding_errors(name: str) -> Iterator[None]:
    """Turn any failure of a decoder into a `SegdepthError` that names the file."""
    try:
        yield
    except SegdepthError:
        raise
    except Image.DecompressionBombError as error:
        raise SegdepthError(
            f"{name} has too many pixels: the limit is {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles."
        ) from error
    except PermissionError as error:
        raise SegdepthError(f"Cannot read {name}: {error.strerror}.") from error
    except Exception as error:  # decoders raise a dozen unrelated types on damaged bytes
        raise SegdepthError(f"Cannot decode {name}: {first_line(error)}. Copy or save it again.") from error


@contextmanager
def _open(file: File) -> Iterator[tuple[IO[bytes], ImageFile.ImageFile | None]]:
    """Yield the open file, and its header as Pillow reads it. The header is None if Pillow does not know the file."""
    name = file_name(file)
    if isinstance(file, Path):
        require_file(file)
    # By the extension, since a camera raw file is a TIFF whose first page is only a preview.
    if what := UNREADABLE.get(Path(name).suffix.lower()):
        raise SegdepthError(f"{name} is {what}.")
    with decoding_errors(name), file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
        picture = _identify(stream)
        if picture is None and _register_heic():
            picture = _identify(stream)
        if picture is not None:
            if picture.format in _REFUSED_FORMATS:
                raise SegdepthError(f"{name} has the format {picture.format}, which cannot be read. Save it as PNG.")
            check_pixels(picture.height, picture.width, name)
        yield stream, picture


def _identify(stream: IO[bytes]) -> ImageFile.ImageFile | None:
    """Open an image with Pillow, or return None if Pillow does not know its format."""
    with suppress(Image.UnidentifiedImageError):
        return Image.open(stream)
    return None


def _register_heic() -> bool:
    """Teach Pillow HEIC, and return whether the extra for it is installed."""
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _refuse_unknown(name: str) -> NoReturn:
    ending, install = Path(name).suffix.lower(), "pip install 'segdepth[heic]'"
    if ending in _HEIC_ENDINGS and not _register_heic():
        raise SegdepthError(f"{name} is a HEIC photo, which needs the extra `heic`. Install it with: {install}")
    if ending == ".pfm":
        raise SegdepthError(f"{name} is damaged, or is a PFM with three channels. Save it with one, or as TIFF.")
    hint = "" if _register_heic() else f" If it is a renamed HEIC photo, run: {install}"
    raise SegdepthError(f"{name} is damaged, or is in no image format that Pillow reads. Save it as PNG or TIFF.{hint}")


def _require_one_page(pages: int, file: File) -> None:
    if pages > 1:
        raise SegdepthError(f"{file_name(file)} has {pages} pages or frames. Save each as a file of its own.")


def _first_tiff_page(stream: IO[bytes], file: File) -> Any:
    import tifffile

    stream.seek(0)
    try:
        tiff = tifffile.TiffFile(stream, name="image.tif")
    except tifffile.TiffFileError:
        _refuse_unknown(file_name(file))
    page = tiff.pages.first
    check_pixels(page.imagelength, page.imagewidth, file_name(file))
    # Previews, the levels of a pyramid and transparency masks are no pages of their own.
    others = sum(not other.aspage().subfiletype & 0b101 for other in tiff.pages[1:])
    _require_one_page(page.imagedepth + others, file)
    return page


def _decode_tiff(stream: IO[bytes], picture: Image.Image | None, file: File) -> Raster:
    page = _first_tiff_page(stream, file)
    compression = getattr(page.compression, "name", str(page.compression))
    format = f"TIFF with {compression} compression"
    lossless = compression in _LOSSLESS_TIFF or compression.startswith("CCITT")
    grey_or_rgb = page.photometric in (0, 1, 2)
    # Pillow knows palettes, CMYK and YCbCr, but misreads some byte orders and layouts of deeper samples.
    if picture is not None and (page.bitspersample <= 8 or not grey_or_rgb):
        ImageOps.exif_transpose(picture, in_place=True)
        return Raster(picture, format, lossless)
    if not grey_or_rgb or page.samplesperpixel > 4 or page.dtype.kind not in "biuf":
        raise SegdepthError(f"{file_name(file)} is a TIFF that is neither grey nor RGB. Save it as one of those.")
    values = page.asarray(squeeze=False, maxworkers=1)  # (planes, 1, H, W, interleaved channels)
    values = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    maximum = 2**page.bitspersample - 1 if page.bitspersample % 8 else None
    return Raster(_upright(values, page.tags.valueof("Orientation", 1)), format, lossless, maximum)


def _decode_deep_png(stream: IO[bytes], picture: Image.Image) -> Raster:
    """Decode several channels of 16 bits, of which Pillow would keep only the high bytes."""
    import imagecodecs

    orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    stream.seek(0)
    return Raster(_upright(imagecodecs.png_decode(stream.read()), orientation), "PNG", lossless=True)


def _decode_netpbm(stream: IO[bytes], picture: ImageFile.ImageFile, file: File) -> Raster:
    """Decode PGM, PPM or PFM. Pillow stretches values to the range of their type, so the header's maximum is kept."""
    codec, _, offset, arguments = picture.tile[0]
    if picture.mode == "F" and stream.seek(0, 2) != offset + 4 * picture.width * picture.height:
        raise SegdepthError(f"{file_name(file)} is a PFM whose length does not fit its header. Write it again.")
    maximum = arguments[-1] if codec != "raw" and isinstance(arguments, tuple) else None
    if picture.mode == "RGB" and maximum and maximum > 255:
        raise SegdepthError(f"{file_name(file)} is a PPM with more than 8 bits. Save it as PNG or TIFF.")
    picture.load()
    if picture.mode not in ("L", "RGB", "I"):
        return Raster(picture, "Netpbm", lossless=True)
    kind, top = (np.uint16, 65535) if picture.mode == "I" else (np.uint8, 255)
    if maximum is None or maximum == top:
        return Raster(np.asarray(picture, kind), "Netpbm", lossless=True)
    values = np.rint(np.asarray(picture) * (maximum / top)).astype(kind)
    return Raster(values, "Netpbm", lossless=True, maximum=maximum)


def _is_lossless_webp(stream: IO[bytes]) -> bool:
    """Return whether the file has a lossless chunk, which Pillow does not tell."""
    stream.seek(12)
    while (header := stream.read(8)) and header[:4] != b"VP8L":
        size = int.from_bytes(header[4:], "little")
        stream.seek(size + size % 2, 1)
    return bool(header)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to (H, W, channels)."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values


def _read_npz(path: Path) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) != 1:
            names = [member.filename.removesuffix(".npy") for member in members[:8]]
            raise SegdepthError(f"{path} is an NPZ with the arrays {names}. Save one array in each file.")
        if members[0].file_size > 9 * MAX_PIXELS:  # float64 and a header
            raise SegdepthError(f"{path} is beyond the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")
        with archive.open(members[0]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
