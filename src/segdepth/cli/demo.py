"""`segdepth demo`."""

from pathlib import Path

from segdepth.cli import options
from segdepth.cli.study import study


def demo(
    out: options.Out = Path("runs/demo"), device: options.Device = "auto", overwrite: options.Overwrite = False
) -> None:
    """Run the whole study in miniature on generated street scenes, and write its report."""
    study("demo", out, device=device, overwrite=overwrite)
