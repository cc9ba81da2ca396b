"""`segdepth train`."""

from typing import Annotated

from typer import Argument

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
    from segdepth.training.recipe_files import read_recipe
    from segdepth.training.train import train as train_model

    train_model(read_recipe(recipe, changes or ()), data, out, split=split, device=device, overwrite=overwrite)
    console.say(f"The model is in {out}")
