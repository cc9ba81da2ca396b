"""Drawing a chart as a PDF file and as SVG."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle
from typing import Any
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from segdepth.report.blocks import Chart, Intervals, Panel, Series
from segdepth.viz.canvas import FAINT, INK, drawable, numbered, printable

# Okabe and Ito's colours without the yellow, which is too faint on white, and a wine red and an indigo of Tol's.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#332288", "#555555")
_MARKERS = "osD^vPXh"
_DASHES = ((), (5, 2), (7, 2, 1.5, 2), (3, 1.5), (10, 2.5))
_DOTS = (1, 2)


@dataclass(frozen=True)
class Style:
    """How a series looks. `marker` is matplotlib's or "", and `dashes` are in line widths."""

    label: str
    colour: str
    marker: str
    dashes: tuple[float, ...]
    width: float = 1.5
    hollow: bool = False


def styles_for(charts: Iterable[Chart]) -> dict[str, Style]:
    """Return a style for each name of a series, in the order in which they first appear."""
    names = dict.fromkeys(series.name for chart in charts for panel in chart.panels for series in panel.series)
    return {
        name: Style(numbered(name, f"result {number}"), colour, marker, dashes)
        for number, name, colour, marker, dashes in zip(count(1), names, *map(cycle, (_COLOURS, _MARKERS, _DASHES)))
    }


def _style_of(series: Series, styles: Mapping[str, Style]) -> Style:
    style = styles[series.name]
    if series.bound:
        return replace(style, label=f"{style.label}, {series.bound}", marker="", dashes=_DOTS, width=1.1)
    if series.quoted:
        return replace(style, label=f"{style.label} (paper)", dashes=_DOTS, width=1.1, hollow=True)
    return style


_MOST_MARKERS = 20  # a longer line gets only a few
_LONGEST_CATEGORY = 18


def _draw_panel(axes: Axes, panel: Panel, styles: Mapping[str, Style]) -> None:
    for index, series in enumerate(panel.series):
        if panel.kind == "bars":
            _bars(axes, series, _style_of(series, styles), _categories(panel), index, len(panel.series))
        elif panel.kind == "points":
            _points(axes, series, _style_of(series, styles))
        else:
            _line(axes, series, _style_of(series, styles), index)
    if panel.kind == "bars":
        _bar_axes(axes, panel)
    else:
        _number_axes(axes, panel)


def _categories(panel: Panel) -> list[str]:
    return list(dict.fromkeys(str(name) for series in panel.series for name in series.x))


def _line_settings(style: Style, kind: str) -> dict[str, Any]:
    """Return the arguments of a Line2D for a series in a panel of that kind."""
    return {
        "color": style.colour,
        "linewidth": style.width,
        "linestyle": "none" if kind != "lines" else (0, style.dashes) if style.dashes else "-",
        "marker": style.marker,
        "markersize": 6 if kind == "points" else 4,
        "markerfacecolor": "white" if style.hollow else style.colour,
    }


def shortened(words: str, limit: int = _LONGEST_CATEGORY) -> str:
    """Return `words` on one line of at most `limit` characters, with the middle left out if need be."""
    words = printable(words)
    return words if len(words) <= limit else words[: limit // 2] + "…" + words[-((limit - 1) // 2) :]


def _numbers(values: Sequence[Any]) -> np.ndarray:
    return np.array(values, dtype=float)


def _ends(intervals: Intervals) -> np.ndarray:
    return _numbers([ends or (None, None) for ends in intervals]).reshape(-1, 2).T


def _line(axes: Axes, series: Series, style: Style, index: int) -> None:
    """Draw a series as a line, with a band for its intervals."""
    x, y = _numbers(series.x), _numbers(series.y)
    # Curves often lie on each other, so their markers take turns.
    step = 1 if len(x) <= _MOST_MARKERS else len(x) // 5
    axes.plot(x, y, markevery=((1 + 2 * index) * step // 11 % step, step), **_line_settings(style, "lines"))
    if series.intervals is not None:
        axes.fill_between(x, *_ends(series.intervals), color=style.colour, alpha=0.14, linewidth=0)


def _points(axes: Axes, series: Series, style: Style) -> None:
    """Draw a series as points with error bars."""
    x, y = _numbers(series.x), _numbers(series.y)
    if series.intervals is not None:
        axes.vlines(x, *_ends(series.intervals), color=style.colour, linewidth=1)
    if series.x_intervals is not None:
        axes.hlines(y, *_ends(series.x_intervals), color=style.colour, linewidth=1)
    axes.plot(x, y, **_line_settings(style, "points"))
    axes.margins(0.14)


def _bars(axes: Axes, series: Series, style: Style, names: list[str], index: int, total: int) -> None:
    """Draw a series as horizontal bars, the `index`-th of `total` in each category."""
    thickness = 0.76 / total
    tops = _numbers([names.index(str(name)) for name in series.x]) - 0.38 + index * thickness
    boxes = [
        [(0, top), (length, top), (length, top + thickness), (0, top + thickness)]
        for top, length in zip(tops, np.nan_to_num(_numbers(series.y)), strict=True)
    ]
    face = "white" if style.hollow else style.colour
    bars = PolyCollection(boxes, facecolors=face, edgecolors=style.colour, linewidths=0.8 if style.hollow else 0)
    bars.sticky_edges.x.append(0)
    axes.add_collection(bars)
    if total > 1:
        axes.plot(_numbers(series.y), tops + thickness / 2, **_line_settings(style, "bars"))
    if series.intervals is not None:
        axes.hlines(tops + thickness / 2, *_ends(series.intervals), color=INK, linewidth=1)


def _bar_axes(axes: Axes, panel: Panel) -> None:
    names = _categories(panel)
    axes.autoscale_view()
    axes.set(xlabel=printable(panel.y_label), xlim=panel.y_range, ylim=(len(names) - 0.4, -0.6), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    # Plain text costs a fraction of what a tick does.
    for row, name in enumerate(names):
        label = shortened(name)
        axes.text(-0.025, row, label, transform=axes.get_yaxis_transform(), ha="right", va="center", fontsize=8)


def _number_axes(axes: Axes, panel: Panel) -> None:
    axes.set(xlabel=printable(panel.x_label), ylabel=printable(panel.y_label))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    x = np.concatenate([np.empty(0), *(_numbers(series.x) for series in panel.series)])
    span = np.nanmax(x) / x[x > 0].min() if (x > 0).any() else 1
    if panel.log_x and span > 4:  # a shorter axis might have no tick, and looks the same when it is linear
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if span > 100 else (1, 2, 5)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=bool((x == x.round()).all())))
    if panel.y_range:
        axes.set_ylim(panel.y_range)
    if panel.diagonal:
        axes.plot([0, 1], [0, 1], color="#8a939e", linewidth=0.8, zorder=1)
        axes.set(xlim=(0, 1), ylim=(0, 1))


# Lengths are in points. The layout is fixed, since matplotlib's own takes longer than all the drawing.
_WIDTH, _HEIGHT, _ACROSS = 250, 190, 3
_LEFT, _LEFT_OF_BARS, _RIGHT, _BELOW, _ABOVE = 50, 90, 10, 34, 6
_TITLE, _ENTRY, _SWATCH = 22, 14, 30
_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": FAINT,
    "axes.facecolor": "none",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.titley": 1.0,
    "grid.color": "#e6e9ed",
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in {"color": FAINT, "labelsize": 8.5}.items()},
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.pad": 1,
    "ytick.major.pad": 0,
    "svg.fonttype": "none",
    "svg.hashsalt": "segdepth",
    "pdf.fonttype": 42,  # slower than the default, Type 3, which many publishers refuse
}


@dataclass(frozen=True)
class DrawnPanel:
    """An element of the SVG by its id, and the view box around it."""

    id: str
    box: str


@dataclass(frozen=True)
class Drawing:
    """A drawn chart. `svg` defines an element for each panel, and a swatch for each label of the legend."""

    pdf: bytes
    svg: str
    panels: list[DrawnPanel]
    legend: dict[str, DrawnPanel]


def draw_chart(chart: Chart, styles: Mapping[str, Style]) -> Drawing:
    """Draw a chart for the page and as a PDF file."""
    prefix = f"figure-{chart.name}"
    # The context keeps a user's matplotlibrc out, and puts it back afterwards.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, panels, legend = _figure(chart, styles, prefix)
        pdf, svg = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        for text in figure.findobj(Text):  # a browser has fonts for every script, but the PDF has only ours
            text.set_text(drawable(text.get_text()))
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawing(pdf.getvalue(), _definitions(svg.getvalue(), prefix), panels, legend)


def _figure(
    chart: Chart, styles: Mapping[str, Style], prefix: str
) -> tuple[Figure, list[DrawnPanel], dict[str, DrawnPanel]]:
    """Lay out and draw a chart's panels and legend."""
    used = [(_style_of(series, styles), panel.kind) for panel in chart.panels for series in panel.series]
    entries = {style.label: _line_settings(style, kind) for style, kind in used}
    across, pitch = min(len(chart.panels), _ACROSS), _TITLE + max(map(_height, chart.panels))
    legend_top = pitch * math.ceil(len(chart.panels) / across) + 4
    bottom = legend_top + _ENTRY * math.ceil(len(entries) / across) + 4
    figure = Figure((across * _WIDTH / 72, bottom / 72), dpi=72)
    panels, legend = [], {}
    for index, panel in enumerate(chart.panels):
        left, top, height = index % across * _WIDTH, index // across * pitch + _TITLE, _height(panel)
        panels.append(DrawnPanel(f"{prefix}-panel-{index}", f"{left} {top} {_WIDTH} {height}"))
        inset = _LEFT_OF_BARS if panel.kind == "bars" else _LEFT
        corners = [_at(figure, left + inset, top + height - _BELOW), _at(figure, left + _WIDTH - _RIGHT, top + _ABOVE)]
        _draw_panel(figure.add_axes(Bbox(corners).bounds, gid=panels[-1].id), panel, styles)
        figure.text(*_at(figure, left + 8, top - 4), shortened(panel.title, 42), weight="bold")
    for index, (label, settings) in enumerate(entries.items()):
        left, top = index % across * _WIDTH + 8, legend_top + index // across * _ENTRY
        legend[label] = DrawnPanel(f"{prefix}-swatch-{index}", f"{left} {top} {_SWATCH} {_ENTRY}")
        x, y = zip(*(_at(figure, left + step, top + _ENTRY / 2) for step in (2, _SWATCH / 2, _SWATCH - 2)), strict=True)
        figure.add_artist(Line2D(x, y, markevery=[1], gid=legend[label].id, **settings))
        figure.text(*_at(figure, left + _SWATCH + 4, top + _ENTRY / 2), shortened(label, 42), va="center")
    return figure, panels, legend


def _height(panel: Panel) -> int:
    """Return a panel's height in points."""
    if panel.kind != "bars":
        return _HEIGHT
    return _ABOVE + _BELOW + max(len(_categories(panel)), 2) * max(11, 3 + 4 * len(panel.series))


def _at(figure: Figure, right: float, down: float) -> tuple[float, float]:
    """Convert points from the top left corner to matplotlib's figure coordinates."""
    return right / figure.bbox.width, 1 - down / figure.bbox.height


def _definitions(svg: bytes, prefix: str) -> str:
    """Return the SVG's elements without namespaces, and with `prefix` on each id to keep it unique in the page."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        attributes = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if element.tag == "g" and not attributes.get("id", "").startswith(prefix):
            attributes.pop("id", None)
        for name in {"id", "href", "clip-path"} & set(attributes) - ({"id"} if element.tag == "g" else set()):
            attributes[name] = re.sub(r"^(url\(#|#|)", rf"\g<1>{prefix}-", attributes[name])
        if element.tag == "text":
            attributes["style"] = re.sub(r"'DejaVu Sans'[^;]*", "system-ui, sans-serif", attributes.get("style", ""))
        element.attrib, element.tail = attributes, None
        element.text = element.text if element.tag == "text" else None
    wanted = [child for child in root if child.tag != "metadata" and child.find("style") is None]
    return "".join(ElementTree.tostring(child, encoding="unicode") for child in wanted)
