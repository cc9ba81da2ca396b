"""A chart as a PDF file and as SVG. Both come from one figure, whose panels the page shows one by one."""

import io
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from segdepth.report.chart import Chart, Panel
from segdepth.report.compose import FAINT, INK
from segdepth.report.panels import categories, draw_panel, line_settings, shortened
from segdepth.report.styles import Style, style_of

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
    """`svg` is markup that defines the parts: one for each panel, and a swatch for each label of the legend."""

    pdf: bytes
    svg: str
    panels: list[DrawnPanel]
    legend: dict[str, DrawnPanel]


def draw_chart(chart: Chart, styles: Mapping[str, Style], prefix: str) -> Drawing:
    """Every id in the SVG starts with `prefix`."""
    # The context keeps a user's matplotlibrc out, and puts it back afterwards.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, panels, legend = _figure(chart, styles, prefix)
        pdf, svg = io.BytesIO(), io.BytesIO()
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Drawing(pdf.getvalue(), _definitions(svg.getvalue(), prefix), panels, legend)


def _figure(
    chart: Chart, styles: Mapping[str, Style], prefix: str
) -> tuple[Figure, list[DrawnPanel], dict[str, DrawnPanel]]:
    entries = {
        series.label: line_settings(style_of(series, styles), panel.kind)
        for panel in chart.panels
        for series in panel.series
    }
    across, pitch = min(len(chart.panels), _ACROSS), _TITLE + max(map(_height, chart.panels))
    legend_top = pitch * -(-len(chart.panels) // across) + 4
    figure = Figure(((across * _WIDTH) / 72, (legend_top + _ENTRY * -(-len(entries) // across) + 4) / 72), dpi=72)
    panels, legend = [], {}
    for index, panel in enumerate(chart.panels):
        left, top, height = index % across * _WIDTH, index // across * pitch + _TITLE, _height(panel)
        panels.append(DrawnPanel(f"{prefix}-panel-{index}", f"{left} {top} {_WIDTH} {height}"))
        inset = _LEFT_OF_BARS if panel.kind == "bars" else _LEFT
        corners = [_at(figure, left + inset, top + height - _BELOW), _at(figure, left + _WIDTH - _RIGHT, top + _ABOVE)]
        draw_panel(figure.add_axes(Bbox(corners).bounds, gid=panels[-1].id), panel, styles)
        figure.text(*_at(figure, left + 8, top - 4), shortened(panel.title, 42), weight="bold")
    for index, (label, settings) in enumerate(entries.items()):
        left, top = index % across * _WIDTH + 8, legend_top + index // across * _ENTRY
        legend[label] = DrawnPanel(f"{prefix}-swatch-{index}", f"{left} {top} {_SWATCH} {_ENTRY}")
        x, y = zip(*(_at(figure, left + step, top + _ENTRY / 2) for step in (2, _SWATCH / 2, _SWATCH - 2)), strict=True)
        figure.add_artist(Line2D(x, y, markevery=[1], gid=legend[label].id, **settings))
        figure.text(*_at(figure, left + _SWATCH + 4, top + _ENTRY / 2), shortened(label, 42), va="center")
    return figure, panels, legend


def _height(panel: Panel) -> int:
    if panel.kind != "bars":
        return _HEIGHT
    return _ABOVE + _BELOW + max(len(categories(panel)), 2) * max(11, 3 + 4 * len(panel.series))


def _at(figure: Figure, right: float, down: float) -> tuple[float, float]:
    return right / figure.bbox.width, 1 - down / figure.bbox.height


def _definitions(svg: bytes, prefix: str) -> str:
    """Without namespaces, which HTML does not need, and with no id that another chart of the page has too."""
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
