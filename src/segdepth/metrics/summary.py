"""From tallies to the content of scores.json."""

import logging
import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from segdepth.metrics.bootstrap import certainty_scores, interval, plain_scores, replicates
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.coverage import alarm_scores, coverage_scores
from segdepth.metrics.results import FORMAT, Result
from segdepth.metrics.rows import Array, Pool, Rows, is_named
from segdepth.metrics.score import Counted
from segdepth.metrics.settings import TASKS, Scoring
from segdepth.metrics.thresholds import PERCENTILES

log = logging.getLogger(__name__)

_WORST = 10


def summarise(board: MetricCollection, scoring: Scoring, originals: Mapping[str, str] | None = None) -> Result:
    """`scoring` is the board's own, but for the protocol, which may be either.

    Images with the same entry in `originals`, which is by id, are one draw of the bootstrap.
    """
    rows = {part: Rows.of(tally.rows) for part, tally in board.tallies.items() if tally.rows}
    if originals is not None:
        rows = {part: each.grouped([originals[image] for image in each.ids]) for part, each in rows.items()}
    scores: dict[str, Any] = {"format": FORMAT, "protocol": scoring.protocol, "images": len(board.images())}
    for task in TASKS:
        scores[task] = _task(board, scoring, task, rows[task]) if task in rows else None
    scores["joint"] = _joint(rows["joint"], scoring) if "joint" in rows else None
    scores |= alarm_scores(ChainMap(board.tallies["depth"].rows, board.tallies["segmentation"].rows), originals)
    scores["settings"] = scoring.model_dump()
    return Result(to_json(scores), rows)


def to_json(value: Any) -> Any:
    """Plain Python all the way down, with None for what is undefined."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json(value.tolist())
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def threshold_scores(rows: Rows, scoring: Scoring, task: str) -> dict[str, Any]:
    """The parts of a task's scores that depend on the protocol. The rows hold the counts for either one."""
    wanted, rules = scoring.wanted(task), scoring.rules(task)
    scores: dict[str, Any] = {}
    if "thresholds" in wanted:
        scores["thresholds"] = _by_rule(rows, scoring.protocol, 0, rules)
    if "percentiles" in wanted:
        scores["percentiles"] = _by_percentile(rows, scoring.protocol, 0, len(rules))
    if "patches" in wanted:
        scores["patches"] = {"thresholds": _by_rule(rows, scoring.protocol, 1, rules)}
        if "percentiles" in wanted:
            scores["patches"]["percentiles"] = _by_percentile(rows, scoring.protocol, 1, len(rules))
    return scores


def _task(board: MetricCollection, scoring: Scoring, task: str, rows: Rows) -> dict[str, Any]:
    tally, wanted = board.tallies[task], scoring.wanted(task)
    assert tally.basis is not None
    counted = Counted(rows, tally, scoring.band_edges(board.depth_range))
    scores: dict[str, Any] = {"images": len(rows.ids), "pixels": counted.pixels, "uncertainty": tally.basis.measure}
    if scores["pixels"] == 0:
        cause = "every label is void" if task == "segmentation" else f"no truth lies in {board.depth_range} metres"
        log.warning("No pixel counts for %s: %s.", task, cause)
    if task == "segmentation":
        scores["per_class"] = {"name": board.domain.classes, "pixels": rows["truth"].sum(0, dtype=np.int64)}
    else:
        scores["range"] = board.depth_range
    for score in scoring.chosen(task):
        if score.formula:
            scores[score.name] = score.formula(rows, Pool.whole(len(rows.ids)))[0]
        for name, entry in score.entries(counted).items() if score.entries else ():
            scores[name] = scores[name] | entry if name in scores else entry  # several scores add to per_class
    scores |= threshold_scores(rows, scoring, task)
    if "intervals" in wanted:
        drawn = replicates(rows, scoring, task, to_json(scores.get("auroc")))
        scores["intervals"] = dict.fromkeys(wanted & {"auroc"})
        scores["intervals"] |= {name: interval(values, rows.group_count) for name, values in drawn.items()}
    return scores | coverage_scores(rows, task, "intervals" in wanted) | {"worst": _worst(rows, task)}


def _joint(rows: Rows, scoring: Scoring) -> dict[str, Any]:
    rules = scoring.rules("joint")
    # At the last cut every pixel is certain.
    everywhere = certainty_scores(rows, Pool.whole(len(rows.ids)), scoring.protocol, 0, slice(-1, None))
    return {
        "images": len(rows.ids),
        "accuracy": everywhere["p_accurate_certain"][0, 0],
        "thresholds": _by_rule(rows, scoring.protocol, 0, rules),
    }


def _by_rule(rows: Rows, protocol: str, unit: int, rules: list[str]) -> dict[str, Any]:
    scores = certainty_scores(rows, Pool.whole(len(rows.ids)), protocol, unit, slice(0, len(rules)))
    return {rule: {name: values[0, index] for name, values in scores.items()} for index, rule in enumerate(rules)}


def _by_percentile(rows: Rows, protocol: str, unit: int, first: int) -> dict[str, Any]:
    scores = certainty_scores(rows, Pool.whole(len(rows.ids)), protocol, unit, slice(first, first + PERCENTILES + 1))
    curves = {name: values[0] for name, values in scores.items()}
    areas = {name: _area(curve) for name, curve in curves.items() if name != "p_certain"}
    return {"percentile": np.arange(PERCENTILES + 1), **curves, "areas": areas}


def _area(curve: Array) -> float:
    """Over [0, 1]. Where no patch is certain yet, the curve takes its first defined value."""
    at, defined = np.linspace(0, 1, len(curve)), ~np.isnan(curve)
    return float(np.trapezoid(np.interp(at, at[defined], curve[defined]), at)) if defined.any() else math.nan


def _worst(rows: Rows, task: str) -> list[dict[str, Any]]:
    name, sign = ("pixel_accuracy", 1) if task == "segmentation" else ("rmse", -1)
    values = plain_scores(rows, Pool(None), [name])[name]
    order = [i for i in np.argsort(sign * values, kind="stable") if is_named(rows.ids[i]) and not np.isnan(values[i])]
    return [{"id": rows.ids[index], name: values[index]} for index in order[:_WORST]]
