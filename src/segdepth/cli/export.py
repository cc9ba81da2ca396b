"""`segdepth export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segdepth.cli import console, options

_SIZE = "Fix the image's height and width, such as 480x640, and the batch at 1. Default: any size and batch."
_DEVICE = "As for the other commands, but every file is made and compared on the CPU."


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    models: Annotated[list[str] | None, Argument(metavar="[MODEL...]", help=options.MODELS_HELP)] = None,
    size: Annotated[str | None, Option(metavar="HxW", help=_SIZE)] = None,
    probs: Annotated[bool, Option("--probs", help="Also give every class's probability, and the class sets.")] = False,
    device: Annotated[str, Option(help=_DEVICE)] = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Write one ONNX file from the image to the fused, calibrated outputs, once it agrees with PyTorch."""
    from segdepth.core.devices import choose_device
    from segdepth.export.refusals import parse_size, require_onnx

    choose_device(device)
    fixed = None if size is None else parse_size(size)
    require_onnx()

    from segdepth.export.export import export as write_onnx
    from segdepth.inference.predictor import load

    if write_onnx(load(*models or (), device="cpu"), out, size=fixed, probs=probs, overwrite=overwrite):
        console.out.print(f"{out}: {out.stat().st_size / 1e6:.1f} MB, and it agrees with PyTorch")
    else:
        console.out.print(f"{out}: already there")
