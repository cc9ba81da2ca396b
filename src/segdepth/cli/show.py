"""`segdepth show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from segdepth.cli import console
from segdepth.core.errors import SegdepthError
from segdepth.storage.files import read_text
from segdepth.storage.resources import CARD_FILE, bundled_models, shipped_plans, shipped_recipes

_NAME_HELP = "What to print. Default: list the names. Where a recipe and a plan share one, plan/NAME is the plan."


def _groups() -> dict[str, dict[str, Path]]:
    """Return the files of the built-in recipes, plans and model cards, by kind and name."""
    cards = {model: folder / CARD_FILE for model, folder in bundled_models().items()}
    return {"recipe": shipped_recipes(), "plan": shipped_plans(), "model": cards}


def _names() -> list[str]:
    return list(dict.fromkeys(name for group in _groups().values() for name in group))


def show(name: Annotated[str | None, Argument(metavar="NAME", help=_NAME_HELP, autocompletion=_names)] = None) -> None:
    """List or print the recipes, plans and bundled models."""
    groups, names = _groups(), _names()
    files = {f"{kind}/{entry}": file for kind, group in groups.items() for entry, file in group.items()}
    if name is None:
        for kind, group in groups.items():
            console.say(f"{kind.title()}s:")
            for entry, file in group.items():
                console.say(f"  {entry:{max(map(len, names))}}  {_first_line(file)}")
        return
    found = [key for key in files if name in (key, key.partition("/")[2])]
    if not found:
        raise SegdepthError(f"Nothing named {name!r} comes with segdepth. Choose one of: {', '.join(names)}.")
    echo(files[found[0]].read_bytes(), nl=False)  # as bytes, so that it stays UTF-8 whatever the pipe's encoding
    for other in found[1:]:
        console.remark(f"That is {found[0]}. There is also `segdepth show {other}`.")


def _first_line(file: Path) -> str:
    return read_text(file).partition("\n")[0].removeprefix("# ")
