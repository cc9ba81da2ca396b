"""The paper's Tables 1 to 6 and its Figure 2, for this study."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Chart, Details, Panel, Series
from segdepth.report.labels import TASK_LABELS, rule_label
from segdepth.report.lookup import column, difference_column, label
from segdepth.report.paper import quoted_row
from segdepth.report.study.outcomes import (
    AS_IN_THE_PAPER,
    ECE,
    EQUAL_SHARE,
    FURTHER,
    KIND_LABELS,
    RULES,
    Outcomes,
    Quoting,
    Subject,
    joint_against_single_task,
    triple,
)
from segdepth.report.table import Column, Heading, Measured, Quoted, Row, Table, Value
from segdepth.report.tables import TRIPLE_MEANS, filled
from segdepth.study.matrix import DEEP_ENSEMBLE, SINGLE

_TIME_COLUMNS = (Column("÷ single", "Time", digits=2), Column("ms", "Time", digits=1))


def main_tables(outcomes: Outcomes) -> list[Block]:
    further: list[Row] = []
    for kind in outcomes.matrix.kinds:
        rows = [[each.label, *_cells(outcomes, each, FURTHER)] for each in outcomes.subjects(kind)]
        further += [Heading(KIND_LABELS[kind]), *rows] if rows else []
    table = Table([Column("method"), *map(column, FURTHER)], further, name="further-scores")
    shown = filled(table, intervals_note(outcomes))
    return _in_both_protocols(outcomes, _main_table) + [Details("Further scores", shown)] * bool(shown)


def multi_task_table(outcomes: Outcomes) -> list[Block]:
    keys = (*AS_IN_THE_PAPER[:5], "segmentation/auroc", *AS_IN_THE_PAPER[5:], "depth/auroc")
    differences = {key: joint_against_single_task(outcomes, key) for key in keys}
    names = dict.fromkeys(name for each in differences.values() for name in each)
    rows = [[name, *(each[name].cell if name in each else None for each in differences.values())] for name in names]
    caption = (
        "The model for both tasks minus the model for that task alone, with paired 95 % intervals. The last row takes "
        "the methods as repeats, so its interval also holds the noise of training."
    )
    return filled(Table([Column("method"), *map(difference_column, keys)], rows, caption, "multi-task"), "")


def threshold_tables(outcomes: Outcomes) -> list[Block]:
    return _in_both_protocols(outcomes, _threshold_table) + _equal_share_table(outcomes)


def weather_tables(outcomes: Outcomes, weather: str) -> list[Block]:
    return _in_both_protocols(outcomes, lambda outcomes, quoting: _weather_table(outcomes, quoting, weather))


def intervals_note(outcomes: Outcomes) -> str:
    if (seeds := len(outcomes.study.plan.seeds)) == 1:
        return "Below each score is its 95 % interval over images."
    return f"Each score is the mean over up to {seeds} seeds, above its 95 % interval over images and seeds."


def _in_both_protocols(outcomes: Outcomes, make: Callable[[Outcomes, Quoting], Table]) -> list[Block]:
    """The paper's threshold scores stand only beside ours under its protocol, which then gets a table of its own."""
    note = intervals_note(outcomes)
    blocks = filled(make(outcomes, Quoting(outcomes, outcomes.protocol)), note)
    main = outcomes.subjects()
    if outcomes.protocol != "paper" and blocks and main and Quoting(outcomes, "paper").beside(main[0], "methods"):
        table = make(outcomes, quoting := Quoting(outcomes, "paper"))
        if quoting.shown:
            table = replace(table, name=f"{table.name}-paper-protocol")
            blocks.append(Details("The same under the paper's protocol, beside all its figures", filled(table, note)))
    return blocks


def _main_table(outcomes: Outcomes, quoting: Quoting) -> Table:
    rows: list[Row] = []
    for kind in outcomes.matrix.kinds:
        if subjects := outcomes.subjects(kind):
            rows.append(Heading(KIND_LABELS[kind]))
            for each in subjects:
                rows.append([each.label, *_time(outcomes, each), *_cells(outcomes, each, AS_IN_THE_PAPER, quoting)])
            for quote in quoting.beside(subjects[0], "methods"):
                rows.append(Quoted([quote.method, None, None, *map(quote.values.get, AS_IN_THE_PAPER)]))
    timing = "Each time is from image to fused prediction, taken in turns with the main model's single pass."
    caption = (
        f"A pixel is uncertain if it lies above its image's mean uncertainty. {TRIPLE_MEANS} {timing}{quoting.note}"
    )
    return Table([Column("method"), *_TIME_COLUMNS, *map(column, AS_IN_THE_PAPER)], rows, caption, "methods")


def _threshold_table(outcomes: Outcomes, quoting: Quoting) -> Table:
    def keys(rule: str) -> list[str]:
        return [key for task in TASKS for key in (*triple(task, rule), f"{task}/thresholds/{rule}/p_certain")]

    rows: list[Row] = []
    for subject in outcomes.subjects():
        rows.append(Heading(subject.label))
        rows += [[rule_label(rule), *_cells(outcomes, subject, keys(rule), quoting)] for rule in RULES]
        quotes = quoting.beside(subject, "thresholds") if subject.method.name in (SINGLE, DEEP_ENSEMBLE) else []
        rows += [
            quoted_row(rule_label(rule), quote, keys(rule))
            for rule in RULES
            for quote in quotes
            if quote.method == subject.method.label and not quote.values.keys().isdisjoint(keys(rule))
        ]
    caption = f"Each rule sets a threshold for each image.{quoting.note}"
    return Table([Column("threshold"), *map(column, keys("mean"))], rows, caption, "thresholds")


def _equal_share_table(outcomes: Outcomes) -> list[Block]:
    rows: list[Row] = []
    for subject in outcomes.subjects():
        rows.append(Heading(subject.label))
        for rule in (rule for rule in RULES if rule != "median"):
            cells: list[Value] = []
            for task in TASKS:
                share, own, even = (
                    outcomes.reading(subject, f"{task}/thresholds/{rule}/{name}")
                    for name in ("p_certain", "p_uncertain_inaccurate", EQUAL_SHARE)
                )
                cells += [share.cell, own.cell, even.cell, (own - even).cell]
            rows.append([rule_label(rule), *cells])
    titles = ("share certain", "by the rule", "by percentile", "difference")
    columns = [Column(title, TASK_LABELS[task], signed=title == titles[-1]) for task in TASKS for title in titles]
    caption = (
        "A lower threshold always raises p(unc|inacc), so here each rule's p(unc|inacc) stands beside that of a "
        "threshold of the median's kind: one percentile in every image, chosen to keep as many pixels as the rule does."
    )
    return filled(Table([Column("threshold"), *columns], rows, caption, "equal-share"), intervals_note(outcomes))


def _weather_table(outcomes: Outcomes, quoting: Quoting, weather: str) -> Table:
    parts: dict[str, list[Subject]] = {}
    for condition in outcomes.matrix.conditions():
        if condition.weather == weather and not condition.clear and (shifted := outcomes.subjects(None, condition)):
            clear = [each for each in map(outcomes.in_clear_weather, shifted) if outcomes.results(each)]
            if clear:
                parts.setdefault(f"{outcomes.condition_label(clear[0].condition)}, without {weather}", clear)
            parts[outcomes.condition_label(condition)] = shifted
    rows: list[Row] = []
    for title, subjects in parts.items():
        rows.append(Heading(title))
        rows += [[each.label, *_cells(outcomes, each, AS_IN_THE_PAPER, quoting)] for each in subjects]
        quotes = quoting.beside(subjects[0], "methods") if subjects[0].condition.split else []
        rows += [quoted_row(quote.method, quote, AS_IN_THE_PAPER) for quote in quotes]
    every = getattr(outcomes.study.plan, weather).every
    frames = f" All rows are for one frame in {every}." * (every > 1)
    caption = f"No model was trained for {weather}.{frames}{quoting.note}"
    return Table([Column("method"), *map(column, AS_IN_THE_PAPER)], rows, caption, weather)


def _cells(outcomes: Outcomes, subject: Subject, keys: Sequence[str], quoting: Quoting | None = None) -> list[Value]:
    return [outcomes.reading(subject, key, quoting.protocol if quoting else None).cell for key in keys]


def _time(outcomes: Outcomes, subject: Subject) -> list[Value]:
    if not (time := outcomes.time(subject)):
        return [None, None]
    return [Measured(time["ratio"], time["ratio_std"] or None), Measured(time["mean_ms"], time["std_ms"])]


_KEYS = (
    *("segmentation/miou", *triple("segmentation")[:2], ECE, "segmentation/nll", "segmentation/auroc"),
    *("depth/rmse", *triple("depth")[:2], "depth/nll", "depth/auroc", "depth/ause"),
)


def member_curves(outcomes: Outcomes) -> list[Block]:
    subjects = outcomes.by_size()
    if len(subjects) < 2:
        return []
    quoting, name = Quoting(outcomes, outcomes.protocol), outcomes.subject(DEEP_ENSEMBLE).label
    quotes, sizes, panels = quoting.beside(subjects[-1], "members"), [subject.size for subject in subjects], []
    for key in _KEYS:
        readings = [outcomes.reading(subject, key) for subject in subjects]
        if not all(readings):
            continue
        # The images' own noise is the same at every size, and would hide the curve.
        gains = [(reading - readings[0]).interval for reading in readings]
        bands = [ends and [readings[0].value + end for end in ends] for ends in gains]
        series = [Series(name, sizes, [reading.value for reading in readings], bands)]
        if points := {quote.values["members"]: quote.values[key] for quote in quotes if key in quote.values}:
            series.append(Series(name, list(points), list(points.values()), quoted=True))
        panels.append(Panel(f"{column(key).group}: {label(key)}", "members", label(key), series))
    caption = (
        "Each ensemble is made of the first so many members. Bands are paired 95 % intervals of the change since "
        f"the first point. Thresholds are each image's mean.{quoting.note}"
    )
    rows = [[str(subject.size), *(outcomes.reading(subject, key).cell for key in _KEYS)] for subject in subjects]
    table = Table([Column("members"), *map(column, _KEYS)], rows, intervals_note(outcomes), "members")
    return [Chart(panels, caption, "members"), Details("The table", [table.without_empty_columns()])] if panels else []
