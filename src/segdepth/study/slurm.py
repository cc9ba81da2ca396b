"""Running a study's jobs on a Slurm cluster, through submitit."""

import importlib.util
import logging
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segdepth.core.errors import SegdepthError, command_line_wording
from segdepth.core.progress import Stopped, request_stop, stop_requested, track, watching
from segdepth.models.folder import MODEL_FILE
from segdepth.storage.files import explain
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.locks import hold, is_held
from segdepth.study.gpus import log_progress
from segdepth.study.jobs import Job, list_jobs
from segdepth.study.plan import Slurm
from segdepth.study.scheduler import POLL_SECONDS, run_job
from segdepth.study.state import JOBS, Records
from segdepth.study.study import Study
from segdepth.study.submissions import UNKNOWN, Submission, call_slurm

log = logging.getLogger(__name__)

_REPORT = "slurm/report"  # the name of the last job's submission
_REPORT_MINUTES, _REPORT_CPUS = 60, 2
_WARNING_SECONDS = 180
_MAX_REQUEUES = 10**9  # each requeue follows at least one saved step, so it needs no limit
_RESERVED_OPTIONS = {
    "account", "array", "clusters", "cpus-per-task", "dependency", "error", "job-name", "kill-on-invalid-dep", "mem",
    "no-requeue", "nodes", "ntasks", "open-mode", "output", "partition", "requeue", "signal", "time", "wrap",
}  # fmt: skip
# Sites and users set these as SBATCH_* variables. They apply unless the plan has the option.
_SITE_OPTIONS = ("account", "constraint", "partition", "qos", "reservation", "wckey")


@dataclass(frozen=True)
class Task:
    """What a compute node runs: a job, or the function that writes the report."""

    study: Study
    work: Job | Callable[[], object]

    @property
    def title(self) -> str:
        return "the report" if callable(self.work) else self.work.name

    def __call__(self) -> None:
        from submitit import JobEnvironment

        _log_to_stderr()
        records, received = Records(self.study), set[int]()
        requeue_signal = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]

        def on_signal(number: int, _: object) -> None:
            received.add(number)
            request_stop()

        # submitit would requeue in the middle of a step, and would ignore SIGTERM.
        requeue_handler = signal.signal(requeue_signal, on_signal)
        signal.signal(signal.SIGTERM, on_signal)
        succeeded = None
        try:
            with command_line_wording(), watching(log_progress):
                succeeded = self._run(records)
        except Stopped as stopped:
            log.info("%s", stopped)
        except OSError as error:
            sys.exit(explain(error))
        if signal.SIGTERM in received and not succeeded:
            # Cancelled, preempted or out of time: Slurm knows which, and whether to run it again.
            sys.exit("Stopped by Slurm.")
        if succeeded is None:
            log.info("The job goes back into the queue.")
            signal.signal(requeue_signal, requeue_handler)
            signal.raise_signal(requeue_signal)
        records.submissions.exit_marker(JobEnvironment().job_id).touch()
        if not succeeded:
            sys.exit(1)  # Slurm then takes the jobs that need this one out of the queue

    def checkpoint(self) -> Any:
        """Tell submitit to run the same task after a requeue. The job's folder holds all progress."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _run(self, records: Records) -> bool:
        if callable(self.work):
            self.work()
            return True
        # The lock may be that of this job's earlier run, on a failed node. Giving up would cancel its dependants.
        while not run_job(self.study, self.work):
            if stop_requested():
                raise Stopped("Stopped while waiting for another process.")
            time.sleep(POLL_SECONDS)
        if missing := [need.name for need in self.work.needs if not records.is_done(need)]:
            log.error("%s needs %s, which is not there.", self.work.name, missing[0])
        return records.is_done(self.work)


def _log_to_stderr() -> None:
    logger, handler = logging.getLogger("segdepth"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False


def check_slurm(study: Study) -> None:
    """Refuse a machine, a plan or an output folder with which submitting cannot work."""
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
    if taken := [key for key in slurm.options if key in _RESERVED_OPTIONS]:
        raise SegdepthError(f"slurm.options sets {taken[0]}, which follows from the rest of the plan. Leave it out.")
    # submitit replaces these patterns anywhere in a path, and sbatch reads its options line by line.
    if found := re.search(r"%[jtAa]|[\\\x00-\x1f\ud800-\udfff]", str(study.out)):
        raise SegdepthError(f"Slurm cannot write to --out {str(study.out)!r} because of its {found[0]!r}. Rename it.")


def submit(
    study: Study, jobs: Sequence[Job], report: Callable[[], object] | None = None, images: bool = True
) -> list[Job]:
    """Queue the jobs that are neither done, queued nor running, and return them without waiting.

    Args:
        jobs: Each after those that it needs.
        report: Runs as a small job without a GPU after all others have ended, in any way. It must be picklable.
        images: Whether the study has the jobs that make pictures.
    """
    with hold(study.out / JOBS / "slurm" / "submitting.lock") as lock, _plan_outranks_environment(study.plan.slurm):
        if not lock:
            raise SegdepthError(f"Another segdepth is submitting the jobs of {study.out}. Wait for it.")
        queue = _Queue(study, images)
        outdated = queue.outdated(jobs)
        missing = queue.missing(jobs, outdated)
        for job in missing:
            if (status := queue.records.status(job)).state == "failed":
                log.warning("%s failed, and is submitted again: %s", job.name, status.reason)
        replaced = outdated | {job.name for job in missing}
        if report and (replaced or not queue.report_is_current()):
            queue.cancel([_REPORT])  # first, or it would start as soon as the others are cancelled
        queue.cancel(sorted(replaced))
        for job in track(missing, "Submitting"):
            queue.add(job)
        if report and queue.active and _REPORT not in queue.active:
            queue.add_report(report)
    return missing


@contextmanager
def _plan_outranks_environment(slurm: Slurm) -> Iterator[None]:
    """Hide SBATCH_* variables, which override the batch script, except site defaults that the plan leaves open."""
    planned = {"account": slurm.account, "partition": slurm.partition} | dict.fromkeys(slurm.options, True)
    allowed = {f"SBATCH_{option.upper()}" for option in _SITE_OPTIONS if not planned.get(option)}
    if not slurm.memory_gb and not any(option.startswith("mem-per") for option in slurm.options):
        allowed |= {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU"}
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - allowed if name.startswith("SBATCH_")}
    if hidden:
        log.info("The plan's [slurm] decides what the jobs ask for. Ignored: %s.", ", ".join(sorted(hidden)))
    try:
        yield
    finally:
        os.environ.update(hidden)


class _Queue:
    """The study's jobs in Slurm's queue. `active` has the submissions that are queued or running, by job name."""

    def __init__(self, study: Study, images: bool) -> None:
        self.study, self.images, self.records = study, images, Records(study)
        self.submissions = self.records.submissions
        self.report_hash = json_digest([study.plan.model_dump_json(), images])
        self.resources_hash = json_digest([study.plan.slurm.model_dump(), str(study.data), study.device])
        known = self.submissions.read_all()
        self.states = {name: self.submissions.state(submission) for name, submission in known.items()}
        if any(slurm.state == UNKNOWN for slurm in self.states.values()):
            raise SegdepthError("squeue does not answer, so it is unknown which jobs are queued. Try again later.")
        self.active = {name: submission for name, submission in known.items() if self.states[name].is_active}

    def outdated(self, selected: Sequence[Job]) -> set[str]:
        """Return the names of the active jobs that the plan no longer has, or has with other settings."""
        planned = {job.name: job for job in (*list_jobs(self.study, self.images), *selected)}
        outdated = set()
        for name in self.active.keys() - {_REPORT}:
            job, submission = planned.get(name), self.active[name]
            has_changed = job is None or submission.config_hash != self.records.config_hash(job)
            asks_for_other = submission.resources_hash != self.resources_hash and self.states[name].state == "PENDING"
            if has_changed or (asks_for_other and job in selected):
                outdated.add(name)
        return outdated

    def report_is_current(self) -> bool:
        """Return whether a report job is queued for this plan. It carries the plan that it was submitted with."""
        return _REPORT in self.active and self.active[_REPORT].config_hash == self.report_hash

    def missing(self, jobs: Sequence[Job], outdated: set[str]) -> list[Job]:
        """Return the jobs that have to be submitted once the `outdated` ones are cancelled."""
        missing: dict[str, Job] = {}
        staying = self.active.keys() - outdated
        for job in jobs:
            if self.records.is_done(job):
                continue
            needs = self._unfinished_needs(job)
            if absent := sorted(needs - staying - missing.keys()):
                log.warning("%s needs %s, which runs outside Slurm. Submit again after it.", job.name, absent[0])
            elif job.name in staying:
                if needs & missing.keys():  # it waits for an id that will never succeed
                    missing[job.name] = job
            # If the job was submitted, a lock that is still held belongs to a Slurm job that is ending.
            elif job.name in self.states or not is_held(self.records.file(job, "lock")):
                missing[job.name] = job
        return list(missing.values())

    def cancel(self, names: Sequence[str]) -> None:
        ids = {name: self.active.pop(name).id for name in names if name in self.active}
        if ids:
            call_slurm(["scancel", "--quiet", *ids.values()])
        for name, id in ids.items():
            self.submissions.remove(name)
            if name != _REPORT:
                log.info("Cancelled Slurm job %s: %s has changed, or a job that it needs has.", id, name)

    def add(self, job: Job) -> None:
        study, needs = self.study, self._unfinished_needs(job)
        if study.plan.slurm.gpus and study.device == "auto":
            study = replace(study, device="cuda")  # on a node with a broken GPU, "auto" would take the CPU for weeks
        after = [submission.id for name, submission in self.active.items() if name in needs]
        self._submit(job.name, Task(study, job), after, self.records.config_hash(job))

    def add_report(self, report: Callable[[], object]) -> None:
        after = [submission.id for submission in self.active.values()]
        try:
            self._submit(_REPORT, Task(self.study, report), after, self.report_hash)
        except SegdepthError as error:  # some partitions take no job without a GPU
            log.warning("%s The other jobs are queued; the same command writes the report after them.", error)

    def _unfinished_needs(self, job: Job) -> set[str]:
        return {need.name for need in job.needs if not self.records.is_done(need)}

    def _submit(self, name: str, task: Task, after: Sequence[str], config_hash: str) -> None:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        logs, queue_name = self.submissions.logs, self.submissions.queue_name
        # With exec, the signal for the batch script reaches Python, and spares the processes that Python starts.
        python = f"exec env HF_HUB_OFFLINE=1 {shlex.quote(sys.executable)}"
        executor = submitit.SlurmExecutor(logs, _MAX_REQUEUES, python=python)
        parameters = _sbatch_parameters(task, after, logs, submitit.JobEnvironment.USR_SIG)
        executor.update_parameters(job_name=queue_name, **parameters)
        try:
            id = executor.submit(task).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            reason = " ".join(str(error).replace("sbatch: error:", "").split()).rstrip(".")
            raise SegdepthError(f"Slurm refused {task.title}: {reason}. Check the plan's [slurm].") from error
        submission = Submission(id=id, name=queue_name, config_hash=config_hash, resources_hash=self.resources_hash)
        self.submissions.write(name, submission)
        self.active[name] = submission


def _sbatch_parameters(task: Task, after: Sequence[str], logs: Path, warning_signal: str) -> dict[str, Any]:
    """Return submitit's parameters. A job starts if all of `after` succeed, and the report however they end."""
    slurm = task.study.plan.slurm
    if callable(task.work):
        minutes, cpus = min(slurm.minutes, _REPORT_MINUTES), min(slurm.cpus, _REPORT_CPUS)
        gpus, condition = 0, "afterany"
    else:
        minutes, cpus = slurm.minutes, slurm.cpus
        gpus, condition = slurm.gpus if task.work.result == MODEL_FILE else min(slurm.gpus, 1), "afterok"
    parameters: dict[str, Any] = {
        "partition": slurm.partition or None,
        "account": slurm.account or None,
        "time": minutes,
        "cpus_per_task": cpus,
        "gres": f"gpu:{gpus}" if gpus else None,
        "mem": f"{slurm.memory_gb}G" if slurm.memory_gb else None,
        "comment": task.title,
        "dependency": ":".join([condition, *after]) if after else None,
        "wckey": None,
    }
    options: dict[str, Any] = {
        "signal": f"B:{warning_signal}@{min(_WARNING_SECONDS, slurm.minutes * 60 // 4)}",
        "output": f"{str(logs).replace('%', '%%')}/%j_0_log.out",
        "requeue": True,
        "kill-on-invalid-dep": "yes",
    }
    for key, value in slurm.options.items():
        options[key] = True if value == "" else value
        if key in parameters:
            parameters[key] = None
    setup = [f"trap '' {warning_signal}"]  # until Python can handle it
    return parameters | {"additional_parameters": options, "setup": setup, "stderr_to_stdout": True, "use_srun": False}
