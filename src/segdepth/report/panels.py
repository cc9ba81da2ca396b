"""One panel on matplotlib's axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from segdepth.report.chart import Intervals, Panel, Series
from segdepth.report.compose import INK, printable
from segdepth.report.styles import Style, style_of

_MOST_MARKERS = 20  # a longer line gets only a few
_LONGEST_CATEGORY = 18


def draw_panel(axes: Axes, panel: Panel, styles: Mapping[str, Style]) -> None:
    for index, series in enumerate(panel.series):
        if panel.kind == "bars":
            _bars(axes, series, style_of(series, styles), categories(panel), index, len(panel.series))
        elif panel.kind == "points":
            _points(axes, series, style_of(series, styles))
        else:
            _line(axes, series, style_of(series, styles), index)
    (_bar_axes if panel.kind == "bars" else _number_axes)(axes, panel)
    if panel.y_range:
        (axes.set_xlim if panel.kind == "bars" else axes.set_ylim)(panel.y_range)


def categories(panel: Panel) -> list[str]:
    return list(dict.fromkeys(str(name) for series in panel.series for name in series.x))


def line_settings(style: Style, kind: str) -> dict[str, Any]:
    """For a Line2D that stands for a series in a panel of that kind."""
    return {
        "color": style.colour,
        "linewidth": style.width,
        "linestyle": "none" if kind != "lines" else (0, style.dashes) if style.dashes else "-",
        "marker": style.marker,
        "markersize": 6 if kind == "points" else 4,
        "markerfacecolor": "white" if style.hollow else style.colour,
    }


def shortened(words: str, limit: int) -> str:
    words = printable(words)
    return words if len(words) <= limit else words[: limit // 2] + "…" + words[-((limit - 1) // 2) :]


def _numbers(values: Sequence[Any]) -> np.ndarray:
    return np.array(values, dtype=float)


def _ends(intervals: Intervals) -> np.ndarray:
    return _numbers([ends or (None, None) for ends in intervals]).reshape(-1, 2).T


def _line(axes: Axes, series: Series, style: Style, index: int) -> None:
    x, y = _numbers(series.x), _numbers(series.y)
    # Curves often lie on each other, so their markers take turns.
    step = 1 if len(x) <= _MOST_MARKERS else len(x) // 5
    axes.plot(x, y, markevery=((1 + 2 * index) * step // 11 % step, step), **line_settings(style, "lines"))
    if series.intervals is not None:
        axes.fill_between(x, *_ends(series.intervals), color=style.colour, alpha=0.14, linewidth=0)


def _points(axes: Axes, series: Series, style: Style) -> None:
    x, y = _numbers(series.x), _numbers(series.y)
    if series.intervals is not None:
        axes.vlines(x, *_ends(series.intervals), color=style.colour, linewidth=1)
    if series.x_intervals is not None:
        axes.hlines(y, *_ends(series.x_intervals), color=style.colour, linewidth=1)
    axes.plot(x, y, **line_settings(style, "points"))
    axes.margins(0.14)


def _bars(axes: Axes, series: Series, style: Style, names: list[str], index: int, count: int) -> None:
    thickness = 0.76 / count
    tops = _numbers([names.index(str(name)) for name in series.x]) - 0.38 + index * thickness
    boxes = [
        [(0, top), (length, top), (length, top + thickness), (0, top + thickness)]
        for top, length in zip(tops, np.nan_to_num(_numbers(series.y)), strict=True)
    ]
    face = "white" if style.hollow else style.colour
    bars = PolyCollection(boxes, facecolors=face, edgecolors=style.colour, linewidths=0.8 * style.hollow)
    bars.sticky_edges.x.append(0)
    axes.add_collection(bars)
    if count > 1:
        axes.plot(_numbers(series.y), tops + thickness / 2, **line_settings(style, "bars"))
    if series.intervals is not None:
        axes.hlines(tops + thickness / 2, *_ends(series.intervals), color=INK, linewidth=1)


def _bar_axes(axes: Axes, panel: Panel) -> None:
    names = categories(panel)
    axes.autoscale_view()
    axes.set(xlabel=printable(panel.y_label), ylim=(len(names) - 0.4, -0.6), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    # Plain text costs a fraction of what a tick does.
    for row, name in enumerate(names):
        label = shortened(name, _LONGEST_CATEGORY)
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
    if panel.diagonal:
        axes.plot([0, 1], [0, 1], color="#8a939e", linewidth=0.8, zorder=1)
        axes.set(xlim=(0, 1), ylim=(0, 1))
