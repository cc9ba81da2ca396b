"""The tables of a result or a comparison."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Chart, Details, Panel, Series
from segdepth.report.figures import shortened
from segdepth.report.labels import (
    ARROWS,
    COVERAGE_LABELS,
    LABELS,
    TASK_LABELS,
    THRESHOLD_LABELS,
    rule_label,
    score_label,
    score_name,
)
from segdepth.report.lookup import Difference, Results, Times, better, find, find_all, measured, score_column
from segdepth.report.paper import quotation_note, quotes_for
from segdepth.report.table import Column, Heading, Measured, Quoted, Row, Table
from segdepth.viz.canvas import numbered

_HEADLINE = (
    *(f"segmentation/{name}" for name in ("miou", "ece", "auroc")),
    *(f"depth/{name}" for name in ("rmse", "delta1", "auroc", "ause")),
)
_CLASSES_PER_PANEL, _CLASS_PANELS = 14, 3
IMAGE_INTERVALS = "Below each score is its 95 % bootstrap interval."
THRESHOLD_DEFINITIONS = (
    "p(acc|cer) is the share of the certain pixels that are right, p(unc|inacc) the share of the wrong pixels that are "
    "uncertain, and PAvPU the share of all pixels that are right and certain, or wrong and uncertain."
)


def finish_table(table: Table, intervals: str = IMAGE_INTERVALS) -> list[Block]:
    """Return the table without its empty columns, if any score is left, and explain its marks in the caption."""
    table = table.without_empty_columns()
    cells = [cell for line in table.lines() for cell in line.cells] if table.columns else []
    sentences = [table.caption]
    if any(cell.interval for cell in cells):
        sentences.append(intervals)
    if any(cell.best for cell in cells):
        sentences.append("A score in bold is the best, with an interval that overlaps no other.")
    return [replace(table, caption=" ".join(filter(None, sentences)))] if len(table.columns) > 1 else []


def folded(title: str, blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks collapsed under a title, or nothing if there are none."""
    return [Details(title, blocks)] if blocks else []


def headline_table(results: Results, times: Times) -> list[Block]:
    """Return a row for each result, and one for each method of the paper's model with the same tasks."""
    rows: list[Row] = [
        [name, *(measured(result, key) for key in _HEADLINE), times.get(name)] for name, result in results.items()
    ]
    tasks = [task for task in TASKS if find_all(results, task)]
    quotes = quotes_for(list(results.values()), "methods", kind=tasks[0] if len(tasks) == 1 else "joint")
    rows += [Quoted([*quote.row(_HEADLINE), None]) for quote in quotes]
    columns = [Column("result"), *map(score_column, _HEADLINE), Column("time (ms)", digits=1)]
    caption = (
        "ECE is the gap between confidence and accuracy. AUROC is the chance that a wrong pixel is less "
        "certain than a right one. δ1 is the share of depths within a factor of 1.25 of the truth. AUSE is how far the "
        "uncertainty is from removing the largest errors first."
    )
    if times:
        caption += " A time is the mean ± the deviation over the images of one run; another run may differ by more."
    return finish_table(Table(columns, rows, caption + quotation_note(quotes), "headline"))


def all_scores_table(results: Results) -> list[Block]:
    """Return a row for each score and a column for each result."""
    rows: list[Row] = []
    for task in TASKS:
        if keys := [f"{task}/{name}" for name in LABELS if find_all(results, f"{task}/{name}")]:
            rows.append(Heading(TASK_LABELS[task]))
        for key in keys:
            rows.append([score_label(key) + ARROWS[better(key)], *(measured(each, key) for each in results.values())])
    columns = [Column("score"), *(Column(name, digits=4) for name in results)]
    return folded("All scores", finish_table(Table(columns, rows, name="all-scores")))


def differences_tables(differences: Sequence[Difference]) -> list[Block]:
    """Return a table of the scores in which any two results differ, and a collapsed one of the other scores."""
    pairs = list(dict.fromkeys((each.result, each.baseline) for each in differences))
    titles = [Column(f"{result} − {baseline}", digits=4, signed=True) for result, baseline in pairs]
    cells: dict[str, dict[tuple[str, str], Measured]] = {}
    for each in differences:
        cell = Measured(each.value, interval=each.interval, remark=each.verdict)
        cells.setdefault(each.key, {})[each.result, each.baseline] = cell

    def table(keys: Sequence[str], name: str) -> list[Block]:
        rows = [[score_name(key) + ARROWS[better(key)], *map(cells[key].get, pairs)] for key in keys]
        note = "Below each difference is its paired 95 % interval. If that holds 0, the difference is within the noise."
        return finish_table(Table([Column("score"), *titles], rows, name=name), note)

    differing = {each.key for each in differences if each.verdict in ("better", "worse")}
    shown = table([key for key in cells if key in differing], "differences")
    others = table([key for key in cells if key not in differing], "differences-within-noise")
    return shown + folded("The scores in which no difference is shown", others)


def threshold_keys(rule: str) -> list[str]:
    """Return the keys of both tasks' scores at a threshold rule."""
    return [f"{task}/thresholds/{rule}/{name}" for task in TASKS for name in THRESHOLD_LABELS]


def threshold_columns() -> list[Column]:
    """Return the columns for `threshold_keys`. None is ranked: a rule that keeps fewer pixels finds more errors."""
    return [replace(score_column(key), better=None) for key in threshold_keys("mean")]


def threshold_table(results: Results) -> list[Block]:
    """Return the scores of each result at each threshold rule."""
    rules = dict.fromkeys(
        rule for task in TASKS for each in find_all(results, f"{task}/thresholds").values() for rule in each
    )
    quotes = quotes_for(list(results.values()), "thresholds") or quotes_for(list(results.values()), "methods")
    one_row_per_rule = len(results) == 1 and not quotes
    rows: list[Row] = []
    shown = []
    for rule in rules:
        keys = threshold_keys(rule)
        if not one_row_per_rule:
            rows.append(Heading(f"threshold: {rule_label(rule)}"))
        for name, result in results.items():
            rows.append([rule_label(rule) if one_row_per_rule else name, *(measured(result, key) for key in keys)])
        for quote in quotes:
            if not quote.values.keys().isdisjoint(keys):
                rows.append(quote.row(keys))
                shown.append(quote)
    columns = [Column("threshold" if one_row_per_rule else "result"), *threshold_columns()]
    caption = (
        f"A pixel is uncertain if it lies above its image's threshold. {THRESHOLD_DEFINITIONS} A lower threshold "
        "always raises p(unc|inacc), so read it together with the share certain."
    )
    return finish_table(Table(columns, rows, caption + quotation_note(shown), "thresholds"))


class CalibrationOutcome(NamedTuple):
    """What a calibrated model reached, and its target if it has one. `relation` is "≥" or "≤"."""

    label: str
    reached: Measured
    relation: str = ""
    target: float | None = None

    @property
    def verdict(self) -> str:
        if self.target is None or self.reached.value is None:
            return ""
        sign = 1 if self.relation == "≥" else -1
        if sign * self.reached.value >= sign * self.target:
            return "met"
        near = any(sign * end >= sign * self.target for end in self.reached.interval or ())
        return "missed, within the noise" if near else "missed"


def calibration_outcomes(scores: Mapping[str, Any]) -> dict[str, CalibrationOutcome]:
    """Return a calibrated model's outcomes, by keys such as "depth/risk" and "unfamiliar"."""
    outcomes = {}
    for task in TASKS:
        block = find(scores, f"{task}/calibrated") or {}
        for name, (title, relation, target_key) in COVERAGE_LABELS.items():
            if block.get(target_key) or block.get(name) is not None:
                reached = Measured(block[name], interval=find(block, f"intervals/{name}"))
                label = f"{TASK_LABELS[task]}: {title}"
                outcomes[f"{task}/{name}"] = CalibrationOutcome(label, reached, relation, block.get(target_key))
    if alarm := scores.get("unfamiliar"):
        reached = Measured(alarm["share"], interval=alarm["interval"])
        outcomes["unfamiliar"] = CalibrationOutcome("Share of unfamiliar frames", reached, "≤", alarm["false_alarms"])
    return outcomes


def coverage_table(results: Results) -> list[Block]:
    """Return each calibrated model's targets beside what it reached."""
    parts: dict[str, list[Row]] = {name: [] for name in results}
    for name, result in results.items():
        for each in calibration_outcomes(result.scores).values():
            target = "" if each.target is None else f"{each.relation} {each.target:.3g}"
            parts[name].append([each.label, target, each.reached, each.verdict])
    columns = [Column(title) for title in ("score", "target", "reached", "verdict")]
    caption = (
        "A class set or a depth interval covers a pixel if it holds the truth. The targets are meant for images like "
        "the calibration frames."
    )
    return finish_table(Table(columns, _rows_by_result(parts), caption, "promises"))


class ClassOutcome(NamedTuple):
    """What a calibrated model reached for one class: by true class, its `coverage`; by predicted class, the rest."""

    name: str
    coverage: Measured
    risk: CalibrationOutcome
    kept: Measured


def class_outcomes(scores: Mapping[str, Any]) -> list[ClassOutcome]:
    """Return a calibrated model's outcomes for each class that occurs or is predicted."""
    block = find(scores, "segmentation/calibrated") or {}

    def reached(key: str, index: int) -> Measured:
        values, intervals = (find(block, f"per_class/{path}") for path in (key, f"intervals/{key}"))
        return Measured(values[index] if values else None, interval=intervals[index] if intervals else None)

    outcomes = []
    for index, name in enumerate(find(scores, "segmentation/per_class/name") or ()):
        coverage, risk, kept = (reached(key, index) for key in ("coverage", "risk", "kept"))
        if coverage.value is not None or kept.value is not None:
            outcomes.append(
                ClassOutcome(name, coverage, CalibrationOutcome(name, risk, "≤", block["target_risk"]), kept)
            )
    return outcomes


def class_coverage_table(results: Results) -> list[Block]:
    """Return a collapsed table of each calibrated model's coverage, risk and share trusted by class."""
    parts: dict[str, list[Row]] = {
        name: [
            [each.name, each.coverage, replace(each.risk.reached, remark=each.risk.verdict), each.kept]
            for each in class_outcomes(result.scores)
        ]
        for name, result in results.items()
    }
    columns = [Column("class"), Column("coverage", "As the true class")]
    columns += [Column(COVERAGE_LABELS[key][0], "As the predicted class") for key in ("risk", "kept")]
    table = Table(columns, _rows_by_result(parts), name="calibration-by-class")
    return folded("Coverage and risk by class", finish_table(table))


def per_class(results: Results) -> list[Block]:
    """Return a chart of each class's IoU and a collapsed table, with the commonest class first."""
    found = find_all(results, "segmentation/per_class")
    if not found:
        return []
    first = next(iter(found.values()))
    found = {name: _in_order(classes, first["name"]) for name, classes in found.items()}
    scores = [(name, score) for score in ("iou", "ece") for name, classes in found.items() if score in classes]
    if not scores or not (total := sum(first["pixels"])):
        return []
    order = sorted(range(len(first["name"])), key=lambda index: -first["pixels"][index])
    rows = [
        [first["name"][i], 100 * first["pixels"][i] / total, *(found[name][score][i] for name, score in scores)]
        for i in order
    ]
    groups = {"iou": "IoU ↑", "ece": "ECE ↓"}
    columns = [Column("class"), Column("% of pixels", digits=2), *(Column(name, groups[key]) for name, key in scores)]
    table = Table(columns, rows, "A class's ECE is over the pixels that were predicted as that class.", "classes")
    ious = {name: classes["iou"] for name, classes in found.items() if "iou" in classes}
    chart = _iou_chart(ious, first["name"], [index for index in order if first["pixels"][index]])
    return chart + folded("The table by class", [table])


def per_distance(results: Results) -> list[Block]:
    """Return a collapsed table of the depth's errors in each range of true depths."""
    scores = ("rmse", "abs_rel", "delta1")
    parts: dict[str, list[Row]] = {
        name: [
            [distance_label(bands["edges"], i), pixels, *(bands[score][i] for score in scores)]
            for i, pixels in enumerate(bands["pixels"])
            if pixels
        ]
        for name, bands in find_all(results, "depth/bands").items()
    }
    columns = [Column("true depth"), Column("pixels"), *(Column(score_label(score)) for score in scores)]
    return folded("The table by distance", finish_table(Table(columns, _rows_by_result(parts), name="distances")))


def distance_label(edges: list[float | None], band: int) -> str:
    near, far = edges[band : band + 2]
    return f"{near:g} m and more" if far is None else f"{near:g} to {far:g} m"


def _rows_by_result(parts: Mapping[str, list[Row]]) -> list[Row]:
    """Join the rows of each result, under its name if there are several results."""
    rows: list[Row] = []
    for name, part in parts.items():
        if part and len(parts) > 1:
            rows.append(Heading(name))
        rows += part
    return rows


def _in_order(classes: Mapping[str, list[Any]], names: list[str]) -> Mapping[str, list[Any]]:
    """Return a result's scores by class in the order of `names`, if it lists the same names in another order."""
    if classes["name"] == names or sorted(classes["name"]) != sorted(names):
        return classes
    order = [classes["name"].index(name) for name in names]
    return {score: [values[index] for index in order] for score, values in classes.items()}


def _iou_chart(ious: Mapping[str, list[float | None]], names: list[str], order: list[int]) -> list[Block]:
    if not ious:
        return []
    # Bars are placed by their names, so those that would read alike get their class's number.
    short = [shortened(name) for name in names]
    labels = [
        f"class {i} {name}" if short.count(short[i]) > 1 else numbered(name, f"class {i}")
        for i, name in enumerate(names)
    ]
    shown, panels = order[: _CLASSES_PER_PANEL * _CLASS_PANELS], []
    size = math.ceil(len(shown) / math.ceil(len(shown) / _CLASSES_PER_PANEL))
    for start in range(0, len(shown), size):
        part = shown[start : start + size]
        series = [Series(name, [labels[i] for i in part], [values[i] for i in part]) for name, values in ious.items()]
        title = f"Classes {start + 1} to {start + len(part)} by area"
        panels.append(Panel(title, "class", "IoU", series, "bars", y_range=(0, 1)))
    caption = "IoU by class, the commonest first."
    if len(shown) < len(order):
        caption += " The table has the rarer ones."
    return [Chart(panels, caption, "classes")]
