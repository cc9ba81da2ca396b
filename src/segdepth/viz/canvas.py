"""Text, thumbnails and grids, from which the larger pictures are put together."""

import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from segdepth.core.example import nearest

INK, FAINT = "#1c2026", "#59626d"
GAP = 14
# Pillow's own font lacks accents and Greek; matplotlib always ships DejaVu Sans.
_FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"

Size = tuple[int, int]


@cache
def font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_FONTS / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"), size)


@cache
def _glyphs() -> frozenset[str]:
    return frozenset(map(chr, FT2Font(str(_FONTS / "DejaVuSans.ttf")).get_charmap()))


def blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), "white")


def printable(words: str) -> str:
    """Return `words` on one line, with a space for each control character."""
    return "".join(letter if letter.isprintable() else " " for letter in words)


def drawable(words: str) -> str:
    """Return `words` without the letters that the font lacks, such as Chinese ones, which would be empty boxes."""
    return "".join(letter for letter in printable(words) if letter in _glyphs())


def numbered(name: str, number: str) -> str:
    """Return `name`, after a `number` such as "class 3" if it would lose letters when drawn."""
    return name if drawable(name) == printable(name) else f"{number} {name}"


def text(words: str, limit: int, size: int = 14, bold: bool = False, colour: str = INK) -> Image.Image:
    """Draw one line of text, shortened in the middle if it is wider than `limit` pixels."""
    face = font(size, bold)
    line = whole = drawable(words)
    keep = min(len(whole), limit) // 2
    while keep >= 0 and (len(line) > limit or face.getlength(line) > limit):
        line = whole[:keep] + "…" + whole[len(whole) - keep :]
        keep -= 1 + keep // 16
    picture = blank(round(face.getlength(line)) + 1, sum(face.getmetrics()))
    ImageDraw.Draw(picture).text((0, 0), line, colour, face)
    return picture


def paragraph(words: str, limit: int, size: int = 14, bold: bool = False, colour: str = INK) -> Image.Image:
    """Draw text on as many lines of `limit` pixels as it needs."""
    letters = 0.95 * len(words) * limit / font(size, bold).getlength(drawable(words))
    return column([text(line, limit, size, bold, colour) for line in textwrap.wrap(words, int(letters) + 1)], gap=2)


def grid(rows: Sequence[Sequence[Image.Image]], across: int = GAP, down: int = GAP) -> Image.Image:
    """Join cells at their top left corners, `across` and `down` pixels apart. Rows may differ in length."""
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


def fit(size: Size, box: Size) -> Size:
    """Return the largest (height, width) inside `box` with the proportions of `size`."""
    scale = min(box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def pick(values: Tensor, size: Size) -> Tensor:
    """Resize (H, W, ...) on any device to (*size, ...) on the CPU, by nearest neighbour."""
    rows, columns = (nearest(old, new, values.device) for old, new in zip(values.shape[:2], size, strict=True))
    return values.detach()[rows[:, None], columns].cpu()


def photo(image: Tensor, size: Size) -> Image.Image:
    """Resize a uint8 (H, W, 3) image smoothly."""
    if image.shape[0] > 3 * size[0] or image.shape[1] > 3 * size[1]:
        image = pick(image, (3 * size[0], 3 * size[1]))
    return Image.fromarray(image.cpu().numpy()).resize(size[::-1], Image.Resampling.BICUBIC)
