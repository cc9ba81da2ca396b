"""The scores that follow from the per-image rows alone, and so can be had per image and with intervals."""

from collections.abc import Iterable

import numpy as np

from segdepth.metrics.rows import Array, Pool, Rows, ratio, resamples
from segdepth.metrics.scores import BY_NAME
from segdepth.metrics.scores.ranking import auroc
from segdepth.metrics.settings import PROTOCOLS, Scoring

_COARSE_BINS = 128


def direction(name: str) -> str | None:
    """Whether "higher" or "lower" is better for a score, named as in `headline_scores`; None if neither is."""
    if name.endswith("/p_certain"):
        return None
    if name in BY_NAME:
        return BY_NAME[name].better
    return "higher" if name.startswith("thresholds/") else "lower"


def plain_scores(rows: Rows, pool: Pool, names: Iterable[str]) -> dict[str, Array]:
    """float64 (sets,) for each of those scores that has a formula; NaN where it is undefined."""
    return {name: formula(rows, pool) for name in names if (formula := BY_NAME[name].formula)}


def certainty_scores(rows: Rows, pool: Pool, protocol: str, unit: int, cuts: slice) -> dict[str, Array]:
    """The paper's three scores and the certain share, each float64 (sets, cuts). Unit 0 is pixels, and 1 patches."""
    if "certain" in rows:
        counts = rows["certain"][:, PROTOCOLS.index(protocol), unit]
        counts = np.concatenate([counts[:, cuts], counts[:, -1:]], 1).astype(np.float64)
    else:
        counts = np.zeros((len(rows.ids), cuts.stop - cuts.start + 1, 2))
    if protocol == "masked":
        return _ratios(pool.total(counts))
    return {name: pool.mean(values) for name, values in _ratios(counts).items()}


def _ratios(counts: Array) -> dict[str, Array]:
    certain, wrong_certain, units, wrong = counts[:, :-1, 0], counts[:, :-1, 1], counts[:, -1:, 0], counts[:, -1:, 1]
    return {
        "p_accurate_certain": ratio(certain - wrong_certain, certain),
        "p_uncertain_inaccurate": ratio(wrong - wrong_certain, wrong),
        "pavpu": ratio(certain - wrong_certain + wrong - wrong_certain, units),
        "p_certain": ratio(certain, units),
    }


def headline_scores(rows: Rows, pool: Pool, scoring: Scoring, task: str) -> dict[str, Array]:
    """`plain_scores` and the threshold scores of pixels, which are named as in "thresholds/median/pavpu"."""
    scores = plain_scores(rows, pool, (score.name for score in scoring.chosen(task)))
    if "thresholds" in scoring.wanted(task):
        rules = scoring.rules(task)
        by_name = certainty_scores(rows, pool, scoring.protocol, 0, slice(0, len(rules)))
        for index, rule in enumerate(rules):
            scores |= {f"thresholds/{rule}/{name}": values[:, index] for name, values in by_name.items()}
    return scores


def replicates(rows: Rows, scoring: Scoring, task: str, exact_auroc: float | None) -> dict[str, Array]:
    """float64 (REPLICATES,) for each headline score and AUROC: its values when the images are resampled."""
    has_coarse = exact_auroc is not None and "intervals" in scoring.wanted(task)
    coarse = _coarse_histograms(rows, len(scoring.rules(task))) if has_coarse else None
    parts = []
    for pool in resamples(rows):
        parts.append(headline_scores(rows, pool, scoring, task))
        if coarse is not None:
            # Coarse bins lower every replicate by about the same amount, which the exact value reveals.
            parts[-1]["auroc"] = (auroc(pool.total(coarse)) - auroc(coarse.sum(0)) + exact_auroc).clip(0, 1)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _coarse_histograms(rows: Rows, rules: int) -> Array:
    """float64 (images, bins, 2): each image's right and wrong pixels, moved from its own percentiles to common bins."""
    cuts, below = rows["cuts"][:, rules:-1], rows["certain"][:, 0, 0, rules:-1]
    edges = np.quantile(cuts[rows["pixels"] > 0], np.linspace(0, 1, _COARSE_BINS), method="lower")
    moved = np.empty((len(cuts), 2, _COARSE_BINS))
    for into, own, (pixels, wrong) in zip(moved, cuts, below.swapaxes(1, 2), strict=True):
        into[:] = np.diff([np.interp(edges, own, side, left=0) for side in (pixels - wrong, wrong)], prepend=0)
    return moved.swapaxes(1, 2)


def interval(values: Array, groups: int) -> list[float] | None:
    """The middle 95 % of the replicates in which the score is defined. One group of images shows no spread."""
    defined = values[np.isfinite(values)]
    return None if groups < 2 or len(defined) == 0 else np.quantile(defined, [0.025, 0.975]).tolist()
