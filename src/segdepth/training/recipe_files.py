"""Recipes from TOML files, by path or by the name of one in the package, with changes from the command line."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segdepth.core.changes import apply_change
from segdepth.core.errors import SegdepthError
from segdepth.core.files import check_format, read_toml
from segdepth.core.settings import parse
from segdepth.training.recipe import FORMAT, PATH_KEYS, Recipe
from segdepth.training.shipped import shipped_recipes


def read_recipe(name: str | Path, changes: Sequence[str] = ()) -> Recipe:
    """`changes` are `key=value`, with dots in the keys of tables and TOML for the values."""
    content = recipe_content(name)
    apply_changes(content, changes, name)
    return parse(Recipe, content, f"The recipe {name}" + (" with --set" if changes else ""))


def recipe_content(name: str | Path) -> dict[str, Any]:
    """The keys of a file, unchecked."""
    file = Path(name) if os.path.isfile(name) else shipped_recipes().get(str(name))  # noqa: PTH113 (any length)
    if file is None:
        raise SegdepthError(
            f"The recipe {name} is no file. Name a TOML file, or one of: {', '.join(shipped_recipes())}."
        )
    content = read_toml(file)
    for key in PATH_KEYS:
        if isinstance(content.get(key), str) and content[key]:
            content[key] = _beside(file, content[key])
    return content


def apply_changes(content: dict[str, Any], changes: Sequence[str], source: object) -> None:
    for change in changes:
        apply_change(content, change, PATH_KEYS)
    check_format(content.get("format", FORMAT), FORMAT, source)


def _beside(file: Path, name: str) -> str:
    """A path in a recipe is looked for beside the recipe first, and may be written with backslashes."""
    name = name.replace("\\", "/")
    path = file.parent / name
    return str(path.resolve()) if os.path.isdir(path) else name  # noqa: PTH112 (any length)
