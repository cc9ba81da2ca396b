"""The documented names, one line each: Python names, commands, flags, and the keys of the files that users write.

surface.txt lists those that have been released. `python -m tests.released.surface` adds today's, for a release.
"""

import inspect
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from typer.main import get_command

import segdepth
from segdepth.cli.app import app
from segdepth.data.description import Description
from segdepth.data.layouts import LAYOUTS, LayoutChoice
from segdepth.metrics.settings import SCORES
from segdepth.storage.resources import bundled_models, shipped_plans, shipped_recipes
from segdepth.study.plan import Plan
from segdepth.training.distillation.recipe import StudentRecipe

LIST = Path(__file__).with_name("surface.txt")
_SPECIAL = ("__call__", "__getitem__")


def listed():
    return set(LIST.read_text(encoding="utf-8").splitlines())


def surface():
    files = {"recipe": StudentRecipe, "plan": Plan, "dataset.toml": Description}
    files["dataset.toml (any layout)"] = LayoutChoice
    settings = [*files.items(), *((f"dataset.toml (layout {each.name})", each.options) for each in LAYOUTS)]
    names = {"recipe": shipped_recipes(), "plan": shipped_plans(), "model": bundled_models()}
    names |= {"layout": [each.name for each in LAYOUTS]} | {f"{task} score": each for task, each in SCORES.items()}
    source = "".join(file.read_text(encoding="utf-8") for file in Path(segdepth.__file__).parent.rglob("*.py"))
    names["variable"] = re.findall(r'"(SEGDEPTH_\w+)"', source)
    return {
        *(f"python: {line}" for line in _python()),
        *(f"command: {line}" for line in _command(get_command(app), "segdepth")),
        *(f"key: {file}: {line}" for file, kind in settings for line in _keys(kind)),
        *(f"name: {kind} {name}" for kind, each in names.items() for name in each),
    }


def _python():
    assert segdepth.__version__
    yield from (f"segdepth.{name}" for name in (*segdepth.__all__, "__version__"))
    predictor = segdepth.Predictor(segdepth.build("mit-b0", classes=2, pretrained=False))
    for name in ("build", "load", "Predictor", "Scorer"):
        yield from _parameters(name, getattr(segdepth, name))
    for instance in (predictor, segdepth.Scorer(classes=2), segdepth.Prediction()):
        for attribute in dir(instance):
            name = f"{type(instance).__name__}.{attribute}"
            if attribute in _SPECIAL or not attribute.startswith("_"):
                value = getattr(instance, attribute)
                yield from [f"{name}()", *_parameters(name, value)] if inspect.ismethod(value) else [name]
    yield from (f"Predictor.domain.{field.name}" for field in fields(predictor.domain))
    yield f"SegdepthError is a {segdepth.SegdepthError.__base__.__name__}"


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values(), 1):
        bare = each.replace(annotation=each.empty, default=each.empty)
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}(): argument {place} {bare}"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}(): keyword {bare}"


def _command(command, name):
    yield name
    yield from (f"{name} {flag}" for flag in command.context_settings.get("help_option_names", ()))
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        is_flag = getattr(each, "is_flag", False)
        takes = "" if is_flag else " VALUE" + "..." * (each.multiple or each.nargs == -1)
        for spelling in [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts:
            yield f"{name} {spelling}{takes}"
    for part, each in getattr(command, "commands", {}).items():
        yield from _command(each, f"{name} {part}")


def _keys(kind, prefix=""):
    for name, field in kind.model_fields.items():
        key, parts = prefix + name, list(_parts(field.annotation))
        tables = [part for part in parts if isinstance(part, type) and issubclass(part, BaseModel)]
        yield key
        for table in tables:
            yield from _keys(table, f"{key}.")
        for part in parts:
            yield from (f"{key} may be {json.dumps(each)}" for each in get_args(part) if get_origin(part) is Literal)


def _parts(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(surface() | listed())), encoding="utf-8")
