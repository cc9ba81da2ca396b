"""Running jobs side by side on the GPUs of this machine."""

import logging
import os
import re
import time
from collections.abc import Sequence
from multiprocessing.connection import wait

import torch

from segdepth.core.errors import SegdepthError
from segdepth.study.cluster.worker import GpuSlot, Worker
from segdepth.study.jobs import Job
from segdepth.study.records import Records
from segdepth.study.running import SECONDS_BETWEEN_LOOKS, forget_ended, ready_jobs
from segdepth.study.study import Study

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 15


def run_on_gpus(study: Study, jobs: Sequence[Job], gpus: str) -> None:
    """As `run_here`, with one job at a time on each GPU. `gpus` is a number of them, "all", or a list such as "0,2"."""
    run_on_slots(study, jobs, choose_slots(study, gpus))


def choose_slots(study: Study, gpus: str) -> list[GpuSlot]:
    """One for each GPU, or for as many together as the recipe's `devices`."""
    if study.device not in ("auto", "cuda"):
        raise SegdepthError(f"--gpus chooses the devices, and so does --device {study.device}. Leave out one of them.")
    chosen, size = _choose_gpus(gpus), study.recipe.devices
    if len(chosen) < size:
        raise SegdepthError(
            f"The recipe trains each model on devices = {size} GPUs, and --gpus {gpus} gives {len(chosen)}. "
            "Give more, or pass --set training.devices=1."
        )
    if spare := len(chosen) % size:
        log.warning("Each job gets devices = %d GPUs, so %d of the %d will be idle.", size, spare, len(chosen))
    groups = [chosen[first : first + size] for first in range(0, len(chosen) - spare, size)]
    # The numbers count within what this process may see, as they do in cuda:N.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(max(chosen) + 1)]
    return [
        GpuSlot(f"GPU {'+'.join(map(str, group))}", "cuda", ",".join(names[index].strip() for index in group))
        for group in groups
    ]


def _choose_gpus(gpus: str) -> list[int]:
    text, count = gpus.replace(" ", ""), torch.cuda.device_count()
    if not re.fullmatch(r"all|[1-9][0-9]{0,3}|([0-9]{1,4},)+[0-9]{0,4}", text):
        raise SegdepthError(
            f"--gpus {gpus!r} is unclear. Give a number of GPUs, all, or a list such as 0,2 (or 0, for one)."
        )
    if not count:
        raise SegdepthError(f"--gpus {gpus} needs CUDA, and PyTorch sees no such GPU here. Leave out --gpus.")
    if "," in text:
        chosen = list(dict.fromkeys(int(number) for number in text.split(",") if number))
    else:
        chosen = list(range(count if text == "all" else int(text)))
    if max(chosen) >= count:
        raise SegdepthError(f"--gpus {gpus} asks for GPU {max(chosen)}, but PyTorch sees only 0 to {count - 1}.")
    return chosen


def run_on_slots(study: Study, jobs: Sequence[Job], seats: Sequence[GpuSlot]) -> None:
    """Tries each job once. A seat's process starts when there is work for it."""
    records, left = Records(study), list(jobs)
    forget_ended(records, jobs)
    workers = [Worker(study, seat, max(1, torch.get_num_threads() // len(seats))) for seat in seats]
    # A job that turns out to run elsewhere is tried again after a while.
    not_before: dict[str, float] = {}
    try:
        while left:
            _hand_out(records, left, workers, not_before)
            if left:
                wait([worker.connection for worker in workers if worker.job], SECONDS_BETWEEN_LOOKS)
            for worker in workers:
                if (job := worker.job) and (is_over := worker.collect()) is not None:
                    not_before[job.name] = time.monotonic() + SECONDS_BETWEEN_LOOKS
                    if is_over:
                        left.remove(job)
    finally:
        _end(workers)


def _hand_out(records: Records, left: list[Job], workers: Sequence[Worker], not_before: dict[str, float]) -> None:
    idle, busy = [worker for worker in workers if not worker.job], [worker.job for worker in workers]
    for job in ready_jobs(records, left) if idle else ():
        if job not in busy and time.monotonic() >= not_before.get(job.name, 0):
            idle.pop(0).give(job)
            if not idle:
                return


def _end(workers: Sequence[Worker]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    try:
        for worker in workers:
            worker.ask_to_stop()
        if any(worker.job for worker in workers):
            log.info("Stopping. The running jobs have %d s to save.", _SECONDS_TO_SAVE)
        for worker in workers:
            worker.wait(deadline - time.monotonic())
    finally:  # a second Ctrl-C does not wait
        for worker in workers:
            worker.kill()
