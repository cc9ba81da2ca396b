"""Training recipes, and reading them from TOML."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from segdepth.core.calibration import CalibrationTargets
from segdepth.core.config import Settings, apply_change, parse
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_SAMPLES
from segdepth.models.model import DEFAULT_SAMPLES
from segdepth.models.neck import NeckSettings
from segdepth.models.network import MAX_HEADS
from segdepth.models.preprocess import Preprocess, Side
from segdepth.storage.files import check_format, read_toml
from segdepth.storage.fingerprint import file_digest, fingerprint, json_digest
from segdepth.storage.resources import shipped_recipes

_ENDINGS = (".json", ".safetensors", ".bin")


def weights_fingerprint(name: str) -> str:
    """For a folder, a digest of its settings and tensors. Any other name, such as one on the hub, stands for itself."""
    if not os.path.isdir(name):  # noqa: PTH112 (any length)
        return name
    found = [*Path(name).glob("[!.]*"), *Path(name).glob("encoder-*/[!.]*")]
    files = [file.resolve() for file in found if file.suffix in _ENDINGS and file.is_file()]
    digests = sorted(_digest(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return f"a folder with the digest {json_digest(digests)}"


@cache
def _digest(file: Path, size: int, modified: int) -> str:
    """A study asks for every job, again and again. `size` and `modified` tell when to read anew."""
    return file_digest(file)


FORMAT = 1
PATH_KEYS = ("encoder", "init")
Task = Literal["segmentation", "depth"]


class Augment(Settings):
    """
    Attributes:
        scale: The range of the random factor on the model's working size.
        crop: Height and width of what is trained on. Default: the size under [input]; if that resizes, the working
            size of the frames' usual shape.
        flip: The chance of a horizontal flip.
        scale_depth: Whether depth is divided by the scale, as if the camera had moved closer.
        views: With a frozen encoder, how many fixed variants of each frame are cached; 0 draws new ones every time.
    """

    scale: tuple[PositiveFloat, PositiveFloat] = (0.5, 2.0)
    crop: tuple[Side, Side] | None = None
    flip: float = Field(0.5, ge=0, le=1)
    scale_depth: bool = False
    views: int = Field(0, ge=0)


class Optimizer(Settings):
    """AdamW with the polynomial schedule.

    Attributes:
        head_factor: The rate of all that follows the encoder, as a multiple of `learning_rate`.
        warmup: The share of the steps over which the rate rises from 0.
        clip: The largest norm of the gradient; 0 for no limit.
        muon: Whether the large hidden matrices are stepped by Muon instead.
        catch_up: Whether the rate of a sub-ensemble's heads is multiplied by their number, since they take turns.
    """

    learning_rate: PositiveFloat = 6e-5
    head_factor: PositiveFloat = 10
    weight_decay: NonNegativeFloat = 0.01
    power: NonNegativeFloat = 0.9
    warmup: float = Field(0, ge=0, lt=1)
    clip: NonNegativeFloat = 0
    muon: bool = False
    catch_up: bool = False


class Loss(Settings):
    """
    Attributes:
        depth: The paper's Gaussian NLL, or L1 on the logarithm with an NLL that fits only the variance.
        depth_weight: Of the depth loss, against 1 for the classes.
        full_size: Whether the maps are upsampled to the truth, or the truth is sampled at the maps' cells.
        class_weights: One for each class, or none.
        class_balance: Multiplies each class's weight by its share of the pixels to the power of minus this.
    """

    depth: Literal["gaussian", "log"] = "gaussian"
    depth_weight: PositiveFloat = 1
    full_size: bool = True
    class_weights: tuple[NonNegativeFloat, ...] = ()
    class_balance: float = Field(0, ge=0, le=1)


class Holdout(Settings):
    """Frames of the train split that are not trained on: a count each or, below 1, a share."""

    validation: NonNegativeFloat = 0
    calibration: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _whole_frames(self) -> "Holdout":
        for name, amount in self:
            if amount > 1 and amount % 1:
                raise ValueError(f"{name} = {amount} is neither a count of frames nor a share below 1")
        return self


class Recipe(Settings):
    """docs/training.md describes every key."""

    format: int = FORMAT
    encoder: str = "mit-b2"
    pretrained: bool = True
    frozen: bool = False
    layers: tuple[int, ...] = ()
    init: str = ""
    tasks: tuple[Task, ...] = ()

    members: int = Field(1, ge=1)
    folds: int = Field(0, ge=0)
    heads: int = Field(1, ge=1, le=MAX_HEADS)
    mc_dropout: float = Field(0, ge=0, lt=1)
    samples: int = Field(DEFAULT_SAMPLES, ge=1, le=MAX_SAMPLES)

    epochs: int = Field(100, ge=1)
    batch_size: int = Field(8, ge=1)
    seed: int = Field(0, ge=0)
    validate_every: int = Field(1, ge=1)
    keep: Literal["last", "best"] = "last"
    calibrate: bool = False

    precision: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    accumulate: int = Field(1, ge=1)
    devices: int = Field(1, ge=1)
    workers: int = Field(0, ge=0)
    tensorboard: bool = False

    neck: NeckSettings = NeckSettings()
    input: Preprocess = Preprocess()
    augment: Augment = Augment()
    optimizer: Optimizer = Optimizer()
    loss: Loss = Loss()
    holdout: Holdout = Holdout()
    calibration: CalibrationTargets = CalibrationTargets()

    @property
    def crop(self) -> tuple[int, int]:
        crop = self.augment.crop or self.input.size
        assert crop is not None
        return crop

    def fitted_to(self, frame: tuple[int, int]) -> Self:
        """With the crop that shows all of a frame of that size, if frames are resized and no crop is given."""
        if self.augment.crop or self.input.mode != "resize":
            return self
        augment = self.augment.model_copy(update={"crop": self.input.working_size(*frame, multiple=1)})
        return self.model_copy(update={"augment": augment})

    def fingerprint(self) -> dict[str, Any]:
        """Without the keys that only say how the work is spread, and with folders by their content: they may move."""
        values = fingerprint(self, without=("format", "accumulate", "devices", "workers", "tensorboard"))
        return values | {key: weights_fingerprint(values[key]) for key in PATH_KEYS if key in values}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> "Recipe":
        parts = self.devices * self.accumulate
        conflicts = {
            "folds = 1 would leave out every frame; choose 0, or 2 and more": self.folds == 1,
            "augment.crop = [height, width] is needed when [input] has no size": not (
                self.augment.crop or self.input.size
            ),
            f"augment.scale = {list(self.augment.scale)} must run from low to high": (
                self.augment.scale[0] > self.augment.scale[1]
            ),
            f"batch_size = {self.batch_size} is for all devices together, and must be a multiple of "
            f"devices × accumulate = {parts}": self.batch_size % parts,
            f"augment.views = {self.augment.views} caches features and needs frozen = true; set it to 0": (
                self.augment.views and not self.frozen
            ),
            f"samples = {self.samples} asks for MC dropout, but at mc_dropout = 0 all samples would be equal": (
                self.samples not in (1, DEFAULT_SAMPLES) and not self.mc_dropout
            ),
            'keep = "best" needs frames in holdout.validation; hold some out, or keep the "last"': (
                self.keep == "best" and not self.holdout.validation
            ),
            "calibrate = true needs frames in holdout.calibration; hold some out, or set it to false": (
                self.calibrate and not self.holdout.calibration
            ),
        }
        if found := [message for message, conflict in conflicts.items() if conflict]:
            raise ValueError("; ".join(found))
        return self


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


def tasks_of(domain: Domain) -> tuple[Task, ...]:
    has: dict[Task, bool] = {"segmentation": bool(domain.classes), "depth": domain.has_depth}
    return tuple(task for task in has if has[task])


def with_tasks(domain: Domain, tasks: Collection[Task]) -> Domain:
    """The domain without what belongs to any other task."""
    if "segmentation" not in tasks:
        domain = replace(domain, classes=(), colours=())
    return domain if "depth" in tasks else replace(domain, depth_range=None)


def trained_domain(recipe: Recipe, data: Domain) -> Domain:
    """The dataset's domain, with only the recipe's tasks."""
    for task in recipe.tasks:
        if task not in tasks_of(data):
            raise SegdepthError(
                f"The recipe's tasks include {task}, but the dataset {data.name} has only {data.tasks}. "
                "Pass --set 'tasks=[]' to train on what it has."
            )
    return with_tasks(data, recipe.tasks or tasks_of(data))
