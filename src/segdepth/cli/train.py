"""The commands that write a model: `train`, `calibrate` and `distill`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from segdepth.cli import completion, console, options

_RECIPE_HELP = "A TOML file, or a name from `segdepth show`. For your own dataset, start with own-data."


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help=_RECIPE_HELP, autocompletion=completion.recipes)],
    data: options.Data,
    out: options.OutModel,
    changes: options.RecipeChanges = None,
    split: options.TrainingSplit = "train",
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model or an ensemble. The same command resumes it."""
    from segdepth.training.recipe import read_recipe
    from segdepth.training.train import train as train_model

    train_model(read_recipe(recipe, changes or ()), data, out, split=split, device=device, overwrite=overwrite)
    console.say(f"The model is in {out}")


if TYPE_CHECKING:
    from segdepth.core.calibration import Calibration

_SPLIT_HELP = "A split that was not trained on. Default: the model's own calibration part."
_LEVEL_HELP = "The share of an image's pixels that class sets and depth intervals cover, on average. Default: 0.9."


def calibrate(
    context: Context,
    models: options.Models,
    data: options.Data,
    out: options.OutModel,
    split: Annotated[str | None, Option(metavar="NAME", help=_SPLIT_HELP)] = None,
    level: Annotated[float | None, Option(metavar="SHARE", help=_LEVEL_HELP)] = None,
    risk: Annotated[
        float | None, Option(metavar="SHARE", help="The share of trusted pixels that may be wrong. Default: 0.1.")
    ] = None,
    class_risk: Annotated[float | None, Option(metavar="SHARE", help="--risk for the labels alone.")] = None,
    depth_risk: Annotated[float | None, Option(metavar="SHARE", help="--risk for the depths alone.")] = None,
    false_alarms: Annotated[
        float | None, Option(metavar="SHARE", help="The share of ordinary frames called unfamiliar. Default: 0.05.")
    ] = None,
    no_cache: options.NoCache = False,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Teach a model which of its answers to trust.

    Fits a temperature, class sets, depth intervals, masks of trusted pixels and an alarm for unfamiliar images, and
    writes them with the unchanged weights to a new model.
    """
    from segdepth.core.calibration import CalibrationTargets
    from segdepth.core.errors import SegdepthError

    given = {
        name: share
        for name in ("risk", *CalibrationTargets.model_fields)
        if (share := context.params[name]) is not None
    }
    for name, share in given.items():
        if not 0 < share < 1:
            raise SegdepthError(f"--{name.replace('_', '-')} {share:g} is no share. Give a number between 0 and 1.")
    both = dict.fromkeys(("class_risk", "depth_risk"), given.pop("risk")) if "risk" in given else {}
    targets = CalibrationTargets(**both | given)
    from segdepth.calibration.calibrate import calibrate as calibrate_models

    calibration = calibrate_models(
        *(models, data, out, targets),
        split=split,
        device=device,
        samples=samples,
        seed=seed,
        cache=not no_cache,
        overwrite=overwrite,
    )
    for line in _promises(calibration) if calibration else ():
        console.say(line)
    console.say(f"This holds for images like the calibration frames. The model is in {out}")


def _promises(fitted: "Calibration") -> list[str]:
    lines = [f"Temperature {fitted.temperature:.3f}, variance scale {fitted.variance_scale:.3f}"]
    for name, cover in (("Class sets", fitted.class_sets), ("Depth intervals", fitted.depth_interval)):
        if cover:
            lines.append(
                f"{name}: cover {100 * cover.level:g} % of an image's pixels, guaranteed on average over images "
                f"({cover.frames} frames)"
            )
    masks = ("labels", "entropy", fitted.class_trust), ("depths", "deviation ÷ depth", fitted.depth_trust)
    for name, measure, trust in masks:
        if trust and trust.threshold is None:
            lines.append(
                f"Trusted {name}: none, since a risk of {100 * trust.risk:g} % cannot be shown ({trust.frames} frames)"
            )
        elif trust:
            lines.append(
                f"Trusted {name}: at most {100 * trust.risk:g} % wrong, {trust.basis} and not guaranteed; "
                f"{measure} up to {trust.threshold:.3g} keeps {100 * trust.kept:.1f} % of the pixels"
            )
    if alarm := fitted.familiarity:
        lines.append(
            f"Unfamiliar: above {alarm.threshold:.3g}, with at most {100 * alarm.false_alarms:.3g} % false alarms "
            f"({alarm.frames} frames, against {alarm.reference_frames} {alarm.reference} frames)"
        )
    return lines


_UNLABELLED_HELP = "Further images to learn from, without truth. Repeatable."
_SEED_HELP = "Seeds every random draw. Default: the recipe's."
_RECIPE_HELP_DISTILL = "The student's: a TOML file, or a name from `segdepth show`. Default: the teacher's."


def distill(
    models: options.Models,
    data: options.Data,
    out: options.OutModel,
    split: options.TrainingSplit = "train",
    unlabelled: Annotated[list[Path] | None, Option(metavar="DIR", help=_UNLABELLED_HELP)] = None,
    recipe: Annotated[
        str | None, Option("--recipe", metavar="RECIPE", help=_RECIPE_HELP_DISTILL, autocompletion=completion.recipes)
    ] = None,
    changes: options.RecipeChanges = None,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help=_SEED_HELP)] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compress an ensemble into a single pass.

    Trains one student to answer as MODEL, its teacher, does. The same command resumes it.
    """
    from segdepth.training.distillation.distill import distill as train_student

    train_student(
        models,
        data,
        out,
        recipe=recipe,
        changes=[*(changes or ()), *([] if seed is None else [f"seed={seed}"])],
        split=split,
        unlabelled=unlabelled or (),
        samples=samples,
        device=device,
        overwrite=overwrite,
    )
    console.say(f"The student is in {out}")
