"""The time and the disk that a study's jobs will take on this machine."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from segdepth.core.progress import task
from segdepth.evaluation.timing import rounds_for
from segdepth.study.jobs import Distill, Job, Pictures, Score, Time, Train
from segdepth.study.listing import recipe_of
from segdepth.study.matrix import Entry
from segdepth.study.methods import SINGLE
from segdepth.study.pace import Timings, measure_timings
from segdepth.study.plan import Kind
from segdepth.study.study import Study
from segdepth.training.batches import steps_per_epoch
from segdepth.training.holdout import divide

_PICTURES = 6


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    size: float = 0  # bytes

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.size + other.size)


@dataclass(frozen=True)
class Forecast:
    """
    Attributes:
        jobs: By name.
        features: Of filling the feature cache from empty, which the first jobs do for all.
    """

    jobs: dict[str, Cost]
    features: Cost


def forecast(study: Study, jobs: Sequence[Job]) -> Forecast:
    """Measures each of the plan's kinds of model that `jobs` use, in a temporary folder."""
    with tempfile.TemporaryDirectory() as scratch, task("Measuring a few steps", len(study.matrix.kinds)) as advance:

        @cache
        def pace(kind: Kind) -> Timings:
            single = next(
                entry for entry in study.matrix.entries(0) if (entry.kind, entry.method.name) == (kind, SINGLE)
            )
            measured = measure_timings(study, recipe_of(study, single), Path(scratch) / kind)
            advance()
            return measured

        costs = {job.name: _cost(study, job, pace(job.entry.kind)) for job in jobs}
        return Forecast(costs, _features(study, jobs, pace(jobs[0].entry.kind)) if jobs else Cost())


def _cost(study: Study, job: Job, pace: Timings) -> Cost:
    if isinstance(job, Train):
        return _training(study, job, pace)
    if isinstance(job, Distill):
        return _training(study, job, pace) + _teaching(study, job, pace)
    if isinstance(job, Pictures):
        return Cost(_PICTURES * (_predicting(job.entry, job.entry.method.members, pace) + pace.score))
    if isinstance(job, Score):
        frames, results = len(study.sources.test(job.condition).split), len(job.sizes)
        seconds = _predicting(job.entry, job.sizes[-1], pace, cached=True) + results * pace.score
        return Cost(frames * seconds, frames * results * pace.row)
    assert isinstance(job, Time)
    seconds = _predicting(job.entry, job.entry.method.members, pace) + pace.encode + pace.sample
    return Cost(seconds * rounds_for(seconds / 2))


def _training(study: Study, job: Train | Distill, pace: Timings) -> Cost:
    recipe, frames = job.recipe, study.sources.train.split
    steps = recipe.epochs * steps_per_epoch(len(divide(frames, recipe.holdout).train), recipe.batch_size)
    seconds = len(frames) * pace.read * (1 + recipe.augment.views) + steps * pace.step
    return Cost(seconds, pace.model + (recipe.heads - 1) * pace.head)


def _teaching(study: Study, job: Distill, pace: Timings) -> Cost:
    """The teacher answers once for each cached view, or else for every crop."""
    images = (job.recipe.augment.views or job.recipe.epochs) * len(study.sources.train.split)
    return Cost(images * _predicting(job.entry, len(job.needs), pace, cached=True))


def _predicting(entry: Entry, members: int, pace: Timings, cached: bool = False) -> float:
    """The seconds for one image. A frozen encoder runs once for all samples, and any encoder once for all heads."""
    passes = members * (entry.method.samples or 1)
    encodings = (0 if cached else 1) if pace.features else passes
    return encodings * pace.encode + passes * entry.method.heads * pace.sample


def _features(study: Study, jobs: Sequence[Job], pace: Timings) -> Cost:
    if not pace.features:
        return Cost()
    trains = any(isinstance(job, Train) for job in jobs)
    views = trains * study.recipe.augment.views * len(study.sources.train.split)
    conditions = {job.condition for job in jobs if isinstance(job, Score)}
    tests = sum(len(study.sources.test(condition).split) for condition in conditions)
    return Cost((views + tests) * pace.encode, (2 * views + 4 * tests) * pace.features)  # float16, and float32
