"""From one result's rows to each score and its replicates."""

import numpy as np

from segdepth.metrics.headline import certainty_scores, headline_scores, replicates
from segdepth.metrics.results import Result
from segdepth.metrics.rows import REPLICATES, Array, Pool, Rows, resamples
from segdepth.metrics.settings import Scoring
from segdepth.metrics.thresholds import PERCENTILES

EQUAL_SHARE = "at_equal_share"


def resampled(result: Result, task: str, protocol: str, ids: frozenset[str] | None = None) -> dict[str, Array]:
    """float64 (1 + replicates,) for each score that is defined; NaN after the first where there is no interval.

    With `ids`, for those frames alone and without AUROC, which is exact only for a whole result.
    """
    rows, scoring, auroc = result.rows[task], result.scoring.under(protocol), result.scores[task].get("auroc")
    if ids is not None and not ids.issuperset(rows.ids):
        rows, auroc = _only(rows, ids), None
        if not rows.ids:
            return {}
    whole = Pool.whole(len(rows.ids))
    values = headline_scores(rows, whole, scoring, task) | _at_equal_share(rows, whole, scoring, task)
    values["auroc"] = np.array([auroc], dtype=np.float64)
    drawn = {}
    if rows.group_count > 1:
        parts = [_at_equal_share(rows, pool, scoring, task) for pool in resamples(rows)]
        drawn = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        drawn |= replicates(rows, scoring, task, auroc)
    none = np.full(REPLICATES, np.nan)
    return {name: np.append(value, drawn.get(name, none)) for name, value in values.items() if np.isfinite(value[0])}


def _only(rows: Rows, ids: frozenset[str]) -> Rows:
    kept = [index for index, image in enumerate(rows.ids) if image in ids]
    columns = {name: column[kept] for name, column in rows.columns.items() if name != "group"}
    return Rows([rows.ids[index] for index in kept], columns).grouped(rows.groups[kept])


def _at_equal_share(rows: Rows, pool: Pool, scoring: Scoring, task: str) -> dict[str, Array]:
    """For each rule, p(uncertain|inaccurate) of the percentile that keeps as many pixels."""
    if "thresholds" not in scoring.wanted(task):
        return {}
    rules = scoring.rules(task)
    scores = certainty_scores(rows, pool, scoring.protocol, 0, slice(0, len(rules) + PERCENTILES + 1))
    sets = zip(scores["p_certain"], scores["p_uncertain_inaccurate"], strict=True)
    found = np.array([np.interp(kept[: len(rules)], kept[len(rules) :], hit[len(rules) :]) for kept, hit in sets])
    return {f"thresholds/{rule}/{EQUAL_SHARE}": found[:, index] for index, rule in enumerate(rules)}
