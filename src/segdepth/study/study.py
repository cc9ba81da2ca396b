"""A plan with its data and its folder: all that a job needs, in any process and on any host."""

import logging
from collections.abc import Mapping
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
from segdepth.storage.fingerprint import json_digest
from segdepth.study.matrix import CLEAR, Condition, Matrix
from segdepth.study.plan import Plan
from segdepth.study.subsets import choose_frames, every_nth_scene, frames_in_both, with_groups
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

    @cached_property
    def grouping(self) -> dict[str, str]:
        """A hash of the frames' groups, which shape a result's intervals and no model. It is empty without groups."""
        groups = [frame.group for frame in self.split.frames()]
        return {"groups": json_digest(groups)} if any(groups) else {}

    @cached_property
    def cameras(self) -> str:
        return self.split.camera_fingerprint()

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

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._datasets: dict[Path, Dataset] = {}
        self._splits: dict[tuple[Path, str], Split] = {}
        self._tests: dict[Condition, Source] = {}
        self._truths: dict[Split, list[str]] = {}

    @cached_property
    def train(self) -> Source:
        return Source(self._split(self.folder, self.plan.data.train, "Choose one with --set data.train=NAME."))

    def test(self, condition: Condition) -> Source:
        if condition not in self._tests:
            whole, key = self._whole(condition), self.plan.key_of(condition.table)
            split = every_nth_scene(with_groups(whole, self.plan.data.groups), condition.every)
            self._tests[condition] = Source(split, _shift(condition, whole, key))
        return self._tests[condition]

    def has_test_scenes(self, condition: Condition) -> bool:
        """Return whether a condition shows the test split's scenes: it has the same ground truth, in the same order.

        Ids cannot tell, since two splits may both count their frames from 0.
        """
        return not condition.split or self._truth(self._whole(condition)) == self._truth(self._whole(CLEAR))

    def _truth(self, split: Split) -> list[str]:
        """Return the distinct hashes of a split's ground truth, in the order of the ids."""
        if split not in self._truths:
            hashes = dict(zip(split.ids, split.truth_hashes(), strict=True))
            self._truths[split] = list(dict.fromkeys(hashes[id] for id in sorted(hashes)))
        return self._truths[split]

    def _whole(self, condition: Condition) -> Split:
        """Return a condition's split before it is thinned by `every`."""
        folder, name = Path(condition.folder or self.folder), condition.split or self.plan.data.test
        return self._split(folder, name, _missing_split_remedy(condition, self.plan.key_of(condition.table)))

    def _split(self, folder: Path, name: str, remedy: str) -> Split:
        """Return a stored split, or one of the plan's subsets, at the plan's height."""
        if (folder, name) not in self._splits:
            if folder == self.folder and (subset := self.plan.subsets.get(name)):
                stored = [self._stored(folder, each, f"Correct subsets.{name}.splits.") for each in subset.splits]
                split = choose_frames(name, stored, subset.ids)
            else:
                split = self._stored(folder, name, remedy)
            height = self.plan.data.height
            self._splits[folder, name] = DownscaledSplit.of(split, height) if height else split
        return self._splits[folder, name]

    def _stored(self, folder: Path, name: str, remedy: str) -> Split:
        """Open and check a split on disk. The classes of another dataset are matched to the study's."""
        dataset = self._dataset(folder)
        if (wanted := name or dataset.default_split) not in dataset.splits:
            raise SegdepthError(f"{folder} has no split {wanted!r}. It has: {', '.join(dataset.splits)}. {remedy}")
        split = open_split(dataset, wanted)
        if folder == self.folder:
            return split
        return match_classes(split, self.train.split.domain, f"the model of {self.folder}")

    def _dataset(self, folder: Path) -> Dataset:
        """Open a dataset, once for each folder."""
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
        other_recipes: Those under [methods.recipes], by name.
    """

    plan: Plan
    recipe: Recipe
    data: Path
    out: Path
    device: str = "auto"
    other_recipes: Mapping[str, Recipe] = field(default_factory=dict)

    @property
    def recipes(self) -> list[Recipe]:
        return [self.recipe, *self.other_recipes.values()]

    @property
    def generates_data(self) -> bool:
        return self.data == self.out / STREETS and self.plan.data.generate is not None

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.data, self.plan)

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
    if matrix.lacks_depth:
        log.warning("%s, so the study leaves out simulated fog and rain, which are computed from the depth.", has)
    for condition in matrix.conditions():
        split = study.sources.test(condition).split
        if not condition.shift and (count := frames_in_both(train, split)):
            log.warning(
                "The models are trained on %d frames of %r, so their scores on it are too good.", count, split.name
            )
    for recipe in study.recipes:
        divide(train, recipe.holdout, recipe.calibration)


def check_weights(study: Study) -> None:
    """Fetch and load the pretrained weights before any job does, since a compute node may be offline."""
    for recipe in study.recipes:
        ModelFactory(recipe, study.sources.train.split.domain)


def _missing_split_remedy(condition: Condition, key: str) -> str:
    if not condition.split:
        return "Choose one with --set data.test=NAME."
    without = f"{key}.clear=" if condition.clear else f"'{key}.splits=[]'"
    return f"Name the folder that has it with --set {key}.folder=DIR, or leave it out with --set {without}"


def _shift(condition: Condition, split: Split, key: str) -> Shift | None:
    """Return a condition's simulated shift, or None. An error names the plan's key."""
    try:
        return make_shift(condition.shift, split, seed=0) if condition.shift else None
    except SegdepthError as error:
        written, problem = condition.shift.removeprefix(f"{condition.table}:"), str(error).removeprefix("--shift ")
        raise SegdepthError(
            f"{key}.simulated has {written}, but {problem} --set '{key}.simulated=[]' leaves it out."
        ) from None
