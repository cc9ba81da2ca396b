"""`segdepth export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from segdepth.cli import console, options
from segdepth.core.errors import SegdepthError

_SIZE_HELP = "Fix the image's height and width, such as 480x640, and the batch at 1. Default: any size and batch."
_DEVICE_HELP = "Has no effect on the file, which is made on the CPU and runs on any device."
_CAMERA_HELP = "Fix this camera in the file: a ROS, OpenCV or Open3D file, or a 3x3 matrix. Default: an unknown camera."
_PRECISION_HELP = "float16 and int8 make a smaller, faster file with slightly other answers, and need --data."
_DATA_HELP = "A dataset on which a float16 or int8 file is compared with PyTorch, and its calibration checked."
_SPLIT_HELP = "A split of --data that the model was not trained on. Default: the model's own calibration frames."
_PRECISIONS = options.among("float32", "float16", "int8")


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    models: options.OptionalModels = None,
    size: Annotated[str | None, Option(metavar="HxW", help=_SIZE_HELP)] = None,
    working_size: options.Size = None,
    camera: Annotated[Path | None, Option(metavar="FILE", help=_CAMERA_HELP)] = None,
    fov: options.Fov = None,
    flips: options.Flips = False,
    scales: options.Scales = None,
    probs: Annotated[bool, Option("--probs", help="Also give every class's probability, and the class sets.")] = False,
    precision: Annotated[
        str, Option(metavar="float32|float16|int8", help=_PRECISION_HELP, autocompletion=_PRECISIONS)
    ] = "float32",
    data: Annotated[Path | None, Option(metavar="DIR", help=_DATA_HELP)] = None,
    split: Annotated[str | None, Option(metavar="NAME", help=_SPLIT_HELP)] = None,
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
    predictor = load(
        *models or (),
        device="cpu",
        size=options.parse_size(working_size, "--working-size"),
        flips=flips or None,
        scales=options.parse_scales(scales),
    )
    written = export_onnx(
        predictor,
        out,
        size=image_size,
        camera=camera,
        fov=fov,
        probs=probs,
        precision=precision,
        data=data,
        split=split,
        overwrite=overwrite,
    )
    if written:
        for model in predictor.engine.models:
            console.remark(f"Input of {model.name}: {model.input_description}")
        verdict = "it agrees with PyTorch" if precision == "float32" else "it passed the comparison with PyTorch"
        console.say(f"{out}: {out.stat().st_size / 1e6:.1f} MB, and {verdict}")
    else:
        console.say(f"{out}: already there")
