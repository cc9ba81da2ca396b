"""Precision and processes: Lightning Fabric on one device, or DDP with one process for each device."""

import logging
import logging.handlers
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from segdepth.core.devices import full_float32
from segdepth.core.errors import SegdepthError, command_line_wording, on_command_line
from segdepth.core.progress import Watcher, current_watcher, follow_requests, share_requests, watching
from segdepth.training.recipe import Recipe

_PLUGINS: dict[str, Any] = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
# Fabric logs every choice that it makes, and advertises other products.
logging.getLogger("lightning_fabric").setLevel(logging.WARNING)


def choose_precision(precision: str, device: torch.device) -> str:
    """Resolve "auto" to mixed precision where the hardware has it, and to float32 elsewhere."""
    if precision == "float16" and device.type == "cpu":
        raise SegdepthError('precision = "float16" needs a GPU. On a CPU, choose "float32", "bfloat16" or "auto".')
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def exact_precision(precision: str, device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which "float32" is not rounded to TF32, as CUDA's convolutions are by default."""
    return full_float32() if choose_precision(precision, device) == "float32" else nullcontext()


def make_fabric(recipe: Recipe, device: torch.device) -> Fabric:
    """Set up Fabric for the recipe. Several CUDA devices are numbered upwards from `device`."""
    first = device.index or 0
    available = {"cuda": torch.cuda.device_count() - first, "mps": 1, "cpu": recipe.devices}[device.type]
    if recipe.devices > available:
        raise SegdepthError(f"devices = {recipe.devices}, but there are {available} from {device} on. Ask for fewer.")
    # Idle heads and layers that feed no map get no gradient, and DDP must be told to expect that.
    ddp = DDPStrategy(start_method="spawn", find_unused_parameters=True)
    return Fabric(
        accelerator=device.type,
        devices=list(range(first, first + recipe.devices)) if device.type == "cuda" else recipe.devices,
        strategy=ddp if recipe.devices > 1 else "auto",
        precision=_PLUGINS[choose_precision(recipe.precision, device)],
        plugins=[LightningEnvironment()],  # or inside a Slurm job, Fabric would wait for processes that nobody starts
    )


def launch(fabric: Fabric, processes: int, work: Callable[[Fabric], None]) -> None:
    """Run `work`, which must be picklable, in every process. The first one reports progress and warnings."""
    if processes == 1:
        work(fabric)
        return
    context = torch.multiprocessing.get_context("spawn")
    messages, errors = context.Queue(), context.SimpleQueue()
    listener = logging.handlers.QueueListener(messages, _ForwardHandler())
    listener.start()
    threads = max(1, torch.get_num_threads() // processes)
    try:
        fabric.launch(_Worker(work, current_watcher(), messages, errors, threads, share_requests(), on_command_line()))
    except (ProcessRaisedException, ProcessExitedException) as failure:
        if not errors.empty():
            raise errors.get() from failure
        if isinstance(failure, ProcessRaisedException):
            raise
        raise SegdepthError(f"A training {failure}. If memory ran out, raise accumulate; a rerun resumes.") from failure
    finally:
        listener.stop()


class _ForwardHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger(record.name).handle(record)


@dataclass(frozen=True)
class _Worker:
    """The entry point of each process. It sends its log records and any expected error to the parent."""

    work: Callable[[Fabric], None]
    watcher: Watcher | None
    messages: Any
    errors: Any
    threads: int
    requests: Any
    command_line: bool

    def __call__(self, fabric: Fabric) -> None:
        # The parent's death arrives as SIGINT, which a job in the background would ignore.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(self.threads)
        follow_requests(self.requests)
        first, logger = fabric.is_global_zero, logging.getLogger("segdepth")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.handlers.QueueHandler(self.messages) if first else logging.NullHandler())
        try:
            with watching(self.watcher if first else None), command_line_wording(self.command_line):
                self.work(fabric)
        except (SegdepthError, OSError, torch.OutOfMemoryError) as error:
            self.errors.put(error)
            raise
