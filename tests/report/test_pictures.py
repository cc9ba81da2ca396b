import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import colormaps
from PIL import ImageDraw

from segdepth.core.domain import Domain
from segdepth.core.example import VOID, Example
from segdepth.core.prediction import Prediction
from segdepth.viz.canvas import pick, text
from segdepth.viz.colours import Scale, colour_bar, legend, paint_labels, paint_values, scale_for
from segdepth.viz.contact_sheet import draw_contact_sheet
from segdepth.viz.overview import draw_overview

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
RED, GREEN, BLUE, PHOTO = (250, 0, 0), (0, 250, 0), (0, 0, 250), (11, 77, 33)
DOMAIN = Domain("Room", ("$x$", "<b>&_=1+1", "Tür"), (RED, GREEN, BLUE), (0.1, 10))
NEAREST, FARTHEST = (colormaps["viridis"](end, bytes=True)[:3] for end in (1.0, 0.0))


@pytest.fixture
def written(monkeypatch):
    """Every string that is drawn."""
    colour_bar.cache_clear()
    words, draw = [], ImageDraw.ImageDraw.text

    def spy(self, position, line, *rest):
        words.append(line)
        draw(self, position, line, *rest)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", spy)
    return words


def area(picture, colour):
    return int((np.asarray(picture) == colour).all(2).sum())


def flat(value, size):
    """Takes no memory at any size."""
    return torch.tensor(value).expand(*size, *np.shape(value))


def example(size=(30, 40), label=0, depth=2.0, name="frame"):
    image = torch.tensor(PHOTO, dtype=torch.uint8).expand(*size, 3)
    return Example(name, image, flat(label, size), flat(depth, size))


def prediction(size=(30, 40), depth=2.0, variance=0.25):
    return Prediction(flat(1, size), flat(0.5, size), depth=flat(depth, size), depth_var=flat(variance, size))


@given(*[st.integers(1, 60)] * 4)
def test_picking_takes_the_pixel_under_each_new_centre(height, width, new_height, new_width):
    picked = pick(torch.arange(height * width).reshape(height, width), (new_height, new_width))
    assert ((picked // width + 0.5).T - (torch.arange(new_height) + 0.5) * height / new_height).abs().max() < 0.5001
    assert ((picked % width + 0.5) - (torch.arange(new_width) + 0.5) * width / new_width).abs().max() < 0.5001


def test_labels_get_their_colours_and_the_rest_is_hatched():
    colours = np.asarray(paint_labels(np.array([[2, 0, 1, *[VOID] * 6, *[3] * 6]]), DOMAIN))[0]
    assert colours[:3].tolist() == [list(BLUE), list(RED), list(GREEN)]
    assert set(colours[3:9].ravel()) == set(colours[9:].ravel()) == {200, 246}


@pytest.mark.parametrize("logarithmic", [False, True])
def test_the_colour_above_a_tick_is_that_of_its_number(logarithmic, written):
    scale = Scale("viridis", 0.7, 64, "m", logarithmic, clipped=True)
    bar = np.asarray(colour_bar(scale, 400)).astype(int)
    ticks = np.flatnonzero(bar[15, :-25].sum(1) < 200)
    numbers = np.array([[float(word) for word in written if word != "m"]])
    assert len(ticks) == numbers.size >= 3
    np.testing.assert_allclose(bar[6, ticks], np.asarray(paint_values(numbers, scale))[0], atol=3)


def test_a_scale_ignores_outliers_and_turns_logarithmic_when_wide():
    room = scale_for([np.linspace(1, 5, 1000), np.array([0, 1e6, np.nan, np.inf])], "viridis", "m")
    assert (room.low, room.high) == pytest.approx((1, 5), abs=0.03) and not room.logarithmic
    street = scale_for([np.repeat([1.0, 100.0], 50)], "viridis", "m")
    assert street.position(np.array([0.0, 10.0, 500.0])) == pytest.approx([0, 0.5, 1])


def test_the_legend_of_a_thousand_classes_lists_the_largest_present(written):
    many = Domain("Many", tuple(f"class {index}" for index in range(1000)))
    labels = np.repeat(np.arange(-1, 900), np.arange(1, 902))
    picture = legend([labels], many, width=300, rows=3)
    assert {"class 899", "class 898", "class 897", "class 896", "and smaller ones", "no label"} <= set(written)
    assert [index for index in range(890, 1000) if area(picture, many.colours[index]) > 100] == [896, 897, 898, 899]
    assert picture.width <= 300


@given(st.text("aWi é雨\n\t\0$", max_size=300), st.integers(30, 300))
def test_any_text_is_one_line_within_its_limit(words, limit):
    picture = text(words, limit)
    assert picture.width <= limit + 1 and picture.height == text("x", limit).height


@pytest.mark.parametrize("names", [("道路", "建筑"), ("ถนน", "รถ"), ("car 汽车", "car 卡车"), ("🚗", "🚌")])
def test_names_without_glyphs_are_drawn_as_numbers(names, written):
    domain = Domain("", names, (RED, GREEN))
    examples = [replace(example(label=label, name=name), depth=None) for label, name in enumerate(names)]
    draw_contact_sheet(examples, domain)
    assert {"class 0", "class 1", "example 1", "example 2"} <= {" ".join(words.split()[:2]) for words in written}
    assert "".join(written).isascii()


def test_a_long_name_keeps_both_ends(written):
    text("frankfurt_" + "0" * 5000 + "_294", 200)
    assert written[0].startswith("frankfurt_") and written[0].endswith("_294") and "…" in written[0]


def test_the_overview_shows_each_map_with_its_key(written):
    picture = draw_overview(example().image, prediction(), DOMAIN)
    panel = area(picture, PHOTO)
    assert panel > 100_000
    assert area(picture, GREEN) == pytest.approx(panel, rel=0.01)
    assert area(picture, colormaps["magma"](0.5 / math.log(3), bytes=True)[:3]) == pytest.approx(panel, rel=0.01)
    assert {"<b>&_=1+1", "nats", "m"} <= set(written) and not {"$x$", "Tür"} & set(written)


def test_depth_uncertainty_is_drawn_as_a_deviation_in_metres(written):
    draw_overview(example().image, Prediction(depth=flat(2.0, (30, 40)), depth_var=flat(900.0, (30, 40))), DOMAIN)
    assert "30" in written and "900" not in written


@pytest.mark.parametrize(
    ("absent", "titles"),
    [
        ([], ["Predicted classes", "Class unc", "Predicted depth", "Depth unc"]),
        (["depth", "depth_var"], ["Predicted classes", "Class unc"]),
        (["labels", "entropy"], ["Predicted depth", "Depth unc"]),
    ],
)
def test_the_overview_has_the_panels_of_the_tasks_that_exist(absent, titles, written):
    draw_overview(example().image, replace(prediction(), **dict.fromkeys(absent)), DOMAIN)
    found = [word for word in written if word.startswith(("Predicted ", "Class ", "Depth "))]
    assert sorted(word.partition("ertainty")[0] for word in found) == sorted(titles)


@pytest.mark.parametrize("size", [(1, 1), (900, 400), (1, 50_000), (50_000, 1), (10_000, 10_000)])
def test_the_overview_keeps_the_proportions_and_a_modest_size(size):
    picture = draw_overview(example(size).image, prediction(size), DOMAIN)
    assert picture.width < 1900 and picture.height < 1300
    rows, columns = np.nonzero((np.asarray(picture) == PHOTO).all(2))
    height, width = np.ptp(rows) + 1, np.ptp(columns) + 1
    assert max(height, width) > 400
    assert math.atan2(height, width) == pytest.approx(math.atan2(*size), abs=0.005)


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf, 1e-30, 1e30])
def test_a_broken_prediction_is_still_drawn(value):
    assert area(draw_overview(example().image, prediction(depth=value, variance=value), DOMAIN), GREEN) > 100_000


def test_the_contact_sheet_takes_mixed_sizes_and_missing_truths(written):
    examples = [
        example((30, 40), label=0, depth=1.0, name="a"),
        replace(example((400, 100), depth=5.0, name="b"), labels=None),
        replace(example((1, 1), label=2, name="c"), depth=None),
        example((30, 40), label=VOID, depth=50.0, name="d"),
    ]
    sheet = draw_contact_sheet(examples, DOMAIN)
    landscape, portrait, square = 192 * 256, 192 * 48, 192 * 192
    assert area(sheet, PHOTO) == 2 * landscape + portrait + square
    for colour, expected in ((RED, landscape), (GREEN, 0), (BLUE, square), (NEAREST, landscape), (FARTHEST, portrait)):
        assert area(sheet, colour) == pytest.approx(expected, rel=0.02)
    assert {"Room", *"abcd", "No labels", "No depth", "no label", "missing or out of range"} <= set(written)


def test_the_contact_sheet_leaves_out_a_task_that_the_dataset_lacks(written):
    draw_contact_sheet([replace(example(), depth=None)], replace(DOMAIN, depth_range=None))
    assert set(written) == {"Room", "frame", "$x$"}


def test_an_empty_contact_sheet_says_so(written):
    draw_contact_sheet([], DOMAIN)
    assert "No examples" in written
