"""`segdepth show`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from segdepth.cli import console
from segdepth.core.errors import SegdepthError
from segdepth.core.files import read_text
from segdepth.models.bundle import CARD_FILE, bundled_models
from segdepth.study.shipped import shipped_plans
from segdepth.training.shipped import shipped_recipes

_NAME_HELP = "Default: list the names. Where a recipe and a plan share one, plan/NAME is the plan."


def show(name: Annotated[str | None, Argument(metavar="[NAME]", help=_NAME_HELP)] = None) -> None:
    """List the recipes, plans and models that come with segdepth, or print one of them."""
    groups = {
        "recipe": shipped_recipes(),
        "plan": shipped_plans(),
        "model": {model: folder / CARD_FILE for model, folder in bundled_models().items()},
    }
    files = {f"{kind}/{entry}": file for kind, group in groups.items() for entry, file in group.items()}
    names = list(dict.fromkeys(entry for group in groups.values() for entry in group))
    if name is None:
        for kind, group in groups.items():
            console.out.print(f"{kind.title()}s:")
            for entry, file in group.items():
                console.out.print(f"  {entry:{max(map(len, names))}}  {_first_line(file)}")
        return
    found = [key for key in files if name in (key, key.partition("/")[2])]
    if not found:
        raise SegdepthError(f"Nothing named {name!r} comes with segdepth. Choose one of: {', '.join(names)}.")
    sys.stdout.write(read_text(files[found[0]]))
    for other in found[1:]:
        console.err.print(f"That is {found[0]}. There is also `segdepth show {other}`.")


def _first_line(file: Path) -> str:
    return read_text(file).partition("\n")[0].removeprefix("# ")
