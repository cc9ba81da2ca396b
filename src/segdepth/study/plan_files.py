"""Plans from TOML files, by path or by the name of one in the package, with changes from the command line."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from segdepth.core.changes import apply_change, as_changes
from segdepth.core.errors import SegdepthError
from segdepth.core.files import check_format, read_toml
from segdepth.core.settings import parse
from segdepth.study.plan import FORMAT, PLAIN_RECIPE, PLANNED_KEYS, Plan
from segdepth.study.shipped import shipped_plans
from segdepth.training.distillation.recipe import student_recipe
from segdepth.training.recipe import Recipe
from segdepth.training.recipe_files import read_recipe

_FOLDERS = ("data.folder", "fog.folder", "rain.folder")
_PATHS = ("recipe", "training.encoder", "training.init", *_FOLDERS)
_TEXTS = (*_PATHS, "data.train", "data.test", "fog.clear", "rain.clear", "slurm.partition", "slurm.account")


def read_plan(name: str | Path, changes: Sequence[str] = ()) -> tuple[Plan, Recipe]:
    """The plan, and its recipe with the changes under [training]. All paths in them are absolute."""
    file = Path(name) if os.path.isfile(name) else shipped_plans().get(str(name))  # noqa: PTH113 (any length)
    if file is None:
        raise SegdepthError(f"The plan {name} is no file. Name a TOML file, or one of: {', '.join(shipped_plans())}.")
    content = read_toml(file)
    _resolve(content, file.parent, always=() if file in shipped_plans().values() else _FOLDERS)
    for change in changes:
        apply_change(content, change, _TEXTS)
    _resolve(content, Path(), always=_FOLDERS)
    check_format(content.get("format", FORMAT), FORMAT, file)
    if "recipe" not in content and {"encoder", "epochs"} & content.keys():
        raise SegdepthError(f'{name} is a recipe, not a plan. Write a plan with recipe = "{Path(name).name}" in it.')
    source = f"The plan {name}" + (" with --set" if changes else "")
    if keys := sorted(content.keys() & Recipe.model_fields.keys() - {*Plan.model_fields, *PLANNED_KEYS}):
        raise SegdepthError(f"{source}: {keys[0]} is a key of the recipe. Write training.{keys[0]} instead.")
    plan = parse(Plan, content, source)
    with _blamed_on(source, "training"):
        recipe = read_recipe(plan.recipe, list(as_changes(plan.training | PLAIN_RECIPE)))
    with _blamed_on(source, "student"):  # or a mistake there would show only after the teacher is trained
        student_recipe(recipe.model_dump(mode="json"), None, list(as_changes(plan.student)))
    return plan, recipe


@contextmanager
def _blamed_on(source: str, table: str) -> Iterator[None]:
    try:
        yield
    except SegdepthError as error:
        raise SegdepthError(f"{source}: " + str(error).replace(" with --set:", f" with [{table}]:", 1)) from None


def _resolve(content: dict[str, Any], base: Path, always: Sequence[str]) -> None:
    """Makes paths absolute. Outside `always`, one that names nothing below `base` is left as a name."""
    for key in _PATHS:
        table, _, last = key.rpartition(".")
        holder = content.get(table) if table else content
        if isinstance(holder, dict) and isinstance(text := holder.get(last), str) and text and "\0" not in text:
            path = base / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on ~unknown)
            if key in always or (os.path.isfile if key == "recipe" else os.path.isdir)(path):
                holder[last] = str(path.resolve())
