"""`segdepth export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from segdepth.cli import console, options

_SIZE_HELP = "Fix the image's height and width, such as 480x640, and the batch at 1. Default: any size and batch."
_DEVICE_HELP = "Has no effect on the file, which is made on the CPU and runs on any device."


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    models: options.OptionalModels = None,
    size: Annotated[str | None, Option(metavar="HxW", help=_SIZE_HELP)] = None,
    probs: Annotated[bool, Option("--probs", help="Also give every class's probability, and the class sets.")] = False,
    device: Annotated[str, Option(metavar="NAME", help=_DEVICE_HELP, autocompletion=options.DEVICES)] = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Write a model as one ONNX file.

    The file takes the uint8 image and gives the fused, calibrated outputs. It is written only if it agrees with
    PyTorch. Needs the extra onnx.
    """
    from segdepth.core.devices import choose_device
    from segdepth.export.refusals import parse_size, require_onnx

    choose_device(device)
    fixed = None if size is None else parse_size(size)
    require_onnx()

    from segdepth.export.export import export as write_onnx
    from segdepth.inference.predictor import load

    if write_onnx(load(*models or (), device="cpu"), out, size=fixed, probs=probs, overwrite=overwrite):
        console.say(f"{out}: {out.stat().st_size / 1e6:.1f} MB, and it agrees with PyTorch")
    else:
        console.say(f"{out}: already there")
