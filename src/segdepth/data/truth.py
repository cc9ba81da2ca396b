"""Ground truth files: label masks to class indices, and depth maps to metres."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segdepth.core.domain import Colour
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.data.decoding import decode, read_array

ARRAY_ENDINGS = (".npy", ".npz")
MAP_ENDINGS = (".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".pbm", ".pfm", *ARRAY_ENDINGS)
LOWEST_VALUE, HIGHEST_VALUE = -(2**15), 2**16 - 1
DepthEncoding = Literal["plain", "sunrgbd"]
_UNKNOWN = -2
_SHOWN = 6
_FEWEST_DEPTHS = 32  # distinct values, for their bits to show a pattern
_NEAREST_ROTATED = 400 << 3  # SUN RGB-D's sensors see nothing nearer than 400 mm


@dataclass(frozen=True)
class StoredMap:
    """The content of a label or depth file.

    Attributes:
        values: (H, W) or (H, W, 3), as stored.
        palette: uint8 (256, 3), if the values index one.
        transparent: bool (H, W), if any pixel is fully transparent.
    """

    values: np.ndarray
    palette: np.ndarray | None = None
    transparent: np.ndarray | None = None


def read_map(path: Path) -> StoredMap:
    """Read the exact values of a label or depth file. A format that may change them is refused."""
    if path.suffix.lower() in ARRAY_ENDINGS:
        return StoredMap(read_array(path))
    raster = decode(path)
    if not raster.lossless:
        raise SegdepthError(f"{path} is a {raster.format}, which can change values. Export the original as PNG.")
    pixels, palette, alpha = raster.pixels, None, None
    values = np.atleast_3d(np.asarray(pixels))
    if values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], values[..., -1]
    if isinstance(pixels, Image.Image):
        if pixels.mode in ("CMYK", "YCbCr", "LAB"):
            raise SegdepthError(f"{path} is a {pixels.mode} picture. Save it with one channel, or as RGB.")
        if pixels.mode in ("P", "PA"):
            palette = np.array(((pixels.getpalette() or []) + [0] * 768)[:768], np.uint8).reshape(256, 3)
        if "transparency" in pixels.info:
            alpha = np.asarray(pixels.convert("RGBA"))[..., 3]
    transparent = None if alpha is None or alpha.all() else alpha == 0
    return StoredMap(values[..., 0] if values.shape[2] == 1 else values, palette, transparent)


@dataclass(frozen=True)
class LabelCode:
    """How a dataset's masks store its classes.

    Attributes:
        values: Stored value to class index or `VOID`.
        remedy: What to tell the user about a value that is not among them.
        colours: Stored colour to class index or `VOID`.
        wide: Whether the classes need more than 8 bits.
        transparent: The class index of fully transparent pixels, or `VOID`.
    """

    values: Mapping[int, int]
    remedy: str
    colours: Mapping[Colour, int] = field(default_factory=dict)
    wide: bool = False
    transparent: int = VOID

    def read(self, path: Path) -> Tensor:
        """Read a mask as int16 (H, W): class indices from 0, and `VOID`."""
        stored = read_map(path)
        if stored.transparent is None:
            return self._decode_with_palette(stored.values, stored.palette, path)
        # The colour under a transparent pixel is arbitrary, so only the others are decoded, as one row.
        labels = np.full(stored.transparent.shape, self.transparent, np.int16)
        opaque = ~stored.transparent
        labels[opaque] = self._decode_with_palette(stored.values[opaque][None], stored.palette, path).numpy()[0]
        return torch.from_numpy(labels)

    def _decode_with_palette(self, stored: np.ndarray, palette: np.ndarray | None, path: Path) -> Tensor:
        if palette is not None and not self._names_classes_by_value:
            stored = palette[stored]
        elif palette is not None:
            self._require_agreement(stored, palette, path)
        return self.decode(stored, path)

    def decode(self, stored: np.ndarray, source: object) -> Tensor:
        """Convert stored values (H, W) or colours (H, W, 3) to class indices, int16 (H, W)."""
        if stored.ndim == 2 and self._names_classes_by_value:
            return torch.from_numpy(self._from_values(stored, source))
        if stored.ndim == 2:
            stored = np.broadcast_to(stored[..., None], (*stored.shape, 3))
        if (stored != stored[..., :1]).any() or self._greys_are_colours(stored[..., 0]):
            return torch.from_numpy(self._from_colours(stored, source))
        return torch.from_numpy(self._from_values(stored[..., 0], source))

    def _greys_are_colours(self, greys: np.ndarray) -> bool:
        """Return whether a grey RGB mask holds class colours, and not values that were saved with three channels."""
        if not any(index >= 0 for index in self.colours.values()):
            return False
        levels = np.unique(greys).tolist()
        return not self._names_classes_by_value or all((level, level, level) in self.colours for level in levels)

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
            unknown = np.unique(stored[labels == _UNKNOWN])
            raise self._unknown_error(source, "value", [str(value) for value in unknown[:_SHOWN]], len(unknown))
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
            unknown, counts = np.unique(packed[missed], return_counts=True)
            shown = [f"#{colour:06x}" for colour in unknown[np.argsort(-counts, kind="stable")[:_SHOWN]]]
            raise self._unknown_error(source, "colour", shown, len(unknown))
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

    def _unknown_error(self, source: object, kind: str, shown: list[str], count: int) -> SegdepthError:
        listed = f"{kind}s {', '.join(shown)}" if count > 1 else f"{kind} {shown[0]}"
        if count > _SHOWN:
            listed += f" and {count - _SHOWN} more"
        blurred = " So many suggest that it was resized or saved with smoothing." if count > 20 else ""
        return SegdepthError(f"{source} holds the {listed}, for which there is no class.{blurred} {self.remedy}")


def _table_indices(stored: np.ndarray) -> np.ndarray:
    if stored.dtype.kind in "iu" and stored.dtype.itemsize <= 2:
        return stored
    with np.errstate(invalid="ignore"):
        whole = stored.astype(np.int32)
    return np.where((whole == stored) & (whole >= LOWEST_VALUE) & (whole <= HIGHEST_VALUE), whole, HIGHEST_VALUE + 1)


def _pack(colours: np.ndarray) -> np.ndarray:
    """Pack RGB colours (..., 3) into one int32 each."""
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def read_depth(
    path: Path, unit: float | None, void: Sequence[float] | None = None, encoding: DepthEncoding | None = None
) -> Tensor:
    """Read a depth map as float32 (H, W), metres, with 0 where it is unknown.

    Args:
        unit: Metres per stored unit. Floats need none.
        void: Stored values that mean unknown. See `without_markers` for the default.
        encoding: "sunrgbd" for millimetres whose 16 bits are rotated left by 3.
    """
    stored = without_markers(read_depth_values(path), void)
    if encoding == "sunrgbd":
        if stored.dtype.kind == "f" or stored.min() < 0 or stored.max() > HIGHEST_VALUE:
            raise SegdepthError(f"{path} does not hold 16-bit values. Remove depth_encoding from dataset.toml.")
        stored = stored.astype(np.uint16)
        return to_metres(stored >> 3 | stored << 13, unit or 0.001)
    # An eighth of a millimetre is the right unit for such a file, up to 8.19 m.
    if encoding is None and unit != 0.000125 and looks_like_sunrgbd(stored):
        raise SegdepthError(
            f"{path} seems to hold millimetres with their 16 bits rotated left by 3, as SUN RGB-D stores them. If so, "
            'set depth_encoding = "sunrgbd" in dataset.toml, and if not, depth_encoding = "plain". '
            "Outside a dataset, save the depth as floats in metres."
        )
    if unit is None and stored.dtype.kind != "f":
        raise SegdepthError(
            f"{path} holds whole numbers up to {stored.max()}, and their unit is unknown. "
            "Set depth_unit in dataset.toml to the metres per stored unit: 0.001 for millimetres."
        )
    return to_metres(stored, unit or 1.0)


def looks_like_sunrgbd(stored: np.ndarray) -> bool:
    """Return whether a depth map's bits seem rotated, so that bits 1 and 2 are unused below 16 m but bit 3 varies."""
    if stored.dtype.kind == "f" or np.count_nonzero(stored & 0b110) > 0.05 * np.count_nonzero(stored):
        return False
    values = np.unique(stored)
    if len(values) < _FEWEST_DEPTHS or not _NEAREST_ROTATED <= np.median(values) <= values[-1] <= HIGHEST_VALUE:
        return False
    return bool(np.mean(values & 0b110 == 0) > 0.95 and 0.2 < np.mean(values & 0b1000 == 0) < 0.8)


def without_markers(stored: np.ndarray, void: Sequence[float] | None = None) -> np.ndarray:
    """Return stored depths with the values in `void` set to 0.

    By default that is the top value of the type, which sensors and renderers write where they have no depth, or
    65535 if nothing is higher, as in a 16-bit map that was converted to another type.
    """
    if void is None:
        floats = stored.dtype.kind == "f"
        highest = stored.max(where=np.isfinite(stored), initial=0) if floats else stored.max()
        top = np.finfo(stored.dtype).max if floats else np.iinfo(stored.dtype).max
        void = [highest] if highest == top or float(highest) == HIGHEST_VALUE else []
    with np.errstate(over="ignore"):
        markers = np.array(void, stored.dtype if stored.dtype.kind == "f" else np.float64)
    return np.where(np.isin(stored, markers), 0, stored) if len(markers) else stored


def read_depth_values(path: Path) -> np.ndarray:
    """Read the stored values (H, W) of a depth file. One with only 8 bits is refused."""
    stored = read_map(path).values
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
    """Return `stored` times `unit` as float32 (H, W), with 0 where that is not finite and positive."""
    metres = np.empty(stored.shape, np.float32)
    # In float32, 10000 × 0.001 is just above 10 and would leave a range that ends there.
    with np.errstate(over="ignore", invalid="ignore"):
        np.multiply(stored, unit, out=metres, dtype=np.float64, casting="same_kind")
    return torch.from_numpy(metres).nan_to_num_(0, 0, 0).clamp_(min=0)
