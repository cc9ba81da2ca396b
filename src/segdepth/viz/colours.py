"""Colours for labels and quantities, with their legends and colour bars."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import LogLocator, MaxNLocator
from PIL import Image, ImageDraw

from segdepth.core.domain import Domain
from segdepth.viz.canvas import FAINT, GAP, INK, blank, column, font, grid, numbered, row, text

# All change evenly in lightness, so they read the same with any colour vision and in grey.
DEPTH_COLOURS, INVERSE_DEPTH_COLOURS = "viridis_r", "viridis"
UNCERTAINTY_COLOURS = "magma"


@dataclass(frozen=True)
class Scale:
    """Colours for the values from `low` to `high`. `clipped` says that some values lie beyond the ends."""

    colours: str
    low: float
    high: float
    unit: str
    logarithmic: bool = False
    clipped: bool = False

    def position(self, values: np.ndarray) -> np.ndarray:
        """Map values to 0 at `low` and 1 at `high`. NaN stays NaN."""
        values = np.clip(values.astype(np.float64), self.low, self.high)
        if self.logarithmic:
            return np.log(values / self.low) / np.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def steps(self, count: int) -> np.ndarray:
        """Return `count` values from `low` to `high`, at equal distances on the scale."""
        spaced = np.geomspace if self.logarithmic else np.linspace
        return spaced(self.low, self.high, count)


def scale_for(maps: Sequence[np.ndarray], colours: str, unit: str) -> Scale:
    """Return one scale over the middle 99 % of the maps' positive values, logarithmic if that range is wide."""
    values = np.concatenate([np.empty(0), *(values[np.isfinite(values) & (values > 0)] for values in maps)])
    if not values.size:
        return Scale(colours, 0.0, 1.0, unit)
    low, high = map(float, np.percentile(values, (0.5, 99.5)))
    if high < 1.02 * low:
        low, high = 0.9 * low, 1.1 * high
    return Scale(colours, low, high, unit, logarithmic=high > 10 * low, clipped=True)


def paint_values(values: np.ndarray, scale: Scale) -> Image.Image:
    """Colour a float (H, W) map in the scale's unit. NaN is hatched."""
    position = scale.position(values)
    unknown, table = np.isnan(position), _colour_table(scale.colours)
    position[unknown] = 0
    return _hatch(table.take((len(table) * position).astype(np.intp), axis=0, mode="clip"), unknown)


@cache
def _colour_table(name: str) -> np.ndarray:
    """Return a colour map's uint8 (N, 3) colours. Matplotlib would build them again for every picture."""
    return colormaps[name](np.arange(colormaps[name].N), bytes=True)[:, :3].copy()


def paint_labels(labels: np.ndarray, domain: Domain) -> Image.Image:
    """Colour an int (H, W) label map. What is not one of the domain's classes is hatched."""
    known = (labels >= 0) & (labels < len(domain.classes))
    palette = np.array([*domain.colours, (0, 0, 0)], dtype=np.uint8)
    return _hatch(palette.take(np.where(known, labels, -1), axis=0), ~known)


def _hatch(colours: np.ndarray, unknown: np.ndarray) -> Image.Image:
    """Draw hatching over the `unknown` pixels, in place, and return the image."""
    rows, columns = np.nonzero(unknown)
    colours[rows, columns] = np.where((rows + columns) % 6 < 2, 200, 246)[:, None]
    return Image.fromarray(colours)


_SWATCH = 16
_BAR = 12
_NAME_WIDTHS = (110, 260)
_MOST_ROWS = 12


def legend(maps: Sequence[np.ndarray], domain: Domain, width: int, rows: int) -> Image.Image:
    """Draw a legend of the classes in the int label maps, largest first, in at most `rows` rows."""
    labels = np.concatenate([np.empty(0, dtype=np.int64), *(labels.ravel() for labels in maps)])
    known = (labels >= 0) & (labels < len(domain.classes))
    areas = np.bincount(labels[known])
    present = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
    return _legend(present.tolist(), domain, width, rows, rest="and smaller ones", with_unknown=not known.all())


@lru_cache(maxsize=4)
def full_legend(domain: Domain, width: int) -> Image.Image:
    """Draw a legend of the domain's classes in their order. The picture is shared, so do not draw on it."""
    return _legend(range(len(domain.classes)), domain, width, _MOST_ROWS, rest="and more", with_unknown=False)


def _legend(
    present: Sequence[int], domain: Domain, width: int, rows: int, rest: str, with_unknown: bool
) -> Image.Image:
    names = {label: numbered(domain.classes[label], f"class {label}") for label in present}
    longest = max((text(names[label], _NAME_WIDTHS[1]).width for label in present[:40]), default=0)
    columns = max(1, (width + GAP) // (max(longest, _NAME_WIDTHS[0]) + _SWATCH + 8 + GAP))
    entry_width = (width + GAP) // columns - GAP
    ending = [unknown_key("no label", entry_width)] if with_unknown else []
    room = rows * columns - len(ending)
    if len(present) > room:
        ending.insert(0, text(rest, entry_width, colour=FAINT))
        present = present[: room - 1]
    entries = [_entry(names[label], label, domain, entry_width) for label in present] + ending
    lines = [entries[start : start + columns] for start in range(0, len(entries), columns)]
    return grid(lines, down=5) if lines else blank(0, 0)


def unknown_key(meaning: str, width: int) -> Image.Image:
    """Draw the legend's entry for hatching."""
    return _entry(meaning, -1, Domain(""), width)


def _entry(name: str, label: int, domain: Domain, width: int) -> Image.Image:
    """Draw one entry of a legend: a class's colour and its name."""
    swatch = paint_labels(np.full((_SWATCH, _SWATCH), label), domain)
    ImageDraw.Draw(swatch).rectangle((0, 0, _SWATCH - 1, _SWATCH - 1), outline=FAINT)
    return row([swatch, text(name, width - _SWATCH - 7)], gap=6)


@lru_cache(maxsize=8)
def colour_bar(scale: Scale, width: int) -> Image.Image:
    """Draw a colour bar, with pointed ends if the scale clips, and its unit. The picture is shared."""
    unit = text(scale.unit, width // 3, size=13, colour=FAINT)
    tip = 8 if scale.clipped else 0
    length = width - unit.width - 6 - 2 * tip
    ramp = paint_values(np.tile(scale.steps(length), (_BAR, 1)), scale)

    bar = blank(length + 2 * tip, _BAR + 1)
    bar.paste(ramp, (tip, 1))
    for base, point, end in ((tip, 0, 0), (tip + length - 1, bar.width - 1, length - 1)):
        ImageDraw.Draw(bar).polygon([(base, 1), (point, _BAR / 2 + 0.5), (base, _BAR)], ramp.getpixel((end, 0)))
    return row([column([bar, _axis(scale, length, tip)], gap=0), unit], gap=6)


def _axis(scale: Scale, length: int, margin: int) -> Image.Image:
    """Draw the ticks and labels of a colour bar, leaving out labels that would overlap."""
    axis, face, taken = blank(length + 2 * margin, 20), font(13), -np.inf
    draw = ImageDraw.Draw(axis)
    ticks = _ticks(scale)
    for tick, x in zip(ticks, margin + np.round(scale.position(ticks) * (length - 1)), strict=True):
        label = f"{tick:.4g}"
        left = np.clip(x - face.getlength(label) / 2, 0, axis.width - face.getlength(label))
        if left > taken + 8:
            draw.line((x, 0, x, 3), INK)
            draw.text((left, 4), label, INK, face)
            taken = left + face.getlength(label)
    return axis


def _ticks(scale: Scale) -> np.ndarray:
    """Return round values within the scale's range."""
    if scale.logarithmic:
        steps = (1.0, 2.0, 5.0) if scale.high < 200 * scale.low else (1.0,)
        ticks = np.asarray(LogLocator(subs=steps, numticks=12).tick_values(scale.low, scale.high))
    else:
        ticks = np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(scale.low, scale.high))
    return ticks[(ticks >= scale.low) & (ticks <= scale.high)]
