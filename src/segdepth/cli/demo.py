"""`segdepth demo`."""

from pathlib import Path

from segdepth.cli import options
from segdepth.cli.study import study


def demo(
    out: options.Out = Path("runs/demo"), device: options.Device = "auto", overwrite: options.Overwrite = False
) -> None:
    """Run a small study on generated street scenes.

    It takes a few minutes of a CPU, downloads nothing, and writes report.html to --out.
    """
    study("demo", out, device=device, overwrite=overwrite)
