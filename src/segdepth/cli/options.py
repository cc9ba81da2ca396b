"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segdepth.cli import completion, console

DATA_HELP = "A dataset: Cityscapes, NYUv2, or a folder with a dataset.toml."
MODEL_HELP = (
    "A model folder, a bundled model's name, or a SegFormer checkpoint (folder or hub name). "
    "Several make a deep ensemble."
)
OPTIONAL_MODEL_HELP = f"{MODEL_HELP} Default: the bundled model for indoor scenes."
DEVICES = completion.among("auto", "cpu", "cuda", "mps")

Models = Annotated[list[str], Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=completion.models)]
OptionalModels = Annotated[
    list[str] | None, Argument(metavar="MODEL", help=OPTIONAL_MODEL_HELP, autocompletion=completion.models)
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
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what segdepth wrote to --out before.")]

Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.", autocompletion=DEVICES)]
Samples = Annotated[
    int | None, Option(metavar="N", min=1, help="Passes of an MC dropout model. Default: what the model records.")
]
Seed = Annotated[int, Option(metavar="N", min=0, help="Seeds every random draw.")]
NoCache = Annotated[bool, Option("--no-cache", help="Keep no features of a frozen encoder on disk.")]


NoImages = Annotated[
    bool, Option("--no-images", help="Keep every frame out of the report and its folder, as some licences demand.")
]


def announce(out: Path) -> None:
    console.say(f"The report is {out / 'report.html'}")
