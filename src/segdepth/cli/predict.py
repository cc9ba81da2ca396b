"""`segdepth predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from segdepth.cli import completion, console, options

_IMAGES_HELP = "PNG, JPEG, TIFF, WebP or BMP. A folder is searched with its subfolders."
_MODEL_HELP = f"{options.OPTIONAL_MODEL_HELP} Repeatable."
_ARRAYS_HELP = "Also write <id>.npz with the probabilities, as `segdepth score` reads it."


def predict(
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER", help=_IMAGES_HELP)],
    out: options.Out,
    model: Annotated[
        list[str] | None,
        Option("--model", metavar="MODEL", help=_MODEL_HELP, autocompletion=completion.models),
    ] = None,
    arrays: Annotated[bool, Option("--arrays", help=_ARRAYS_HELP)] = False,
    no_overview: Annotated[bool, Option("--no-overview", help="Leave out the overview pictures.")] = False,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Write classes, depth and their uncertainties for images.

    Each image gets a PNG for each map, and <id>.overview.png, which shows them all. predictions.json has the units and
    the class names. Images that are already in --out are passed over.
    """
    from segdepth.core.output import require_apart
    from segdepth.inference.naming import name_images
    from segdepth.inference.predict import predict_files
    from segdepth.inference.predictor import load

    require_apart(out, model or ())
    named = name_images(images, out)
    predictor = load(*model or (), device=device, samples=samples, seed=seed)
    done = predict_files(predictor, named, out, arrays=arrays, overview=not no_overview, overwrite=overwrite)
    counts = {
        "predicted": done.written,
        "already there": done.kept,
        "failed": done.failed,
        "unfamiliar": done.unfamiliar,
    }
    console.say(f"{out}: " + ", ".join(f"{count} {what}" for what, count in counts.items() if count))
    if done.failed:
        raise Exit(1)
