"""The tables of scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from segdepth.evaluation.sections.lookup import (
    Results,
    Times,
    better,
    column,
    difference_column,
    having,
    label,
    measured,
)
from segdepth.evaluation.sections.quoting import quotation_note, quoted_row, quotes_beside
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Details
from segdepth.report.labels import ARROWS, LABELS, TASK_LABELS, THRESHOLD_LABELS, rule_label
from segdepth.report.paper import MODELS
from segdepth.report.table import Column, Heading, Measured, Quoted, Row, Table, Value

_HEADLINE = (
    *(f"segmentation/{name}" for name in ("miou", "ece", "auroc")),
    *(f"depth/{name}" for name in ("rmse", "delta1", "auroc", "ause")),
)
_INTERVALS = "The small figures are 95 % intervals over images."
TRIPLE_MEANS = (
    "p(acc|cer) is the share of the certain pixels that are right, p(unc|inacc) the share of the wrong pixels that are "
    "uncertain, and PAvPU the share of all pixels that are right and certain, or wrong and uncertain."
)


def headline_table(results: Results, times: Times) -> list[Block]:
    """A row for each result, and one for each method of the paper's model with the same tasks."""
    rows: list[Row] = [
        [name, *(measured(result, key) for key in _HEADLINE), times.get(name)] for name, result in results.items()
    ]
    tasks = [task for task in TASKS if having(results, task)]
    model = MODELS[tasks[0] if len(tasks) == 1 else "joint"]
    quotes = [quote for quote in quotes_beside(results, "methods") if quote.model == model]
    rows += [Quoted([*quoted_row(quote.method, quote, _HEADLINE), None]) for quote in quotes]
    columns = [Column("result"), *map(column, _HEADLINE), Column("time (ms)", better="lower", digits=1)]
    caption = (
        "ECE is the gap between confidence and accuracy. AUROC is the chance that a wrong pixel is less "
        "certain than a right one. δ1 is the share of depths within a factor of 1.25 of the truth. AUSE is how far the "
        "uncertainty is from removing the largest errors first."
    )
    return filled(Table(columns, rows, caption + quotation_note(results, quotes), "headline"))


def threshold_table(results: Results) -> list[Block]:
    """No cell is marked as best: a threshold that keeps fewer pixels always finds more of the errors."""
    rules = dict.fromkeys(
        rule for task in TASKS for each in having(results, f"{task}/thresholds").values() for rule in each
    )
    quotes = quotes_beside(results, "thresholds") or quotes_beside(results, "methods")
    rows: list[Row] = []
    shown, alone = [], len(results) == 1 and not quotes
    for rule in rules:
        keys = _threshold_keys(rule)
        quoted = [quote for quote in quotes if not quote.values.keys().isdisjoint(keys)]
        rows += [] if alone else [Heading(f"threshold: {rule_label(rule)}")]
        for name, result in results.items():
            rows.append([rule_label(rule) if alone else name, *(measured(result, key) for key in keys)])
        rows += [quoted_row(quote.method, quote, keys) for quote in quoted]
        shown += quoted
    columns = [
        Column("threshold" if alone else "result"),
        *(replace(column(key), better=None) for key in _threshold_keys("mean")),
    ]
    caption = (
        f"A pixel is uncertain if it lies above its image's threshold. {TRIPLE_MEANS} A lower threshold always raises "
        "p(unc|inacc), so read it together with the share certain."
    )
    return filled(Table(columns, rows, caption + quotation_note(results, shown), "thresholds"))


def all_scores_table(results: Results) -> list[Block]:
    """A column for each result."""
    rows: list[Row] = []
    for task in TASKS:
        keys = [key for name in LABELS if having(results, key := f"{task}/{name}")]
        rows += [Heading(TASK_LABELS[task])] * bool(keys)
        rows += [
            [label(key) + ARROWS[better(key)], *(measured(each, key) for each in results.values())] for key in keys
        ]
    table = Table([Column("score"), *(Column(name, digits=4) for name in results)], rows, name="all-scores")
    return [Details("All scores", filled(table))] if rows else []


def differences_table(compared: Mapping[str, Any]) -> list[Block]:
    """Each pair of `compared_scores` on the headline scores."""
    pairs: dict[str, dict[str, dict[str, Value]]] = {}
    for key in _HEADLINE:
        for pair in compared.get(key, {}).get("differences", ()):
            cells = pairs.setdefault(pair["baseline"], {}).setdefault(pair["result"], {})
            cells[key] = Measured(pair["difference"], interval=pair["interval"], remark=pair["verdict"] or "")
    rows: list[Row] = []
    for baseline, others in pairs.items():
        rows += [Heading(f"against {baseline}"), *([name, *map(each.get, _HEADLINE)] for name, each in others.items())]
    columns = [difference_column(key, digits=4) for key in _HEADLINE]
    caption = (
        "Each result minus the one that it is set against. The intervals are paired, and a difference whose interval "
        "holds 0 is within the noise."
    )
    return filled(Table([Column("result"), *columns], rows, caption, "differences"))


def _threshold_keys(rule: str) -> list[str]:
    return [f"{task}/thresholds/{rule}/{name}" for task in TASKS for name in THRESHOLD_LABELS]


def filled(table: Table, on_intervals: str = _INTERVALS) -> list[Block]:
    """Without its empty columns, if any score is left, and with a word on its intervals, if it has any."""
    table = table.without_empty_columns()
    if any(cell.interval for line in table.lines() for cell in line.cells):
        table = replace(table, caption=f"{table.caption} {on_intervals}".strip())
    return [table] if len(table.columns) > 1 else []
