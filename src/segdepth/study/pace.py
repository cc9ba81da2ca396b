"""How fast one of a study's models trains, predicts and is scored here, from a few real steps."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from segdepth.core.devices import choose_device, synchronise
from segdepth.core.output import open_run_dir
from segdepth.core.progress import Advance, watching
from segdepth.core.settings import parse
from segdepth.evaluation.loop import score_ensembles
from segdepth.inference.inputs import Inputs
from segdepth.inference.predictor import Predictor, load, models_of
from segdepth.study.matrix import CLEAR
from segdepth.study.study import Study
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
