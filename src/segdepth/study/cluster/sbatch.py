"""From a plan's [slurm] to submitit's executors."""

import importlib.util
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from segdepth.core.errors import SegdepthError
from segdepth.models.folder import MODEL_FILE
from segdepth.study.cluster.slurm_task import Task
from segdepth.study.cluster.tickets import Cluster, Submission, call, queue_name
from segdepth.study.study import Study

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
