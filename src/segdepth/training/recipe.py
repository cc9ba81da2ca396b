"""Training recipes, and reading them from TOML."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from segdepth.core.calibration import CalibrationTargets
from segdepth.core.config import Settings, apply_change
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, on_command_line
from segdepth.core.limits import MAX_SAMPLES
from segdepth.models.model import DEFAULT_SAMPLES
from segdepth.models.neck import NeckSettings
from segdepth.models.network import MAX_HEADS
from segdepth.models.preprocess import Preprocess, Side
from segdepth.storage.defaults import parse_stored
from segdepth.storage.files import check_format, read_toml
from segdepth.storage.fingerprint import file_digest, fingerprint, json_digest
from segdepth.storage.resources import shipped_recipes

FORMAT = 1
PATH_KEYS = ("encoder", "init")
AUTO_SHARE = 0.1  # the least that holdout.calibration = "auto" takes
_WEIGHT_SUFFIXES = (".json", ".safetensors", ".bin")

MAX_MEMBERS = 256
MAX_EPOCHS = 100_000
MAX_BATCH_SIZE = 4096
MAX_VIEWS = 256
MAX_PROCESSES = 64
Scale = Annotated[float, Field(gt=0, le=16)]
Task = Literal["segmentation", "depth"]


class Augment(Settings):
    """Data augmentation.

    Attributes:
        scale: The range of the random factor on the model's working size.
        crop: Height and width of what is trained on. Default: the size under [input]; if that resizes, the working
            size of the frames' usual shape.
        flip: The chance of a horizontal flip.
        scale_depth: Whether depth is divided by the scale, as if the camera had moved closer.
        views: With a frozen encoder, how many fixed variants of each frame are cached; 0 draws new ones every time.
        zoom: Above 1, the neck is told the focal length, and is trained on crops of several shapes that stand for
            lenses up to so many times as long. It takes the place of `scale`, and needs frames with depth and a camera.
        withhold_camera: The share of those crops whose focal length the neck is not told.
    """

    scale: tuple[Scale, Scale] = (0.5, 2.0)
    crop: tuple[Side, Side] | None = None
    flip: float = Field(0.5, ge=0, le=1)
    scale_depth: bool = False
    views: int = Field(0, ge=0, le=MAX_VIEWS)
    zoom: float = Field(1, ge=1, le=8)
    withhold_camera: float = Field(0.25, gt=0, lt=1)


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
    """The training loss.

    Attributes:
        depth: The paper's Gaussian NLL, or L1 on the logarithm with an NLL that fits only the variance.
        depth_weight: Of the depth loss, against 1 for the classes.
        full_size: Whether the maps are upsampled to the truth, or the truth is sampled at the maps' cells.
        class_weights: One for each class, or none.
        class_balance: Multiplies each class's weight by its share of the pixels to the power of minus this.
        every_head: Whether each step trains all heads of a sub-ensemble. In the paper, they take turns.
    """

    depth: Literal["gaussian", "log"] = "gaussian"
    depth_weight: PositiveFloat = 1
    full_size: bool = True
    class_weights: tuple[NonNegativeFloat, ...] = ()
    class_balance: float = Field(0, ge=0, le=1)
    every_head: bool = False


class Holdout(Settings):
    """Frames of the train split that are not trained on: a count each or, below 1, a share.

    Attributes:
        calibration: "auto" is a tenth, or more if the calibration targets need more and the split can spare them.
    """

    validation: NonNegativeFloat = 0
    calibration: NonNegativeFloat | Literal["auto"] = 0

    def at_least(self) -> Self:
        """Return the holdout with "auto" replaced by its least share."""
        return self.model_copy(update={"calibration": AUTO_SHARE}) if self.calibration == "auto" else self

    @model_validator(mode="after")
    def _check_counts(self) -> "Holdout":
        for name, amount in self.at_least():
            if amount > 1 and amount % 1:
                raise ValueError(f"{name} = {amount} is neither a count of frames nor a share below 1")
        return self


class Recipe(Settings):
    """The settings of a training run. docs/training.md describes every key."""

    format: int = FORMAT
    encoder: str = "mit-b2"
    pretrained: bool = True
    frozen: bool = False
    layers: tuple[int, ...] = ()
    init: str = ""
    tasks: tuple[Task, ...] = ()

    members: int = Field(1, ge=1, le=MAX_MEMBERS)
    folds: int = Field(0, ge=0, le=MAX_MEMBERS)
    heads: int = Field(1, ge=1, le=MAX_HEADS)
    mc_dropout: float = Field(0, ge=0, lt=1)
    samples: int = Field(DEFAULT_SAMPLES, ge=1, le=MAX_SAMPLES)

    epochs: int = Field(100, ge=1, le=MAX_EPOCHS)
    batch_size: int = Field(8, ge=1, le=MAX_BATCH_SIZE)
    seed: int = Field(0, ge=0)
    validate_every: int = Field(1, ge=1, le=MAX_EPOCHS)
    keep: Literal["last", "best"] = "last"
    calibrate: bool = False

    precision: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    accumulate: int = Field(1, ge=1, le=MAX_BATCH_SIZE)
    devices: int = Field(1, ge=1, le=MAX_PROCESSES)
    workers: Annotated[int, Field(ge=0, le=MAX_PROCESSES)] | Literal["auto"] = 0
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
        """Return the recipe with a crop that shows all of such a frame, if frames are resized and it has no crop."""
        if self.augment.crop or self.input.mode != "resize":
            return self
        augment = self.augment.model_copy(update={"crop": self.input.working_size(*frame, multiple=1)})
        return self.model_copy(update={"augment": augment})

    def _can_zoom(self) -> bool:
        return bool(self.neck.width or self.init) and self.input.mode == "resize" and not self.augment.scale_depth

    def fingerprint(self) -> dict[str, Any]:
        """Return the settings that shape the model. Folders count by their content, so that they may be moved."""
        loss = self.loss.model_copy(update={"every_head": self.loss.every_head and self.heads > 1})
        recipe = self.model_copy(update={"holdout": self.holdout.at_least(), "loss": loss})
        values = fingerprint(recipe, without=("format", "accumulate", "devices", "workers", "tensorboard"))
        return values | {key: weights_fingerprint(values[key]) for key in PATH_KEYS if key in values}

    @model_validator(mode="after")
    def _check_conflicts(self) -> "Recipe":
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
            f'augment.zoom = {self.augment.zoom:g} needs a neck, input.mode = "resize" and scale_depth = false; '
            "set it to 1": self.augment.zoom > 1 and not self._can_zoom(),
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
    """Read a recipe by its path or name. `changes` are `key=value`, with dotted keys and TOML values."""
    content = recipe_content(name)
    apply_changes(content, changes, name)
    return parse_stored(Recipe, content, describe_source(f"The recipe {name}", changes))


def describe_source(source: str, changes: Sequence[str]) -> str:
    """Name a recipe and its overrides for a message."""
    if not changes:
        return source
    return f"{source} with {'--set' if on_command_line() else 'settings'}"


def recipe_content(name: str | Path) -> dict[str, Any]:
    """Return the keys of a recipe file, without validating them."""
    file = Path(name) if os.path.isfile(name) else shipped_recipes().get(str(name))  # noqa: PTH113 (any length)
    if file is None:
        raise SegdepthError(
            f"The recipe {name} is no file. Name a TOML file, or one of: {', '.join(shipped_recipes())}."
        )
    content = read_toml(file)
    for key in PATH_KEYS:
        if isinstance(content.get(key), str) and content[key]:
            content[key] = _resolve_path(file, content[key])
    return content


def apply_changes(content: dict[str, Any], changes: Sequence[str], source: object) -> None:
    """Apply `key=value` overrides to a recipe's content in place, and check its format."""
    for change in changes:
        apply_change(content, change, PATH_KEYS)
    check_format(content.get("format", FORMAT), FORMAT, source)


def _resolve_path(file: Path, name: str) -> str:
    """Look for a path from a recipe beside the recipe's file first. It may be written with backslashes."""
    name = name.replace("\\", "/")
    path = file.parent / name
    return str(path.resolve()) if os.path.isdir(path) else name  # noqa: PTH112 (any length)


def tasks_of(domain: Domain) -> tuple[Task, ...]:
    has: dict[Task, bool] = {"segmentation": bool(domain.classes), "depth": domain.has_depth}
    return tuple(task for task in has if has[task])


def with_tasks(domain: Domain, tasks: Collection[Task]) -> Domain:
    """Return the domain with only these tasks."""
    if "segmentation" not in tasks:
        domain = replace(domain, classes=(), colours=())
    return domain if "depth" in tasks else replace(domain, depth_range=None)


def weights_fingerprint(name: str) -> str:
    """Return a digest of a folder's settings and tensors. Any other name, such as one on the hub, is returned as is."""
    if not os.path.isdir(name):  # noqa: PTH112 (any length)
        return name
    found = [*Path(name).glob("[!.]*"), *Path(name).glob("encoder-*/[!.]*")]
    files = [file.resolve() for file in found if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
    digests = sorted(_cached_digest(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return f"a folder with the digest {json_digest(digests)}"


@cache
def _cached_digest(file: Path, size: int, modified: int) -> str:
    """Hash a file once for each `size` and time `modified`, since a study asks again for every job."""
    return file_digest(file)
