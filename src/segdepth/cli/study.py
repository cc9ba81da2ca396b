"""`segdepth study` and `segdepth demo`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from segdepth.cli import console, options
from segdepth.core.errors import SegdepthError

if TYPE_CHECKING:
    from segdepth.study.estimate import Cost, Forecast
    from segdepth.study.state import Status

_PLAN_HELP = "A TOML file, or a name from `segdepth show`."
_SET_HELP = "Change a key of the plan, as in training.epochs=20. Repeatable."
_ONLY_HELP = "Run only these jobs and what they need, as in 'scores/*joint*'. --dry-run lists them. Repeatable."
_GPUS_HELP = "Run one job on each of this machine's GPUs: how many, all, or a list such as 0,2."
_OVERWRITE_HELP = "Do the chosen jobs again. Each keeps its old result until the new one is complete."


def study(
    plan: Annotated[str, Argument(metavar="PLAN", help=_PLAN_HELP, autocompletion=options.complete_plans)],
    out: options.Out,
    data: Annotated[Path | None, Option(metavar="DIR", help="The dataset. Default: the plan's.")] = None,
    changes: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=_SET_HELP)] = None,
    only: Annotated[list[str] | None, Option(metavar="GLOB", help=_ONLY_HELP)] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the jobs, and estimate their time and disk.")] = False,
    gpus: Annotated[str | None, Option(metavar="N|all|LIST", help=_GPUS_HELP)] = None,
    slurm: Annotated[bool, Option("--slurm", help="Submit the jobs to Slurm, or show their state.")] = False,
    no_images: options.NoImages = False,
    device: options.Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help=_OVERWRITE_HELP)] = False,
) -> None:
    """Run the paper's study, or a plan of your own.

    Trains and scores every method in the plan, and writes report.html to --out. The same command does what is missing
    or changed.
    """
    from segdepth.report.study.page import write_study_report
    from segdepth.study.folder import open_study
    from segdepth.study.run import Selection, preview, run_study

    opened = open_study(plan, data, out, changes or (), device)
    selection = Selection(only or (), images=not no_images, overwrite=overwrite)
    if dry_run:
        _print_forecast(*preview(opened, selection))
        return
    statuses, verdicts = run_study(opened, selection, write_study_report, gpus=gpus, slurm=slurm)
    if unfinished := {name: status for name, status in statuses.items() if status.state != "done"}:
        console.print_table(["job", "state"], [[name, _state(status)] for name, status in unfinished.items()])
    elif verdicts and not only:
        for verdict in verdicts:
            console.say(f"{verdict.tag.capitalize()}: {verdict.claim}")
    states = Counter(status.state for status in statuses.values())
    console.say("Jobs: " + ", ".join(f"{count} {state}" for state, count in states.items()))
    options.announce(out)
    if failed := [name for name, status in statuses.items() if status.state == "failed"]:
        others = f" So did {len(failed) - 1} more." if len(failed) > 1 else ""
        raise SegdepthError(f"{failed[0]} failed: {statuses[failed[0]].reason}{others} The same command tries again.")


def _state(status: "Status") -> str:
    """Format a job's state, with its Slurm id and state if it has them."""
    slurm = " ".join(filter(None, (status.slurm_id, status.slurm_state)))
    return status.state + (f" (Slurm job {slurm})" if slurm else "")


def _print_forecast(statuses: Mapping[str, "Status"], forecast: "Forecast") -> None:
    from rich.filesize import decimal

    def cells(cost: "Cost | None") -> list[str]:
        return [_duration(cost.seconds), decimal(round(cost.size)) if cost.size else ""] if cost else ["", ""]

    rows = [[name, _state(status), *cells(forecast.jobs.get(name))] for name, status in statuses.items()]
    if forecast.features.size:
        rows.append(["the feature cache, if it is empty", "", *cells(forecast.features)])
    console.print_table(["job", "state", "time", "disk"], rows)
    if not forecast.jobs:
        console.say(f"All {len(statuses)} jobs are done.")
        return
    total = sum(forecast.jobs.values(), forecast.features)
    console.say(
        f"{len(forecast.jobs)} of {len(statuses)} jobs are left. One after the other on this machine, they take about "
        f"{_duration(total.seconds)} and {decimal(round(total.size))}."
    )


def _duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def demo(
    out: options.Out = Path("runs/demo"), device: options.Device = "auto", overwrite: options.Overwrite = False
) -> None:
    """Run a small study on generated street scenes.

    It takes a few minutes of a CPU, downloads nothing, and writes report.html to --out.
    """
    study("demo", out, device=device, overwrite=overwrite)
