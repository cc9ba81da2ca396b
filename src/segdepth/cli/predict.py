"""`segdepth predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from segdepth.cli import console, options
from segdepth.core.errors import SegdepthError

_SOURCES_HELP = (
    "Any image that Pillow reads, HEIC with the extra heic, and videos with the extra video. "
    "A folder is searched with its subfolders."
)
_MODEL_HELP = f"{options.OPTIONAL_MODEL_HELP} Repeatable."
_NOISE_HELP = "The standard deviation of a known depth, as a share of it. Default: 0.01."
_POINTS_HELP = "Also write the trusted pixels as <id>.points.ply, and the table of --regions. Needs a camera."
_ALL_POINTS_HELP = "The same with every pixel, trusted or not, as <id>.all_points.ply."
_REGIONS_HELP = "Also write <id>.regions.csv: each connected region of a class, with its size and distance."
_ARRAYS_HELP = "Also write <id>.npz with the probabilities, as `segdepth score` reads it."
_EVERY_HELP = "Write an image's files for every Nth frame of a video. Default: 1 if any are asked for, else none."


def predict(
    sources: Annotated[list[Path], Argument(metavar="IMAGE_VIDEO_OR_FOLDER", help=_SOURCES_HELP)],
    out: options.Out,
    model: Annotated[
        list[str] | None,
        Option("--model", metavar="MODEL", help=_MODEL_HELP, autocompletion=options.complete_models),
    ] = None,
    camera: options.CameraFile = None,
    fov: options.Fov = None,
    known_depth: options.KnownDepth = None,
    known_depth_unit: options.KnownDepthUnit = None,
    known_depth_noise: Annotated[float | None, Option(metavar="SHARE", min=0, max=1, help=_NOISE_HELP)] = None,
    points: Annotated[bool, Option("--points", help=_POINTS_HELP)] = False,
    all_points: Annotated[bool, Option("--all-points", help=_ALL_POINTS_HELP)] = False,
    regions: Annotated[bool, Option("--regions", help=_REGIONS_HELP)] = False,
    arrays: Annotated[bool, Option("--arrays", help=_ARRAYS_HELP)] = False,
    every: Annotated[int | None, Option(metavar="N", min=1, help=_EVERY_HELP)] = None,
    no_overview: Annotated[bool, Option("--no-overview", help="Leave out the overview pictures and videos.")] = False,
    bits: options.Bits = None,
    size: options.Size = None,
    flips: options.Flips = False,
    scales: options.Scales = None,
    device: options.Device = "auto",
    fast: options.Fast = False,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Predict classes and depth for images and videos.

    Each image gets a PNG for each map, and <id>.overview.png, which shows them all. Each video gets <id>.overview.mp4,
    and <id>.frames.csv with a row for each frame. predictions.json has the units, the class names and the cameras.
    What is already in --out is skipped.
    """
    from segdepth.data.cameras import CameraChoice
    from segdepth.inference.engine import open_engine
    from segdepth.inference.job import Job, KnownDepthFiles
    from segdepth.inference.known_depth import DEFAULT_NOISE
    from segdepth.inference.predict import predict_files
    from segdepth.inference.sources import match_known_depths, name_images
    from segdepth.storage.run_dir import require_apart

    if known_depth is None and (known_depth_unit is not None or known_depth_noise is not None):
        raise SegdepthError("--known-depth-unit and --known-depth-noise describe --known-depth. Give that too.")
    require_apart(out, model or ())
    named, cameras = name_images(sources, known_depth), CameraChoice(camera, fov)
    measured = KnownDepthFiles(
        files=match_known_depths(known_depth, named) if known_depth else {},
        unit=known_depth_unit,
        noise=DEFAULT_NOISE if known_depth_noise is None else known_depth_noise,
    )
    engine = open_engine(
        model or (),
        device=device,
        fast=fast,
        samples=samples,
        seed=seed,
        size=options.parse_size(size),
        flips=flips or None,
        scales=options.parse_scales(scales),
    )
    for each in engine.models:
        console.remark(f"Input of {each.name}: {each.preprocess.describe()}")
    if engine.depth_kind != "metric":
        console.remark(f"This model's depth is {engine.depth_kind}. Only --known-depth gives it metres.")

    wanted = {
        "overview": not no_overview,
        "arrays": arrays,
        "points": points,
        "all_points": all_points,
        "regions": regions or ((points or all_points) and bool(engine.domain.classes)),
    }
    extras = frozenset(kind for kind, is_wanted in wanted.items() if is_wanted)
    job = Job(extras=extras, cameras=cameras, known_depth=measured, every=every, bits=bits)
    done = predict_files(engine, named, out, job, overwrite=overwrite)
    counts = {
        "predicted": done.written,
        "already there": done.kept,
        "failed": done.failed,
        "unfamiliar": done.unfamiliar,
        "cut short": done.cut_short,
    }
    console.say(f"{out}: " + ", ".join(f"{count} {what}" for what, count in counts.items() if count))
    if done.failed or done.cut_short:
        raise Exit(1)
