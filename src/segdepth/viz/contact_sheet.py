"""Examples of a dataset side by side, to check by eye that they were read as meant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.example import Example, valid_depth
from segdepth.viz.canvas import FAINT, GAP, blank, column, fit, grid, numbered, photo, pick, row, text, with_margin
from segdepth.viz.colours import (
    DEPTH_COLOURS,
    Scale,
    colour_bar,
    legend,
    paint_labels,
    paint_values,
    scale_for,
    unknown_key,
)

_CELL = (192, 256)
_CELLS_ACROSS = 6
_KEY_WIDTH = 520


@dataclass(frozen=True)
class _Thumbnail:
    title: str
    image: Image.Image
    labels: np.ndarray | None
    depth: np.ndarray | None


def draw_contact_sheet(examples: Sequence[Example], domain: Domain) -> Image.Image:
    """Draw the image, labels and depth of each example, with one legend and one scale of depths for all."""
    thumbnails = [_shrink(example, number, domain) for number, example in enumerate(examples, 1)]
    labels = [thumbnail.labels for thumbnail in thumbnails if thumbnail.labels is not None]
    depths = [thumbnail.depth for thumbnail in thumbnails if thumbnail.depth is not None]
    scale = scale_for(depths, DEPTH_COLOURS, "m")

    strips = [_strip(thumbnail, domain, scale) for thumbnail in thumbnails] or [_absent("No examples")]
    across = _CELLS_ACROSS // (1 + bool(domain.classes) + bool(domain.depth_range)) if len(strips) > 3 else 1
    sheet = grid([strips[start : start + across] for start in range(0, len(strips), across)], across=2 * GAP)

    width = max(sheet.width, _KEY_WIDTH)
    parts = [text(domain.name, width, size=18, bold=True), sheet]
    if labels:
        parts.append(legend(labels, domain, width, rows=6))
    if depths:
        parts.append(_depth_key(depths, scale))
    return with_margin(column(parts))


def _shrink(example: Example, number: int, domain: Domain) -> _Thumbnail:
    """Resize an example's image, labels and depth to one cell of the sheet."""
    size = fit((example.image.shape[0], example.image.shape[1]), _CELL)
    labels = None if example.labels is None else pick(example.labels, size).numpy()
    depth = None
    if example.depth is not None:
        metres = pick(example.depth, size).float()
        depth = np.where(valid_depth(metres, domain.depth_range or ANY_DEPTH), metres, np.nan)
    return _Thumbnail(numbered(example.id, f"example {number}"), photo(example.image, size), labels, depth)


def _strip(thumbnail: _Thumbnail, domain: Domain, scale: Scale) -> Image.Image:
    """Draw one example's image, labels and depth side by side, under its title."""
    cells = [thumbnail.image]
    if domain.classes:
        cells.append(_absent("No labels") if thumbnail.labels is None else paint_labels(thumbnail.labels, domain))
    if domain.depth_range:
        cells.append(_absent("No depth") if thumbnail.depth is None else paint_values(thumbnail.depth, scale))
    strip = grid([cells, [blank(thumbnail.image.width, 0)] * len(cells)], across=4, down=0)
    return column([text(thumbnail.title, max(strip.width, _CELL[1]), size=13), strip], gap=3)


def _absent(words: str) -> Image.Image:
    return with_margin(text(words, _CELL[1], colour=FAINT))


def _depth_key(depths: list[np.ndarray], scale: Scale) -> Image.Image:
    keys = [text("Depth", _KEY_WIDTH), colour_bar(scale, _KEY_WIDTH * 2 // 3)]
    if any(np.isnan(depth).any() for depth in depths):
        keys.append(unknown_key("missing or out of range", _KEY_WIDTH))
    return row(keys)
