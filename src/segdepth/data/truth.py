"""Ground truth files: label masks to class indices, and depth maps to metres."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from segdepth.core.domain import Colour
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


LOWEST_VALUE, HIGHEST_VALUE = -(2**15), 2**16 - 1
_UNKNOWN = -2
_SHOWN = 6


@dataclass(frozen=True)
class LabelCode:
    """
    Attributes:
        values: Stored value to class index or `VOID`.
        remedy: What to tell the user about a value that is not among them.
        colours: Stored colour to class index or `VOID`.
        wide: Whether the classes need more than 8 bits.
    """

    values: Mapping[int, int]
    remedy: str
    colours: Mapping[Colour, int] = field(default_factory=dict)
    wide: bool = False

    def read(self, path: Path) -> Tensor:
        """int16 (H, W): class indices from 0, and `VOID`."""
        stored, palette = read_map(path)
        if palette is not None and not self._names_classes_by_value:
            stored = palette[stored]
        elif palette is not None:
            self._require_agreement(stored, palette, path)
        return self.decode(stored, path)

    def decode(self, stored: np.ndarray, source: object) -> Tensor:
        """int16 (H, W) from stored values (H, W) or colours (H, W, 3)."""
        if stored.ndim == 2 and self._names_classes_by_value:
            return torch.from_numpy(self._from_values(stored, source))
        if stored.ndim == 2:
            stored = np.broadcast_to(stored[..., None], (*stored.shape, 3))
        if any(index >= 0 for index in self.colours.values()) or (stored != stored[..., :1]).any():
            return torch.from_numpy(self._from_colours(stored, source))
        return torch.from_numpy(self._from_values(stored[..., 0], source))

    @property
    def _names_classes_by_value(self) -> bool:
        return any(index >= 0 for index in self.values.values())

    def _from_values(self, stored: np.ndarray, source: object) -> np.ndarray:
        if self.wide and stored.dtype.itemsize == 1:
            raise SegdepthError(f"{source} has 8 bits, which cannot hold all the classes. Save labels with 16 bits.")
        # Negative values index the table from its end, and the entry between the two ends is never a class.
        table = np.full(HIGHEST_VALUE - LOWEST_VALUE + 2, _UNKNOWN, np.int16)
        table[list(self.values)] = list(self.values.values())
        labels = table[_table_indices(stored)]
        if (labels == _UNKNOWN).any():
            strangers = np.unique(stored[labels == _UNKNOWN])
            raise self._unknown(source, "value", [str(value) for value in strangers[:_SHOWN]], len(strangers))
        return np.ascontiguousarray(labels, np.int16)

    def _from_colours(self, stored: np.ndarray, source: object) -> np.ndarray:
        if stored.dtype != np.uint8:
            raise SegdepthError(f"{source} holds {stored.dtype}, and colours need uint8. {self.remedy}")
        packed = _pack(stored)
        known = sorted(self.colours)
        # The last entry is above every colour, so that each search ends inside the table.
        keys = np.append(_pack(np.array(known, np.uint8).reshape(-1, 3)), 2**24)
        places = np.searchsorted(keys, packed)
        missed = keys[places] != packed
        if missed.any():
            strangers, counts = np.unique(packed[missed], return_counts=True)
            shown = [f"#{colour:06x}" for colour in strangers[np.argsort(-counts, kind="stable")[:_SHOWN]]]
            raise self._unknown(source, "colour", shown, len(strangers))
        return np.array([self.colours[colour] for colour in known], np.int16)[places]

    def _require_agreement(self, stored: np.ndarray, palette: np.ndarray, path: Path) -> None:
        # PNG optimisers turn colour masks into palette files, with indices in an order of their own.
        used = np.flatnonzero(np.bincount(stored.ravel())).tolist()
        by_colour = [self.colours.get(tuple(palette[index].tolist())) for index in used]
        by_index = [self.values.get(index) for index in used]
        if None not in by_colour and by_colour != by_index:
            raise SegdepthError(
                f"{path} is a palette picture whose indices {used[:_SHOWN]} mean other classes than their colours. "
                "To read colours, list them under [mapping] in dataset.toml; to read indices, correct `colours`."
            )

    def _unknown(self, source: object, kind: str, shown: list[str], count: int) -> SegdepthError:
        listed = f"{kind}{'s' * (count > 1)} {', '.join(shown)}" + f" and {count - _SHOWN} more" * (count > _SHOWN)
        blurred = " So many suggest that it was resized or saved with smoothing." * (count > 20)
        return SegdepthError(f"{source} holds the {listed}, for which there is no class.{blurred} {self.remedy}")


def _table_indices(stored: np.ndarray) -> np.ndarray:
    if stored.dtype.kind in "iu" and stored.dtype.itemsize <= 2:
        return stored
    with np.errstate(invalid="ignore"):
        whole = stored.astype(np.int32)
    return np.where((whole == stored) & (whole >= LOWEST_VALUE) & (whole <= HIGHEST_VALUE), whole, HIGHEST_VALUE + 1)


def _pack(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def read_depth(path: Path, unit: float | None) -> Tensor:
    """float32 (H, W), metres, and 0 where unknown. `unit` is metres per stored unit; floats need none."""
    stored = read_depth_values(path)
    if unit is None and stored.dtype.kind != "f":
        raise SegdepthError(
            f"{path} holds whole numbers up to {stored.max()}, and their unit is unknown. "
            "Set depth_unit in dataset.toml to the metres per stored unit: 0.001 for millimetres."
        )
    return to_metres(stored, unit or 1.0)


def read_depth_values(path: Path) -> np.ndarray:
    """The stored values (H, W) of a file that has more than 8 bits for each."""
    stored, _ = read_map(path)
    if stored.dtype.itemsize == 1:
        raise SegdepthError(
            f"{path} has only 8 bits (values {int(stored.min())} to {int(stored.max())}), so it is probably a picture "
            "of depth, stretched per image, and not metric. Use the original: a 16-bit PNG, TIFF, PFM or NPY."
        )
    if stored.ndim == 2:
        return stored
    if not all(np.array_equal(stored[..., 0], stored[..., channel], equal_nan=True) for channel in (1, 2)):
        raise SegdepthError(f"{path} has three channels that differ. Save depth with one channel.")
    return stored[..., 0]


def to_metres(stored: np.ndarray, unit: float = 1.0) -> Tensor:
    """float32 (H, W): `stored` times `unit`, and 0 where that is not finite and positive."""
    metres = np.empty(stored.shape, np.float32)
    # In float32, 10000 × 0.001 is just above 10 and would leave a range that ends there.
    with np.errstate(over="ignore", invalid="ignore"):
        np.multiply(stored, unit, out=metres, dtype=np.float64, casting="same_kind")
    return torch.from_numpy(metres).nan_to_num_(0, 0, 0).clamp_(min=0)
