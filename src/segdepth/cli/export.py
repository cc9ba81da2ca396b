"""`segdepth export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from segdepth.cli import console, options
from segdepth.core.errors import SegdepthError

_SIZE_HELP = "Fix the image's height and width, such as 480x640, and the batch at 1. Default: any size and batch."
_DEVICE_HELP = "Has no effect on the file, which is made on the CPU and runs on any device."


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    models: options.OptionalModels = None,
    size: Annotated[str | None, Option(metavar="HxW", help=_SIZE_HELP)] = None,
    working_size: options.Size = None,
    probs: Annotated[bool, Option("--probs", help="Also give every class's probability, and the class sets.")] = False,
    device: Annotated[str, Option(metavar="NAME", help=_DEVICE_HELP, autocompletion=options.DEVICES)] = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Write a model as one ONNX file.

    The file takes the uint8 image and gives the fused, calibrated outputs. It is written only if it agrees with
    PyTorch. Needs the extra onnx.
    """
    from segdepth.api.export import export_onnx
    from segdepth.core.devices import choose_device
    from segdepth.inference.predictor import load

    choose_device(device)
    image_size = options.parse_size(size)
    if isinstance(image_size, str):
        raise SegdepthError(f"--size {size} is no image size. Give one such as 480x640, or use --working-size {size}.")
    predictor = load(*models or (), device="cpu", size=options.parse_size(working_size, "--working-size"))
    if export_onnx(predictor, out, size=image_size, probs=probs, overwrite=overwrite):
        for model in predictor.engine.models:
            console.remark(f"Input of {model.name}: {model.preprocess.describe()}")
        console.say(f"{out}: {out.stat().st_size / 1e6:.1f} MB, and it agrees with PyTorch")
    else:
        console.say(f"{out}: already there")
