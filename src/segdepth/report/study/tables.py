"""The paper's Tables 1 to 6 and its Figure 2, for this study."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Chart, Panel, Series
from segdepth.report.labels import ARROWS, TASK_LABELS, listing, rule_label, score_label
from segdepth.report.lookup import better, score_column
from segdepth.report.paper import PaperResult, Topic, quotation_note, quotes_for
from segdepth.report.study.results import (
    ECE,
    EQUAL_SHARE,
    FURTHER_SCORES,
    KIND_LABELS,
    PAPER_COLUMNS,
    RULES,
    StudyResults,
    Variant,
    change_under_shift,
    joint_against_single_task,
    paper_keys,
)
from segdepth.report.table import Column, Heading, Measured, Quoted, Row, Table, Value, format_value
from segdepth.report.tables import (
    IMAGE_INTERVALS,
    THRESHOLD_DEFINITIONS,
    finish_table,
    folded,
    threshold_columns,
    threshold_keys,
)
from segdepth.study.matrix import DEEP_ENSEMBLE, SINGLE, Condition
from segdepth.study.plan import WEATHER

_MEMBER_SCORES = (
    *("segmentation/miou", *paper_keys("segmentation")[:2], ECE, "segmentation/nll", "segmentation/auroc"),
    *("depth/rmse", *paper_keys("depth")[:2], "depth/nll", "depth/auroc", "depth/ause"),
)
_DIFFERENCE_SCORES = (*PAPER_COLUMNS[:5], "segmentation/auroc", *PAPER_COLUMNS[5:], "depth/auroc")


def main_tables(results: StudyResults) -> list[Block]:
    """Return the paper's columns for each model and method, and a collapsed table of further scores."""
    rows: list[Row] = []
    for kind in results.matrix.kinds:
        if variants := results.variants(kind):
            rows += [
                Heading(KIND_LABELS[kind]),
                *([each.label, *_cells(results, each, FURTHER_SCORES)] for each in variants),
            ]
    further = Table([Column("method"), *map(score_column, FURTHER_SCORES)], rows, name="further-scores")
    return _in_both_protocols(results, _main_table) + folded("Further scores", _finish(results, further))


def multi_task_table(results: StudyResults) -> list[Block]:
    """Return the joint model's scores minus those of the single-task models."""
    differences = {key: joint_against_single_task(results, key) for key in _DIFFERENCE_SCORES}
    names = dict.fromkeys(name for each in differences.values() for name in each)
    rows = [[name, *(each[name].cell if name in each else None for each in differences.values())] for name in names]
    caption = (
        "The model for both tasks minus the model for that task alone, with paired 95 % intervals. The last row takes "
        "the methods as repeats, so its interval also holds the noise of training."
    )
    return finish_table(Table(_difference_columns(), rows, caption, "multi-task"), "")


def threshold_tables(results: StudyResults) -> list[Block]:
    """Return the scores at each threshold rule, and each rule beside the percentile that keeps as many pixels."""
    return _in_both_protocols(results, _threshold_table) + _equal_share_table(results)


def shift_tables(results: StudyResults, shift: str) -> list[Block]:
    """Return the scores under one of the plan's shifts after those without it, and a collapsed table of the changes."""
    scores = _in_both_protocols(results, lambda results, protocol: _shift_table(results, protocol, shift))
    return scores + folded("What the shift changes", _change_table(results, shift))


def member_curves(results: StudyResults) -> list[Block]:
    """Return a chart and a collapsed table of the scores against the number of members."""
    variants = results.by_size()
    if len(variants) < 2:
        return []
    name, sizes, panels = results.variant(DEEP_ENSEMBLE).label, [variant.size for variant in variants], []
    quotes = _quotes(results, variants[-1], "members", results.protocol)
    for key in _MEMBER_SCORES:
        scores = [results.score(variant, key) for variant in variants]
        if not all(scores):
            continue
        # The images' own noise is the same at every size, and would hide the curve.
        gains = [(score - scores[0]).interval for score in scores]
        bands = [ends and [scores[0].value + end for end in ends] for ends in gains]
        series = [Series(name, sizes, [score.value for score in scores], bands)]
        if points := {quote.values["members"]: quote.values[key] for quote in quotes if key in quote.values}:
            series.append(Series(name, list(points), list(points.values()), quoted=True))
        panels.append(Panel(f"{score_column(key).group}: {score_label(key)}", "members", score_label(key), series))
    caption = (
        "Each ensemble is made of the first so many members. Bands are paired 95 % intervals of the change since "
        f"the first point. Thresholds are each image's mean.{quotation_note(quotes)}"
    )
    rows = [[str(variant.size), *_cells(results, variant, _MEMBER_SCORES)] for variant in variants]
    table = Table([Column("members"), *map(score_column, _MEMBER_SCORES)], rows, name="members")
    return [Chart(panels, caption, "members"), *folded("The table", _finish(results, table))] if panels else []


def _finish(results: StudyResults, table: Table) -> list[Block]:
    seeds = len(results.study.plan.seeds)
    over_seeds = f"Each score is the mean over up to {seeds} seeds, above its 95 % interval over frames and seeds."
    return finish_table(table, over_seeds if seeds > 1 else IMAGE_INTERVALS)


def _in_both_protocols(results: StudyResults, make: Callable[[StudyResults, str], Table]) -> list[Block]:
    """Return the table under the study's protocol and, if the paper can be quoted beside it, under the paper's too."""
    blocks, main = _finish(results, make(results, results.protocol)), results.variants()
    if results.protocol != "paper" and blocks and main and _quotes(results, main[0], "methods", "paper"):
        table = make(results, "paper")
        if any(isinstance(row, Quoted) for row in table.rows):
            table = replace(table, name=f"{table.name}-paper-protocol")
            blocks += folded("The same under the paper's protocol, beside all its figures", _finish(results, table))
    return blocks


def _main_table(results: StudyResults, protocol: str) -> Table:
    rows: list[Row] = []
    shown = []
    for kind in results.matrix.kinds:
        if variants := results.variants(kind):
            rows.append(Heading(KIND_LABELS[kind]))
            for each in variants:
                rows.append([each.label, *_cells(results, each, PAPER_COLUMNS, protocol), results.time_ratio(each)])
            quotes = _quotes(results, variants[0], "methods", protocol)
            rows += [Quoted([*quote.row(PAPER_COLUMNS), None]) for quote in quotes]
            shown += quotes
    caption = f"A pixel is uncertain if it lies above its image's mean uncertainty. {THRESHOLD_DEFINITIONS}"
    if time := results.time(results.variant(SINGLE)):
        caption += (
            " A time is a multiple of the main model's single pass, taken in turns with it, ± its deviation. Timed by "
            f"itself, that pass took {format_value(Measured(time['mean_ms'], time['std_ms']), digits=1)} ms."
        )
    if results.study.plan.methods.mc_dropout:
        caption += " MC dropout drops only where the network has dropout layers. A ResNet has none."
    columns = [Column("method"), *map(score_column, PAPER_COLUMNS), Column("× single pass", "Time", digits=2)]
    return Table(columns, rows, caption + quotation_note(shown), "methods")


def _threshold_table(results: StudyResults, protocol: str) -> Table:
    rows: list[Row] = []
    shown = []
    for variant in results.variants():
        rows.append(Heading(variant.label))
        rows += [[rule_label(rule), *_cells(results, variant, threshold_keys(rule), protocol)] for rule in RULES]
        quotes = [
            each for each in _quotes(results, variant, "thresholds", protocol) if each.method == variant.method.label
        ]
        for rule in RULES:
            for quote in quotes:
                if not quote.values.keys().isdisjoint(threshold_keys(rule)):
                    rows.append(quote.row(threshold_keys(rule), rule_label(rule)))
                    shown.append(quote)
    caption = f"Each rule sets a threshold for each image.{quotation_note(shown)}"
    return Table([Column("threshold"), *threshold_columns()], rows, caption, "thresholds")


def _equal_share_table(results: StudyResults) -> list[Block]:
    rows: list[Row] = []
    for variant in results.variants():
        rows.append(Heading(variant.label))
        for rule in (rule for rule in RULES if rule != "median"):
            cells: list[Value] = []
            for task in TASKS:
                share, by_rule, by_percentile = (
                    results.score(variant, f"{task}/thresholds/{rule}/{name}")
                    for name in ("p_certain", "p_uncertain_inaccurate", EQUAL_SHARE)
                )
                cells += [share.cell, by_rule.cell, by_percentile.cell, (by_rule - by_percentile).cell]
            rows.append([rule_label(rule), *cells])
    titles = ("share certain", "by the rule", "by percentile", "difference")
    columns = [Column(title, TASK_LABELS[task], signed=title == "difference") for task in TASKS for title in titles]
    caption = (
        "A lower threshold always raises p(unc|inacc), so here each rule's p(unc|inacc) stands beside that of a "
        "threshold of the median's kind: one percentile in every image, chosen to keep as many pixels as the rule does."
    )
    return _finish(results, Table([Column("threshold"), *columns], rows, caption, "equal-share"))


def _shift_table(results: StudyResults, protocol: str, shift: str) -> Table:
    parts: dict[str, list[Variant]] = {}
    for condition, shifted in _under_shift(results, shift).items():
        if clear := [each for each in map(results.in_domain, shifted) if results.by_seed(each)]:
            how = f"without {shift}" if results.is_paired(condition) else "in domain, other frames"
            parts.setdefault(f"{results.condition_label(clear[0].condition)}, {how}", clear)
        parts[results.condition_label(condition)] = shifted
    rows: list[Row] = []
    shown = []
    for title, variants in parts.items():
        rows.append(Heading(title))
        rows += [[each.label, *_cells(results, each, PAPER_COLUMNS, protocol)] for each in variants]
        quotes = _quotes(results, variants[0], "methods", protocol) if variants[0].condition.split else []
        rows += [quote.row(PAPER_COLUMNS) for quote in quotes]
        shown += quotes
    columns = [Column("method"), *map(score_column, PAPER_COLUMNS)]
    return Table(columns, rows, _shift_caption(results, shift) + quotation_note(shown), _shift_name(shift))


def _change_table(results: StudyResults, shift: str) -> list[Block]:
    rows: list[Row] = []
    for condition, variants in _under_shift(results, shift).items():
        rows.append(Heading(results.condition_label(condition)))
        for each in variants:
            rows.append([each.label, *(change_under_shift(results, each, key).cell for key in _DIFFERENCE_SCORES)])
    caption = f"Each score under the shift minus that without it, with 95 % intervals. {_shift_caption(results, shift)}"
    return finish_table(Table(_difference_columns(), rows, caption, f"change-{shift}"), "")


def _under_shift(results: StudyResults, shift: str) -> dict[Condition, list[Variant]]:
    conditions = (each for each in results.matrix.conditions() if each.table == shift and not each.clear)
    return {condition: variants for condition in conditions if (variants := results.variants(None, condition))}


def _shift_caption(results: StudyResults, shift: str) -> str:
    """Say which conditions are compared on the same scenes, and which are not."""
    labels: dict[bool, list[str]] = {True: [], False: []}
    for condition in _under_shift(results, shift):
        labels[results.is_paired(condition)].append(f"“{results.condition_label(condition)}”")
    sentences = []
    if labels[True]:
        sentences.append(f"For {listing(labels[True])}, the comparison is paired: it is on the same scenes.")
    if labels[False]:
        sentences.append(
            f"For {listing(labels[False])}, the comparison is unpaired: the frames are not those of the test split, so "
            "a change is due to the other scenes as well as to the shift."
        )
    if (every := results.study.plan.all_shifts[shift].every) > 1:
        sentences.append(f"One scene in {every} is scored under the shift.")
    return " ".join(sentences)


def _shift_name(shift: str) -> str:
    """Return the name of a shift's table. The prefix keeps a name that a user chose apart from the other tables'."""
    return shift if shift in WEATHER else f"shift-{shift}"


def _difference_columns() -> list[Column]:
    titles = {key: score_label(key) + ARROWS[better(key)] for key in _DIFFERENCE_SCORES}
    return [Column("method"), *(Column(title, score_column(key).group, signed=True) for key, title in titles.items())]


def _cells(results: StudyResults, variant: Variant, keys: Sequence[str], protocol: str | None = None) -> list[Value]:
    return [results.score(variant, key, protocol).cell for key in keys]


def _quotes(results: StudyResults, variant: Variant, topic: Topic, protocol: str) -> list[PaperResult]:
    return quotes_for([results.first(variant)], topic, variant.kind, protocol) if variant.every == 1 else []
