"""What runs on a compute node. submitit pickles these objects, and calls them there."""

import logging
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from segdepth.core.files import explain
from segdepth.core.progress import watching
from segdepth.core.stopping import Stopped, request_stop, stop_requested
from segdepth.study.cluster.tickets import Submission
from segdepth.study.cluster.unattended import log_progress
from segdepth.study.jobs import Job
from segdepth.study.records import Records
from segdepth.study.running import SECONDS_BETWEEN_LOOKS, run_job
from segdepth.study.study import Study

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        work: A job, or what is to be called when all jobs have ended.
        after: What it has to wait for by itself, where the executor knows no dependencies.
    """

    study: Study
    work: Job | Callable[[], object]
    after: tuple[Submission, ...] = ()

    def __call__(self) -> None:
        from submitit import JobEnvironment

        _log_to_stderr()
        records, id, received = Records(self.study), JobEnvironment().job_id, set[int]()
        requeue_signal = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]

        def on_signal(number: int, _: object) -> None:
            received.add(number)
            request_stop()

        # submitit would requeue in the middle of a step, and would not heed SIGTERM at all.
        requeue = signal.signal(requeue_signal, on_signal)
        signal.signal(signal.SIGTERM, on_signal)
        succeeded = None
        try:
            with watching(log_progress):
                succeeded = self._work(records)
        except Stopped as stopped:
            log.info("%s", stopped)
        except OSError as error:
            sys.exit(explain(error))
        if signal.SIGTERM in received and not succeeded:
            # Cancelled, preempted or out of time: Slurm knows which, and whether it is to run again.
            sys.exit("Stopped by Slurm.")
        if succeeded is None:
            log.info("The job goes back into the queue.")
            signal.signal(requeue_signal, requeue)
            signal.raise_signal(requeue_signal)
        records.tickets.receipt(id).touch()
        if not succeeded:
            sys.exit(1)  # on which Slurm takes the jobs that need this one out of the queue

    def checkpoint(self) -> Any:
        """submitit asks this what to run after a requeue. The job's folder holds all progress."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _work(self, records: Records) -> bool:
        while any(records.tickets.fate(ticket).is_active for ticket in self.after):
            _pause()
        if callable(self.work):
            self.work()
            return True
        # The holder may be this job's own former run, on a node that has failed. To leave would strand its dependants.
        while not run_job(self.study, self.work):
            _pause()
        if missing := [need.name for need in self.work.needs if not records.is_done(need)]:
            log.error("%s needs %s, which is not there.", self.work.name, missing[0])
        return records.is_done(self.work)


def _pause() -> None:
    if stop_requested():
        raise Stopped("Stopped while waiting for another job.")
    time.sleep(SECONDS_BETWEEN_LOOKS)


def _log_to_stderr() -> None:
    logger, handler = logging.getLogger("segdepth"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
