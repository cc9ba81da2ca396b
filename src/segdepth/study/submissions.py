"""The jobs that were submitted to Slurm, and their state there. This needs no submitit, and reads no pickle."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from segdepth.core.config import Settings, parse
from segdepth.core.errors import SegdepthError
from segdepth.storage.files import read_json, write_json
from segdepth.storage.fingerprint import json_digest

UNKNOWN = "UNKNOWN"
_SUFFIX = ".submission"
_CACHE_SECONDS = 10
_TIMEOUT_SECONDS = 60
_FINAL_STATES = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit before it could save and queue again; raise slurm.minutes",
    "OUT_OF_MEMORY": "ran out of memory; raise slurm.memory_gb",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "PREEMPTED": "was preempted",
    "DEADLINE": "missed its deadline",
    "FAILED": "crashed or was killed",
    "COMPLETED": "ended without a result",
    "ENDED": "ended without a result",
}
# What Slurm writes into a job's log. On a cluster without accounting, nothing else tells how the job ended.
_LOG_PATTERNS = {
    "OUT_OF_MEMORY": "oom.kill",
    "TIMEOUT": "DUE TO TIME LIMIT",
    "NODE_FAIL": "DUE TO NODE FAILURE",
    "PREEMPTED": "DUE TO PREEMPTION",
    "CANCELLED": r"CANCELLED AT \S+ (\*\*\*|DUE TO SIGNAL)",
}


class Submission(Settings):
    """The content of jobs/NAME.submission.

    Attributes:
        name: The job's name in Slurm's queue, where its id alone may have been reused.
        config_hash: The hash of the job's settings and data.
        resources_hash: The hash of what it asked the cluster for.
    """

    id: str = Field(pattern=r"^[1-9][0-9]*$")
    name: str
    config_hash: str
    resources_hash: str


@dataclass(frozen=True)
class SlurmState:
    """The state of a submitted job.

    Attributes:
        state: As Slurm names it, or "ENDED" if Slurm has forgotten the job, or "UNKNOWN" if it does not answer.
        reason: What a pending job waits for.
    """

    state: str
    reason: str = ""

    @property
    def is_active(self) -> bool:
        return self.state not in _FINAL_STATES


class Submissions:
    """The submissions in a study's jobs/ folder. Slurm is asked about all at once, and at most every few seconds."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.logs = folder, folder / "slurm"
        self.queue_name = f"segdepth-{json_digest(str(folder.parent), 8)}"
        self._cache: dict[str, tuple[float, set[str], dict[str, SlurmState] | None]] = {}

    def read(self, name: str) -> Submission | None:
        """Return the job's submission, unless it was made before the study's folder was moved or copied."""
        file = self.folder / f"{name}{_SUFFIX}"
        if not file.exists():
            return None
        submission = parse(Submission, read_json(file), file)
        return submission if submission.name == self.queue_name else None

    def read_all(self) -> dict[str, Submission]:
        files = sorted(self.folder.rglob(f"*{_SUFFIX}"))
        names = [file.relative_to(self.folder).with_suffix("").as_posix() for file in files]
        return {name: submission for name in names if (submission := self.read(name))}

    def write(self, name: str, submission: Submission) -> None:
        self.exit_marker(submission.id).unlink(missing_ok=True)  # of an earlier job with this id
        write_json(self.folder / f"{name}{_SUFFIX}", submission.model_dump())

    def remove(self, name: str) -> None:
        (self.folder / f"{name}{_SUFFIX}").unlink(missing_ok=True)

    def log(self, id: str) -> Path:
        return self.logs / f"{id}_0_log.out"

    def exit_marker(self, id: str) -> Path:
        """Return the empty file that a job writes if it exits by itself. Its record then says how it went."""
        return self.logs / f"{id}_ended"

    def state(self, submission: Submission) -> SlurmState:
        """Return the job's state from squeue, or else from sacct, or else from its log."""
        id = submission.id
        if self.exit_marker(id).exists():
            return SlurmState("COMPLETED")
        if shutil.which("squeue"):  # a host may share only the cluster's file system
            queue = self._query(id, "squeue", "--all", "--noheader", "--states=all", "--format=%i|%T|%r")
            if queue is None:
                return SlurmState(UNKNOWN)
            if id in queue:
                return queue[id]
        accounts = self._query(id, "sacct", "-nXP", "--format=JobID,State") or {}
        if id in accounts and not accounts[id].is_active:  # sacct can lag behind squeue
            return accounts[id]
        return SlurmState(self._state_in_log(id))

    def explain(self, submission: Submission, slurm: SlurmState) -> str:
        """Return a sentence on why a job that has ended did not exit by itself."""
        ending = f"Slurm job {submission.id} {_FINAL_STATES[slurm.state]}."
        if self.log(submission.id).exists():
            return f"{ending} Its log is {self.log(submission.id)}."
        if slurm.state in ("CANCELLED", "ENDED"):
            return f"Slurm job {submission.id} was cancelled, or left the queue, before it started."
        return f"{ending} It left no log: can its node write to {self.logs}?"

    def _query(self, id: str, program: str, *options: str) -> dict[str, SlurmState] | None:
        """Return the states of the study's jobs by id, or None if the program does not answer."""
        asked, ids, states = self._cache.get(program, (0, set(), None))
        if id in ids and time.monotonic() - asked < _CACHE_SECONDS:
            return states
        ids = {id, *(submission.id for submission in self.read_all().values())}
        command = [program, *options, f"--name={self.queue_name}"]
        if program == "sacct":  # without ids it looks back only to midnight; squeue fails on an id it has forgotten
            command.append(f"--jobs={','.join(sorted(ids))}")
        try:
            states = dict(map(_parse_row, call_slurm(command).splitlines()))
        except SegdepthError:
            states = None
        self._cache[program] = time.monotonic(), ids, states
        return states

    def _state_in_log(self, id: str) -> str:
        with suppress(OSError), self.log(id).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 20_000))
            # The log continues after each requeue, and only the last run counts.
            text = log.read().decode(errors="replace").rpartition("Starting with JobEnvironment")[2]
            return next((state for state, pattern in _LOG_PATTERNS.items() if re.search(pattern, text)), "ENDED")
        return "ENDED"


def _parse_row(row: str) -> tuple[str, SlurmState]:
    id, state, reason, *_ = f"{row}||".split("|")
    return id.strip(), SlurmState(state.partition(" ")[0], reason.removeprefix("None"))  # "CANCELLED by 1000"


def call_slurm(command: Sequence[str]) -> str:
    """Run one of Slurm's programs, and return its output."""
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        process = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS, env=environment
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SegdepthError(f"{command[0]} gave no answer ({error}). Try again on a login node.") from error
    if process.returncode:
        raise SegdepthError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout
