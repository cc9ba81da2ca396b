"""Draws shifts.jpg beside this file: python docs/pictures/draw_shifts.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

from segdepth.data.layouts import open_dataset
from segdepth.data.shifts import make_shift
from segdepth.data.streets import street_example, write_streets
from segdepth.viz.canvas import column, grid, photo, text, with_margin

ROWS = [
    ["clear", "noise:3", "blur:3"],
    ["fog:0.125", "fog:0.5", "fog:1.5"],
    ["rain:1", "rain:2", "rain:3"],
    ["dark:1", "dark:3", "jpeg:5"],
]
HEIGHT, WIDTH = 168, 336


def panel(name, example, split):
    shown = example if name == "clear" else make_shift(name, split, seed=0)(example)
    return column([text(name, WIDTH), photo(shown.image, (HEIGHT, WIDTH))], gap=3)


def main():
    example = street_example(3, (2 * HEIGHT, 2 * WIDTH))
    with TemporaryDirectory() as folder:
        write_streets(Path(folder), train=0, test=32)
        split = open_dataset(Path(folder)).split("test")
        panels = grid([[panel(name, example, split) for name in names] for names in ROWS], across=8, down=8)
    title = text("Simulated shifts on a generated street", panels.width, size=16, bold=True)
    with_margin(column([title, panels])).save(Path(__file__).with_name("shifts.jpg"), quality=86)


if __name__ == "__main__":
    main()
