"""From a study's matrix to its jobs."""

from dataclasses import replace

from segdepth.core.settings import parse
from segdepth.study.jobs import Distill, Job, Pictures, Score, Time, Train
from segdepth.study.matrix import Entry
from segdepth.study.methods import SINGLE, STUDENT, Method
from segdepth.study.study import Study
from segdepth.training.recipe import Recipe
from segdepth.training.recipe_files import apply_changes


def list_jobs(study: Study, pictures: bool = True) -> list[Job]:
    """Each job once, after those that it needs. Timing comes last, when a machine has nothing else to do."""
    matrix, jobs = study.matrix, list[Job]()
    for seed in study.plan.seeds:
        for entry in matrix.entries(seed):
            for condition in matrix.conditions(entry):
                sizes = matrix.sizes(entry, condition)
                models = _models(study, entry, sizes[-1])
                jobs += [*models, Score(entry, condition, sizes, models)]
    entries = matrix.entries(study.plan.seeds[0])
    scores = [job for job in jobs if isinstance(job, Score) and pictures]
    jobs += [Pictures(job) for job in scores if matrix.is_pictured(job.entry, job.condition)]
    (baseline,) = _models(study, entries[0], 1)
    jobs += [Time(entry, _models(study, entry, entry.method.members), baseline) for entry in entries]
    return list({job.name: job for job in jobs}.values())


def recipe_of(study: Study, entry: Entry, member: int = 0) -> Recipe:
    content = study.recipe.model_dump() | entry.recipe_keys(member)
    content["optimizer"]["catch_up"] &= entry.method.heads > 1  # it does nothing to the others, so they stay done
    apply_changes(content, entry.method.changes, entry.method.name)
    return parse(Recipe, content, f"The recipe of {entry.model(member)}")


def _models(study: Study, entry: Entry, members: int) -> tuple[Job, ...]:
    if entry.method.name == STUDENT:
        teachers = _models(study, replace(entry, method=Method(SINGLE, "")), study.plan.methods.members)
        return (Distill(entry.model(), entry, recipe_of(study, entry), teachers),)
    return tuple(Train(entry.model(member), entry, recipe_of(study, entry, member)) for member in range(members))
