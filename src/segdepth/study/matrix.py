"""What a plan asks for: models × methods × seeds, and the conditions under which they are scored."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from segdepth.core.digests import json_digest
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.study.methods import DEEP_ENSEMBLE, SINGLE, Method, methods_of, single_task_members
from segdepth.study.plan import MAX_MEMBERS, Kind, Plan, Weather
from segdepth.training.tasks import tasks_of

_ALWAYS_SHIFTED = (SINGLE, DEEP_ENSEMBLE)
TASKS_OF: dict[Kind, tuple[str, ...]] = {
    "segmentation": ("segmentation",),
    "depth": ("depth",),
    "joint": ("segmentation", "depth"),
}


@dataclass(frozen=True)
class Entry:
    """A row of the main table, for one seed."""

    kind: Kind
    method: Method
    seed: int

    @property
    def name(self) -> str:
        return f"seed-{self.seed}/{self.kind}-{self.method.name}"

    def model(self, member: int = 0) -> str:
        """The name of a model's job. The single model is the deep ensemble's first member."""
        ending = f"-member-{member + 1:02}"
        if self.method.has_own_models:
            return f"models/{self.name}" + ending * (self.method.members > 1)
        return f"models/seed-{self.seed}/{self.kind}{ending}"

    def recipe_keys(self, member: int) -> dict[str, Any]:
        """What tells this model from the study's others."""
        own = {"tasks": TASKS_OF[self.kind], "heads": self.method.heads, "mc_dropout": self.method.rate}
        return own | {"seed": self.seed * (MAX_MEMBERS + 1) + member}


@dataclass(frozen=True)
class Condition:
    """Frames to score on.

    Attributes:
        name: For folders; empty for the test split as it is.
        weather: "fog" or "rain": the table in which it stands.
        folder, split: Empty for the study's own dataset and its test split.
        shift: As after --shift, if it is simulated.
        clear: Whether it has no fog or rain.
    """

    name: str = ""
    weather: str = ""
    folder: str = ""
    split: str = ""
    shift: str = ""
    every: int = 1
    clear: bool = False


CLEAR = Condition(clear=True)


@dataclass(frozen=True)
class Matrix:
    """
    Attributes:
        kinds: The models. The last is the main one, which has the curve, the student, and fog and rain.
        simulates: Whether the data has the depth from which fog and rain are simulated.
    """

    plan: Plan
    kinds: tuple[Kind, ...]
    simulates: bool

    @classmethod
    def of(cls, plan: Plan, domain: Domain) -> "Matrix":
        """What the data does not allow is left out."""
        wanted = [kind for kind in TASKS_OF if kind in (plan.models or TASKS_OF)]
        if not (kinds := tuple(kind for kind in wanted if set(TASKS_OF[kind]) <= set(tasks_of(domain)))):
            raise SegdepthError(
                f"The plan's models are {wanted}, but {domain.name} has {domain.tasks or 'no truth'}. "
                "With --set 'models=[]', a study takes the models that its data allows."
            )
        return cls(plan, kinds, domain.has_depth)

    @property
    def main(self) -> Kind:
        return self.kinds[-1]

    def entries(self, seed: int) -> list[Entry]:
        """The main model's come first, so that a study that is cut short has what matters most."""
        return [Entry(kind, method, seed) for kind in (self.main, *self.kinds[:-1]) for method in self.methods(kind)]

    def methods(self, kind: Kind) -> Iterator[Method]:
        return methods_of(self.plan.methods, kind == self.main)

    def sizes(self, entry: Entry, condition: Condition) -> tuple[int, ...]:
        """The numbers of members at which an entry is scored."""
        methods, sizes = self.plan.methods, {entry.method.members}
        if entry.method.name == DEEP_ENSEMBLE and entry.kind == self.main and condition == CLEAR:
            # One task is compared with two at the same size.
            sizes |= {*methods.curve, single_task_members(methods) if len(self.kinds) > 1 else methods.members}
        return tuple(sorted(sizes))

    def conditions(self, entry: Entry | None = None) -> list[Condition]:
        """All, or those under which an entry is scored."""
        plan = self.plan
        if entry and (entry.kind != self.main or not (plan.shifted == "all" or entry.method.name in _ALWAYS_SHIFTED)):
            return [CLEAR]
        asked = [CLEAR, *_conditions("fog", plan.fog), *_conditions("rain", plan.rain)]
        return [each for each in asked if self.simulates or not each.shift]

    def is_pictured(self, entry: Entry, condition: Condition) -> bool:
        """The viewer has the main model alone and as an ensemble, and the latter in the heaviest fog and rain."""
        heaviest = {each.weather: each for each in self.conditions()}.values()
        fullest = DEEP_ENSEMBLE if self.plan.methods.members else SINGLE
        shown = entry.method.name == fullest or (entry.method.name == SINGLE and condition == CLEAR)
        return shown and condition in heaviest and (entry.kind, entry.seed) == (self.main, self.plan.seeds[0])


def _conditions(kind: str, weather: Weather) -> Iterator[Condition]:
    for split in dict.fromkeys(filter(None, (weather.clear, *weather.splits))):
        name = _safe(split if re.findall("fog|rain", split) == [kind] else f"{kind}-{split}")
        yield Condition(name, kind, weather.folder, split, every=weather.every, clear=split == weather.clear)
    strengths = (f"{each:g}" if isinstance(each, float) else each for each in weather.simulated)
    for strength in dict.fromkeys(each.removeprefix(f"{kind}:") for each in strengths):
        yield Condition(_safe(f"simulated-{kind}-{strength}"), kind, shift=f"{kind}:{strength}", every=weather.every)


def _safe(name: str) -> str:
    """Names that differ stay different, or two jobs would share a folder."""
    safe = re.sub(r"[^A-Za-z0-9_.=-]", "_", name)[:100]
    return name if safe == name else f"{safe}-{json_digest(name, 6)}"
