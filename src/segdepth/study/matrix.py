"""The experiments of a plan: models × methods × seeds, and the conditions under which they are scored."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.models.preprocess import FlipsAndScales
from segdepth.storage.fingerprint import json_digest
from segdepth.study.plan import MAX_MEMBERS, WEATHER, Kind, Methods, OutOfDomain, Plan
from segdepth.training.recipe import tasks_of

SINGLE, SUB_ENSEMBLE, DEEP_ENSEMBLE, STUDENT = "single", "sub-ensemble", "deep-ensemble", "student"
MAX_JOBS = 5000  # that train or score
TASKS_OF: dict[Kind, tuple[str, ...]] = {
    "segmentation": ("segmentation",),
    "depth": ("depth",),
    "joint": ("segmentation", "depth"),
}


@dataclass(frozen=True)
class Method:
    """A way to estimate uncertainty. `methods_of` lists those of a study.

    Attributes:
        name: Names its folders. Stored results are found by it, so rename a method whose predictions change.
        label: Names it in the report.
        rate, samples: The dropout rate and the number of passes of MC dropout.
        changes: Further changes to the recipe of its models, each as after --set.
        augmentation: Its flips and scales at test time.
        recipe: Its name under [methods.recipes], if it has a recipe of its own. One model holds all its members.
    """

    name: str
    label: str
    rate: float = 0
    samples: int | None = None
    heads: int = 1
    members: int = 1
    changes: tuple[str, ...] = ()
    augmentation: FlipsAndScales | None = None
    recipe: str = ""

    @property
    def has_own_models(self) -> bool:
        """Whether it trains models of its own. Otherwise it uses the first members of the deep ensemble."""
        return bool(self.rate or self.heads > 1 or self.changes or self.recipe or self.name == STUDENT)


def methods_of(asked: Methods, is_main: bool) -> Iterator[Method]:
    """Yield the methods of the main model, or of one with a single task, in the order of the report's rows."""
    yield Method(SINGLE, "single pass")
    if is_main and (asked.flips or asked.scales):
        augmentation = FlipsAndScales(flips=asked.flips, scales=asked.scales)
        name = re.sub(",? ", "-", augmentation.describe())
        yield Method(name, augmentation.describe(), augmentation=augmentation)
    for rate in asked.mc_dropout:
        yield Method(f"mc-dropout-{100 * rate:g}", f"MC dropout {100 * rate:g} %", rate, asked.samples)
    if asked.heads:
        yield Method(SUB_ENSEMBLE, "sub-ensemble", heads=asked.heads)
    if asked.members:
        yield Method(DEEP_ENSEMBLE, "deep ensemble", members=asked.members if is_main else single_task_members(asked))
    if asked.student and is_main:
        yield Method(STUDENT, "student")
    for name, other in asked.recipes.items() if is_main else ():
        yield Method(f"recipe-{name}", other.label or name, recipe=name)


def single_task_members(asked: Methods) -> int:
    return asked.single_task_members or asked.members


@dataclass(frozen=True)
class Entry:
    """One kind of model with one method and one seed: a row of the report's main table."""

    kind: Kind
    method: Method
    seed: int

    @property
    def name(self) -> str:
        return f"seed-{self.seed}/{self.kind}-{self.method.name}"

    def model(self, member: int = 0) -> str:
        """Return the name of the job that trains a member. The single model is the deep ensemble's first member."""
        suffix = f"-member-{member + 1:02}"
        if not self.method.has_own_models:
            return f"models/seed-{self.seed}/{self.kind}{suffix}"
        return f"models/{self.name}{suffix}" if self.method.members > 1 else f"models/{self.name}"

    def recipe_keys(self, member: int) -> dict[str, Any]:
        """Return the keys of the recipe that distinguish this member from the study's other models."""
        keys = {"tasks": TASKS_OF[self.kind], "seed": self.seed * (MAX_MEMBERS + 1) + member}
        return keys if self.method.recipe else keys | {"heads": self.method.heads, "mc_dropout": self.method.rate}

    def score(self, condition: "Condition") -> str:
        """Return the name of the job that scores it under a condition."""
        return f"scores/{self.name}-{condition.name}" if condition.name else f"scores/{self.name}"


@dataclass(frozen=True)
class Condition:
    """The frames that a model is scored on: the test split, or frames under a distribution shift.

    Attributes:
        name: Names its folders; empty for the plain test split.
        table: The name of the plan's shift that it belongs to, such as "fog".
        folder, split: Empty for the study's own dataset and its test split.
        shift: As after --shift, if it is simulated.
        clear: Whether it is free of the shift.
    """

    name: str = ""
    table: str = ""
    folder: str = ""
    split: str = ""
    shift: str = ""
    every: int = 1
    clear: bool = False

    @property
    def needs_depth(self) -> bool:
        """Whether it is simulated from the frames' depth."""
        return self.shift.partition(":")[0].strip().lower() in WEATHER


CLEAR = Condition(clear=True)


@dataclass(frozen=True)
class Matrix:
    """The experiments of a plan that a dataset allows.

    Attributes:
        kinds: The kinds of model. The last is the main one, which has the curve, the student, and the shifts.
        simulates: Whether the data has the depth from which fog and rain are simulated.
    """

    plan: Plan
    kinds: tuple[Kind, ...]
    simulates: bool

    @classmethod
    def of(cls, plan: Plan, domain: Domain) -> "Matrix":
        """Return the plan's matrix without the models and simulations for which the data has no truth."""
        wanted = list(_planned_kinds(plan))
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
        """Return a seed's entries, the main model's first, so that an interrupted study has what matters most."""
        return [Entry(kind, method, seed) for kind in (self.main, *self.kinds[:-1]) for method in self.methods(kind)]

    def methods(self, kind: Kind) -> Iterator[Method]:
        return methods_of(self.plan.methods, kind == self.main)

    def sizes(self, entry: Entry, condition: Condition) -> tuple[int, ...]:
        """Return the numbers of members at which an entry is scored."""
        methods, sizes = self.plan.methods, {entry.method.members}
        if entry.method.name == DEEP_ENSEMBLE and entry.kind == self.main and condition == CLEAR:
            # The joint ensemble is compared with the single-task ones at their size.
            sizes |= {*methods.curve, single_task_members(methods) if len(self.kinds) > 1 else methods.members}
        return tuple(sorted(sizes))

    def conditions(self, entry: Entry | None = None) -> list[Condition]:
        """Return all conditions, or those under which `entry` is scored."""
        plan = self.plan
        if entry and entry.kind != self.main:
            return [CLEAR]
        if entry and plan.shifted == "ensemble" and entry.method.name not in (SINGLE, DEEP_ENSEMBLE):
            return [CLEAR]
        return [each for each in _planned_conditions(plan) if self.simulates or not each.needs_depth]

    @property
    def lacks_depth(self) -> bool:
        """Whether simulated fog or rain is left out because the data has no depth."""
        return self.conditions() != _planned_conditions(self.plan)

    def is_pictured(self, entry: Entry, condition: Condition) -> bool:
        """Return whether the viewer shows this entry: the main model, and its ensemble also at each strongest shift."""
        heaviest = {each.table: each for each in self.conditions()}.values()
        largest = DEEP_ENSEMBLE if self.plan.methods.members else SINGLE
        shown = entry.method.name == largest or (entry.method.name == SINGLE and condition == CLEAR)
        return shown and condition in heaviest and (entry.kind, entry.seed) == (self.main, self.plan.seeds[0])


def check_jobs(plan: Plan) -> None:
    """Refuse a plan with too many jobs or with two of one name, before any data is read or generated."""
    matrix = Matrix(plan, _planned_kinds(plan), simulates=True)
    entries = matrix.entries(0)
    models = {entry.model(member) for entry in entries for member in range(matrix.sizes(entry, CLEAR)[-1])}
    conditions = {entry: matrix.conditions(entry) for entry in entries}
    if (count := len(plan.seeds) * (len(models) + sum(map(len, conditions.values())))) > MAX_JOBS:
        raise SegdepthError(
            f"The plan has {count:,} jobs that train or score, and the limit is {MAX_JOBS:,}. "
            "Choose fewer seeds, models or methods.members."
        )
    labels = Counter(method.label for method in matrix.methods(matrix.main))
    if repeated := [label for label, count in labels.items() if count > 1]:
        raise SegdepthError(f"Two methods are labelled {repeated[0]!r}. Change a label under [methods.recipes].")
    names = Counter(entry.score(condition) for entry in entries for condition in conditions[entry])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise SegdepthError(f"Two jobs would be called {repeated[0]}. Rename a shift or a method of the plan.")


def _planned_conditions(plan: Plan) -> list[Condition]:
    """Return the test split and the conditions of every shift, in the plan's order."""
    return [CLEAR, *(each for name, table in plan.all_shifts.items() for each in _conditions(name, table))]


def _planned_kinds(plan: Plan) -> tuple[Kind, ...]:
    return tuple(kind for kind in TASKS_OF if kind in plan.models or not plan.models)


def _conditions(name: str, table: OutOfDomain) -> Iterator[Condition]:
    """Yield the conditions of one of the plan's shifts: its stored splits, then its simulations."""
    for split in dict.fromkeys(filter(None, (table.clear, *table.splits))):
        names_the_shift = split == name or re.findall("fog|rain", split) == [name]
        folder_name = _folder_name(split if names_the_shift else f"{name}-{split}")
        yield Condition(folder_name, name, table.folder, split, every=table.every, clear=split == table.clear)
    texts = (f"{each:g}" if isinstance(each, float) else each for each in table.simulated)
    for text in dict.fromkeys(each.removeprefix(f"{name}:") for each in texts):
        folder_name = _folder_name(f"simulated-{name}-{text.replace(':', '-')}")
        yield Condition(folder_name, name, shift=text if ":" in text else f"{name}:{text}", every=table.every)


def _folder_name(name: str) -> str:
    """Return a name that is safe for a folder. Different names stay different."""
    safe = re.sub(r"[^A-Za-z0-9_.=-]", "_", name)[:100]
    return name if safe == name else f"{safe}-{json_digest(name, 6)}"
