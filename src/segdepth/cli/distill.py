"""`segdepth distill`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segdepth.cli import console, options

_TEACHER = "The teacher: a model folder, a bundled model's name, or a SegFormer checkpoint. Several make an ensemble."
_RECIPE = "The student's: a TOML file, or a name from `segdepth show`. Default: the teacher's."


def distill(
    models: Annotated[list[str], Argument(metavar="MODEL...", help=_TEACHER)],
    data: options.Data,
    out: Annotated[Path, Option(metavar="MODEL", help="A new folder, or the one of a run to resume.")],
    split: Annotated[str, Option(metavar="NAME", help="The split to train on and to hold frames out of.")] = "train",
    unlabelled: Annotated[list[Path] | None, Option(metavar="FOLDER", help="Further images, without truth.")] = None,
    recipe: Annotated[str | None, Option("--recipe", metavar="RECIPE", help=_RECIPE)] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe's key, such as distill.kl.")
    ] = None,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: Annotated[int | None, Option(min=0, help="Seeds every random draw. Default: the recipe's.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train one single-pass student to answer as an ensemble does. The same command resumes it."""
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
    console.out.print(f"The student is in {out}")
