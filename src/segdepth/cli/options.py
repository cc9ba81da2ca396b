"""The arguments and options that several commands share, and their shell completion."""

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from segdepth.cli import console
from segdepth.core.errors import SegdepthError
from segdepth.storage.resources import bundled_models, shipped_plans, shipped_recipes


def among(*choices: str) -> Callable[[], list[str]]:
    """Return a completer that offers these choices."""
    return lambda: list(choices)


def complete_recipes(incomplete: str) -> list[str]:
    return _with_files(shipped_recipes(), incomplete)


def complete_plans(incomplete: str) -> list[str]:
    return _with_files(shipped_plans(), incomplete)


def complete_models(incomplete: str) -> list[str]:
    """Offer the bundled models, unless a path matches: most models are folders, which any offer would hide."""
    return [] if _paths(incomplete) else list(bundled_models())


def _with_files(names: Iterable[str], incomplete: str) -> list[str]:
    """Offer the matching names and TOML files. Any offer turns the shell's own completion of paths off."""
    matching = [name for name in names if name.startswith(incomplete)]
    return matching and matching + _paths(incomplete, ".toml")


def _paths(start: str, ending: str = "") -> list[str]:
    return sorted(glob.glob(f"{glob.escape(start)}*{ending}"))  # noqa: PTH207 (Path.glob takes no absolute pattern)


DATA_HELP = "A dataset: Cityscapes, NYUv2, a labelling tool's export, or a folder with a dataset.toml."
MODEL_HELP = (
    "A model folder, a bundled model's name, or a checkpoint of transformers (folder or hub name). "
    "Several make a deep ensemble."
)
OPTIONAL_MODEL_HELP = f"{MODEL_HELP} Default: the bundled model for indoor scenes."
DEVICES = among("auto", "cpu", "cuda", "mps")
PROTOCOLS = among("masked", "paper")
_MEASURES = ("auto", "total", "aleatoric", "epistemic", "own")

Models = Annotated[list[str], Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=complete_models)]
OptionalModels = Annotated[
    list[str] | None, Argument(metavar="MODEL", help=OPTIONAL_MODEL_HELP, autocompletion=complete_models)
]

Data = Annotated[Path, Option(metavar="DIR", help=DATA_HELP)]
Split = Annotated[
    str | None, Option(metavar="NAME", help="The split to score. Default: val for Cityscapes, test elsewhere.")
]
TrainingSplit = Annotated[str, Option(metavar="NAME", help="The split to train on and to hold frames out of.")]
RecipeChanges = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe, as in epochs=20. Repeatable."),
]

Out = Annotated[Path, Option(metavar="DIR", help="A new folder, or one with this command's earlier work.")]
OutModel = Annotated[Path, Option(metavar="MODEL", help="The model's folder: a new one, or that of a run to resume.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier work in --out, once the new work is complete.")]

Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.", autocompletion=DEVICES)]
Samples = Annotated[
    int | None, Option(metavar="N", min=1, help="Passes of an MC dropout model. Default: what the model records.")
]
Seed = Annotated[int, Option(metavar="N", min=0, help="Seeds every random draw.")]
Bits = Annotated[
    int | None,
    Option(
        metavar="N", min=8, max=16, help="How many bits the camera fills, if it stores fewer than 16 in 16-bit images."
    ),
]
NoCache = Annotated[bool, Option("--no-cache", help="Keep no features of a frozen encoder on disk.")]
Size = Annotated[
    str | None,
    Option(metavar="HxW|whole", help="The size at which the network sees an image. Default: what the model records."),
]
Flips = Annotated[bool, Option("--flips", help="Also predict each image mirrored, as further samples.")]
Scales = Annotated[
    str | None, Option(metavar="F,...", help="Predict at these multiples of the working size, as in 0.75,1,1.25.")
]
Fast = Annotated[
    bool,
    Option(
        "--fast",
        help="On a GPU, predict in float16, and compile each image size that repeats, which takes a minute or more.",
    ),
]

CameraFile = Annotated[
    Path | None,
    Option(
        "--camera",
        metavar="FILE",
        help="The camera's intrinsics: a ROS, OpenCV or Open3D file, or a 3x3 matrix. "
        "Default: the dataset's, or the photo's EXIF.",
    ),
]
Fov = Annotated[
    float | None, Option("--fov", metavar="DEGREES", help="In place of --camera: the field of view from left to right.")
]
KnownDepth = Annotated[
    Path | None,
    Option(
        "--known-depth",
        metavar="PATH",
        help="Measured depths, with 0 where there is none: a map for one image, or a folder with one for each id.",
    ),
]
KnownDepthUnit = Annotated[
    float | None,
    Option("--known-depth-unit", metavar="METRES", help="What a stored 1 means, such as 0.001 for millimetres."),
]

NoImages = Annotated[
    bool, Option("--no-images", help="Keep every frame out of the report and its folder, as some licences demand.")
]

# The settings of the scores. A command names them as the fields of `Scoring`.
Protocol = Annotated[
    str,
    Option(
        metavar="masked|paper",
        help="In the threshold scores, pixels without truth count nowhere (masked) or as inaccurate (paper).",
        autocompletion=PROTOCOLS,
    ),
]
Scores = Annotated[
    str | None, Option(metavar="NAME,...", help="Compute only these, as in miou,ece,rmse. Default: all.")
]
ClassUncertainty = Annotated[
    str,
    Option(
        metavar="KIND",
        help="What ranks the labels: the total, aleatoric or epistemic entropy, confidence (1 - top probability), "
        "or own (a saved map). auto is own if there is one, else total.",
        autocompletion=among(*_MEASURES, "confidence"),
    ),
]
DepthUncertainty = Annotated[
    str,
    Option(
        metavar="KIND",
        help="What ranks the depths: the total, aleatoric or epistemic variance, relative (deviation / depth), "
        "or own (a saved map). auto is own if there is one, else total.",
        autocompletion=among(*_MEASURES, "relative"),
    ),
]
RobustFactors = Annotated[
    list[float] | None,
    Option(
        "--robust-factor",
        metavar="F",
        help="Also score the threshold median + F deviations, besides F = 1 and 2. Repeatable.",
    ),
]
ClassThreshold = Annotated[
    float | None, Option(metavar="U", help="Also score with labels above this uncertainty as uncertain.")
]
DepthThreshold = Annotated[float | None, Option(metavar="U", help="The same for depths.")]
NoCheck = Annotated[bool, Option("--no-check", help="Score predicted depth even if it is evidently not in metres.")]
EigenCrop = Annotated[bool, Option("--eigen-crop", help="Score depth only inside Eigen's window of an NYUv2 frame.")]


def parse_size(text: str | None, flag: str = "--size") -> tuple[int, int] | Literal["whole"] | None:
    """Return the height and width in a text such as 480x640, or "whole"."""
    if text is None:
        return None
    if text == "whole":
        return "whole"
    if not (found := re.fullmatch(r"([1-9]\d{0,5})[x×]([1-9]\d{0,5})", text.strip().lower())):
        raise SegdepthError(f"{flag} {text} is no size. Give the height and the width in pixels, as in 480x640.")
    return int(found[1]), int(found[2])


def parse_scales(text: str | None) -> tuple[float, ...] | None:
    """Return the factors in a text such as 0.75,1,1.25."""
    if text is None:
        return None
    try:
        return tuple(float(factor) for factor in text.split(","))
    except ValueError:
        raise SegdepthError(f"--scales {text} is no list of numbers. Give one such as 0.75,1,1.25.") from None


def announce(out: Path) -> None:
    """Say where the report is."""
    console.say(f"The report is {out / 'report.html'}")
