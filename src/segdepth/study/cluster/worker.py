"""A process that runs the jobs it is given on one device, and its parent's hold on it."""

import logging
import logging.handlers
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch

from segdepth.core.errors import SegdepthError
from segdepth.core.files import explain
from segdepth.core.progress import watching
from segdepth.core.stopping import Stopped, request_stop, stop_requested
from segdepth.study.cluster.unattended import log_progress
from segdepth.study.jobs import Job
from segdepth.study.lease import LOST
from segdepth.study.records import Records
from segdepth.study.running import record_death, run_job
from segdepth.study.study import Study

log = logging.getLogger(__name__)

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
