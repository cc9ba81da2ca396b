"""A plan with its data and its folder: all that a job needs, in any process and on any host."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from segdepth.study.matrix import Matrix
from segdepth.study.plan import Plan
from segdepth.study.sources import Sources
from segdepth.training.recipe import Recipe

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
