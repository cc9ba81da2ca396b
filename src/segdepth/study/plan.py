"""A study's plan, and reading it from TOML."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from segdepth.core.config import Settings, apply_change, as_changes
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_SAMPLES
from segdepth.data.description import GroupsKey
from segdepth.metrics.settings import Scoring
from segdepth.models.model import DEFAULT_SAMPLES
from segdepth.models.network import MAX_HEADS
from segdepth.models.preprocess import Scales
from segdepth.storage.defaults import parse_stored
from segdepth.storage.files import check_format, read_toml
from segdepth.storage.resources import shipped_plans
from segdepth.training.distillation.recipe import student_recipe
from segdepth.training.recipe import Recipe, read_recipe

FORMAT = 1
MAX_MEMBERS = 999
MAX_SEED = 10**6
MAX_GENERATED = 100_000  # street scenes in one split
MAX_LIST = 100  # values in a list, each of which adds jobs or results
Kind = Literal["segmentation", "depth", "joint"]
Members = Annotated[int, Field(ge=2, le=MAX_MEMBERS)]
FrameCount = Annotated[int, Field(ge=1, le=MAX_GENERATED)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]  # it becomes part of the names of files
WEATHER = ("fog", "rain")  # the paper's shifts
# A study decides these keys, whatever the recipe says: some alike for all models, and the others for each.
PLAIN_RECIPE = {"members": 1, "folds": 0, "samples": DEFAULT_SAMPLES, "calibrate": False}
PLANNED_KEYS = ("tasks", "heads", "mc_dropout", "seed", *PLAIN_RECIPE)


class Data(Settings):
    """The table [data] of a plan.

    Attributes:
        folder: The dataset, unless --data names one.
        generate: Without a dataset, how many street scenes to generate for training and for the test.
        train, test: The names of the splits. An empty `test` is the dataset's default.
        height: Taller frames are scaled down to this many rows, for training and for scoring; 0 for no limit.
        groups: As in a dataset.toml, and in place of the dataset's own: the frames that intervals draw together.
    """

    folder: str = ""
    generate: tuple[FrameCount, FrameCount] | None = None
    train: str = "train"
    test: str = ""
    height: NonNegativeInt = 0
    groups: GroupsKey = None


class Subset(Settings):
    """A table [subsets.NAME]: frames of the study's dataset, which serve wherever the plan takes a split's name.

    Attributes:
        splits: The stored splits that they come from.
        ids: Glob patterns. A frame is taken if its id matches any.
    """

    splits: tuple[str, ...] = Field(min_length=1, max_length=MAX_LIST)
    ids: tuple[str, ...] = Field(("*",), min_length=1, max_length=MAX_LIST)


class OtherRecipe(Settings):
    """A table [methods.recipes.NAME]: a method that is a recipe of its own, with its members, heads and dropout.

    Attributes:
        label: Names it in the report, in place of NAME.
        training: Changes to that recipe. The plan's own [training] does not apply to it.
    """

    recipe: str
    label: str = ""
    training: dict[str, Any] = Field(default_factory=dict)

    @field_validator("training")
    @classmethod
    def _without_planned_keys(cls, training: dict[str, Any]) -> dict[str, Any]:
        if found := [key for key in ("tasks", "seed", "calibrate") if key in training]:
            raise ValueError(f"the plan decides {found[0]} for each model; leave it out")
        return training


class Methods(Settings):
    """The table [methods]. The single pass is always run, and an empty list or a 0 leaves another method out.

    Attributes:
        flips, scales: Test-time augmentation of the main model: mirrored passes, and multiples of its working size.
        mc_dropout: The dropout rates.
        heads: The size of the sub-ensemble.
        members: The size of the deep ensemble.
        single_task_members: The size of the deep ensembles for one task, if it differs.
        curve: Further sizes at which the main model's deep ensemble is scored.
        student: Whether that deep ensemble is distilled into a single pass.
        recipes: Further methods of the main model, by name.
    """

    flips: bool = False
    scales: Scales = ()
    mc_dropout: tuple[Annotated[float, Field(ge=0.001, lt=1)], ...] = Field((0.2, 0.5), max_length=MAX_LIST)
    samples: int = Field(10, ge=2, le=MAX_SAMPLES)
    heads: int = Field(10, ge=0, le=MAX_HEADS)
    members: int = Field(10, ge=0, le=MAX_MEMBERS)
    single_task_members: Members | None = None
    curve: tuple[Members, ...] = Field((), max_length=MAX_LIST)
    student: bool = False
    recipes: dict[Name, OtherRecipe] = Field(default_factory=dict, max_length=MAX_LIST)

    @field_validator("mc_dropout", "curve")
    @classmethod
    def _ascending(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(sorted(set(values)))

    @model_validator(mode="after")
    def _check_sizes(self) -> "Methods":
        for name in ("heads", "members"):
            if getattr(self, name) == 1:
                raise ValueError(f"{name} = 1 is the single pass; choose 0 to leave the method out, or 2 and more")
        if set(self.scales) == {1} and not self.flips:
            raise ValueError("scales = [1] is the single pass; choose [] to leave the method out, or further scales")
        if not self.members and (self.curve or self.student):
            raise ValueError("members = 0 leaves out the deep ensemble, so set curve = [] and student = false too")
        return self


class OutOfDomain(Settings):
    """A table [shifts.NAME]: one kind of distribution shift. Each list runs from the lightest to the heaviest.

    Attributes:
        folder: The dataset that has `splits`, if it is not the study's own.
        splits: The splits whose frames are stored with the shift.
        clear: A split with the same scenes without it, where the test split has others.
        simulated: Shifts as after --shift, applied to the test split. A strength alone is one of the kind NAME.
        every: Only every n-th scene is scored, with all its frames.
    """

    folder: str = ""
    splits: tuple[str, ...] = Field((), max_length=MAX_LIST)
    clear: str = ""
    simulated: tuple[float | str, ...] = Field((), max_length=MAX_LIST)
    every: int = Field(1, ge=1)


class Slurm(Settings):
    """The table [slurm]: what each job asks for. An empty string, or a memory of 0, leaves the choice to the cluster.

    Attributes:
        minutes: The time limit. Work that is not done by then is saved and queued again.
        gpus: For a job that trains. Any other gets one at most.
        options: Further options of sbatch, such as qos or constraint, without their dashes.
    """

    partition: str = ""
    account: str = ""
    minutes: int = Field(24 * 60, ge=1)
    gpus: NonNegativeInt = 1
    cpus: int = Field(8, ge=1)
    memory_gb: NonNegativeInt = 0
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z-]+$")], str | int] = Field(default_factory=dict)

    @field_validator("partition", "account", "options")
    @classmethod
    def _one_line(cls, value: Any) -> Any:
        # In a batch script, a second line would be a command.
        for text in map(str, value.values()) if isinstance(value, dict) else [value]:
            if not text.isprintable() or "\\" in text:
                raise ValueError(f"sbatch cannot take {text!r}; leave out line breaks, backslashes and the like")
        return value


class Plan(Settings):
    """The settings of a study. docs/studies.md describes every key."""

    format: int = FORMAT
    recipe: str
    training: dict[str, Any] = Field(default_factory=dict)
    student: dict[str, Any] = Field(default_factory=dict)
    models: tuple[Kind, ...] = ()
    seeds: tuple[Seed, ...] = Field((0,), min_length=1, max_length=MAX_LIST)
    shifted: Literal["ensemble", "all"] = "ensemble"

    data: Data = Data()
    methods: Methods = Methods()
    subsets: dict[Name, Subset] = Field(default_factory=dict, max_length=MAX_LIST)
    shifts: dict[Name, OutOfDomain] = Field(default_factory=dict, max_length=MAX_LIST)
    fog: OutOfDomain = OutOfDomain()
    rain: OutOfDomain = OutOfDomain()
    scoring: Scoring = Scoring()
    slurm: Slurm = Slurm()

    @property
    def all_shifts(self) -> dict[str, OutOfDomain]:
        """The shifts by name. [fog] and [rain] are short for [shifts.fog] and [shifts.rain]."""
        return {"fog": self.fog, "rain": self.rain} | self.shifts

    def key_of(self, shift: str) -> str:
        """Return the dotted key of a shift's table, for messages."""
        return f"shifts.{shift}" if shift in self.shifts else shift

    @model_validator(mode="after")
    def _check_shifts(self) -> "Plan":
        for name in WEATHER:
            if name in self.shifts and getattr(self, name) != OutOfDomain():
                raise ValueError(f"[{name}] is short for [shifts.{name}], and the plan has both; write only [{name}]")
        return self

    @field_validator("models", "seeds")
    @classmethod
    def _without_duplicates(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(values))

    @field_validator("training")
    @classmethod
    def _without_planned_keys(cls, training: dict[str, Any]) -> dict[str, Any]:
        if found := [key for key in PLANNED_KEYS if key in training]:
            raise ValueError(f"the plan decides {found[0]} for each model; use models, seeds and [methods] instead")
        return training


# Glob patterns for dotted keys.
_FOLDERS = ("*.folder",)
_RECIPES = ("recipe", "methods.recipes.*.recipe")
_PATHS = (*_RECIPES, *_FOLDERS, "*training.encoder", "*training.init")
_TEXTS = (*_PATHS, "data.train", "data.test", "*.clear", "*.label", "slurm.partition", "slurm.account")
_DEEPEST_KEY = 5


def read_plan(name: str | Path, changes: Sequence[str] = ()) -> tuple[Plan, Recipe]:
    """Return the plan, and its recipe with the changes under [training]. All paths in them are absolute."""
    file = Path(name) if os.path.isfile(name) else shipped_plans().get(str(name))  # noqa: PTH113 (any length)
    if file is None:
        raise SegdepthError(f"The plan {name} is no file. Name a TOML file, or one of: {', '.join(shipped_plans())}.")
    content = read_toml(file)
    _resolve_paths(content, file.parent, always=() if file in shipped_plans().values() else _FOLDERS)
    for change in changes:
        key = change.partition("=")[0].strip()
        apply_change(content, change, [key] if _is_among(key, _TEXTS) else [])
    _resolve_paths(content, Path(), always=_FOLDERS)
    check_format(content.get("format", FORMAT), FORMAT, file)
    if "recipe" not in content and {"encoder", "epochs"} & content.keys():
        raise SegdepthError(f'{name} is a recipe, not a plan. Write a plan with recipe = "{Path(name).name}" in it.')
    source = f"The plan {name}" + (" with --set" if changes else "")
    if keys := sorted(content.keys() & Recipe.model_fields.keys() - {*Plan.model_fields, *PLANNED_KEYS}):
        raise SegdepthError(f"{source}: {keys[0]} is a key of the recipe. Write training.{keys[0]} instead.")
    plan = parse_stored(Plan, content, source)
    with _errors_in_table(source, "training"):
        recipe = read_recipe(plan.recipe, list(as_changes(plan.training | PLAIN_RECIPE)))
    with _errors_in_table(source, "student"):  # or a mistake there would show only after the teacher is trained
        student_recipe(recipe.model_dump(mode="json"), None, list(as_changes(plan.student)))
    return plan, recipe


def read_other_recipes(plan: Plan, source: str) -> dict[str, Recipe]:
    """Return the recipe of each table under [methods.recipes], with its changes. No model of a study is calibrated."""
    recipes = {}
    for name, other in plan.methods.recipes.items():
        with _errors_in_table(source, f"methods.recipes.{name}.training"):
            recipes[name] = read_recipe(other.recipe, list(as_changes(other.training | {"calibrate": False})))
    return recipes


@contextmanager
def _errors_in_table(source: str, table: str) -> Iterator[None]:
    """Reword an error in the recipe so that it names the table of the plan that caused it."""
    try:
        yield
    except SegdepthError as error:
        message = re.sub(" with (--set|settings):", f" with [{table}]:", str(error), count=1)
        raise SegdepthError(f"{source}: {message}") from None


def _resolve_paths(table: dict[str, Any], base: Path, always: Sequence[str], outer: Sequence[str] = ()) -> None:
    """Make paths absolute. A value that names nothing below `base` stays a name, unless its key is among `always`."""
    for name, value in table.items():
        key = ".".join([*outer, name])
        if isinstance(value, dict) and len(outer) < _DEEPEST_KEY and key not in ("slurm", "student"):
            _resolve_paths(value, base, always, [*outer, name])
        elif _is_among(key, _PATHS) and isinstance(value, str) and value and "\0" not in value:
            path = base / os.path.expanduser(value.replace("\\", "/"))  # noqa: PTH111 (Path's raises on ~unknown)
            exists = os.path.isfile if _is_among(key, _RECIPES) else os.path.isdir
            if _is_among(key, always) or exists(path):
                table[name] = str(path.resolve())


def _is_among(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
