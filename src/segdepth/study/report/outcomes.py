"""What a study's jobs have finished, by model, method and condition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from segdepth.core.files import read_versioned_json
from segdepth.metrics.results import Result, read_result
from segdepth.metrics.rows import Array
from segdepth.report.exhibits import ViewerExample, stored_examples
from segdepth.study.jobs import TIME_FILE, TIME_FORMAT, Job, Pictures, Score, Time
from segdepth.study.matrix import CLEAR, Condition
from segdepth.study.methods import DEEP_ENSEMBLE, SINGLE, Method
from segdepth.study.plan import Kind
from segdepth.study.records import Records
from segdepth.study.report.readings import Reading
from segdepth.study.report.resampling import resampled
from segdepth.study.study import Study


@dataclass(frozen=True)
class Subject:
    """What a row of a table is about.

    Attributes:
        members: Of a deep ensemble, if not those of `method`.
        every: Only every so many of the test frames count.
    """

    kind: Kind
    method: Method
    condition: Condition = CLEAR
    members: int = 0
    every: int = 1

    @property
    def size(self) -> int:
        return self.members or self.method.members

    @property
    def label(self) -> str:
        count = max(self.size, self.method.heads)
        return self.method.label + (f" of {count}" if count > 1 else "")


class Outcomes:
    """Whatever is asked for may be missing: a job may have failed, or not have run yet."""

    def __init__(self, study: Study, jobs: Sequence[Job]) -> None:
        self.study, self.matrix, self.protocol = study, study.matrix, study.plan.scoring.protocol
        records = Records(study)
        self.statuses = {job.name: records.status(job) for job in jobs}
        self._done = [job for job in jobs if self.statuses[job.name].state == "done"]
        self._read, self._scores = cache(read_result), cache(self._resample)

    def subjects(self, kind: Kind | None = None, condition: Condition = CLEAR) -> list[Subject]:
        """The methods of a model, by default the main one, that have a result."""
        kind = kind or self.matrix.main
        return [each for method in self.matrix.methods(kind) if self.results(each := Subject(kind, method, condition))]

    def subject(self, method: str, condition: Condition = CLEAR) -> Subject:
        """A method of the main model by its name. If the plan lacks it, it has no results."""
        found = (each for each in self.matrix.methods(self.matrix.main) if each.name == method)
        return Subject(self.matrix.main, next(found, Method(method, method)), condition)

    def by_size(self) -> list[Subject]:
        """The main model's ensembles from one member up."""
        ensemble = self.subject(DEEP_ENSEMBLE)
        sizes = {size for job in self._score_jobs(ensemble) for size in job.sizes}
        subjects = [self.subject(SINGLE), *(replace(ensemble, members=size) for size in sorted(sizes))]
        return [subject for subject in subjects if self.results(subject)]

    def in_clear_weather(self, subject: Subject) -> Subject:
        """The same on the same scenes, without fog or rain."""
        weather = subject.condition.weather
        stored = (each for each in self.matrix.conditions() if each.clear and each.weather == weather)
        if subject.condition.split and (clear := next(stored, None)):
            return replace(subject, condition=clear)
        return replace(subject, condition=CLEAR, every=subject.condition.every)

    def heaviest(self, weather: str) -> Condition | None:
        """The last in the plan's lists that has a result."""
        found = [each for each in self.matrix.conditions() if each.weather == weather and not each.clear]
        return next((each for each in reversed(found) if self.subjects(condition=each)), None)

    def condition_label(self, condition: Condition) -> str:
        source = self.study.sources.test(condition)
        return source.shift.label if source.shift else source.split.name

    def reading(self, subject: Subject, key: str, protocol: str | None = None) -> Reading:
        """`key` is a score's place in scores.json, such as "depth/rmse"."""
        task, _, name = key.partition("/")
        seeds = self._scores(replace(subject, members=subject.size), task, protocol or self.protocol)
        return Reading({seed: scores[name] for seed, scores in seeds.items() if name in scores})

    def results(self, subject: Subject) -> dict[int, Result]:
        """By seed."""
        jobs = (job for job in self._score_jobs(subject) if subject.size in job.sizes)
        return {job.entry.seed: self._read(self.study.out / job.name / job.part(subject.size)) for job in jobs}

    def first(self, subject: Subject) -> Result:
        """The result of the first seed that has one."""
        return next(iter(self.results(subject).values()))

    def time(self, subject: Subject) -> dict[str, Any]:
        """The content of time.json; empty if there is none."""
        for job in self._done:
            if isinstance(job, Time) and (job.entry.kind, job.entry.method) == (subject.kind, subject.method):
                return read_versioned_json(self.study.out / job.name / TIME_FILE, TIME_FORMAT)
        return {}

    def exhibits(self) -> dict[Subject, list[ViewerExample]]:
        jobs = (job for job in self._done if isinstance(job, Pictures))
        return {
            Subject(job.entry.kind, job.entry.method, job.score.condition): stored_examples(self.study.out / job.name)
            for job in jobs
        }

    def _score_jobs(self, subject: Subject) -> Iterator[Score]:
        wanted = subject.kind, subject.method, subject.condition
        jobs = (job for job in self._done if isinstance(job, Score))
        return (job for job in jobs if (job.entry.kind, job.entry.method, job.condition) == wanted)

    def _resample(self, subject: Subject, task: str, protocol: str) -> dict[int, dict[str, Array]]:
        ids = frozenset(self.study.sources.test(CLEAR).split.ids[:: subject.every]) if subject.every > 1 else None
        results = self.results(subject)
        return {seed: resampled(each, task, protocol, ids) for seed, each in results.items() if task in each.rows}
