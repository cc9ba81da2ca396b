"""The commands that write a model: `train`, `calibrate` and `distill`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from segdepth.cli import console, options

if TYPE_CHECKING:
    from segdepth.inference.predictor import Predictor

_RECIPE_HELP = "A TOML file, or a name from `segdepth show`. For your own dataset, start with own-data."
_SPLIT_HELP = "A split that was not trained on. Default: the model's own calibration part."
_LEVEL_HELP = "The share of an image's pixels that class sets and depth intervals cover, on average."
_ALARMS_HELP = "The share of ordinary images that may be called unfamiliar."
_UNLABELLED_HELP = "Further images to learn from, without ground truth. Repeatable."
_STUDENT_RECIPE_HELP = "The student's: a TOML file, or a name from `segdepth show`. Default: the teacher's."
_SEED_HELP = "Seeds every random draw. Default: the recipe's."


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help=_RECIPE_HELP, autocompletion=options.complete_recipes)],
    data: options.Data,
    out: options.OutModel,
    changes: options.RecipeChanges = None,
    split: options.TrainingSplit = "train",
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model or an ensemble. The same command resumes it."""
    from segdepth.api import training

    predictor = training.train(recipe, data, _settings(changes), out, split=split, device=device, overwrite=overwrite)
    _print_calibration(predictor)
    console.say(f"The model is in {out}")


def calibrate(
    models: options.Models,
    data: options.Data,
    out: options.OutModel,
    split: Annotated[str | None, Option(metavar="NAME", help=_SPLIT_HELP)] = None,
    level: Annotated[float, Option(metavar="SHARE", help=_LEVEL_HELP)] = 0.9,
    risk: Annotated[float, Option(metavar="SHARE", help="The share of trusted pixels that may be wrong.")] = 0.1,
    class_risk: Annotated[float | None, Option(metavar="SHARE", help="--risk for the labels alone.")] = None,
    depth_risk: Annotated[float | None, Option(metavar="SHARE", help="--risk for the depths alone.")] = None,
    zoom_risk: Annotated[float | None, Option(metavar="SHARE", help="A higher risk for long lenses.")] = None,
    false_alarms: Annotated[float, Option(metavar="SHARE", help=_ALARMS_HELP)] = 0.05,
    per_class: Annotated[bool, Option("--per-class", help="Make the class sets cover each true class.")] = False,
    no_check: Annotated[bool, Option("--no-check", help="Calibrate depth that is evidently not in metres.")] = False,
    no_cache: options.NoCache = False,
    device: options.Device = "auto",
    samples: options.Samples = None,
    flips: options.Flips = False,
    scales: options.Scales = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Calibrate a model's uncertainty on held-out frames.

    Fits temperature scaling, conformal class sets and depth intervals, masks of trusted pixels and a detector of
    unfamiliar images, and writes them with the unchanged weights to a new model.
    """
    from segdepth.api import training
    from segdepth.inference.predictor import load

    predictor = training.calibrate(
        load(
            *models, device=device, samples=samples, seed=seed, flips=flips or None, scales=options.parse_scales(scales)
        ),
        data,
        split,
        level=level,
        risk=risk,
        per_class=per_class,
        class_risk=class_risk,
        depth_risk=depth_risk,
        zoom_risk=zoom_risk,
        false_alarms=false_alarms,
        cache=not no_cache,
        check=not no_check,
        out=out,
        overwrite=overwrite,
    )
    _print_calibration(predictor)
    console.say(f"The model is in {out}")


def distill(
    models: options.Models,
    data: options.Data,
    out: options.OutModel,
    split: options.TrainingSplit = "train",
    unlabelled: Annotated[list[Path] | None, Option(metavar="DIR", help=_UNLABELLED_HELP)] = None,
    recipe: Annotated[
        str | None,
        Option("--recipe", metavar="RECIPE", help=_STUDENT_RECIPE_HELP, autocompletion=options.complete_recipes),
    ] = None,
    changes: options.RecipeChanges = None,
    device: options.Device = "auto",
    samples: options.Samples = None,
    flips: options.Flips = False,
    scales: options.Scales = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help=_SEED_HELP)] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compress an ensemble into a single pass.

    Trains one student to predict what MODEL, its teacher, does. The same command resumes it.
    """
    from segdepth.api import training
    from segdepth.inference.predictor import load

    settings = _settings(changes)
    if seed is not None:
        settings["seed"] = seed
    # Only the copy that teaches has to be on the device.
    teacher = load(*models, device="cpu", samples=samples, flips=flips or None, scales=options.parse_scales(scales))
    predictor = training.distill(
        teacher,
        data,
        out,
        recipe=recipe,
        settings=settings,
        split=split,
        unlabelled=unlabelled or (),
        device=device,
        overwrite=overwrite,
    )
    _print_calibration(predictor)
    console.say(f"The student is in {out}")


def _settings(changes: Sequence[str] | None) -> dict[str, Any]:
    """Return the values of --set as a nested dict."""
    from segdepth.core.config import apply_change
    from segdepth.training.recipe import PATH_KEYS

    settings: dict[str, Any] = {}
    for change in changes or ():
        apply_change(settings, change, PATH_KEYS)
    return settings


def _print_calibration(predictor: "Predictor") -> None:
    from segdepth.core.calibration import describe_calibration

    if not (calibration := predictor.engine.calibration):
        return
    console.say(f"Temperature {calibration.temperature:.3f}")
    if not calibration.lenses:
        console.say(f"Depth scale {calibration.depth_scale:.3f}, variance scale {calibration.variance_scale:.3f}")
    own_lens = calibration.model_copy(update=dict(calibration.lenses[0])) if calibration.lenses else calibration
    for line in describe_calibration(own_lens).values():
        console.say(line)
    if calibration.lenses:
        shortest = calibration.lenses[0].relative_focal
        cases = {f"known, {lens.relative_focal / shortest:.2g}× zoom": lens for lens in calibration.lenses}
        rows = [
            [name, f"{each.depth_scale:.3f}", f"{each.variance_scale:.3f}", f"{trust.kept:.1%}", f"{trust.risk:.1%}"]
            for name, each in [*cases.items(), ("unknown", calibration)]
            if (trust := each.depth_trust)
        ]
        console.print_table(["camera", "depth scale", "variance scale", "depths trusted", "risk"], rows)
