"""The frames of a study. Each split is opened and checked once in a process."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.scene import Example
from segdepth.data.check import quick_check
from segdepth.data.dataset import Dataset, Split
from segdepth.data.layouts import cityscapes, open_dataset
from segdepth.data.shifts import Shift, make_shift
from segdepth.data.shrunk import DownscaledSplit
from segdepth.evaluation.identity import split_fingerprint
from segdepth.evaluation.sections.quoting import QUOTED_SPLITS
from segdepth.study.matrix import Condition
from segdepth.study.plan import Data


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
