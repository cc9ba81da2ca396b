"""The frames of a study. Each split is opened and checked once in a process."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.scene import Scene
from segdepth.data.check import open_split
from segdepth.data.dataset import Split
from segdepth.data.shifts import Shift, make_shift
from segdepth.data.shrunk import Shrunk
from segdepth.evaluation.loop import claim_settings
from segdepth.metrics.settings import Scoring
from segdepth.study.matrix import Condition
from segdepth.study.plan import Data


@dataclass(frozen=True)
class Source:
    split: Split
    shift: Shift | None = None

    def image(self, scene: Scene) -> Tensor:
        """uint8 (H, W, 3): what a model is shown of one of the split's scenes."""
        return (self.shift(scene) if self.shift else scene).image

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Changes with the frames, but not when they are moved."""
        return {"data": claim_settings(self.split, Scoring())["data"], "shift": self.shift and self.shift.settings}


class Sources:
    def __init__(self, folder: Path, settings: Data) -> None:
        self.folder, self.settings = folder, settings
        self._splits: dict[tuple[Path, str], Split] = {}
        self._tests: dict[Condition, Source] = {}

    @cached_property
    def train(self) -> Source:
        return Source(self._split(self.folder, self.settings.train))

    def test(self, condition: Condition) -> Source:
        if condition not in self._tests:
            whole = self._split(Path(condition.folder or self.folder), condition.split or self.settings.test)
            shift = make_shift(condition.shift, whole, seed=0) if condition.shift else None
            self._tests[condition] = Source(whole[:: condition.every], shift)
        return self._tests[condition]

    def _split(self, folder: Path, name: str) -> Split:
        if (folder, name) not in self._splits:
            split, height = open_split(folder, name or None), self.settings.height
            self._splits[folder, name] = Shrunk.of(split, height) if height else split
        return self._splits[folder, name]
