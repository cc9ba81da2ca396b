"""The tables of a result or a comparison."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Chart, Details, Finding, Panel, Series
from segdepth.report.labels import ARROWS, COVERAGE_LABELS, LABELS, TASK_LABELS, THRESHOLD_LABELS, rule_label
from segdepth.report.lookup import Results, Times, better, column, difference_column, find, having, label, measured
from segdepth.report.paper import MODELS, quotation_note, quoted_row, quotes_beside
from segdepth.report.table import Column, Heading, Measured, Quoted, Row, Table, Value, percent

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


_CAPTION = (
    "A class set or a depth interval covers a pixel if it holds the truth. Coverage and the rate of false alarms are "
    "guaranteed in expectation over images like the calibration frames; the share of wrong pixels among the trusted is "
    "only estimated. On other images none of the promises need hold."
)


class _Outcome(NamedTuple):
    label: str
    reached: Measured
    relation: str = ""
    promised: float | None = None

    @property
    def verdict(self) -> str:
        if self.promised is None or self.reached.value is None:
            return ""
        sign = 1 if self.relation == "≥" else -1
        if sign * self.reached.value >= sign * self.promised:
            return "met"
        near = any(sign * end >= sign * self.promised for end in self.reached.interval or ())
        return "missed, within the noise" if near else "missed"


def coverage_table(results: Results) -> list[Block]:
    rows: list[Row] = []
    for name, result in results.items():
        lines: list[Row] = [
            [
                each.label,
                "" if each.promised is None else f"{each.relation} {each.promised:.3g}",
                each.reached,
                each.verdict,
            ]
            for each in _outcomes(result.scores).values()
        ]
        rows += [Heading(name), *lines] if lines and len(results) > 1 else lines
    return filled(Table([*map(Column, ("score", "promised", "reached", "verdict"))], rows, _CAPTION, "promises"))


def coverage_findings(scores: Mapping[str, Any]) -> Iterator[Finding]:
    outcomes = {key: each for key, each in _outcomes(scores).items() if each.reached.value is not None}
    values = {key: each.reached.value or 0.0 for key, each in outcomes.items()}
    for task, nouns, size, unit in (
        ("segmentation", "class sets", "set_size", "classes"),
        ("depth", "calibrated depth intervals", "interval_width", "m"),
    ):
        if (cover := outcomes.get(key := f"{task}/coverage_per_image")) and cover.promised:
            claim = f"The {nouns} hold the truth for {percent(values[key])} of an image's pixels."
            evidence = (
                f"Promised: {percent(cover.promised)}. On average they span {values[f'{task}/{size}']:.2f} {unit}."
            )
            yield Finding(claim, evidence, cover.verdict)
    for task, nouns in zip(TASKS, ("labels", "depths"), strict=True):
        if (risk := outcomes.get(key := f"{task}/risk")) and risk.promised:
            evidence = f"Target: {percent(risk.promised)}. {percent(values[f'{task}/kept'])} of the pixels are trusted."
            yield Finding(f"{percent(values[key])} of the trusted {nouns} are wrong.", evidence, risk.verdict)
        elif values.get(f"{task}/kept") == 0:
            yield Finding(f"None of the {nouns} is trusted.", "No pixel is certain enough for the target risk.")
    if (alarm := outcomes.get("unfamiliar")) and alarm.promised:
        evidence = f"Of frames like the calibration frames, at most {percent(alarm.promised)} should be."
        yield Finding(f"{percent(values['unfamiliar'])} of the frames are called unfamiliar.", evidence)


def _outcomes(scores: Mapping[str, Any]) -> dict[str, _Outcome]:
    outcomes = {}
    for task in TASKS:
        block = find(scores, f"{task}/calibrated") or {}
        for name, (title, relation, key) in COVERAGE_LABELS.items():
            if block.get(key) or block.get(name) is not None:
                reached = Measured(block[name], interval=find(block, f"intervals/{name}"))
                outcomes[f"{task}/{name}"] = _Outcome(
                    f"{TASK_LABELS[task]}: {title}", reached, relation, block.get(key)
                )
    if alarm := scores.get("unfamiliar"):
        reached = Measured(alarm["share"], interval=alarm["interval"])
        outcomes["unfamiliar"] = _Outcome("Share of unfamiliar frames", reached, "≤", alarm["false_alarms"])
    return outcomes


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
