"""Running a study's jobs side by side on the GPUs of this machine."""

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
from typing import Literal

import torch

from segdepth.core.errors import SegdepthError, command_line_wording
from segdepth.core.progress import Advance, Stopped, request_stop, stop_requested, watching
from segdepth.storage.files import explain
from segdepth.study.jobs import Job
from segdepth.study.scheduler import POLL_SECONDS, forget_ended_submissions, ready_jobs, record_crash, run_job
from segdepth.study.state import Records
from segdepth.study.study import Study

log = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_SAVE = 15
_SECONDS_TO_EXIT = 10


@dataclass(frozen=True)
class GpuSlot:
    """The GPUs of one worker.

    Attributes:
        label: The prefix of each line that the worker logs.
        visible: Its CUDA_VISIBLE_DEVICES, so that it takes no memory on the other GPUs.
    """

    label: str
    device: str
    visible: str = ""


def choose_slots(study: Study, gpus: str) -> list[GpuSlot]:
    """Divide the GPUs into groups of the recipe's `devices`. `gpus` is a count, "all", or a list such as "0,2"."""
    if study.device not in ("auto", "cuda"):
        raise SegdepthError(f"--gpus chooses the devices, and so does --device {study.device}. Leave out one of them.")
    chosen, size = _parse_gpus(gpus), study.recipe.devices
    if len(chosen) < size:
        raise SegdepthError(
            f"The recipe trains each model on devices = {size} GPUs, and --gpus {gpus} gives {len(chosen)}. "
            "Give more, or pass --set training.devices=1."
        )
    if spare := len(chosen) % size:
        log.warning("Each job gets devices = %d GPUs, so %d of the %d will be idle.", size, spare, len(chosen))
    groups = [chosen[first : first + size] for first in range(0, len(chosen) - spare, size)]
    # The numbers count within what this process may see, as they do in cuda:N.
    visible = os.environ.get(_VISIBLE)
    names = visible.split(",") if visible else [str(index) for index in range(max(chosen) + 1)]
    return [
        GpuSlot(f"GPU {'+'.join(map(str, group))}", "cuda", ",".join(names[index].strip() for index in group))
        for group in groups
    ]


def _parse_gpus(gpus: str) -> list[int]:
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


def run_on_slots(study: Study, jobs: Sequence[Job], slots: Sequence[GpuSlot]) -> None:
    """Try each job once, with one worker process for each slot."""
    records, pending = Records(study), {job.name: job for job in jobs}
    forget_ended_submissions(records, jobs)
    workers = [_Worker(study, slot, max(1, torch.get_num_threads() // len(slots))) for slot in slots]
    retry_at: dict[str, float] = {}  # for jobs that another process is running
    try:
        while pending or any(worker.job for worker in workers):
            _assign(records, pending, workers, retry_at)
            busy = [worker.connection for worker in workers if worker.job]
            if pending or busy:
                wait(busy, POLL_SECONDS)
            for worker in workers:
                if job := worker.job:
                    outcome = worker.poll()
                    if outcome == "tried":
                        pending.pop(job.name, None)  # its record may have said "done" before the worker did
                    elif outcome == "locked":
                        retry_at[job.name] = time.monotonic() + POLL_SECONDS
    finally:
        _shut_down(workers)


class _Worker:
    """A process that runs one `job` at a time. It is started when there is work, and again after a crash."""

    connection: Connection

    def __init__(self, study: Study, slot: GpuSlot, threads: int) -> None:
        self.study, self.slot, self.threads = study, slot, threads
        self.job: Job | None = None
        self.process: BaseProcess | None = None

    def send(self, job: Job) -> None:
        if not (self.process and self.process.is_alive()):
            self._start()
        self.job = job
        with suppress(OSError):  # `poll` reports its death
            self.connection.send(job)

    def poll(self) -> Literal["running", "locked", "tried"]:
        """Forward the worker's log records, and return how its job stands. "locked" means that it runs elsewhere."""
        job, process = self.job, self.process
        assert job and process
        was_alive = process.is_alive()
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, logging.LogRecord):
                    message.msg = f"[{self.slot.label}] {message.msg}"
                    logging.getLogger(message.name).handle(message)
                    continue
                self.job = None
                if isinstance(message, OSError):
                    raise SegdepthError(explain(message)) from message
                if message and not Records(self.study).is_done(job):
                    self._close()  # after a CUDA error, every later call in that process fails too
                return "tried" if message else "locked"
        except (EOFError, OSError):
            was_alive = False
        if was_alive:
            return "running"
        self.job = None
        self._close()
        record_crash(self.study, job, f"Its process on {self.slot.label} {_explain_exit(process.exitcode)}")
        return "tried"

    def _start(self) -> None:
        """Spawn the worker process on its GPUs, with a pipe to it."""
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        study = replace(self.study, device=self.slot.device)
        # Not a daemon, since a daemon could not start the processes of a data loader.
        process = context.Process(target=_serve, args=(study, child_connection, self.threads))
        with _inherited_by_child(self.slot.visible):
            process.start()
            self.process = process
        child_connection.close()

    def _close(self) -> None:
        assert self.process
        self.connection.close()
        self.process.join(_SECONDS_TO_EXIT)
        self.process.kill()
        self.process.join()
        self.process = None


def _assign(records: Records, pending: dict[str, Job], workers: Sequence[_Worker], retry_at: dict[str, float]) -> None:
    """Give a ready job to each idle worker."""
    idle = [worker for worker in workers if not worker.job]
    running = {worker.job.name for worker in workers if worker.job}
    for job in ready_jobs(records, pending):
        if not idle:
            return
        if job.name not in running and time.monotonic() >= retry_at.get(job.name, 0):
            idle.pop(0).send(job)


def _shut_down(workers: Sequence[_Worker]) -> None:
    """Ask the workers to save and stop, and kill those that take too long."""
    processes = {worker.connection: worker.process for worker in workers if worker.process}
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    try:
        for connection, process in processes.items():
            connection.close()
            process.terminate()
        if any(worker.job for worker in workers):
            log.info("Stopping. The running jobs have %d s to save.", _SECONDS_TO_SAVE)
        for process in processes.values():
            process.join(max(0, deadline - time.monotonic()))
    finally:  # a second Ctrl-C does not wait
        for process in processes.values():
            process.kill()
            process.join()


@contextmanager
def _inherited_by_child(visible: str) -> Iterator[None]:
    """Set what must hold from a child's first instruction on: its GPUs, and that it leaves Ctrl-C to the parent."""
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


def _explain_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"ended with the exit status {code} before the job did. A rerun resumes it."
    if signal.Signals(-code).name == "SIGKILL":
        return "was killed, as happens when the machine's memory runs out. Use fewer GPUs, or fewer training.workers."
    return f"died of {signal.Signals(-code).name} ({signal.strsignal(-code)}). A rerun resumes it."


class _LogToParent(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the parent has stopped listening
            self.queue.send(record)  # type: ignore[attr-defined]


def _serve(study: Study, connection: Connection, threads: int) -> None:
    """Run the jobs that the parent sends, and answer each with the result of `run_job` or its OSError."""
    signal.signal(signal.SIGTERM, lambda *_: request_stop())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    logger = logging.getLogger("segdepth")
    logger.setLevel(logging.INFO)
    logger.addHandler(_LogToParent(connection))  # type: ignore[arg-type]
    with command_line_wording(), watching(log_progress), suppress(EOFError, ConnectionError, Stopped):
        while not stop_requested():
            job = connection.recv()
            try:
                connection.send(run_job(study, job))
            except OSError as error:
                connection.send(error)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@contextmanager
def log_progress(description: str, total: int | None, done: int) -> Iterator[Advance]:
    """Report progress as occasional log lines, for a process without a terminal."""
    began = logged = time.monotonic()
    count = done

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal count, logged
        count += amount
        now = time.monotonic()
        if count > done and now - logged > _SECONDS_BETWEEN_LINES:
            logged = now
            line = f"{description}: {count} of {total or '?'}"
            if total:
                line += f", {timedelta(seconds=round((total - count) * (now - began) / (count - done)))} left"
            log.info("%s", f"{line} {note}".rstrip())

    yield advance
