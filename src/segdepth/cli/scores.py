"""What `score` and `evaluate` share: their scoring options, and the tables of a result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from segdepth.cli import completion, console
from segdepth.report.labels import ARROWS, COVERAGE_LABELS, LABELS, THRESHOLD_LABELS

if TYPE_CHECKING:
    from segdepth.metrics.settings import Scoring

# metrics.settings has these too, but is too slow to import for --help.
TASKS = ("segmentation", "depth")
PROTOCOLS = completion.among("masked", "paper")
_MEASURES = ("auto", "total", "aleatoric", "epistemic", "own")

Protocol = Annotated[
    str,
    Option(
        metavar="masked|paper",
        help="In the threshold scores, pixels without truth count nowhere (masked) or as inaccurate (paper).",
        autocompletion=PROTOCOLS,
    ),
]
Scores = Annotated[
    str | None, Option(metavar="NAME,...", help="Compute only these, as in miou,ece,rmse. Default: all.")
]
ClassUncertainty = Annotated[
    str,
    Option(
        metavar="KIND",
        help="What ranks the labels: the total, aleatoric or epistemic entropy, confidence (1 − top probability), "
        "or own (a saved map). auto is own if there is one, else total.",
        autocompletion=completion.among(*_MEASURES, "confidence"),
    ),
]
DepthUncertainty = Annotated[
    str,
    Option(
        metavar="KIND",
        help="What ranks the depths: the total, aleatoric or epistemic variance, relative (deviation ÷ depth), "
        "or own (a saved map). auto is own if there is one, else total.",
        autocompletion=completion.among(*_MEASURES, "relative"),
    ),
]
RobustFactors = Annotated[
    list[float] | None,
    Option(
        "--robust-factor",
        metavar="F",
        help="Also score the threshold median + F deviations, besides F = 1 and 2. Repeatable.",
    ),
]
ClassThreshold = Annotated[
    float | None, Option(metavar="U", help="Also score with labels above this uncertainty as uncertain.")
]
DepthThreshold = Annotated[float | None, Option(metavar="U", help="The same for depths.")]
EigenCrop = Annotated[bool, Option("--eigen-crop", help="Score depth only inside Eigen's window of an NYUv2 frame.")]


def scoring(parameters: Mapping[str, Any]) -> "Scoring":
    """The settings from a command's parameters, of which those above are named as the fields of `Scoring`."""
    from segdepth.core.config import parse
    from segdepth.metrics.settings import Scoring

    given = {name: value for name, value in parameters.items() if name in Scoring.model_fields and value is not None}
    if "scores" in given:
        given["scores"] = [name.strip() for name in given["scores"].split(",")]
    return parse(Scoring, given, "The scoring options")


def print_scores(scores: Mapping[str, Any]) -> None:
    """Shows the content of a scores.json."""
    for task in TASKS:
        if scores[task] is not None:
            _print_task(task, scores[task])
    _print_thresholds(scores)
    _print_promises(scores)


def number(value: float | None, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign}.4f}"


def span(interval: list[float] | None, sign: str = "") -> str:
    return "" if interval is None else f"{number(interval[0], sign)} to {number(interval[1], sign)}"


def _print_task(task: str, scores: Mapping[str, Any]) -> None:
    from segdepth.metrics.bootstrap import direction

    intervals = scores.get("intervals", {})
    rows = [
        [label + ARROWS[direction(name)], number(scores[name]), span(intervals.get(name))]
        for name, label in LABELS.items()
        if name in scores
    ]
    if rows:
        uncertainty = scores["uncertainty"] or "none"
        console.say(
            f"{task.title()}: {scores['images']} images, {scores['pixels']:,} pixels, uncertainty: {uncertainty}"
        )
        console.print_table(["score", "value", "95 % interval"], rows)


def _print_promises(scores: Mapping[str, Any]) -> None:
    rows = []
    for task in TASKS:
        block = (scores[task] or {}).get("calibrated", {})
        for name, (label, relation, key) in COVERAGE_LABELS.items():
            promise = f"{relation} {block[key]:g}" if block.get(key) else ""
            if promise or block.get(name) is not None:
                reached = number(block[name]), span(block.get("intervals", {}).get(name))
                rows.append([f"{task}, {label}", promise, *reached])
    if alarm := scores.get("unfamiliar"):
        promise = f"≤ {alarm['false_alarms']:.3g}"
        rows.append(["share of unfamiliar frames", promise, number(alarm["share"]), span(alarm["interval"])])
    if rows:
        console.say("Calibration: its promises are for images like the calibration frames")
        console.print_table(["score", "promised", "reached", "95 % interval"], rows)


def _print_thresholds(scores: Mapping[str, Any]) -> None:
    rows = [
        [f"{part}, {rule}", *(number(values[name]) for name in THRESHOLD_LABELS)]
        for part in (*TASKS, "joint")
        for rule, values in (scores[part] or {}).get("thresholds", {}).items()
        if values["pavpu"] is not None
    ]
    if rows:
        console.say(f"Thresholds, protocol: {scores['protocol']}")
        console.print_table(["task, threshold", *THRESHOLD_LABELS.values()], rows)
