"""From the accumulated metrics to scores with their bootstrap intervals."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from segdepth.metrics.coverage import coverage_scores
from segdepth.metrics.ranking import auroc
from segdepth.metrics.rows import Array, Pool, Rows, interval, is_named, resamples
from segdepth.metrics.score import Totals
from segdepth.metrics.settings import BY_NAME, Scoring
from segdepth.metrics.thresholds import certainty_scores, threshold_scores

_COARSE_BINS = 128


def direction(name: str) -> str | None:
    """Return whether "higher" or "lower" is better for a score, named as in `headline_scores`; None if neither is."""
    if name.endswith("/p_certain"):
        return None
    if name in BY_NAME:
        return BY_NAME[name].better
    return "higher" if name.startswith("thresholds/") else "lower"


def plain_scores(rows: Rows, pool: Pool, names: Iterable[str]) -> dict[str, Array]:
    """Return float64 (sets,) for each of those scores that has a formula, with NaN where it is undefined."""
    return {name: formula(rows, pool) for name in names if (formula := BY_NAME[name].formula)}


def headline_scores(rows: Rows, pool: Pool, scoring: Scoring, task: str) -> dict[str, Array]:
    """Return `plain_scores` and the threshold scores of pixels, which are named as in "thresholds/median/pavpu"."""
    scores = plain_scores(rows, pool, (score.name for score in scoring.chosen(task)))
    if "thresholds" in scoring.wanted(task):
        rules = scoring.rules(task)
        by_name = certainty_scores(rows, pool, scoring.protocol, 0, slice(0, len(rules)))
        for index, rule in enumerate(rules):
            scores |= {f"thresholds/{rule}/{name}": values[:, index] for name, values in by_name.items()}
    return scores


def replicates(rows: Rows, scoring: Scoring, task: str, exact_auroc: float | None) -> dict[str, Array]:
    """Return the float64 (REPLICATES,) bootstrap values of each headline score and of AUROC."""
    has_coarse = exact_auroc is not None and "intervals" in scoring.wanted(task)
    coarse = _coarse_histograms(rows, len(scoring.rules(task))) if has_coarse else None
    parts = []
    for pool in resamples(rows):
        parts.append(headline_scores(rows, pool, scoring, task))
        if coarse is not None:
            # Coarse bins lower every replicate by about the same amount, which the exact value reveals.
            drawn, whole = (auroc(torch.from_numpy(each)) for each in (pool.total(coarse), coarse.sum(0)))
            parts[-1]["auroc"] = (drawn - whole + exact_auroc).clip(0, 1)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _coarse_histograms(rows: Rows, rules: int) -> Array:
    """Move each image's right and wrong pixels from its own percentiles to common bins: float64 (images, bins, 2)."""
    cuts, below = rows["cuts"][:, rules:-1], rows["certain"][:, 0, 0, rules:-1]
    edges = np.quantile(cuts[rows["pixels"] > 0], np.linspace(0, 1, _COARSE_BINS), method="lower")
    moved = np.empty((len(cuts), 2, _COARSE_BINS))
    for into, own, (pixels, wrong) in zip(moved, cuts, below.swapaxes(1, 2), strict=True):
        into[:] = np.diff([np.interp(edges, own, side, left=0) for side in (pixels - wrong, wrong)], prepend=0)
    return moved.swapaxes(1, 2)


_WORST = 10


def task_scores(totals: Totals, scoring: Scoring, task: str, header: dict[str, Any]) -> dict[str, Any]:
    """Return the scores of "segmentation" or "depth", after the entries of `header`."""
    rows, wanted, scores = totals.rows, scoring.wanted(task), dict(header)
    for score in scoring.chosen(task):
        if score.formula:
            scores[score.name] = score.formula(rows, Pool.whole(len(rows.ids)))[0]
        if header.get("only_labels") and score.count:  # it needs probabilities
            scores[score.name] = None
        elif score.entries:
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
