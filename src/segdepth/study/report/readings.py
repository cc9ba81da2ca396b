"""A score with its noise, and arithmetic that keeps the pairing."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import t as student

from segdepth.metrics.headline import interval
from segdepth.metrics.rows import Array, ratio
from segdepth.report.table import Measured


@dataclass(frozen=True)
class Reading:
    """It is false if it has no runs, and so is all that is computed from it.

    Attributes:
        runs: For each independent training, float64 (1 + replicates,): the score, then its values when the images are
            resampled. The same images get the same draws everywhere, so differences are paired.
    """

    runs: Mapping[Hashable, Array] = field(default_factory=dict)

    @classmethod
    def pooled(cls, readings: Iterable["Reading"]) -> "Reading":
        """All their runs as repeats of one experiment."""
        return cls({(index, key): run for index, each in enumerate(readings) for key, run in each.runs.items()})

    def __bool__(self) -> bool:
        return bool(self.runs)

    def __sub__(self, other: "Reading") -> "Reading":
        return self._with(other, operator.sub)

    def __truediv__(self, other: "Reading") -> "Reading":
        return self._with(other, ratio)

    @property
    def value(self) -> float:
        return float(np.mean([run[0] for run in self.runs.values()]))

    @property
    def draws(self) -> Array:
        """Of the mean over the runs. Several runs add their scatter as Student's t, since they are few."""
        runs = np.stack(list(self.runs.values()))
        draws, count = runs[:, 1:].mean(0), len(runs)
        if count == 1:
            return draws
        quantiles = np.random.default_rng(0).permutation((np.arange(len(draws)) + 0.5) / len(draws))
        return draws + student.ppf(quantiles, count - 1) * runs[:, 0].std(ddof=1) / np.sqrt(count)

    @property
    def interval(self) -> list[float] | None:
        """95 %. None if the score has no replicates."""
        return interval(self.draws, groups=2)

    @property
    def cell(self) -> Measured | None:
        return Measured(self.value, interval=self.interval) if self else None

    def side(self, of: float = 0) -> int:
        """1 if it is above that value beyond the noise, −1 if below, and otherwise 0."""
        ends = self.interval
        return 0 if ends is None else int(ends[0] > of) - int(ends[1] < of)

    def _with(self, other: "Reading", combine: Callable[[Array, Array], Array]) -> "Reading":
        runs = {key: combine(run, other.runs[key]) for key, run in self.runs.items() if key in other.runs}
        return Reading({key: run for key, run in runs.items() if np.isfinite(run[0])})
