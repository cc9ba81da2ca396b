"""A study's plan, and reading it from TOML."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from segdepth.core.config import Settings, apply_change, as_changes
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_SAMPLES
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
    """

    folder: str = ""
    generate: tuple[FrameCount, FrameCount] | None = None
    train: str = "train"
    test: str = ""
    height: NonNegativeInt = 0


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


class Weather(Settings):
    """The table [fog] or [rain]. Each list runs from the lightest to the heaviest.

    Attributes:
        folder: The dataset that has `splits`, if it is not the study's own.
        splits: The splits whose frames are stored with fog or rain.
        clear: A split with the same scenes in clear weather, where the test split has others.
        simulated: Strengths as after `--shift fog:` or `rain:`, applied to the test split.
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
    fog: Weather = Weather()
    rain: Weather = Weather()
    scoring: Scoring = Scoring()
    slurm: Slurm = Slurm()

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


_FOLDERS = ("data.folder", "fog.folder", "rain.folder")
_PATHS = ("recipe", "training.encoder", "training.init", *_FOLDERS)
_TEXTS = (*_PATHS, "data.train", "data.test", "fog.clear", "rain.clear", "slurm.partition", "slurm.account")


def read_plan(name: str | Path, changes: Sequence[str] = ()) -> tuple[Plan, Recipe]:
    """Return the plan, and its recipe with the changes under [training]. All paths in them are absolute."""
    file = Path(name) if os.path.isfile(name) else shipped_plans().get(str(name))  # noqa: PTH113 (any length)
    if file is None:
        raise SegdepthError(f"The plan {name} is no file. Name a TOML file, or one of: {', '.join(shipped_plans())}.")
    content = read_toml(file)
    _resolve_paths(content, file.parent, always=() if file in shipped_plans().values() else _FOLDERS)
    for change in changes:
        apply_change(content, change, _TEXTS)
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


@contextmanager
def _errors_in_table(source: str, table: str) -> Iterator[None]:
    """Reword an error in the recipe so that it names the table of the plan that caused it."""
    try:
        yield
    except SegdepthError as error:
        message = re.sub(" with (--set|settings):", f" with [{table}]:", str(error), count=1)
        raise SegdepthError(f"{source}: {message}") from None


def _resolve_paths(content: dict[str, Any], base: Path, always: Sequence[str]) -> None:
    """Make paths absolute. A value that names nothing below `base` stays a name, unless its key is in `always`."""
    for key in _PATHS:
        table, _, last = key.rpartition(".")
        parent = content.get(table) if table else content
        if isinstance(parent, dict) and isinstance(text := parent.get(last), str) and text and "\0" not in text:
            path = base / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on ~unknown)
            if key in always or (os.path.isfile if key == "recipe" else os.path.isdir)(path):
                parent[last] = str(path.resolve())
