"""Text, rows and columns as pictures, from which the larger pictures are put together."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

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
