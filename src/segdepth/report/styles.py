"""How each series looks: never by colour alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from segdepth.report.chart import Chart, Series

# Okabe and Ito's colours without the yellow, which is too faint on white, and a wine red and an indigo of Tol's.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#332288", "#555555")
_MARKERS = "osD^vPXh"
_DASHES = ((), (5, 2), (7, 2, 1.5, 2), (3, 1.5), (10, 2.5))
_DOTS = (1, 2)


@dataclass(frozen=True)
class Style:
    """`marker` is matplotlib's or "", and `dashes` are in line widths."""

    colour: str
    marker: str
    dashes: tuple[float, ...]
    width: float = 1.5
    hollow: bool = False


def styles_for(charts: Iterable[Chart]) -> dict[str, Style]:
    """By the series' names, in the order in which they first come."""
    names = dict.fromkeys(series.name for chart in charts for panel in chart.panels for series in panel.series)
    return {
        name: Style(_COLOURS[i % len(_COLOURS)], _MARKERS[i % len(_MARKERS)], _DASHES[i % len(_DASHES)])
        for i, name in enumerate(names)
    }


def style_of(series: Series, styles: Mapping[str, Style]) -> Style:
    style = styles[series.name]
    if series.bound:
        return replace(style, marker="", dashes=_DOTS, width=1.1)
    return replace(style, dashes=_DOTS, width=1.1, hollow=True) if series.quoted else style
