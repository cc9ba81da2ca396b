"""A study's finished results and their bootstrap intervals, by model, method and condition."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from scipy.stats import t as student

from segdepth.evaluation.examples import ViewerExample, stored_examples
from segdepth.metrics.results import Result, read_result
from segdepth.metrics.rows import REPLICATES, Array, Pool, Rows, interval, ratio, resamples, resampling_units
from segdepth.metrics.settings import TASKS, Scoring
from segdepth.metrics.summary import headline_scores, replicates
from segdepth.metrics.thresholds import PERCENTILES, certainty_scores
from segdepth.report.labels import PAPER_THRESHOLD_SCORES
from segdepth.report.lookup import Difference
from segdepth.report.table import Measured
from segdepth.storage.files import read_versioned_json
from segdepth.study.jobs import TIME_FILE, TIME_FORMAT, Job, Pictures, Score, Time
from segdepth.study.matrix import CLEAR, DEEP_ENSEMBLE, SINGLE, Condition, Method
from segdepth.study.plan import Kind
from segdepth.study.state import Records
from segdepth.study.study import Study

RULES = ("mean", "median", "robust1", "robust2")
KIND_LABELS: dict[Kind, str] = {"segmentation": "Classes alone", "depth": "Depth alone", "joint": "Both tasks"}


def paper_keys(task: str, rule: str = "mean") -> tuple[str, ...]:
    """Return the keys of the paper's three scores at a threshold rule."""
    return tuple(f"{task}/thresholds/{rule}/{name}" for name in PAPER_THRESHOLD_SCORES)


ECE = "segmentation/ece"
ACCURACY = ("segmentation/miou", "depth/rmse")
# How well a task's uncertainty finds its errors: the paper's three scores, and one that needs no threshold.
ERROR_DETECTION = {task: (*paper_keys(task), f"{task}/auroc") for task in TASKS}
UNCERTAINTY = (ECE, *ERROR_DETECTION["segmentation"], *ERROR_DETECTION["depth"])
PAPER_COLUMNS = ("segmentation/miou", ECE, *paper_keys("segmentation"), "depth/rmse", *paper_keys("depth"))
FURTHER_SCORES = (
    *(f"segmentation/{name}" for name in ("pixel_accuracy", "nll", "brier", "auroc")),
    *(f"depth/{name}" for name in ("abs_rel", "delta1", "nll", "auroc", "ause")),
)


@dataclass(frozen=True)
class BootstrapScore:
    """A score with its bootstrap replicates. It is false if it has no runs, and so is all that is computed from it.

    Attributes:
        runs: For each independent training, float64 (1 + replicates,): the score, then its values when the images are
            resampled. The same images get the same draws everywhere, so differences are paired.
    """

    runs: Mapping[Hashable, Array] = field(default_factory=dict)

    @classmethod
    def pooled(cls, scores: Iterable["BootstrapScore"]) -> "BootstrapScore":
        """Return a score that takes all their runs as repeats of one experiment."""
        return cls({(index, key): run for index, each in enumerate(scores) for key, run in each.runs.items()})

    def __bool__(self) -> bool:
        return bool(self.runs)

    def __sub__(self, other: "BootstrapScore") -> "BootstrapScore":
        return self._with(other, operator.sub)

    def __truediv__(self, other: "BootstrapScore") -> "BootstrapScore":
        return self._with(other, ratio)

    def unpaired(self) -> "BootstrapScore":
        """Return the score with its replicates in another order, for a difference with one on other frames."""
        return BootstrapScore({key: np.append(run[0], np.roll(run[1:], 1)) for key, run in self.runs.items()})

    @property
    def value(self) -> float:
        return float(np.mean([run[0] for run in self.runs.values()]))

    @property
    def draws(self) -> Array:
        """The bootstrap replicates of the mean over the runs, plus Student's t noise for the spread between runs."""
        runs = np.stack(list(self.runs.values()))
        draws, count = runs[:, 1:].mean(0), len(runs)
        if count == 1:
            return draws
        quantiles = np.random.default_rng(0).permutation((np.arange(len(draws)) + 0.5) / len(draws))
        return draws + student.ppf(quantiles, count - 1) * runs[:, 0].std(ddof=1) / np.sqrt(count)

    @property
    def interval(self) -> list[float] | None:
        """The 95 % interval, or None if the score has no replicates."""
        return interval(self.draws, groups=2)

    @property
    def cell(self) -> Measured | None:
        return Measured(self.value, interval=self.interval) if self else None

    def side(self, of: float = 0) -> int:
        """Return 1 if the interval lies above `of`, −1 if it lies below, and otherwise 0."""
        ends = self.interval
        return 0 if ends is None else int(ends[0] > of) - int(ends[1] < of)

    def _with(self, other: "BootstrapScore", combine: Callable[[Array, Array], Array]) -> "BootstrapScore":
        """Combine two scores run by run, keeping the runs that both have and for which the result is defined."""
        runs = {key: combine(run, other.runs[key]) for key, run in self.runs.items() if key in other.runs}
        return BootstrapScore({key: run for key, run in runs.items() if np.isfinite(run[0])})


EQUAL_SHARE = "at_equal_share"


def bootstrap_scores(
    result: Result, task: str, protocol: str, units: Mapping[str, str] | None = None
) -> dict[str, Array]:
    """Return each defined score and its replicates, float64 (1 + replicates,). Without an interval they are NaN.

    `units` gives some frames, by id, the unit that they are drawn with. Then only those count, and there is no AUROC,
    which is exact only for a whole result.
    """
    rows, scoring, auroc = result.rows[task], result.scoring.under(protocol), result.scores[task].get("auroc")
    if units is not None and not units.keys() >= set(rows.ids):
        rows, auroc = _only(rows, units), None
        if not rows.ids:
            return {}
    whole = Pool.whole(len(rows.ids))
    values = headline_scores(rows, whole, scoring, task) | _at_equal_share(rows, whole, scoring, task)
    values["auroc"] = np.array([auroc], dtype=np.float64)
    drawn = {}
    if rows.group_count > 1:
        parts = [_at_equal_share(rows, pool, scoring, task) for pool in resamples(rows)]
        drawn = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        drawn |= replicates(rows, scoring, task, auroc)
    none = np.full(REPLICATES, np.nan)
    return {name: np.append(value, drawn.get(name, none)) for name, value in values.items() if np.isfinite(value[0])}


def _only(rows: Rows, units: Mapping[str, str]) -> Rows:
    """Return the rows of the images in `units`, grouped by their resampling unit."""
    kept = [index for index, image in enumerate(rows.ids) if image in units]
    columns = {name: column[kept] for name, column in rows.columns.items() if name != "group"}
    ids = [rows.ids[index] for index in kept]
    return Rows(ids, columns).grouped([units[image] for image in ids])


def _at_equal_share(rows: Rows, pool: Pool, scoring: Scoring, task: str) -> dict[str, Array]:
    """Return, for each rule, p(uncertain|inaccurate) of the percentile that keeps as many pixels."""
    if "thresholds" not in scoring.wanted(task):
        return {}
    rules = scoring.rules(task)
    scores = certainty_scores(rows, pool, scoring.protocol, 0, slice(0, len(rules) + PERCENTILES + 1))
    sets = zip(scores["p_certain"], scores["p_uncertain_inaccurate"], strict=True)
    found = np.array([np.interp(kept[: len(rules)], kept[len(rules) :], hit[len(rules) :]) for kept, hit in sets])
    return {f"thresholds/{rule}/{EQUAL_SHARE}": found[:, index] for index, rule in enumerate(rules)}


@dataclass(frozen=True)
class Variant:
    """A model and a method under one condition: a row of a table.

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


class StudyResults:
    """Reads a study's results. Whatever is asked for may be missing: a job may have failed, or not have run yet."""

    def __init__(self, study: Study, jobs: Sequence[Job]) -> None:
        self.study, self.matrix, self.protocol = study, study.matrix, study.plan.scoring.protocol
        records = Records(study)
        self.statuses = {job.name: records.status(job) for job in jobs}
        self._done = [job for job in jobs if self.statuses[job.name].state == "done"]
        self._read, self._scores = cache(read_result), cache(self._resample)

    def variants(self, kind: Kind | None = None, condition: Condition = CLEAR) -> list[Variant]:
        """Return the methods of a model, by default the main one, that have a result."""
        kind = kind or self.matrix.main
        return [each for method in self.matrix.methods(kind) if self.by_seed(each := Variant(kind, method, condition))]

    def variant(self, method: str, condition: Condition = CLEAR) -> Variant:
        """Return a method of the main model by its name. If the plan lacks it, it has no results."""
        found = (each for each in self.matrix.methods(self.matrix.main) if each.name == method)
        return Variant(self.matrix.main, next(found, Method(method, method)), condition)

    def by_size(self) -> list[Variant]:
        """Return the main model's ensembles from one member up."""
        ensemble = self.variant(DEEP_ENSEMBLE)
        sizes = {size for job in self._score_jobs(ensemble) for size in job.sizes}
        variants = [self.variant(SINGLE), *(replace(ensemble, members=size) for size in sorted(sizes))]
        return [variant for variant in variants if self.by_seed(variant)]

    def shifts(self) -> list[str]:
        """Return the names of the plan's shifts that have a condition."""
        return list(dict.fromkeys(each.table for each in self.matrix.conditions() if not each.clear))

    def is_paired(self, condition: Condition) -> bool:
        """Return whether the study also scores a condition's scenes without the shift."""
        return bool(self._stored_clear(condition)) or self.study.sources.has_test_scenes(condition)

    def in_domain(self, variant: Variant) -> Variant:
        """Return the same method without the shift: on the same scenes if there are any, or else on the test split."""
        condition = variant.condition
        if clear := self._stored_clear(condition):
            return replace(variant, condition=clear)
        return replace(variant, condition=CLEAR, every=condition.every if self.is_paired(condition) else 1)

    def heaviest(self, shift: str) -> Condition | None:
        """Return the last condition of one of the plan's shifts that has a result."""
        found = [each for each in self.matrix.conditions() if each.table == shift and not each.clear]
        return next((each for each in reversed(found) if self.variants(condition=each)), None)

    def condition_label(self, condition: Condition) -> str:
        source = self.study.sources.test(condition)
        return source.shift.label if source.shift else source.split.name

    def score(self, variant: Variant, key: str, protocol: str | None = None) -> BootstrapScore:
        """Return the score at `key` in scores.json, such as "depth/rmse", over all seeds."""
        task, _, name = key.partition("/")
        seeds = self._scores(replace(variant, members=variant.size), task, protocol or self.protocol)
        return BootstrapScore({seed: scores[name] for seed, scores in seeds.items() if name in scores})

    def difference(self, variant: Variant, baseline: Variant, key: str) -> Difference | None:
        """Return the paired difference in a score, or None if either lacks it."""
        change = self.score(variant, key) - self.score(baseline, key)
        return Difference(key, variant.label, baseline.label, change.value, change.interval) if change else None

    def by_seed(self, variant: Variant) -> dict[int, Result]:
        """Return the finished results by seed."""
        jobs = (job for job in self._score_jobs(variant) if variant.size in job.sizes)
        return {job.entry.seed: self._read(self.study.out / job.name / job.part(variant.size)) for job in jobs}

    def first(self, variant: Variant) -> Result:
        """Return the result of the first seed that has one."""
        return next(iter(self.by_seed(variant).values()))

    def time(self, variant: Variant) -> dict[str, Any]:
        """Return the content of time.json for the first seed that has one, or else nothing."""
        for job in self._done:
            if isinstance(job, Time) and (job.entry.kind, job.entry.method) == (variant.kind, variant.method):
                return read_versioned_json(self.study.out / job.name / TIME_FILE, TIME_FORMAT)
        return {}

    def time_ratio(self, variant: Variant) -> Measured | None:
        """Return the time as a multiple of the main model's single pass, with its deviation."""
        time = self.time(variant)
        return Measured(time["ratio"], time["ratio_std"] or None) if time else None

    def examples(self) -> dict[Variant, list[ViewerExample]]:
        """Return the viewer's frames for each method that has any."""
        jobs = (job for job in self._done if isinstance(job, Pictures))
        return {
            Variant(job.entry.kind, job.entry.method, job.score.condition): stored_examples(self.study.out / job.name)
            for job in jobs
        }

    def _stored_clear(self, condition: Condition) -> Condition | None:
        stored = (each for each in self.matrix.conditions() if each.clear and each.table == condition.table)
        return next(stored, None) if condition.split else None

    def _score_jobs(self, variant: Variant) -> Iterator[Score]:
        wanted = variant.kind, variant.method, variant.condition
        jobs = (job for job in self._done if isinstance(job, Score))
        return (job for job in jobs if (job.entry.kind, job.entry.method, job.condition) == wanted)

    def _resample(self, variant: Variant, task: str, protocol: str) -> dict[int, dict[str, Array]]:
        """Return a method's bootstrap scores for one task, by seed."""
        units = None
        if variant.every > 1:  # drawn as in a result of these frames alone, so that a difference with one is paired
            frames = list(self.study.sources.test(replace(CLEAR, every=variant.every)).split.frames())
            groups = {frame.id: frame.group for frame in frames if frame.group}
            units, _ = resampling_units({frame.id: frame.original or frame.id for frame in frames}, groups)
        results = self.by_seed(variant)
        return {
            seed: bootstrap_scores(each, task, protocol, units) for seed, each in results.items() if task in each.rows
        }


ALL_METHODS = "all methods"


def joint_against_single_task(results: StudyResults, key: str) -> dict[str, BootstrapScore]:
    """Return the joint model's score minus the single-task model's, by method and for `ALL_METHODS`."""
    kind: Kind = "depth" if key.startswith("depth") else "segmentation"
    if results.matrix.main != "joint" or kind not in results.matrix.kinds:
        return {}
    differences, repeats = {}, []
    for alone in results.variants(kind):
        joint = replace(results.variant(alone.method.name), members=alone.size)
        if difference := results.score(joint, key) - results.score(alone, key):
            differences[alone.label] = difference
            if alone.method.name != DEEP_ENSEMBLE:  # it holds the single model, so it is no independent repeat
                repeats.append(difference)
    return differences | ({ALL_METHODS: BootstrapScore.pooled(repeats)} if repeats else {})


def change_under_shift(results: StudyResults, variant: Variant, key: str) -> BootstrapScore:
    """Return a score under a shift minus that without it. On other frames, the two are resampled independently."""
    before = results.score(results.in_domain(variant), key)
    return results.score(variant, key) - (before if results.is_paired(variant.condition) else before.unpaired())
