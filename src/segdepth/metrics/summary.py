"""From the counts of one task to its block of scores.json."""

import math
from typing import Any

import numpy as np

from segdepth.metrics.bootstrap import plain_scores, replicates
from segdepth.metrics.coverage import coverage_scores
from segdepth.metrics.rows import Pool, Rows, interval, is_named
from segdepth.metrics.score import Totals
from segdepth.metrics.settings import Scoring
from segdepth.metrics.thresholds import threshold_scores

_WORST = 10


def task_scores(totals: Totals, scoring: Scoring, task: str, header: dict[str, Any]) -> dict[str, Any]:
    """Return the scores of "segmentation" or "depth", after the entries of `header`."""
    rows, wanted, scores = totals.rows, scoring.wanted(task), dict(header)
    for score in scoring.chosen(task):
        if score.formula:
            scores[score.name] = score.formula(rows, Pool.whole(len(rows.ids)))[0]
        if score.entries:
            for name, entry in score.entries(totals).items():
                scores[name] = scores[name] | entry if name in scores else entry  # several scores add to per_class
    scores |= threshold_scores(rows, scoring, task)
    if "intervals" in wanted:
        drawn = replicates(rows, scoring, task, to_json(scores.get("auroc")))
        scores["intervals"] = dict.fromkeys(wanted & {"auroc"})
        scores["intervals"] |= {name: interval(values, rows.group_count) for name, values in drawn.items()}
    return scores | coverage_scores(rows, task, "intervals" in wanted) | {"worst": _worst(rows, task)}


def _worst(rows: Rows, task: str) -> list[dict[str, Any]]:
    name, sign = ("pixel_accuracy", 1) if task == "segmentation" else ("rmse", -1)
    values = plain_scores(rows, Pool(None), [name])[name]
    order = [i for i in np.argsort(sign * values, kind="stable") if is_named(rows.ids[i]) and not np.isnan(values[i])]
    return [{"id": rows.ids[index], name: values[index]} for index in order[:_WORST]]


def to_json(value: Any) -> Any:
    """Convert nested arrays and numbers to plain Python, with None for what is not finite."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json(value.tolist())
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
