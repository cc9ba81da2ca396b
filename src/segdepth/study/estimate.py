"""Estimating the time and the disk space that a study's jobs will take on this machine."""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.config import parse
from segdepth.core.devices import choose_device, synchronise
from segdepth.core.progress import track, watching
from segdepth.evaluation.timing import rounds_for
from segdepth.inference.engine import open_engine
from segdepth.metrics.collection import MetricCollection
from segdepth.models.encoder import Encoder
from segdepth.storage.run_dir import open_run_dir
from segdepth.study.jobs import Distill, Job, Pictures, Score, Train, recipe_of
from segdepth.study.matrix import CLEAR, SINGLE, Entry, Method
from segdepth.study.study import Study
from segdepth.training.data import steps_per_epoch
from segdepth.training.holdout import divide, without_fold
from segdepth.training.recipe import Recipe
from segdepth.training.train import train

_STEPS, _FRAMES = 4, 3  # that are timed
_CPU_BATCH = 4  # a login node may lack the memory for more, and on a CPU the time grows in proportion
_PICTURES = 6  # frames that a job draws


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    size: float = 0  # bytes

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.size + other.size)


@dataclass(frozen=True)
class Forecast:
    """The cost of each job by its name, and that of filling an empty feature cache, which the jobs share."""

    jobs: dict[str, Cost]
    features: Cost


@dataclass(frozen=True)
class Timings:
    """Measurements of one kind of model, in seconds and bytes.

    Attributes:
        read, encode, score: Reading a frame, running the encoder on it, and scoring its prediction.
        step: One training step of one member.
        decode: From the encoder's features to the fused prediction.
        head_bytes: What one more head for each task adds to `model_bytes`.
        row_bytes: What a frame adds to a result.
        feature_values: The number of values that a frozen encoder gives for an image; 0 if it is not frozen.
    """

    read: float
    step: float
    encode: float
    decode: float
    score: float
    model_bytes: int
    head_bytes: int
    row_bytes: int
    feature_values: int

    def predict(self, recipe: Recipe, method: Method, models: int, cached: bool = False) -> float:
        """Return the seconds for one image. Heads share an encoder pass, and all samples share a frozen encoder's."""
        samples = (method.samples or recipe.samples) if recipe.mc_dropout else 1
        encoder_passes = passes = models * recipe.members * samples
        if self.feature_values:
            encoder_passes = 0 if cached else 1
        cost = method.augmentation.cost if method.augmentation else 1
        return cost * (encoder_passes * self.encode + passes * recipe.heads * self.decode)


def forecast(study: Study, jobs: Sequence[Job]) -> Forecast:
    """Time a few steps of each kind of model that `jobs` use, in a temporary folder, and extrapolate."""
    if not jobs:
        return Forecast({}, Cost())
    timings = {}
    for entry in track(list(dict.fromkeys(_measured_entry(job.entry) for job in jobs)), "Measuring a few steps"):
        with tempfile.TemporaryDirectory() as scratch, _quiet():
            timings[entry] = _measure(study, recipe_of(study, entry), Path(scratch))
    costs = {job.name: _job_cost(study, job, timings[_measured_entry(job.entry)]) for job in jobs}
    features = Cost()
    for name in dict.fromkeys(job.entry.method.recipe for job in jobs):  # the models of a recipe share its features
        own = [job for job in jobs if job.entry.method.recipe == name]
        features += _feature_cache_cost(study, own, timings[_measured_entry(own[0].entry)])
    return Forecast(costs, features)


def _measured_entry(entry: Entry) -> Entry:
    """Return the entry whose measurements serve this one: the single pass of its kind, unless it has its own recipe."""
    return Entry(entry.kind, entry.method if entry.method.recipe else Method(SINGLE, ""), seed=0)


def _job_cost(study: Study, job: Job, timings: Timings) -> Cost:
    method, recipe, train_split = job.entry.method, recipe_of(study, job.entry), study.sources.train.split
    predict = partial(timings.predict, recipe, method)
    if isinstance(job, Train):
        views, step = recipe.augment.views, timings.step
        if recipe.heads > 1 and recipe.loss.every_head:
            with tempfile.TemporaryDirectory() as scratch, _quiet():
                step = _time_training_step(study, recipe, Path(scratch))
        frames = len(without_fold(divide(train_split, recipe.holdout, recipe.calibration).train, recipe.folds, 0))
        steps = recipe.members * recipe.epochs * steps_per_epoch(frames, recipe.batch_size)
        seconds = len(train_split) * timings.read * (1 + views) + steps * step
        if isinstance(job, Distill):  # the teacher predicts once for each cached view, or else for every crop
            seconds += (views or recipe.epochs) * len(train_split) * predict(len(job.needs), cached=True)
        return Cost(seconds, recipe.members * (timings.model_bytes + (recipe.heads - 1) * timings.head_bytes))
    if isinstance(job, Score):
        frames, results = len(job.source(study).split), len(job.sizes)
        seconds = predict(job.sizes[-1], cached=True) + results * timings.score
        return Cost(frames * seconds, frames * results * timings.row_bytes)
    if isinstance(job, Pictures):
        return Cost(_PICTURES * (predict(method.members) + timings.score))
    seconds = predict(method.members) + timings.encode + timings.decode  # with the baseline
    return Cost(seconds * rounds_for(seconds / 2))


def _feature_cache_cost(study: Study, jobs: Sequence[Job], timings: Timings) -> Cost:
    if not timings.feature_values:
        return Cost()
    views = max((job.recipe.augment.views for job in jobs if isinstance(job, Train)), default=0)
    views *= len(study.sources.train.split)
    conditions = {job.condition for job in jobs if isinstance(job, Score)}
    tests = sum(len(study.sources.test(condition).split) for condition in conditions)
    return Cost((views + tests) * timings.encode, (2 * views + 4 * tests) * timings.feature_values)  # float16, float32


def _measure(study: Study, recipe: Recipe, scratch: Path) -> Timings:
    """Train a single model for a few steps in the folder `scratch`, and score a few frames with it."""
    device, train_split = choose_device(study.device), study.sources.train.split
    frames = iter(train_split[:_FRAMES])
    read = _fastest(lambda: next(frames), device, min(_FRAMES, len(train_split)))
    single = recipe.model_copy(update={"heads": 1, "mc_dropout": 0, "samples": 1})
    step = _time_training_step(study, single, scratch / "model")

    engine = open_engine([scratch / "model"], device=device)
    test_split = study.sources.test(CLEAR).split[:_FRAMES]
    batch, counter = Batch(test_split[0].image[None].to(device)), _FeatureCounter()
    encode = _fastest(lambda: engine.pooled_features(batch, counter), device)
    predict = _fastest(lambda: engine.predict(batch), device)

    metrics = MetricCollection(test_split.domain, study.plan.scoring)
    updates = iter([(each.id, output, each.labels, each.depth) for each, output in engine.predict_each(test_split)])
    score = _fastest(lambda: metrics.add(*next(updates)), device, len(test_split))
    with open_run_dir(scratch / "scores", "study", {}) as folder:
        metrics.compute(check=False).write(folder)

    weights = engine.models[0].members[0].state_dict()
    return Timings(
        read=read,
        step=step,
        encode=encode,
        decode=max(0, predict - encode),
        score=score,
        model_bytes=sum(file.stat().st_size for file in (scratch / "model").rglob("*") if file.is_file()),
        head_bytes=sum(values.nbytes for name, values in weights.items() if "_heads." in name),
        row_bytes=(scratch / "scores" / "images.npz").stat().st_size // len(test_split),
        feature_values=counter.values,
    )


def _time_training_step(study: Study, recipe: Recipe, out: Path) -> float:
    """Train a few steps into `out`, and return the seconds for one step of the recipe on one of its devices."""
    device, split = choose_device(study.device), study.sources.train.split
    changes = {"members": 1, "folds": 0, "devices": 1, "tensorboard": False, "holdout": {}, "keep": "last"}
    batch_size = timed_batch_size = recipe.batch_size // recipe.devices
    if device.type == "cpu":
        timed_batch_size, changes["accumulate"] = min(batch_size, _CPU_BATCH), 1
    frames = _STEPS * timed_batch_size
    changes |= {"batch_size": timed_batch_size, "epochs": _STEPS if len(split) < frames else 1}
    ends: list[float] = []
    brief = parse(Recipe, recipe.model_dump() | changes, "The recipe")
    subset = split[:: max(1, len(split) // frames)][:frames]
    train(brief, subset, out, device=study.device, on_step=lambda: ends.append(_now(device)))
    return statistics.median(end - start for start, end in pairwise(ends)) * batch_size / timed_batch_size


class _FeatureCounter:
    """Stands in for the feature cache, to count the values that a frozen encoder would store there."""

    values = 0

    def features(self, encoder: Encoder, pixels: Tensor) -> Sequence[Tensor]:
        maps = encoder(pixels)
        self.values = sum(level.numel() for level in maps)
        return maps


def _fastest(function: Callable[[], object], device: torch.device, calls: int = _FRAMES) -> float:
    """Return the seconds of the fastest of a few calls."""
    seconds = []
    for _ in range(calls):
        start = _now(device)
        function()
        seconds.append(_now(device) - start)
    return min(seconds)


def _now(device: torch.device) -> float:
    """Return the clock's time once the device has finished its queued work."""
    synchronise(device)
    return time.perf_counter()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide progress bars and warnings, which say nothing about a training of a few steps."""
    logger = logging.getLogger("segdepth")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with watching(None):
            yield
    finally:
        logger.setLevel(level)
