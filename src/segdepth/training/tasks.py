"""Which tasks a dataset or a model has, and which of them are trained."""

from collections.abc import Collection
from dataclasses import replace

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.training.recipe import Recipe, Task


def tasks_of(domain: Domain) -> tuple[Task, ...]:
    has: dict[Task, bool] = {"segmentation": bool(domain.classes), "depth": domain.has_depth}
    return tuple(task for task in has if has[task])


def with_tasks(domain: Domain, tasks: Collection[Task]) -> Domain:
    """The domain without what belongs to any other task."""
    if "segmentation" not in tasks:
        domain = replace(domain, classes=(), colours=())
    return domain if "depth" in tasks else replace(domain, depth_range=None)


def trained_domain(recipe: Recipe, data: Domain) -> Domain:
    """The dataset's domain, with only the recipe's tasks."""
    for task in recipe.tasks:
        if task not in tasks_of(data):
            raise SegdepthError(
                f"The recipe's tasks include {task}, but the dataset {data.name} has only {data.tasks}. "
                "Pass --set 'tasks=[]' to train on what it has."
            )
    return with_tasks(data, recipe.tasks or tasks_of(data))
