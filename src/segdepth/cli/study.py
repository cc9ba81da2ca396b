"""`segdepth study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segdepth.cli import options


def study(
    plan: Annotated[str, Argument(metavar="PLAN", help="A TOML file, or a name from `segdepth show`.")],
    out: options.Out,
    data: Annotated[Path | None, Option(metavar="DIR", help="The dataset. Default: the plan's.")] = None,
    changes: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a plan's key.")] = None,
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Only these jobs, and what they need.")] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train, score and report all that a plan asks for. The same command does what is missing or changed."""
    from segdepth.study.jobs import list_jobs
    from segdepth.study.opening import check_data, claim_study, discard, generate_data, open_study, select, with_needs
    from segdepth.study.running import run_here

    opened = open_study(plan, data, out, changes or (), device)
    with claim_study(opened, overwrite):
        generate_data(opened)
    check_data(opened)
    jobs = list_jobs(opened)
    chosen = select(jobs, only or ())
    if overwrite:
        discard(opened, chosen)
    run_here(opened, with_needs(jobs, chosen))
