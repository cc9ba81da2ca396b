"""A plan with its data and its folder: all that a job needs, in any process and on any host."""

import logging
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.domain import check_classes
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.data.check import quick_check
from segdepth.data.dataset import Dataset, DownscaledSplit, Split
from segdepth.data.layouts import cityscapes, open_dataset
from segdepth.data.shifts import Shift, make_shift
from segdepth.evaluation.identity import split_fingerprint
from segdepth.report.paper import QUOTED_SPLITS
from segdepth.study.matrix import Condition, Matrix
from segdepth.study.plan import Data, Plan
from segdepth.training.holdout import divide
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe


@dataclass(frozen=True)
class Source:
    split: Split
    shift: Shift | None = None

    def image(self, scene: Example) -> Tensor:
        """uint8 (H, W, 3): what a model is shown of one of the split's scenes."""
        return (self.shift(scene) if self.shift else scene).image

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Changes with the frames, but not when they are moved."""
        data = split_fingerprint(self.split)
        # Some names decide whether the paper's figures stand beside a result. Any other may be just that of a folder.
        data["name"] = data["name"] if data["name"] in QUOTED_SPLITS else ""
        return {"data": data, "shift": self.shift and self.shift.settings}


class Sources:
    def __init__(self, folder: Path, settings: Data) -> None:
        self.folder, self.settings = folder, settings
        self._datasets: dict[Path, Dataset] = {}
        self._splits: dict[tuple[Path, str], Split] = {}
        self._tests: dict[Condition, Source] = {}

    @cached_property
    def train(self) -> Source:
        return Source(self._split(self.folder, self.settings.train, "Choose one with --set data.train=NAME."))

    def test(self, condition: Condition) -> Source:
        if condition not in self._tests:
            folder, name = Path(condition.folder or self.folder), condition.split or self.settings.test
            whole = self._split(folder, name, _remedy(condition))
            self._tests[condition] = Source(_thinned(whole, condition.every), _shift(condition, whole))
        return self._tests[condition]

    def _split(self, folder: Path, name: str, remedy: str) -> Split:
        if (folder, name) not in self._splits:
            dataset, height = self._dataset(folder), self.settings.height
            if (wanted := name or dataset.default_split) not in dataset.splits:
                raise SegdepthError(f"{folder} has no split {wanted!r}. It has: {', '.join(dataset.splits)}. {remedy}")
            quick_check(dataset, wanted)
            self._splits[folder, name] = (
                DownscaledSplit.of(dataset.split(wanted), height) if height else dataset.split(wanted)
            )
        return self._splits[folder, name]

    def _dataset(self, folder: Path) -> Dataset:
        if folder not in self._datasets:
            self._datasets[folder] = self._beside_cityscapes(folder) or open_dataset(folder)
        return self._datasets[folder]

    def _beside_cityscapes(self, folder: Path) -> Dataset | None:
        """Its fog and rain are downloaded as images alone. The truth and the clear frames are then the study's own."""
        layout = cityscapes.LAYOUT
        if folder == self.folder or (folder / "dataset.toml").exists() or not layout.recognises(folder):
            return None
        own = self._dataset(self.folder)
        options = {"depth_range": own.domain.depth_range} if own.domain.depth_range else {}
        return layout.open([folder, own.root], layout.options(**options)) if layout.recognises(own.root) else None


def _thinned(split: Split, every: int) -> Split:
    """By scenes and not by frames: RainCityscapes has a dozen frames of a scene, and its clear split has one."""
    if every == 1:
        return split
    scenes = [frame.original or frame.id for frame in split.frames()]
    kept = set(list(dict.fromkeys(scenes))[::every])
    return split.subset(index for index, scene in enumerate(scenes) if scene in kept)


def _remedy(condition: Condition) -> str:
    """For a split that is not there."""
    if not condition.split:
        return "Choose one with --set data.test=NAME."
    weather = condition.weather
    without = f"{weather}.clear=" if condition.clear else f"'{weather}.splits=[]'"
    return f"Name the folder that has it with --set {weather}.folder=DIR, or leave it out with --set {without}"


def _shift(condition: Condition, split: Split) -> Shift | None:
    try:
        return make_shift(condition.shift, split, seed=0) if condition.shift else None
    except SegdepthError as error:
        key, (weather, _, strength) = f"{condition.weather}.simulated", condition.shift.partition(":")
        problem = str(error).partition(". ")[0].removeprefix("--shift ")
        choices = 'a grade such as 0.5, or "beta=0.01"' if weather == "fog" else "1, 2 or 3"
        raise SegdepthError(
            f"{key} has {strength}, but {problem}. It takes {choices}; --set '{key}=[]' leaves it out."
        ) from None


STREETS = "streets"


@dataclass(frozen=True, eq=False)
class Study:
    """
    Attributes:
        recipe: With the plan's changes under [training].
        data, out: Absolute paths.
    """

    plan: Plan
    recipe: Recipe
    data: Path
    out: Path
    device: str = "auto"

    @property
    def generates_data(self) -> bool:
        return self.data == self.out / STREETS and self.plan.data.generate is not None

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.data, self.plan.data)

    @cached_property
    def matrix(self) -> Matrix:
        return Matrix.of(self.plan, self.sources.train.split.domain)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process opens the data for itself.
        return Study, tuple(getattr(self, field.name) for field in fields(self))


log = logging.getLogger(__name__)


def check_data(study: Study) -> None:
    """Opens every split, and says what the plan asks for that the data does not allow."""
    plan, matrix, train = study.plan, study.matrix, study.sources.train.split
    has = f"{train.domain.name} has only {train.domain.tasks}"
    if left_out := [kind for kind in plan.models if kind not in matrix.kinds]:
        log.warning("%s, so the study leaves out these models: %s.", has, ", ".join(left_out))
    if not matrix.simulates and (plan.fog.simulated or plan.rain.simulated):
        log.warning("%s, so the study leaves out simulated fog and rain, which are computed from the depth.", has)
    for condition in matrix.conditions():
        split = study.sources.test(condition).split
        if condition.folder and split.domain.classes and train.domain.classes:
            theirs = replace(split.domain, name=condition.folder)
            remedy = f"Set {condition.weather}.folder to a dataset with the same classes"
            check_classes(train.domain, f"{study.data}'s model", theirs, remedy, same_names=True)
        if split.name == train.name and not (condition.folder or condition.shift):
            log.warning("The models are trained on the split %r, so their scores on it are too good.", split.name)
    divide(train, study.recipe.holdout)


def check_weights(study: Study) -> None:
    """Fetches those that the models start from, and proves that they load. A compute node may be offline."""
    ModelFactory(study.recipe, study.sources.train.split.domain)
