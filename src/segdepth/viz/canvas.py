"""Text, thumbnails and grids, from which the larger pictures are put together."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from segdepth.core.example import nearest, valid_depth

INK, FAINT = "#1c2026", "#59626d"
GAP = 14


@cache
def font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    # Pillow's own font lacks accents and Greek; matplotlib always ships this one.
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / name, size)


def blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), "white")


def printable(words: str) -> str:
    """On one line, and without what a file name may hold but no font can show."""
    return "".join(letter if letter.isprintable() else " " for letter in words)


def text(words: str, limit: int, size: int = 14, bold: bool = False, colour: str = INK) -> Image.Image:
    """One line, shortened in the middle if it is wider than `limit` pixels."""
    face = font(size, bold)
    line = whole = printable(words)
    keep = min(len(whole), limit) // 2
    while keep >= 0 and (len(line) > limit or face.getlength(line) > limit):
        line = whole[:keep] + "…" + whole[len(whole) - keep :]
        keep -= 1 + keep // 16
    picture = blank(round(face.getlength(line)) + 1, sum(face.getmetrics()))
    ImageDraw.Draw(picture).text((0, 0), line, colour, face)
    return picture


def grid(rows: Sequence[Sequence[Image.Image]], across: int = GAP, down: int = GAP) -> Image.Image:
    """Cells aligned at their top left, `across` and `down` pixels apart. A row may be shorter than the others."""
    widths = [max(cells[i].width for cells in rows if i < len(cells)) for i in range(max(map(len, rows)))]
    heights = [max(cell.height for cell in cells) for cells in rows]
    picture = blank(sum(widths) + across * (len(widths) - 1), sum(heights) + down * (len(heights) - 1))
    for y, cells in enumerate(rows):
        for x, cell in enumerate(cells):
            picture.paste(cell, (sum(widths[:x]) + across * x, sum(heights[:y]) + down * y))
    return picture


def row(cells: Sequence[Image.Image], gap: int = GAP) -> Image.Image:
    return grid([cells], across=gap)


def column(cells: Sequence[Image.Image], gap: int = GAP) -> Image.Image:
    return grid([[cell] for cell in cells], down=gap)


def with_margin(content: Image.Image) -> Image.Image:
    picture = blank(content.width + 2 * GAP, content.height + 2 * GAP)
    picture.paste(content, (GAP, GAP))
    return picture


Size = tuple[int, int]


def fit(size: Size, box: Size) -> Size:
    """The largest (height, width) inside `box` with the proportions of `size`."""
    scale = min(box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def pick(values: Tensor, size: Size) -> Tensor:
    """(H, W, ...) on any device to (*size, ...) on the host, by nearest neighbour, so that no value is invented."""
    rows, columns = (nearest(old, new, values.device) for old, new in zip(values.shape[:2], size, strict=True))
    return values.detach()[rows[:, None], columns].cpu()


def photo(image: Tensor, size: Size) -> Image.Image:
    """A uint8 (H, W, 3) image, resized smoothly."""
    if image.shape[0] > 3 * size[0] or image.shape[1] > 3 * size[1]:
        image = pick(image, (3 * size[0], 3 * size[1]))
    return Image.fromarray(image.cpu().numpy()).resize(size[::-1], Image.Resampling.BICUBIC)


def true_depth(depth: Tensor, depth_range: tuple[float, float], size: Size) -> np.ndarray:
    """float32 of `size` in metres, from (H, W) truth; NaN where it is not valid."""
    small = pick(depth, size).float()
    return small.where(valid_depth(small, depth_range), torch.nan).numpy()
