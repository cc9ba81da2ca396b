"""The rows that time scoring and the command line."""

import logging
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import segdepth

from . import folder, scoring
from .measuring import Row, in_turns
from .setting import Setting


def scores(setting: Setting) -> Iterator[Row]:
    works = scoring.workloads(setting.device, setting.count, setting.large)
    theirs, ours = works["torchmetrics"](), works["three"]()
    details = {"difference": max(abs(ours[name] - theirs[name]) for name in theirs)}
    order = [works[name] for name in ("three", "every", "torchmetrics")]
    three, every, baseline = in_turns(order, setting.rounds, setting.device)
    yield Row("mIoU, ECE and AUROC ÷ torchmetrics", 0.2, "s", three, baseline, details)
    yield Row("every score ÷ torchmetrics' three", 1, "s", every, baseline)


def predict(setting: Setting) -> Iterator[Row]:
    logging.getLogger("segdepth").setLevel(logging.ERROR)  # to the indoor model, every street is unfamiliar
    predictors = {
        setting.encoder: segdepth.Predictor(setting.network()),
        "indoor": segdepth.load(device=setting.device),
    }
    for name, predictor in predictors.items():
        with folder.workloads(predictor, 2 * setting.count) as works:
            predictor.batch(setting.images())
            times = in_turns([works["folder"], works["network"]], setting.rounds, setting.device)
        yield Row(f"predict --no-overview ÷ the network alone: {name}", 1.25, "s", *times)


def start(setting: Setting) -> Iterator[Row]:
    run = partial(subprocess.run, [sys.executable, "-m", "segdepth", "--help"], check=True, capture_output=True)
    yield Row("segdepth --help: seconds", 0.5, "s", *in_turns([run], 3 * setting.rounds, setting.device))
