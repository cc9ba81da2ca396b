"""The time and the disk that a study's jobs will take on this machine."""

import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from segdepth.core.config import parse
from segdepth.core.devices import choose_device, synchronise
from segdepth.core.progress import Advance, task, watching
from segdepth.evaluation.loop import score_ensembles
from segdepth.evaluation.timing import rounds_for
from segdepth.inference.predictor import Predictor, load, models_of
from segdepth.inference.samplers import Inputs
from segdepth.storage.run_dir import open_run_dir
from segdepth.study.jobs import Distill, Job, Pictures, Score, Time, Train, recipe_of
from segdepth.study.matrix import CLEAR, SINGLE, Entry
from segdepth.study.plan import Kind
from segdepth.study.study import Study
from segdepth.training.data import steps_per_epoch
from segdepth.training.holdout import divide
from segdepth.training.recipe import Recipe
from segdepth.training.train import train

_STEPS, _FRAMES = 4, 3
_CPU_BATCH = 4  # a login node may lack the memory for more, and on a CPU the time grows in proportion


@dataclass(frozen=True)
class Timings:
    """Seconds, and bytes on disk.

    Attributes:
        read: A frame, before training.
        step: Of training.
        encode: An image.
        sample: From the encoder's features to the fused prediction.
        score: A frame's prediction.
        head: What one more head for each task adds to `model`.
        features: A frozen encoder's values for an image; 0 if it is not frozen.
        row: What a frame adds to a result.
    """

    read: float
    step: float
    encode: float
    sample: float
    score: float
    model: int
    head: int
    features: int
    row: int


def measure_timings(study: Study, recipe: Recipe, scratch: Path) -> Timings:
    """Trains `recipe`, a single model, into the empty folder `scratch`, and scores it there."""
    on_cpu = choose_device(study.device).type == "cpu"
    batch = recipe.batch_size // recipe.devices
    tried = min(batch, _CPU_BATCH) if on_cpu else batch
    frames, test = study.sources.train.split, study.sources.test(CLEAR).split[:_FRAMES]
    brief = {"devices": 1, "tensorboard": False, "holdout": {}, "keep": "last", "batch_size": tried}
    brief["accumulate"] = 1 if on_cpu else recipe.accumulate
    brief["epochs"] = _STEPS if len(frames) < _STEPS * tried else 1
    some = frames[:: max(1, len(frames) // (_STEPS * tried))][: _STEPS * tried]
    with _stopwatch() as laps:
        train(parse(Recipe, recipe.model_dump() | brief, "The recipe"), some, scratch / "model", device=study.device)
        predictor = load(scratch / "model", device=study.device)
        encode, predict, values = _predicting(predictor, test[0].image)
        predictions = {scene.id: predictor(scene.image) for scene in test}
        with open_run_dir(scratch / "scores", "study", {}) as folder:
            score_ensembles(test, lambda scene: [predictions[scene.id]], study.plan.scoring, {folder: {}})
    network = models_of(predictor)[0].members[0]
    return Timings(
        read=statistics.mean(laps["Reading the frames"]),
        step=statistics.median(laps["Training"][1:]) * batch / tried,
        encode=encode,
        sample=max(0, predict - encode),
        score=min(laps["Scoring"]),
        model=sum(file.stat().st_size for file in (scratch / "model").rglob("*") if file.is_file()),
        head=sum(each.nbytes for name, each in network.own_state().items() if "_heads." in name),
        features=values if recipe.frozen else 0,
        row=(scratch / "scores" / "images.npz").stat().st_size // len(test),
    )


@torch.no_grad()
def _predicting(predictor: Predictor, image: torch.Tensor) -> tuple[float, float, int]:
    """The seconds of the encoder and of the whole prediction, and the count of the encoder's values."""
    model, image = models_of(predictor)[0], image.to(predictor.device)
    encoding, whole = [], []
    for _ in range(_FRAMES):
        began = time.perf_counter()
        features = Inputs(image[None]).features(model.intake, model.members[0].encoder)
        synchronise(image.device)
        encoding.append(time.perf_counter() - began)
        predictor(image)
        synchronise(image.device)
        whole.append(time.perf_counter() - began - encoding[-1])
    return min(encoding), min(whole), sum(level.numel() for level in features)


@contextmanager
def _stopwatch() -> Iterator[dict[str, list[float]]]:
    """The seconds between the advances of each task. What a few steps would warn of says nothing, so it is muted."""
    laps: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def watcher(description: str, total: int | None, done: int) -> Iterator[Advance]:
        last = time.perf_counter()

        def advance(amount: int = 1, note: str = "") -> None:
            nonlocal last
            laps[description].append(time.perf_counter() - last)
            last = time.perf_counter()

        yield advance

    logger = logging.getLogger("segdepth")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with watching(watcher):
            yield laps
    finally:
        logger.setLevel(level)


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
        return Cost(_PICTURES * (_predicting_estimate(job.entry, job.entry.method.members, pace) + pace.score))
    if isinstance(job, Score):
        frames, results = len(study.sources.test(job.condition).split), len(job.sizes)
        seconds = _predicting_estimate(job.entry, job.sizes[-1], pace, cached=True) + results * pace.score
        return Cost(frames * seconds, frames * results * pace.row)
    assert isinstance(job, Time)
    seconds = _predicting_estimate(job.entry, job.entry.method.members, pace) + pace.encode + pace.sample
    return Cost(seconds * rounds_for(seconds / 2))


def _training(study: Study, job: Train | Distill, pace: Timings) -> Cost:
    recipe, frames = job.recipe, study.sources.train.split
    steps = recipe.epochs * steps_per_epoch(len(divide(frames, recipe.holdout).train), recipe.batch_size)
    seconds = len(frames) * pace.read * (1 + recipe.augment.views) + steps * pace.step
    return Cost(seconds, pace.model + (recipe.heads - 1) * pace.head)


def _teaching(study: Study, job: Distill, pace: Timings) -> Cost:
    """The teacher answers once for each cached view, or else for every crop."""
    images = (job.recipe.augment.views or job.recipe.epochs) * len(study.sources.train.split)
    return Cost(images * _predicting_estimate(job.entry, len(job.needs), pace, cached=True))


def _predicting_estimate(entry: Entry, members: int, pace: Timings, cached: bool = False) -> float:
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
