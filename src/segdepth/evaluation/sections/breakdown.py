"""Results by class and by distance."""

from typing import Any

from segdepth.evaluation.sections.lookup import Results, having, label
from segdepth.report.blocks import Block, Details
from segdepth.report.chart import Chart, Panel, Series
from segdepth.report.table import Column, Heading, Row, Table

_PER_PANEL, _PANELS = 14, 3


def per_class(results: Results) -> list[Block]:
    """The results must share their classes."""
    found = having(results, "segmentation/per_class")
    scores = [(name, score) for score in ("iou", "ece") for name, each in found.items() if score in each]
    first: dict[str, Any] = next(iter(found.values()), {})
    if not scores or not (total := sum(first["pixels"])):
        return []
    order = sorted(range(len(first["name"])), key=lambda index: -first["pixels"][index])
    rows = [
        [first["name"][i], 100 * first["pixels"][i] / total, *(found[name][score][i] for name, score in scores)]
        for i in order
    ]
    groups = {"iou": "IoU ↑", "ece": "ECE ↓"}
    columns = [Column("class"), Column("% of pixels", digits=2), *(Column(name, groups[key]) for name, key in scores)]
    caption = "A class's ECE is over the pixels that were predicted as that class."
    table = Details("The table by class", [Table(columns, rows, caption, "classes")])
    return [*_iou_chart(found, [index for index in order if first["pixels"][index]]), table]


def per_distance(results: Results) -> list[Block]:
    found, scores = having(results, "depth/bands"), ("rmse", "abs_rel", "delta1")
    rows: list[Row] = []
    for name, bands in found.items():
        lines = [
            [distances(bands["edges"], i), pixels, *(bands[score][i] for score in scores)]
            for i, pixels in enumerate(bands["pixels"])
            if pixels
        ]
        rows += [Heading(name), *lines] if lines and len(found) > 1 else lines
    columns = [Column("true depth"), Column("pixels"), *(Column(label(score)) for score in scores)]
    return [Details("The table by distance", [Table(columns, rows, name="distances")])] if rows else []


def distances(edges: list[float | None], band: int) -> str:
    near, far = edges[band : band + 2]
    return f"{near:g} m and more" if far is None else f"{near:g} to {far:g} m"


def _iou_chart(found: dict[str, Any], order: list[int]) -> list[Block]:
    shown, panels = order[: _PER_PANEL * _PANELS], []
    with_iou = {name: each for name, each in found.items() if "iou" in each}
    # Classes may share a name, and bars are placed by theirs.
    names = next(iter(found.values()))["name"]
    names = [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names)]
    size = -(-len(shown) // -(-len(shown) // _PER_PANEL))
    for start in range(0, len(shown) if with_iou else 0, size):
        part = shown[start : start + size]
        series = [Series(name, [names[i] for i in part], [it["iou"][i] for i in part]) for name, it in with_iou.items()]
        title = f"Classes {start + 1} to {start + len(part)} by area"
        panels.append(Panel(title, "class", "IoU", series, "bars", y_range=(0, 1)))
    caption = "IoU by class, the commonest first." + " The table has the rarer ones." * (len(shown) < len(order))
    return [Chart(panels, caption, "classes")] if panels else []
