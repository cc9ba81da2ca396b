"""`segdepth predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from segdepth.cli import console, options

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


def _show_working_size(engine: "Engine") -> None:
    for model in engine.models:
        console.remark(f"Input of {model.name}: {model.preprocess.describe()}")
