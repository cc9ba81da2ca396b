"""`segdepth predict` and `segdepth export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from segdepth.cli import console, options
from segdepth.core.errors import SegdepthError

if TYPE_CHECKING:
    from segdepth.inference.engine import Engine

_IMAGES_HELP = "Any image that Pillow reads, and HEIC with the extra heic. A folder is searched with its subfolders."
_MODEL_HELP = f"{options.OPTIONAL_MODEL_HELP} Repeatable."
_BITS_HELP = "How many bits the camera fills, if it stores fewer than 16 in 16-bit images."
_ARRAYS_HELP = "Also write <id>.npz with the probabilities, as `segdepth score` reads it."


def predict(
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER", help=_IMAGES_HELP)],
    out: options.Out,
    model: Annotated[
        list[str] | None,
        Option("--model", metavar="MODEL", help=_MODEL_HELP, autocompletion=options.complete_models),
    ] = None,
    arrays: Annotated[bool, Option("--arrays", help=_ARRAYS_HELP)] = False,
    no_overview: Annotated[bool, Option("--no-overview", help="Leave out the overview pictures.")] = False,
    bits: Annotated[int | None, Option(metavar="N", min=8, max=16, help=_BITS_HELP)] = None,
    size: options.Size = None,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Write classes, depth and their uncertainties for images.

    Each image gets a PNG for each map, and <id>.overview.png, which shows them all. predictions.json has the units and
    the class names. Images that are already in --out are passed over.
    """
    from segdepth.inference.engine import open_engine
    from segdepth.inference.predict import predict_files
    from segdepth.inference.sources import name_images
    from segdepth.storage.run_dir import require_apart

    require_apart(out, model or ())
    named = name_images(images)
    engine = open_engine(model or (), device=device, samples=samples, seed=seed, size=options.parse_size(size))
    _show_working_size(engine)
    done = predict_files(engine, named, out, arrays=arrays, overview=not no_overview, bits=bits, overwrite=overwrite)
    counts = {
        "predicted": done.written,
        "already there": done.kept,
        "failed": done.failed,
        "unfamiliar": done.unfamiliar,
    }
    console.say(f"{out}: " + ", ".join(f"{count} {what}" for what, count in counts.items() if count))
    if done.failed:
        raise Exit(1)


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
        _show_working_size(predictor.engine)
        console.say(f"{out}: {out.stat().st_size / 1e6:.1f} MB, and it agrees with PyTorch")
    else:
        console.say(f"{out}: already there")


def _show_working_size(engine: "Engine") -> None:
    for model in engine.models:
        console.remark(f"Input of {model.name}: {model.preprocess.describe()}")
