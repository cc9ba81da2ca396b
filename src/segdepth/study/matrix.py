"""What a plan asks for: models × methods × seeds, and the conditions under which they are scored."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.inference.predictor import Predictor, models_of
from segdepth.inference.samplers import Inputs, Sampler
from segdepth.storage.fingerprint import json_digest
from segdepth.study.plan import MAX_MEMBERS, Kind, Methods, Plan, Weather
from segdepth.training.recipe import tasks_of

SINGLE, SUB_ENSEMBLE, DEEP_ENSEMBLE, STUDENT = "single", "sub-ensemble", "deep-ensemble", "student"


@dataclass(frozen=True)
class Method:
    """
    Attributes:
        name: For folders. Results are kept under it, so a method that comes to answer differently needs another.
        label: For people.
        rate, samples: Of MC dropout.
        changes: Any others to the recipe of its models, each as after --set.
        sampler: Makes its own sampler from that of its models. It must be a class or function of a module.
    """

    name: str
    label: str
    rate: float = 0
    samples: int | None = None
    heads: int = 1
    members: int = 1
    changes: tuple[str, ...] = ()
    sampler: Callable[[Sampler], Sampler] | None = None

    @property
    def has_own_models(self) -> bool:
        """Otherwise it takes the members of the deep ensemble, from the first on."""
        return bool(self.rate or self.heads > 1 or self.changes or self.name == STUDENT)

    def applied_to(self, predictor: Predictor) -> Predictor:
        """With the method's own sampler, if it has one."""
        return _Resampling(predictor, self.sampler) if self.sampler else predictor


class _Resampling(Predictor):
    def __init__(self, plain: Predictor, wrap: Callable[[Sampler], Sampler]) -> None:
        super().__init__(*models_of(plain))
        self._wrap = wrap

    def _sampler(self, inputs: Inputs) -> Sampler:
        return self._wrap(super()._sampler(inputs))


def methods_of(asked: Methods, is_main: bool) -> Iterator[Method]:
    """In the order of the report's rows, for the main model or for one with a single task."""
    yield Method(SINGLE, "single pass")
    for rate in asked.mc_dropout:
        yield Method(f"mc-dropout-{100 * rate:g}", f"MC dropout {100 * rate:g} %", rate, asked.samples)
    if asked.heads:
        yield Method(SUB_ENSEMBLE, "sub-ensemble", heads=asked.heads)
    if asked.members:
        yield Method(DEEP_ENSEMBLE, "deep ensemble", members=asked.members if is_main else single_task_members(asked))
    if asked.student and is_main:
        yield Method(STUDENT, "student")


def single_task_members(asked: Methods) -> int:
    return asked.single_task_members or asked.members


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
