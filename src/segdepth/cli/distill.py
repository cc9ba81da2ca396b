"""`segdepth distill`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from segdepth.cli import completion, console, options

_UNLABELLED_HELP = "Further images to learn from, without truth. Repeatable."
_SEED_HELP = "Seeds every random draw. Default: the recipe's."
_RECIPE_HELP = "The student's: a TOML file, or a name from `segdepth show`. Default: the teacher's."


def distill(
    models: options.Models,
    data: options.Data,
    out: options.OutModel,
    split: options.TrainingSplit = "train",
    unlabelled: Annotated[list[Path] | None, Option(metavar="DIR", help=_UNLABELLED_HELP)] = None,
    recipe: Annotated[
        str | None, Option("--recipe", metavar="RECIPE", help=_RECIPE_HELP, autocompletion=completion.recipes)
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
