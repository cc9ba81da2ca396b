"""The rows that time scoring and the command line."""

import logging
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import segdepth
from segdepth.data.streets import street_example

from . import folder, scoring
from .measuring import Row, in_turns
from .setting import Setting


def scores(setting: Setting) -> Iterator[Row]:
    works = scoring.workloads(setting.device, setting.count, setting.large)
    theirs, ours = works["torchmetrics"](), works["three"]()
    details = {"difference": max(abs(ours[name] - theirs[name]) for name in theirs)}
    order = [works[name] for name in ("three", "every", "torchmetrics")]
    three, every, baseline = in_turns(order, setting.rounds, setting.device)
    yield Row("mIoU, ECE and AUROC ÷ torchmetrics", setting.target(0.2, None), "s", three, baseline, details)
    yield Row("every score ÷ torchmetrics' three", setting.target(1, 1.5), "s", every, baseline)


def evaluate(setting: Setting) -> Iterator[Row]:
    """Every score of decoded frames, against the predictor on the same images one at a time."""
    count = setting.count if setting.device.type == "cpu" else 16 * setting.count
    streets = [street_example(seed, setting.size) for seed in range(min(count, 8))]
    frames = [
        {"id": str(index), "image": each.image, "labels": each.labels.where(each.labels >= 0, 255), "depth": each.depth}
        for index, each in zip(range(count), cycle(streets))
    ]
    predictor = segdepth.Predictor(setting.network())

    def network() -> None:
        for frame in frames:
            predictor(frame["image"])

    works = [partial(segdepth.evaluate, predictor, frames), network]
    in_turns(works, 1, setting.device)
    yield Row(
        "evaluate ÷ the network alone", setting.target(None, 2), "s", *in_turns(works, setting.rounds, setting.device)
    )


def predict(setting: Setting) -> Iterator[Row]:
    logging.getLogger("segdepth").setLevel(logging.ERROR)  # to the indoor model, every street is unfamiliar
    predictors = {
        setting.encoder: segdepth.Predictor(setting.network()),
        "indoor-fast": segdepth.load("indoor-fast", device=setting.device),
    }
    for name, predictor in predictors.items():
        with folder.workloads(predictor, 2 * setting.count) as works:
            predictor.batch(setting.images())
            times = in_turns([works["folder"], works["network"]], setting.rounds, setting.device)
        yield Row(f"predict --no-overview ÷ the network alone: {name}", 1.25, "s", *times)


def start(setting: Setting) -> Iterator[Row]:
    run = partial(subprocess.run, [sys.executable, "-m", "segdepth", "--help"], check=True, capture_output=True)
    yield Row("segdepth --help: seconds", 0.5, "s", *in_turns([run], 3 * setting.rounds, setting.device))
