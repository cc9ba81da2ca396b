"""Inference time, and the software and hardware that it was measured on."""

import os
import platform
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from segdepth.core.batch import Batch
from segdepth.core.devices import synchronise
from segdepth.core.example import Example
from segdepth.core.progress import track

if TYPE_CHECKING:  # it imports transformers, which scoring saved predictions does not need
    from segdepth.inference.engine import Engine

_PACKAGES = ("segdepth", "torch", "transformers", "numpy", "pillow")
WARM_UP, RUNS = 2, 20
_FEWEST_RUNS, _SECONDS = 3, 5.0  # for each engine: a slow one stops early


def describe_environment() -> dict[str, Any]:
    """Return the versions and the hardware as JSON. It names neither host nor user, since reports are shared."""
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
    """Return the CPU's model name."""
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def time_inference(engine: "Engine", examples: Sequence[Example]) -> dict[str, Any]:
    """Time the prediction of one image that is already on the device, without the feature cache."""
    return _summary(engine.device, [seconds for (seconds,) in _rounds([engine], examples)])


def time_in_turns(engines: Sequence["Engine"], examples: Sequence[Example]) -> list[dict[str, Any]]:
    """Time each engine as `time_inference` does, and add the ratio of its time to the first's on the same image."""
    rounds, times = _rounds(engines, examples), []
    for index, engine in enumerate(engines):
        ratios = [seconds[index] / seconds[0] for seconds in rounds]
        relative = {"ratio": statistics.mean(ratios), "ratio_std": statistics.stdev(ratios)}
        times.append(_summary(engine.device, [seconds[index] for seconds in rounds]) | relative)
    return times


def rounds_for(seconds: float) -> float:
    """Return about how many images are timed, warm-up included, if one takes that many seconds."""
    return min(WARM_UP + RUNS, max(WARM_UP + _FEWEST_RUNS, _SECONDS / seconds))


def _rounds(engines: Sequence["Engine"], examples: Sequence[Example]) -> list[list[float]]:
    """Return the seconds that each engine took, for each round after the warm-up."""
    rounds = []
    for index in track(range(WARM_UP + RUNS), "Timing"):
        example = examples[index % len(examples)]
        batches = (Batch(example.image[None].to(engine.device), camera=example.camera) for engine in engines)
        rounds.append(list(map(_seconds, engines, batches)))
        if len(rounds) >= WARM_UP + _FEWEST_RUNS and sum(map(sum, rounds)) > _SECONDS * len(engines):
            break
    return rounds[WARM_UP:]


def _seconds(engine: "Engine", batch: Batch) -> float:
    """Time one prediction, with the device synchronised."""
    synchronise(engine.device)
    began = time.perf_counter()
    engine.predict(batch)
    synchronise(engine.device)
    return time.perf_counter() - began


def _summary(device: torch.device, seconds: Sequence[float]) -> dict[str, Any]:
    """Return the mean and standard deviation of the times in milliseconds, with the device and thread count."""
    return {
        "mean_ms": 1000 * statistics.mean(seconds),
        "std_ms": 1000 * statistics.stdev(seconds),
        "runs": len(seconds),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
    }
