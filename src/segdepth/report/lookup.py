"""Finding a score in a result, and naming it. A score's key is its place in scores.json, such as "depth/rmse"."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from segdepth.metrics.bootstrap import direction, interval, replicates
from segdepth.metrics.results import Result
from segdepth.metrics.settings import TASKS
from segdepth.metrics.summary import threshold_scores, to_json
from segdepth.report.labels import ARROWS, LABELS, TASK_LABELS, THRESHOLD_LABELS
from segdepth.report.table import Column, Measured

Results = Mapping[str, Result]
# Milliseconds per image, with their deviation as the spread. A result may lack one.
Times = Mapping[str, Measured]


def find(scores: Mapping[str, Any], key: str) -> Any:
    """None if it is absent or undefined."""
    found: Any = scores
    for step in key.split("/"):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


def having(results: Results, key: str) -> dict[str, Any]:
    """What each result has at that key, if it has anything."""
    return {name: found for name, result in results.items() if (found := find(result.scores, key)) is not None}


def measured(result: Result, key: str) -> Measured:
    """A score with its interval."""
    task, _, name = key.partition("/")
    return Measured(find(result.scores, key), interval=(find(result.scores, f"{task}/intervals") or {}).get(name))


def label(key: str) -> str:
    return (LABELS | THRESHOLD_LABELS)[key.rpartition("/")[2]]


def better(key: str) -> Literal["higher", "lower"] | None:
    name = key.partition("/")[2]
    found = "higher" if "/areas/" in name else direction(name)
    return None if found is None else "higher" if found == "higher" else "lower"


def column(key: str) -> Column:
    return Column(label(key), TASK_LABELS[key.partition("/")[0]], better(key))


def difference_column(key: str, digits: int = 3) -> Column:
    """No cell is marked as best, but the title says which sign is."""
    return replace(column(key), title=label(key) + ARROWS[better(key)], better=None, digits=digits, signed=True)


def compared_scores(comparison: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a comparison.json, by their score's key."""
    tasks = [task for task in TASKS if comparison[task]]
    return {f"{task}/{name}": entry for task in tasks for name, entry in comparison[task]["scores"].items()}


def times_of(results: Results) -> Times:
    """Those that `evaluate` measured; none if they come from different hardware, which would make them mislead."""
    times = having(results, "time")
    machines = {
        (time["device"], time["threads"], find(results[name].scores, "environment/hardware/processor"))
        for name, time in times.items()
    }
    return {name: Measured(time["mean_ms"], time["std_ms"]) for name, time in times.items() if len(machines) == 1}


def under(result: Result, protocol: str) -> Result:
    """The result as it would have been reported under that protocol, but for the joint scores, which are dropped."""
    if protocol == result.scoring.protocol:
        return result
    scoring = result.scoring.under(protocol)
    scores = result.scores | to_json({"protocol": protocol, "settings": scoring.model_dump(), "joint": None})
    for task in set(TASKS) & set(result.rows):
        rows, changed = result.rows[task], threshold_scores(result.rows[task], scoring, task)
        if "intervals" in scores[task]:
            drawn = replicates(rows, scoring, task, None)
            ends = {name: interval(values, rows.group_count) for name, values in drawn.items()}
            changed["intervals"] = scores[task]["intervals"] | ends
        scores[task] = scores[task] | to_json(changed)
    return replace(result, scores=scores)
