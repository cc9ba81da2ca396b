"""A plan with its data and its folder: all that a job needs, in any process and on any host."""

import logging
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from segdepth.core.errors import SegdepthError
from segdepth.data.check import open_split
from segdepth.data.dataset import Dataset, DownscaledSplit, Split, match_classes
from segdepth.data.layouts import cityscapes, open_dataset
from segdepth.data.shifts import Shift, make_shift
from segdepth.evaluation.identity import edited_since, format_1_fingerprint, split_fingerprint
from segdepth.study.matrix import Condition, Matrix
from segdepth.study.plan import Data, Plan
from segdepth.training.holdout import divide
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe

log = logging.getLogger(__name__)

STREETS = "streets"
# These names decide whether the report quotes the paper's figures. Any other may be only the name of a folder.
_NAMED_DATASETS = ("NYUv2", "Cityscapes")


@dataclass(frozen=True)
class Source:
    """A checked split, and the simulated shift under which models see it."""

    split: Split
    shift: Shift | None = None
    _edited: dict[float, bool] = field(default_factory=dict, compare=False)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """JSON that changes with any image or truth, but not when the files are moved."""
        return self._with_shift(split_fingerprint(self.split))

    @cached_property
    def legacy_fingerprint(self) -> dict[str, Any]:
        """The fingerprint in the keys of studies from before all images were hashed."""
        return self._with_shift(format_1_fingerprint(self.split))

    def is_edited_since(self, time: float) -> bool:
        """Return whether an image may have been edited after `time` in a way that `legacy_fingerprint` misses."""
        if time not in self._edited:
            self._edited[time] = edited_since(self.split, time)
        return self._edited[time]

    def _with_shift(self, data: dict[str, Any]) -> dict[str, Any]:
        name = data["name"] if data["name"] in _NAMED_DATASETS else ""
        return {"data": data | {"name": name}, "shift": self.shift.settings if self.shift else None}


class Sources:
    """The splits of a study. Each is opened and checked once, when it is first asked for."""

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
            whole = self._split(folder, name, _missing_split_remedy(condition))
            self._tests[condition] = Source(_every_nth_scene(whole, condition.every), _shift(condition, whole))
        return self._tests[condition]

    def _split(self, folder: Path, name: str, remedy: str) -> Split:
        if (folder, name) not in self._splits:
            dataset, height = self._dataset(folder), self.settings.height
            if (wanted := name or dataset.default_split) not in dataset.splits:
                raise SegdepthError(f"{folder} has no split {wanted!r}. It has: {', '.join(dataset.splits)}. {remedy}")
            split = open_split(dataset, wanted)
            if folder != self.folder:
                split = match_classes(split, self.train.split.domain, f"the model of {self.folder}")
            self._splits[folder, name] = DownscaledSplit.of(split, height) if height else split
        return self._splits[folder, name]

    def _dataset(self, folder: Path) -> Dataset:
        if folder not in self._datasets:
            self._datasets[folder] = self._cityscapes_weather(folder) or open_dataset(folder)
        return self._datasets[folder]

    def _cityscapes_weather(self, folder: Path) -> Dataset | None:
        """Open Cityscapes' fog or rain, which comes as images alone, with the truth of the study's own dataset."""
        layout = cityscapes.LAYOUT
        if folder == self.folder or (folder / "dataset.toml").exists() or not layout.recognises(folder):
            return None
        own = self._dataset(self.folder)
        options = {"depth_range": own.domain.depth_range} if own.domain.depth_range else {}
        return layout.open([folder, own.root], layout.options(**options)) if layout.recognises(own.root) else None


@dataclass(frozen=True, eq=False)
class Study:
    """A plan, applied to a dataset and an output folder.

    Attributes:
        recipe: The plan's recipe, with the changes under [training].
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
        return Study, tuple(getattr(self, each.name) for each in fields(self))


def check_data(study: Study) -> None:
    """Open and check every split, and warn of the parts of the plan that the data does not allow."""
    plan, matrix, train = study.plan, study.matrix, study.sources.train.split
    has = f"{train.domain.name} has only {train.domain.tasks}"
    if left_out := [kind for kind in plan.models if kind not in matrix.kinds]:
        log.warning("%s, so the study leaves out these models: %s.", has, ", ".join(left_out))
    if not matrix.simulates and (plan.fog.simulated or plan.rain.simulated):
        log.warning("%s, so the study leaves out simulated fog and rain, which are computed from the depth.", has)
    for condition in matrix.conditions():
        split = study.sources.test(condition).split
        if split.name == train.name and not (condition.folder or condition.shift):
            log.warning("The models are trained on the split %r, so their scores on it are too good.", split.name)
    divide(train, study.recipe.holdout, study.recipe.calibration)


def check_weights(study: Study) -> None:
    """Fetch and load the pretrained weights before any job does, since a compute node may be offline."""
    ModelFactory(study.recipe, study.sources.train.split.domain)


def _every_nth_scene(split: Split, every: int) -> Split:
    """Thin a split by scenes, not frames: RainCityscapes has a dozen frames of a scene, and its clear split has one."""
    if every == 1:
        return split
    scenes = [files.original or files.id for files in split.frames()]
    kept = set(list(dict.fromkeys(scenes))[::every])
    return split.subset(index for index, scene in enumerate(scenes) if scene in kept)


def _missing_split_remedy(condition: Condition) -> str:
    if not condition.split:
        return "Choose one with --set data.test=NAME."
    weather = condition.weather
    without = f"{weather}.clear=" if condition.clear else f"'{weather}.splits=[]'"
    return f"Name the folder that has it with --set {weather}.folder=DIR, or leave it out with --set {without}"


def _shift(condition: Condition, split: Split) -> Shift | None:
    try:
        return make_shift(condition.shift, split, seed=0) if condition.shift else None
    except SegdepthError as error:
        key, strength = f"{condition.weather}.simulated", condition.shift.partition(":")[2]
        problem = str(error).partition(". ")[0].removeprefix("--shift ")
        choices = 'a grade such as 0.5, or "beta=0.01"' if condition.weather == "fog" else "1, 2 or 3"
        raise SegdepthError(
            f"{key} has {strength}, but {problem}. It takes {choices}; --set '{key}=[]' leaves it out."
        ) from None
