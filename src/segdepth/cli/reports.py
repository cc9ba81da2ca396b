"""What the commands that write a report share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from segdepth.cli import console

NoImages = Annotated[
    bool, Option("--no-images", help="Keep every frame out of the report and its folder, as some licences demand.")
]


def announce(out: Path) -> None:
    console.say(f"The report is {out / 'report.html'}")
