"""Paired comparisons of results on the same frames."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from segdepth.core.config import differences
from segdepth.core.errors import SegdepthError, argument
from segdepth.metrics.results import Result, depth_conditions, resampled
from segdepth.metrics.rows import Array, Pool, Rows, interval
from segdepth.metrics.settings import TASKS
from segdepth.metrics.summary import direction, headline_scores, replicates, to_json

FORMAT = 1
_CSV_HEADER = ("task", "score", "result", "baseline", "value", "low", "high")
_TRUTH_ROUNDING = 1e-6


def compare(results: Mapping[str, Result], protocol: str | None = None) -> dict[str, Any]:
    """Return each result's scores and their differences from each earlier result, with 95 % bootstrap intervals.

    All results are resampled with the same draws, so what is hard for every model cancels. A task is compared among
    the results that have it. With a `protocol`, the results may have been reported under either one.
    """
    if len(results) < 2:
        raise SegdepthError(f"A comparison needs at least two results, and got {len(results)}. Name another.")
    protocol = protocol or _common_protocol(results)
    comparison: dict[str, Any] = {"format": FORMAT, "protocol": protocol, "results": list(results)}
    for task in TASKS:
        having = {name: result for name, result in results.items() if task in result.rows}
        comparison[task] = _compare_task(having, task, protocol) if len(having) > 1 else None
    for name, result in results.items():
        if not any(comparison[task] and task in result.rows for task in TASKS):
            raise SegdepthError(f"{name} shares no task with another of the results. Leave it out.")
    return to_json(comparison)


def _common_protocol(results: Mapping[str, Result]) -> str:
    (first_name, first), *others = results.items()
    for name, result in others:
        if result.scoring.protocol != first.scoring.protocol:
            raise SegdepthError(
                f"{first_name} has the protocol {first.scoring.protocol!r} and {name} {result.scoring.protocol!r}. "
                f"Pass {argument('protocol')} to compare both under one of them."
            )
    return first.scoring.protocol


def _compare_task(results: Mapping[str, Result], task: str, protocol: str) -> dict[str, Any]:
    (first_name, first), *others = results.items()
    for name, result in others:
        _require_same_frames(first_name, first, name, result, task)
        _require_same_truth(first_name, first, name, result, task)
    # A result may not know which images belong together, but pairing needs the same draws for every one.
    grouping = min(results.values(), key=lambda result: result.rows[task].group_count)
    coarsest = grouping.rows[task]
    values: dict[str, dict[str, float]] = {}
    drawn: dict[str, dict[str, Array]] = {}
    for name, result in results.items():
        values[name], drawn[name] = _values(result, result.rows[task].grouped(coarsest.groups), task, protocol)

    scores = {}
    for score in dict.fromkeys(score for each in values.values() for score in each):
        having = {name: (each[score], drawn[name].get(score)) for name, each in values.items() if score in each}
        scores[score] = _compare_score(score, having, coarsest.group_count)
    measures = {name: result.scores[task]["uncertainty"] for name, result in results.items()}
    header = {
        "images": len(coarsest.ids),
        "resampled": resampled(grouping, task),
        **depth_conditions(first.scores[task]),
    }
    return header | {"uncertainty": measures, "scores": scores}


def _values(result: Result, rows: Rows, task: str, protocol: str) -> tuple[dict[str, float], dict[str, Array]]:
    """Return the scores that are defined, and the bootstrap replicates of those that have any."""
    scoring, reported = result.scoring.under(protocol), result.scores[task]
    values = {name: each[0] for name, each in headline_scores(rows, Pool.whole(len(rows.ids)), scoring, task).items()}
    # Some scores, such as AUROC, cannot be computed from the rows, so the reported value stands.
    values = to_json(values) | {name: value for name, value in reported.items() if name not in values}
    defined = {name: value for name, value in values.items() if isinstance(value, float)}
    return defined, replicates(rows, scoring, task, reported.get("auroc"))


def _compare_score(score: str, having: Mapping[str, tuple[float, Array | None]], groups: int) -> dict[str, Any]:
    def spread(draws: Array | None) -> list[float] | None:
        return None if draws is None else interval(draws, groups)

    pairs = []
    for (baseline, (before, before_draws)), (name, (value, draws)) in combinations(having.items(), 2):
        ends = spread(None if draws is None or before_draws is None else draws - before_draws)
        pair = {"result": name, "baseline": baseline, "difference": value - before, "interval": ends}
        pairs.append(pair | {"verdict": verdict(ends, direction(score))})
    values = {name: {"value": value, "interval": spread(draws)} for name, (value, draws) in having.items()}
    return {"better": direction(score), "values": values, "differences": pairs}


def verdict(ends: list[float] | None, better: str | None) -> str | None:
    """Return "better", "worse" or "within noise" for a difference's interval. `better` is "higher" or "lower"."""
    if ends is None or better is None:
        return None
    if ends[0] <= 0 <= ends[1]:
        return "within noise"
    return "better" if (ends[0] > 0) == (better == "higher") else "worse"


def _require_same_frames(first_name: str, first: Result, name: str, second: Result, task: str) -> None:
    ours, theirs = first.rows[task].ids, second.rows[task].ids
    if ours != theirs:
        image = min(set(ours) ^ set(theirs), default=None)
        raise SegdepthError(
            f"{first_name} and {name} are for different frames ({len(ours)} and {len(theirs)} with {task}; {image!r} "
            f"is only in {first_name if image in ours else name}). Score both on the same split of the same data."
        )


def _require_same_truth(first_name: str, first: Result, name: str, second: Result, task: str) -> None:
    if changes := differences(_conventions(first, task), _conventions(second, task)):
        raise SegdepthError(
            f"{name} was scored with other settings than {first_name}: {'; '.join(changes)}. Score both alike."
        )
    # Two datasets may number their frames alike, but then their pixels per class and their summed depths differ.
    ours, theirs = first.rows[task], second.rows[task]
    if task == "depth":
        same = np.isclose(ours["truth"], theirs["truth"], rtol=_TRUTH_ROUNDING, atol=0).reshape(len(ours.ids), -1)
    else:
        same = ours["truth"] == theirs["truth"][:, _class_order(first, second)]
    same = same.all(1) & (ours["pixels"] == theirs["pixels"])
    if not same.all():
        raise SegdepthError(
            f"{first_name} and {name} are for different frames: their {task} truth for {ours.ids[same.argmin()]!r} "
            "differs. Score both on the same data."
        )


def _class_order(first: Result, second: Result) -> list[int]:
    """Return where each class of `first` is in `second`. Two models may list the same classes in different orders."""
    ours, theirs = (result.scores["segmentation"]["per_class"]["name"] for result in (first, second))
    if sorted(ours) == sorted(set(theirs)):
        return [theirs.index(name) for name in ours]
    return list(range(len(ours)))


def _conventions(result: Result, task: str) -> dict[str, Any]:
    """Return the settings of a task that must be equal for two results to be compared."""
    if task == "depth":
        scores, scoring = result.scores[task], result.scoring
        fitting = {"align": scoring.align, "known_points": scores.get("known_points", 0)}
        return {"depth_range": scores["range"], "eigen_crop": scoring.eigen_crop, **fitting}
    return {"classes": result.rows[task]["truth"].shape[1], "bins": result.scoring.bins}


def csv_table(comparison: Mapping[str, Any]) -> tuple[list[str], list[list[object]]]:
    """Return a header, and a line for each value and each difference. Depth's lines end in its conditions, if any."""
    conditions, lines = depth_conditions(comparison["depth"]), []
    for task in filter(comparison.get, TASKS):
        ending = [value if task == "depth" else None for value in conditions.values()]
        lines += [[task, *line, *ending] for line in _csv_lines(comparison[task]["scores"])]
    return [*_CSV_HEADER, *conditions], lines


def _csv_lines(scores: Mapping[str, Any]) -> Iterator[list[object]]:
    for score, entry in scores.items():
        for name, each in entry["values"].items():
            yield [score, name, None, each["value"], *(each["interval"] or (None, None))]
        for pair in entry["differences"]:
            yield [score, pair["result"], pair["baseline"], pair["difference"], *(pair["interval"] or (None, None))]
