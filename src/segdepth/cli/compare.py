"""`segdepth compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from segdepth.cli import console, options, reports
from segdepth.cli.scores import PROTOCOLS, TASKS, number, span
from segdepth.report.labels import ARROWS, LABELS, THRESHOLD_LABELS

_SHOWN_RULES = ("mean", "median")
_PROTOCOL_HELP = "For the threshold scores. Default: the results' own, which must then agree."


def compare(
    results: Annotated[list[Path], Argument(metavar="RESULTS", help="Two or more folders from evaluate or score.")],
    out: options.Out,
    protocol: Annotated[
        str | None, Option(metavar="masked|paper", help=_PROTOCOL_HELP, autocompletion=PROTOCOLS)
    ] = None,
    no_images: reports.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare results on the same frames.

    Each difference gets a paired 95 % interval. The terminal shows each result against the first; the files hold
    every pair and every threshold.
    """
    from segdepth.evaluation.comparison import compare_folders

    comparison = compare_folders(results, out, protocol, images=not no_images, overwrite=overwrite)
    for task in TASKS:
        if comparison[task] is not None:
            _print_differences(task, comparison[task], comparison["protocol"])
    console.say(f"All pairs are in {out / 'comparison.json'} and comparison.csv")
    reports.announce(out)


def _print_differences(task: str, comparison: Mapping[str, Any], protocol: str) -> None:
    labels = LABELS | {
        f"thresholds/{rule}/{name}": f"{label}, {rule}"
        for rule in _SHOWN_RULES
        for name, label in THRESHOLD_LABELS.items()
    }
    shown = {label: comparison["scores"][name] for name, label in labels.items() if name in comparison["scores"]}
    baseline, *others = comparison["uncertainty"]
    for name in others:
        rows = [
            [
                label + ARROWS[entry["better"]],
                *(number(entry["values"][each]["value"]) for each in (baseline, name)),
                number(pair["difference"], "+"),
                span(pair["interval"], "+"),
                pair["verdict"] or "",
            ]
            for label, entry in shown.items()
            for pair in entry["differences"]
            if entry["better"] and (pair["baseline"], pair["result"]) == (baseline, name)
        ]
        console.say(f"{task.title()}: {name} against {baseline}, {comparison['images']} images, protocol: {protocol}")
        console.print_table(["score", baseline, name, "difference", "95 % interval", ""], rows)
