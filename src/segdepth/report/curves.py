"""The charts that show how good an uncertainty is, and what it costs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from segdepth.metrics.results import Result
from segdepth.metrics.rows import Array, interval, ratio, resamples
from segdepth.metrics.settings import TASKS
from segdepth.metrics.thresholds import PERCENTILES, certainty_scores
from segdepth.report.blocks import Block, Chart, Panel, Series
from segdepth.report.labels import ARROWS, PAPER_THRESHOLD_SCORES, TASK_LABELS, THRESHOLD_LABELS, score_label
from segdepth.report.lookup import Results, Times, better, find_all, score_column
from segdepth.report.paper import quotation_note, quotes_for
from segdepth.report.table import Column, Measured, Row, Table
from segdepth.report.tables import finish_table

_QUALITIES = ("segmentation/miou", "segmentation/ece", "segmentation/auroc", "depth/rmse", "depth/auroc", "depth/ause")
_RARE = 1e-3  # a bin with a smaller share of the pixels is mostly noise


def percentile_curves(results: Results) -> list[Block]:
    """Return the threshold scores at every percentile, as in the paper's Figure 3, and a table of the areas."""
    panels, areas = [], dict[str, dict[str, Measured]]()
    for task in TASKS:
        found = find_all(results, f"{task}/percentiles")
        drawn = {result: _percentile_draws(results[result], task) for result in found}
        for score in PAPER_THRESHOLD_SCORES:
            series = []
            for result, curves in found.items():
                draws = drawn[result].get(score)
                series.append(Series(result, curves["percentile"], curves[score], _bands(draws)))
                ends = None if draws is None else interval(np.trapezoid(draws, dx=1 / PERCENTILES), 2)
                key = f"{task}/percentiles/areas/{score}"
                areas.setdefault(key, {})[result] = Measured(curves["areas"][score], interval=ends)
            title = f"{TASK_LABELS[task]}: {THRESHOLD_LABELS[score]}"
            panels.append(Panel(title, "threshold (percentile)", THRESHOLD_LABELS[score], series))
    caption = (
        "The scores at every threshold. At the percentile p, each image keeps its p % most certain pixels, so results "
        "are compared at an equal share kept."
    )
    chart = _chart(panels, caption, "percentiles")
    return chart + _area_table(results, areas) if chart else []


def calibration_curves(results: Results) -> list[Block]:
    """Return the reliability diagram of the classes, and the coverage of the depth's intervals."""
    reliability = [_reliability(name, results[name]) for name in find_all(results, "segmentation/reliability")]
    coverage = [
        Series(name, curve["level"], curve["observed"]) for name, curve in find_all(results, "depth/coverage").items()
    ]
    below = "Below the diagonal is overconfident."
    panels = [
        Panel("Classes: reliability", "confidence", "accuracy", reliability, diagonal=True, note=below),
        Panel(
            "Depth: interval coverage",
            "level of the interval",
            "share of truths inside",
            coverage,
            diagonal=True,
            note=below,
        ),
    ]
    caption = "A calibrated model follows the diagonal."
    if reliability:
        caption += " Confidence bins with under 0.1 % of the pixels are left out."
    return _chart(panels, caption, "calibration")


def ranking_curves(results: Results) -> list[Block]:
    """Return risk against coverage for each task, and the depth's sparsification."""
    panels = []
    for task, error in zip(TASKS, ("share with a wrong class", "share that fails δ1"), strict=True):
        found = find_all(results, f"{task}/risk_coverage")
        series = [Series(name, curve["coverage"], curve["risk"]) for name, curve in found.items()]
        panels.append(Panel(f"{TASK_LABELS[task]}: risk and coverage", "share of pixels kept", error, series))
    series = [
        Series(name, curve["removed"], curve[key], bound=bound)
        for key, bound in (("rmse", ""), ("oracle", "oracle"))
        for name, curve in find_all(results, "depth/sparsification").items()
    ]
    note = "The oracle removes the largest errors first."
    panels.append(
        Panel("Depth: sparsification", "share removed from each image", "RMSE of the rest (m)", series, note=note)
    )
    return _chart(panels, "The error that remains when the least certain pixels go first. Lower is better.", "ranking")


def quality_against_time(times: Times, score: Callable[[str, str], Measured | None], unit: str = "ms") -> list[Block]:
    """Return a panel for each main score. `score` takes the name of a timed result and a score's key."""
    panels = []
    for key in _QUALITIES:
        scores = {name: score(name, key) for name in times}
        points = [_point(name, times[name], each) for name, each in scores.items() if each and each.value is not None]
        title = f"{score_column(key).group}: {score_label(key)}{ARROWS[better(key)]}"
        if len(points) > 1:
            panels.append(Panel(title, f"time per image ({unit})", score_label(key), points, "points", log_x=True))
    return _chart(panels, "Bars to the sides show the deviation of the time.", "time")


def _chart(panels: Sequence[Panel], caption: str, name: str) -> list[Block]:
    """Return a chart without the series and panels that have nothing to show."""
    kept = []
    for panel in panels:
        series = [each for each in panel.series if any(value is not None for value in each.y)]
        if series:
            kept.append(replace(panel, series=series))
    if any(any(each.intervals or ()) for panel in kept for each in panel.series):
        caption += f" {'Bands' if kept[0].kind == 'lines' else 'Upright bars'} are 95 % intervals."
    return [Chart(kept, caption, name)] if kept else []


def _has_intervals(result: Result, task: str) -> bool:
    return "intervals" in result.scores[task] and result.rows[task].group_count > 1


def _percentile_draws(result: Result, task: str) -> dict[str, Array]:
    """Return the bootstrap replicates of each curve, float64 (replicates, 101)."""
    if not _has_intervals(result, task):
        return {}
    rows, first = result.rows[task], len(result.scoring.rules(task))
    cuts = slice(first, first + PERCENTILES + 1)
    parts = [certainty_scores(rows, pool, result.scoring.protocol, 0, cuts) for pool in resamples(rows)]
    return {score: np.concatenate([part[score] for part in parts]) for score in PAPER_THRESHOLD_SCORES}


def _bands(draws: Array | None) -> list[list[float] | None] | None:
    return None if draws is None else [interval(values, 2) for values in draws.T]


def _area_table(results: Results, areas: dict[str, dict[str, Measured]]) -> list[Block]:
    quotes = quotes_for(list(results.values()), "areas")
    names = [result for result in results if any(result in each for each in areas.values())]
    rows: list[Row] = [[result, *(each.get(result) for each in areas.values())] for result in names]
    rows += [quote.row(list(areas)) for quote in quotes]
    caption = "The areas under these curves." + quotation_note(quotes)
    return finish_table(Table([Column("result"), *map(score_column, areas)], rows, caption, "percentiles-areas"))


def _reliability(name: str, result: Result) -> Series:
    """Return a result's curve for the reliability diagram, with its bootstrap band."""
    bins, rows = result.scores["segmentation"]["reliability"], result.rows["segmentation"]
    kept = [index for index, pixels in enumerate(bins["pixels"]) if pixels > _RARE * sum(bins["pixels"])]
    draws = None
    if _has_intervals(result, "segmentation"):
        totals = np.concatenate([pool.total(rows["reliability"][:, :2, kept]) for pool in resamples(rows)])
        draws = ratio(totals[:, 1], totals[:, 0])
    return Series(name, [bins["confidence"][i] for i in kept], [bins["accuracy"][i] for i in kept], _bands(draws))


def _point(name: str, time: Measured, score: Measured) -> Series:
    """Return one result's point in the chart of quality against time, with its error bars."""
    spread = None if time.value is None or not time.spread else (time.value - time.spread, time.value + time.spread)
    return Series(name, [time.value], [score.value], [score.interval], [spread if spread and spread[0] > 0 else None])
