"""`segdepth predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from segdepth.cli import console, options


def predict(
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...", help="PNG, JPEG, TIFF, WebP or BMP.")],
    out: options.Out,
    model: Annotated[list[str] | None, Option("--model", metavar="MODEL", help=options.MODELS_HELP)] = None,
    arrays: Annotated[bool, Option("--arrays", help="Also write <id>.npz, with the probabilities.")] = False,
    no_overview: Annotated[bool, Option("--no-overview", help="Leave out the overview pictures.")] = False,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Write classes, depth and their uncertainties for images."""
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
    console.out.print(f"{out}: " + ", ".join(f"{count} {what}" for what, count in counts.items() if count))
    if done.failed:
        raise Exit(1)
