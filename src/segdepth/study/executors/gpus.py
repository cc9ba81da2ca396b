"""Running jobs side by side on the GPUs of this machine."""

import logging
import logging.handlers
import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Advance, Stopped, request_stop, stop_requested, watching
from segdepth.storage.files import explain
from segdepth.study.jobs import Job
from segdepth.study.locks import LOST
from segdepth.study.scheduler import SECONDS_BETWEEN_LOOKS, forget_ended, ready_jobs, record_death, run_job
from segdepth.study.state import Records
from segdepth.study.study import Study

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def log_progress(description: str, total: int | None, done: int) -> Iterator[Advance]:
    began = logged = time.monotonic()
    count = done

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal count, logged
        count += amount
        if count > done and (now := time.monotonic()) - logged > _SECONDS_BETWEEN_LINES:
            logged = now
            left = (
                f", {timedelta(seconds=round((total - count) * (now - began) / (count - done)))} left" if total else ""
            )
            log.info("%s", f"{description}: {count} of {total or '?'}{left} {note}".rstrip())

    yield advance


_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SECONDS_TO_EXIT = 10


@dataclass(frozen=True)
class GpuSlot:
    """
    Attributes:
        label: Stands before each line of its output.
        visible: The GPUs that its process sees, so that it takes no memory on the others.
    """

    label: str
    device: str
    visible: str = ""


class Worker:
    """
    Attributes:
        job: The one that it is running.
        connection: Has something to read when it is time to `collect`.
    """

    connection: Connection

    def __init__(self, study: Study, seat: GpuSlot, threads: int) -> None:
        self.study, self.seat, self.threads = study, seat, threads
        self.job: Job | None = None
        self._process: BaseProcess | None = None

    def give(self, job: Job) -> None:
        if not (self._process and self._process.is_alive()):
            self._start()
        self.job = job
        with suppress(OSError):  # `collect` tells of its death
            self.connection.send(job)

    def collect(self) -> bool | None:
        """Passes on its log. None while the job runs, False if it runs elsewhere, and True once it has been tried."""
        job, process = self.job, self._process
        assert job and process
        was_alive = process.is_alive()
        try:
            while self.connection.poll():
                if isinstance(message := self.connection.recv(), OSError):
                    self.job = None
                    raise SegdepthError(explain(message)) from message
                if not isinstance(message, logging.LogRecord):
                    self.job = None
                    if message and not Records(self.study).is_done(job):
                        self._retire()  # after an error of CUDA, every later call in that process fails too
                    return message
                message.msg = f"[{self.seat.label}] {message.msg}"
                logging.getLogger(message.name).handle(message)
        except (EOFError, OSError):
            was_alive = False
        if was_alive:
            return None
        self.job = None
        self._retire()
        if process.exitcode == LOST:
            return False
        record_death(self.study, job, f"Its process on {self.seat.label} {_cause(process.exitcode)}")
        return True

    def ask_to_stop(self) -> None:
        if self._process:
            self.connection.close()
            self._process.terminate()

    def wait(self, seconds: float) -> None:
        if self._process:
            self._process.join(max(0, seconds))

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None

    def _retire(self) -> None:
        self.connection.close()
        self.wait(_SECONDS_TO_EXIT)
        self.kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        study = replace(self.study, device=self.seat.device)
        # No daemon, for that could not start the processes of a data loader.
        process = context.Process(target=_serve, args=(study, theirs, self.threads))
        with _to_inherit(self.seat.visible):
            process.start()
            self._process = process
        theirs.close()


@contextmanager
def _to_inherit(visible: str) -> Iterator[None]:
    """What has to hold from a child's first instruction on: its GPUs, and that Ctrl-C is the parent's affair."""
    before, handler = os.environ.get(_VISIBLE), signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ[_VISIBLE] = visible
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if before is None:
            del os.environ[_VISIBLE]
        else:
            os.environ[_VISIBLE] = before


def _cause(code: int | None) -> str:
    if code is None or code >= 0:
        return f"ended with the exit status {code} before the job did. A rerun resumes it."
    if signal.Signals(-code).name == "SIGKILL":
        return "was killed, as happens when the machine's memory runs out. Use fewer GPUs, or fewer training.workers."
    return f"died of {signal.Signals(-code).name} ({signal.strsignal(-code)}). A rerun resumes it."


class _ToParent(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the parent has stopped listening
            self.queue.send(record)  # type: ignore[attr-defined]


def _serve(study: Study, connection: Connection, threads: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: request_stop())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    logger = logging.getLogger("segdepth")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ToParent(connection))  # type: ignore[arg-type]
    with watching(log_progress), suppress(EOFError, ConnectionError, Stopped):
        while not stop_requested():
            connection.send(_outcome(study, connection.recv()))


def _outcome(study: Study, job: Job) -> bool | OSError:
    try:
        return run_job(study, job)
    except OSError as error:
        return error


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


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
