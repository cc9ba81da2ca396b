"""Reading scores out of results. A score's key is its place in scores.json, such as "depth/rmse"."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from segdepth.metrics.results import Result
from segdepth.metrics.rows import interval
from segdepth.metrics.settings import TASKS
from segdepth.metrics.summary import direction, replicates, to_json
from segdepth.metrics.thresholds import threshold_scores
from segdepth.report.labels import TASK_LABELS, score_label
from segdepth.report.table import Column, Measured

Results = Mapping[str, Result]
# The time per image of each result that has one, with its standard deviation as the spread.
Times = Mapping[str, Measured]


@dataclass(frozen=True)
class Difference:
    """A result's score minus the baseline's, with the paired 95 % interval if there is one."""

    key: str
    result: str
    baseline: str
    value: float
    interval: list[float] | None

    @property
    def verdict(self) -> Literal["worse", "better", "within noise", "no interval"]:
        if self.interval is None:
            return "no interval"
        low, high = self.interval
        if low <= 0 <= high:
            return "within noise"
        return "better" if (low > 0) == (better(self.key) == "higher") else "worse"


def differences_in(comparison: Mapping[str, Any]) -> list[Difference]:
    """Return every pair of a comparison.json, on every score that has a better direction."""
    return [
        Difference(f"{task}/{name}", pair["result"], pair["baseline"], pair["difference"], pair["interval"])
        for task in TASKS
        if comparison[task]
        for name, entry in comparison[task]["scores"].items()
        if entry["better"]
        for pair in entry["differences"]
    ]


def find(scores: Mapping[str, Any], key: str) -> Any:
    """Return the value at `key`, or None if it is absent or undefined."""
    found: Any = scores
    for step in key.split("/"):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


def find_all(results: Results, key: str) -> dict[str, Any]:
    """Return the value at `key` of each result that has one."""
    return {name: found for name, result in results.items() if (found := find(result.scores, key)) is not None}


def measured(result: Result, key: str) -> Measured:
    """Return a score with its interval."""
    task, _, name = key.partition("/")
    intervals = find(result.scores, f"{task}/intervals") or {}
    return Measured(find(result.scores, key), interval=intervals.get(name))


def better(key: str) -> Literal["higher", "lower"] | None:
    """Return the direction in which a score improves."""
    name = key.partition("/")[2]
    found = "higher" if "/areas/" in name else direction(name)
    if found is None:
        return None
    return "higher" if found == "higher" else "lower"


def score_column(key: str) -> Column:
    """Return a table's column for a score, grouped under its task."""
    return Column(score_label(key), TASK_LABELS[key.partition("/")[0]], better(key))


def times_of(results: Results) -> Times:
    """Return the times in milliseconds, or none if they were measured on different hardware."""
    times = find_all(results, "time")
    machines = {
        (time["device"], time["threads"], find(results[name].scores, "environment/hardware/processor"))
        for name, time in times.items()
    }
    if len(machines) > 1:
        return {}
    return {name: Measured(time["mean_ms"], time["std_ms"]) for name, time in times.items()}


def with_protocol(result: Result, protocol: str) -> Result:
    """Return the result as it would be reported under `protocol`. A change of protocol drops the joint scores."""
    if protocol == result.scoring.protocol:
        return result
    scoring = result.scoring.under(protocol)
    scores = result.scores | to_json({"protocol": protocol, "settings": scoring.model_dump(), "joint": None})
    for task in set(TASKS) & set(result.rows):
        rows = result.rows[task]
        changed = threshold_scores(rows, scoring, task)
        if "intervals" in scores[task]:
            draws = replicates(rows, scoring, task, None)
            intervals = {name: interval(values, rows.group_count) for name, values in draws.items()}
            changed["intervals"] = scores[task]["intervals"] | intervals
        scores[task] = scores[task] | to_json(changed)
    return replace(result, scores=scores)
