"""Fabric for a device and a recipe, in this process or in one for each device."""

import logging
import logging.handlers
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Watcher, current_watcher, follow_requests, share_requests, watching
from segdepth.training.recipe import Recipe

_PLUGINS: dict[str, Any] = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
# Fabric announces its every choice, and gives tips on other products.
logging.getLogger("lightning_fabric").setLevel(logging.WARNING)


def choose_precision(precision: str, device: torch.device) -> str:
    """`auto` is mixed precision where the hardware has it."""
    if precision == "float16" and device.type == "cpu":
        raise SegdepthError('precision = "float16" needs a GPU. On a CPU, choose "float32", "bfloat16" or "auto".')
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def make_fabric(recipe: Recipe, device: torch.device) -> Fabric:
    """Several CUDA devices are counted on from `device`."""
    first = device.index or 0
    available = {"cuda": torch.cuda.device_count() - first, "mps": 1, "cpu": recipe.devices}[device.type]
    if recipe.devices > available:
        raise SegdepthError(f"devices = {recipe.devices}, but there are {available} from {device} on. Ask for fewer.")
    # Idle heads and layers that feed no map get no gradient, and DDP must be told to expect that.
    together = DDPStrategy(start_method="spawn", find_unused_parameters=True)
    return Fabric(
        accelerator=device.type,
        devices=list(range(first, first + recipe.devices)) if device.type == "cuda" else recipe.devices,
        strategy=together if recipe.devices > 1 else "auto",
        precision=_PLUGINS[choose_precision(recipe.precision, device)],
        plugins=[LightningEnvironment()],  # or inside a Slurm job, Fabric would wait for processes that nobody starts
    )


def launch(fabric: Fabric, processes: int, work: Callable[[Fabric], None]) -> None:
    """Runs `work`, which must be picklable, in every process. The first one reports progress and warnings."""
    if processes == 1:
        work(fabric)
        return
    context = torch.multiprocessing.get_context("spawn")
    messages, errors = context.Queue(), context.SimpleQueue()
    listener = logging.handlers.QueueListener(messages, _PassOn())
    listener.start()
    threads = max(1, torch.get_num_threads() // processes)
    try:
        fabric.launch(_Process(work, current_watcher(), messages, errors, threads, share_requests()))
    except (ProcessRaisedException, ProcessExitedException) as failure:
        if not errors.empty():
            raise errors.get() from failure
        if isinstance(failure, ProcessRaisedException):
            raise
        raise SegdepthError(f"A training {failure}. If memory ran out, raise accumulate; a rerun resumes.") from failure
    finally:
        listener.stop()


class _PassOn(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger(record.name).handle(record)


@dataclass(frozen=True)
class _Process:
    """What runs in each process. Its log records, and the errors that are no bug, go to the parent."""

    work: Callable[[Fabric], None]
    watcher: Watcher | None
    messages: Any
    errors: Any
    threads: int
    requests: Any

    def __call__(self, fabric: Fabric) -> None:
        # The parent's death arrives as SIGINT, which a job in the background would ignore.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(self.threads)
        follow_requests(self.requests)
        first, logger = fabric.is_global_zero, logging.getLogger("segdepth")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.handlers.QueueHandler(self.messages) if first else logging.NullHandler())
        try:
            with watching(self.watcher if first else None):
                self.work(fabric)
        except (SegdepthError, OSError, torch.OutOfMemoryError) as error:
            self.errors.put(error)
            raise
