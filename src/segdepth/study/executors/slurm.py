"""Running jobs on a Slurm cluster, through submitit."""

import importlib.util
import logging
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, request_stop, stop_requested, track, watching
from segdepth.models.folder import MODEL_FILE
from segdepth.storage.files import explain
from segdepth.storage.fingerprint import fingerprint, json_digest
from segdepth.study.executors.gpus import log_progress
from segdepth.study.executors.submissions import UNKNOWN, Cluster, Submission, call, queue_name
from segdepth.study.jobs import Job, list_jobs
from segdepth.study.locks import hold, is_held
from segdepth.study.scheduler import SECONDS_BETWEEN_LOOKS, run_job
from segdepth.study.state import JOBS, Records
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


_WARNING_SECONDS = 180
_LAST_MINUTES, _LAST_CPUS = 60, 2
# Each requeue follows at least one saved step, so it needs no limit.
_REQUEUES = 10**9
_OWN_OPTIONS = (
    *("array", "dependency", "error", "job-name", "kill-on-invalid-dep", "no-requeue", "nodes", "ntasks", "open-mode"),
    *("output", "requeue", "signal", "wrap", "clusters", "partition", "account", "time", "cpus-per-task", "mem"),
)


def check_submitting(study: Study) -> None:
    slurm, devices = study.plan.slurm, study.recipe.devices
    if importlib.util.find_spec("submitit") is None:
        raise SegdepthError("--slurm needs submitit. Install it with: pip install submitit")
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise SegdepthError("--slurm needs sbatch, squeue and srun. Run it on a login node, or leave out --slurm.")
    if slurm.gpus not in (0, devices):
        raise SegdepthError(
            f"slurm.gpus = {slurm.gpus}, but each model is trained on devices = {devices}. "
            "Set slurm.gpus and training.devices to the same number."
        )
    if taken := [key for key in slurm.options if key in _OWN_OPTIONS]:
        raise SegdepthError(f"slurm.options sets {taken[0]}, which follows from the rest of the plan. Leave it out.")
    # submitit replaces these patterns anywhere in a path, and sbatch reads its options line by line.
    if found := re.search(r"%[jtAa]|[\\\x00-\x1f\ud800-\udfff]", str(study.out)):
        raise SegdepthError(f"Slurm cannot write to --out {str(study.out)!r} because of its {found[0]!r}. Rename it.")


def send(task: Task, after: Sequence[Submission], logs: Path, cluster: Cluster) -> Submission:
    """Queues the task behind others: a job runs if they all succeed, and a callable however they end."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    study, name = task.study, queue_name(task.study.out)
    if study.plan.slurm.gpus and study.device == "auto" and not callable(task.work):
        # On a node whose GPU is broken, "auto" would train on the CPU for weeks.
        task = replace(task, study=replace(study, device="cuda"))
    python = f"env HF_HUB_OFFLINE=1 {shlex.quote(sys.executable)}"
    executor: submitit.Executor
    if cluster == "slurm":
        # With exec, the signal for the batch script reaches Python, and spares the processes that Python starts.
        executor = submitit.SlurmExecutor(logs, _REQUEUES, python=f"exec {python}")
        executor.update_parameters(job_name=name, **_parameters(task, after, logs, submitit.JobEnvironment.USR_SIG))
    else:
        executor, task = submitit.LocalExecutor(logs, _REQUEUES, python=python), replace(task, after=tuple(after))
        executor.update_parameters(timeout_min=study.plan.slurm.minutes, stderr_to_stdout=True)
    try:
        return Submission(id=executor.submit(task).job_id, cluster=cluster, name=name)
    except (FailedJobError, FailedSubmissionError) as error:
        said = " ".join(str(error).replace("sbatch: error:", "").split()).rstrip(".")
        raise SegdepthError(f"Slurm refused {_title(task)}: {said}. Check the plan's [slurm].") from error


def cancel(tickets: Sequence[Submission]) -> None:
    if ids := [ticket.id for ticket in tickets if ticket.cluster == "slurm"]:
        call(["scancel", "--quiet", *ids])
    for ticket in tickets:
        if ticket.cluster == "local":
            with suppress(ProcessLookupError):
                os.kill(int(ticket.id), signal.SIGTERM)


def _title(task: Task) -> str:
    return "the report" if callable(task.work) else task.work.name


def _parameters(task: Task, after: Sequence[Submission], logs: Path, warning: str) -> dict[str, Any]:
    slurm = task.study.plan.slurm
    options: dict[str, Any] = {
        "signal": f"B:{warning}@{min(_WARNING_SECONDS, slurm.minutes * 60 // 4)}",
        "output": f"{str(logs).replace('%', '%%')}/%j_0_log.out",
        "requeue": True,
        "kill-on-invalid-dep": "yes",
    }
    if callable(task.work):
        minutes, cpus, gpus = min(slurm.minutes, _LAST_MINUTES), min(slurm.cpus, _LAST_CPUS), 0
    else:
        minutes, cpus, gpus = slurm.minutes, slurm.cpus, slurm.gpus
        gpus = gpus if task.work.result == MODEL_FILE else min(gpus, 1)
    condition = "afterany" if callable(task.work) else "afterok"
    parameters = {
        "partition": slurm.partition,
        "account": slurm.account,
        "time": minutes,
        "cpus_per_task": cpus,
        "gres": gpus and f"gpu:{gpus}",
        "mem": slurm.memory_gb and f"{slurm.memory_gb}G",
        "comment": _title(task),
        "dependency": after and ":".join([condition, *(ticket.id for ticket in after)]),
        "wckey": None,
    }
    parameters = {key: value or None for key, value in parameters.items()}
    for key in slurm.options:
        if key.replace("-", "_") in parameters:
            parameters[key.replace("-", "_")] = None
    return parameters | {
        "additional_parameters": options
        | {key: value if value != "" else True for key, value in slurm.options.items()},
        "setup": [f"trap '' {warning}"],  # until Python can handle it
        "stderr_to_stdout": True,
        "use_srun": False,
    }


_LAST = "slurm/last"


def submit(
    study: Study,
    jobs: Sequence[Job],
    finally_: Callable[[], object] | None = None,
    *,
    pictures: bool = True,
    cluster: Cluster = "slurm",
) -> list[Job]:
    """Queues those of `jobs` that are neither done, queued nor running, and returns them without waiting.

    Args:
        jobs: Each after those that it needs.
        finally_: Picklable. It runs as a small job without a GPU, after all others have ended in any way.
        pictures: Whether the study is to have frames.
        cluster: "local" starts submitit's stand-in, a process for each job on this machine.
    """
    with hold(study.out / JOBS / "slurm" / "submitting.lock") as lease:
        if not lease:
            raise SegdepthError(f"Another segdepth is submitting the jobs of {study.out}. Wait for it.")
        queue = _Queue(study, cluster, pictures)
        outdated = queue.outdated(jobs)
        missing = queue.missing(jobs, outdated)
        for job in missing:
            if (status := queue.records.status(job)).state == "failed":
                log.warning("%s failed, and is submitted again: %s", job.name, status.reason)
        replaced = outdated | {job.name for job in missing}
        # The last job goes first, or it would start as soon as the others are cancelled.
        queue.cancel([_LAST] if finally_ and (replaced or not queue.last_is_current()) else [])
        queue.cancel(sorted(replaced))
        for job in track(missing, "Submitting"):
            queue.add(job)
        if finally_ and queue.active and _LAST not in queue.active:
            queue.add_last(finally_)
    return missing


class _Queue:
    """
    Attributes:
        active: By job, the tickets of all that are queued or running.
    """

    def __init__(self, study: Study, cluster: Cluster, pictures: bool) -> None:
        self.study, self.cluster, self.pictures, self.records = study, cluster, pictures, Records(study)
        self.tickets = self.records.tickets
        self.last_wish = json_digest([fingerprint(study.plan), pictures])
        self.means = json_digest([fingerprint(study.plan.slurm), str(study.data), study.device])
        known = {name: ticket for name in self.tickets.names() if (ticket := self.tickets.read(name))}
        self.fates = {name: self.tickets.fate(ticket) for name, ticket in known.items()}
        if any(fate.state == UNKNOWN for fate in self.fates.values()):
            raise SegdepthError("squeue does not answer, so it is unknown which jobs are queued. Try again later.")
        self.active = {name: ticket for name, ticket in known.items() if self.fates[name].is_active}

    def outdated(self, chosen: Sequence[Job]) -> set[str]:
        """The active jobs that the plan no longer has, or has with other settings."""
        planned = {job.name: job for job in (*list_jobs(self.study, self.pictures), *chosen)}
        outdated = set()
        for name, ticket in self.active.items():
            if name == _LAST:
                continue
            has_other_means = ticket.means != self.means and self.fates[name].state == "PENDING"
            job = planned.get(name)
            if job is None or ticket.wish != self.records.wish(job) or (has_other_means and job in chosen):
                outdated.add(name)
        return outdated

    def last_is_current(self) -> bool:
        """The last job carries the plan with it, and would write the report for that."""
        return _LAST in self.active and self.active[_LAST].wish == self.last_wish

    def missing(self, jobs: Sequence[Job], outdated: set[str]) -> list[Job]:
        missing: dict[str, Job] = {}
        staying = self.active.keys() - outdated
        for job in jobs:
            if self.records.is_done(job):
                continue
            needs = {need.name for need in job.needs if not self.records.is_done(need)}
            if absent := sorted(needs - staying - missing.keys()):
                log.warning("%s needs %s, which is not in Slurm's hands. Submit again after it.", job.name, absent[0])
            elif job.name in staying:
                if needs & missing.keys():  # it waits for an id that will never succeed
                    missing[job.name] = job
            # With a ticket, a lease that is still held is that of a Slurm job on its way out.
            elif job.name in self.fates or not is_held(self.records.file(job, "lock")):
                missing[job.name] = job
        return list(missing.values())

    def cancel(self, names: Sequence[str]) -> None:
        names = [name for name in names if name in self.active]
        cancel([self.active[name] for name in names])
        for name in names:
            id = self.active.pop(name).id
            self.tickets.remove(name)
            if name != _LAST:
                log.info("Cancelled Slurm job %s: %s has changed, or a job that it needs has.", id, name)

    def add(self, job: Job) -> None:
        needs = {need.name for need in job.needs if not self.records.is_done(need)}
        after = [ticket for name, ticket in self.active.items() if name in needs]
        ticket = send(Task(self.study, job), after, self.tickets.logs, self.cluster)
        self._keep(job.name, ticket.model_copy(update={"wish": self.records.wish(job), "means": self.means}))

    def add_last(self, work: Callable[[], object]) -> None:
        try:
            ticket = send(Task(self.study, work), [*self.active.values()], self.tickets.logs, self.cluster)
            self._keep(_LAST, ticket.model_copy(update={"wish": self.last_wish}))
        except SegdepthError as error:  # some partitions take no job without a GPU
            log.warning("%s The other jobs are queued; the same command writes the report after them.", error)

    def _keep(self, name: str, ticket: Submission) -> None:
        self.tickets.receipt(ticket.id).unlink(missing_ok=True)  # of an earlier job with this id
        self.tickets.write(name, ticket)
        self.active[name] = ticket
