"""Inference time, and the software and hardware that it was measured on."""

import os
import platform
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from segdepth.core.devices import synchronise
from segdepth.core.example import Example
from segdepth.core.progress import track

if TYPE_CHECKING:  # it imports transformers, which scoring saved predictions does not need
    from segdepth.inference.predictor import Predictor

_PACKAGES = ("segdepth", "torch", "transformers", "numpy", "pillow")


def describe_environment() -> dict[str, Any]:
    """As JSON. It names neither the host nor the user, since reports are passed on."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    # Asking for a GPU's name would wake one that the work did not use.
    if torch.cuda.is_initialized():
        used = [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(index)]
        hardware["gpu"] = ", ".join(map(torch.cuda.get_device_name, used))
        versions["cuda"] = str(torch.version.cuda)
    return {"versions": versions, "hardware": hardware}


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


WARM_UP, RUNS = 2, 20
_FEWEST_RUNS, _SECONDS = 3, 5.0  # for each predictor: a slow one stops early


def time_inference(predictor: "Predictor", scenes: Sequence[Example]) -> dict[str, Any]:
    """One image at a time, already on the device, and without the feature cache."""
    return _summary(predictor.device, [seconds for (seconds,) in _rounds([predictor], scenes)])


def time_in_turns(predictors: Sequence["Predictor"], scenes: Sequence[Example]) -> list[dict[str, Any]]:
    """As `time_inference` for each, with the mean and the deviation of its time ÷ the first one's on the same image."""
    rounds, times = _rounds(predictors, scenes), []
    for index, predictor in enumerate(predictors):
        ratios = [seconds[index] / seconds[0] for seconds in rounds]
        relative = {"ratio": statistics.mean(ratios), "ratio_std": statistics.stdev(ratios)}
        times.append(_summary(predictor.device, [seconds[index] for seconds in rounds]) | relative)
    return times


def rounds_for(seconds: float) -> float:
    """About how many images are timed, warm-up included, if a predictor takes so long for one."""
    return min(WARM_UP + RUNS, max(WARM_UP + _FEWEST_RUNS, _SECONDS / seconds))


def _rounds(predictors: Sequence["Predictor"], scenes: Sequence[Example]) -> list[list[float]]:
    rounds = []
    for index in track(list(islice(cycle(range(len(scenes))), WARM_UP + RUNS)), "Timing"):
        image = scenes[index].image
        rounds.append([_seconds(predictor, image.to(predictor.device)) for predictor in predictors])
        if len(rounds) >= WARM_UP + _FEWEST_RUNS and sum(map(sum, rounds)) > _SECONDS * len(predictors):
            break
    return rounds[WARM_UP:]


def _seconds(predictor: "Predictor", image: torch.Tensor) -> float:
    synchronise(image.device)
    began = time.perf_counter()
    predictor(image)
    synchronise(image.device)
    return time.perf_counter() - began


def _summary(device: torch.device, seconds: Sequence[float]) -> dict[str, Any]:
    return {
        "mean_ms": 1000 * statistics.mean(seconds),
        "std_ms": 1000 * statistics.stdev(seconds),
        "runs": len(seconds),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
    }
