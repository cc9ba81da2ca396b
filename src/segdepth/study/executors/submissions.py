"""What was submitted to Slurm, and what has become of it. It needs no submitit, and reads none of its pickles."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from segdepth.core.config import Settings, parse
from segdepth.core.errors import SegdepthError
from segdepth.storage.files import read_versioned_json, write_json
from segdepth.storage.fingerprint import json_digest

FORMAT = 1
UNKNOWN = "UNKNOWN"
Cluster = Literal["slurm", "local"]
_FRESH_SECONDS = 10
_PATIENCE = 60
_ENDINGS = {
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
# What Slurm writes into a job's log: the only witness where there is no accounting.
_LAST_WORDS = {
    "OUT_OF_MEMORY": "oom.kill",
    "TIMEOUT": "DUE TO TIME LIMIT",
    "NODE_FAIL": "DUE TO NODE FAILURE",
    "PREEMPTED": "DUE TO PREEMPTION",
    "CANCELLED": r"CANCELLED AT \S+ (\*\*\*|DUE TO SIGNAL)",
}


class Submission(Settings):
    """jobs/NAME.ticket, as JSON.

    Attributes:
        cluster: "local" is submitit's stand-in for one, and its ids are pids.
        name: In Slurm's queue, where an id alone may by now be someone else's.
        wish: A digest of what the job was to make.
        means: A digest of what it asked the cluster for.
    """

    format: int = FORMAT
    id: str = Field(pattern=r"^[1-9][0-9]*$")
    cluster: Cluster
    name: str
    wish: str = ""
    means: str = ""


@dataclass(frozen=True)
class SlurmState:
    """
    Attributes:
        state: Slurm's word. "ENDED" if it has forgotten the job, and "UNKNOWN" if it does not answer.
        note: What a pending job waits for.
    """

    state: str
    note: str = ""

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDINGS


def queue_name(out: Path) -> str:
    """Of all jobs that write to the study's folder `out`."""
    return f"segdepth-{json_digest(str(out), 8)}"


class Submissions:
    """Asks Slurm about all jobs at once, and at most every few seconds."""

    def __init__(self, jobs: Path) -> None:
        self.jobs, self.logs = jobs, jobs / "slurm"
        self._answers: dict[tuple[str, str], tuple[float, set[str], dict[str, SlurmState] | None]] = {}

    def names(self) -> list[str]:
        return sorted(file.relative_to(self.jobs).with_suffix("").as_posix() for file in self.jobs.rglob("*.ticket"))

    def read(self, name: str) -> Submission | None:
        """In a folder that was moved or copied, the tickets are for jobs that write to the old one."""
        if not (file := self._file(name)).exists():
            return None
        ticket = parse(Submission, read_versioned_json(file, FORMAT), file)
        return ticket if ticket.name == queue_name(self.jobs.parent) else None

    def write(self, name: str, ticket: Submission) -> None:
        write_json(self._file(name), ticket.model_dump())

    def remove(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def log(self, id: str) -> Path:
        return self.logs / f"{id}_0_log.out"

    def receipt(self, id: str) -> Path:
        """An empty file, left by a job that came to its own end. Its record then tells the rest."""
        return self.logs / f"{id}_ended"

    def fate(self, ticket: Submission) -> SlurmState:
        if self.receipt(ticket.id).exists():
            return SlurmState("COMPLETED")
        if ticket.cluster == "local":
            return SlurmState("RUNNING" if _is_running(int(ticket.id)) else "ENDED")
        return self._in_queue(ticket) or self._in_accounts(ticket) or SlurmState(self._last_words(ticket))

    def explain(self, ticket: Submission, fate: SlurmState) -> str:
        """Why a job that has ended left no receipt."""
        if (log := self.log(ticket.id)).exists():
            return f"Slurm job {ticket.id} {_ENDINGS[fate.state]}. Its log is {log}."
        if fate.state in ("CANCELLED", "ENDED"):
            return f"Slurm job {ticket.id} was cancelled, or left the queue, before it started."
        return f"Slurm job {ticket.id} {_ENDINGS[fate.state]}. It left no log: can its node write to {self.logs}?"

    def _file(self, name: str) -> Path:
        return self.jobs / f"{name}.ticket"

    def _in_queue(self, ticket: Submission) -> SlurmState | None:
        if not shutil.which("squeue"):  # on a host that shares only the cluster's file system
            return None
        fates = self._ask(ticket, "squeue", "--all", "--noheader", "--states=all", "--format=%i|%T|%r")
        return SlurmState(UNKNOWN) if fates is None else fates.get(ticket.id)

    def _in_accounts(self, ticket: Submission) -> SlurmState | None:
        fate = (self._ask(ticket, "sacct", "-nXP", "--format=JobID,State") or {}).get(ticket.id)
        return fate if fate and not fate.is_active else None  # the accounts can lag behind the queue

    def _ask(self, ticket: Submission, *command: str) -> dict[str, SlurmState] | None:
        """The fates by id, or None without an answer. An answer from before the ticket was written is not used."""
        asked, ids, fates = self._answers.get((command[0], ticket.name), (0, set(), None))
        if ticket.id not in ids or time.monotonic() - asked > _FRESH_SECONDS:
            ids, fates = {ticket.id, *(each.id for each in map(self.read, self.names()) if each)}, None
            # Without ids, sacct looks back only to midnight; with an id that it has forgotten, squeue fails.
            chosen = [f"--jobs={','.join(sorted(ids))}"] if command[0] == "sacct" else []
            with suppress(SegdepthError):
                rows = [
                    f"{row}||".split("|") for row in call([*command, f"--name={ticket.name}", *chosen]).splitlines()
                ]
                # sacct says "CANCELLED by 1000".
                fates = {
                    id.strip(): SlurmState(state.partition(" ")[0], note.removeprefix("None"))
                    for id, state, note, *_ in rows
                }
            self._answers[command[0], ticket.name] = time.monotonic(), ids, fates
        return fates

    def _last_words(self, ticket: Submission) -> str:
        with suppress(OSError), self.log(ticket.id).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 20_000))
            # The log goes on over requeues, and only the last run counts.
            text = log.read().decode(errors="replace").rpartition("Starting with JobEnvironment")[2]
            return next((state for state, words in _LAST_WORDS.items() if re.search(words, text)), "ENDED")
        return "ENDED"


def call(command: Sequence[str]) -> str:
    """The output of one of Slurm's programs."""
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        ran = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SegdepthError(f"{command[0]} gave no answer ({error}). Try again on a login node.") from error
    if ran.returncode:
        raise SegdepthError(f"{command[0]} failed: {ran.stderr.strip()}")
    return ran.stdout


def _is_running(pid: int) -> bool:
    with suppress(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)  # a child of this process would stay as a zombie
    with suppress(OSError):
        os.kill(pid, 0)
        return True
    return False
