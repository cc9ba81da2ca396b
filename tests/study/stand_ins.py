"""Small studies, fake jobs and scripts in place of Slurm, in a module that other processes can import."""

import errno
import json
import multiprocessing
import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, stop_requested
from segdepth.study.folder import open_study
from segdepth.study.jobs import list_jobs
from segdepth.study.run import run_study
from segdepth.study.state import Records

HOSTILE = "<b>&_=1+1"
ENSEMBLE = "scores/seed-0/joint-deep-ensemble"
SMALL = ['models=["joint"]', "methods.mc_dropout=[]", "methods.heads=0", "methods.members=2", "methods.curve=[]"]
SMALL += ["methods.student=false", "fog.simulated=[]", "rain.simulated=[]", "slurm.gpus=0"]
# A new Python takes seconds to import torch and transformers, so most processes are forked from one that has.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["segdepth.study.slurm", "torch._dynamo"])
PROGRAMS = {
    "sbatch": """[ -e refuse ] && { echo "sbatch: error: invalid partition specified: x" >&2; exit 1; }
        id=$(($(ls scripts | wc -l) + 1)); cp "$1" scripts/$id; env | grep ^SBATCH_ > environment
        echo "$id|PENDING|Priority" > queue/$id
        echo Submitted batch job $id""",
    "squeue": "[ -e down ] && exit 1; cat queue/* 2>/dev/null; true",
    "scancel": "shift; for id; do rm queue/$id; done",
    "sacct": "cat accounts",
    "scontrol": 'echo "$@" >> requests',
    "srun": "exit 1",
}


def small_study(streets, quick, out, *changes):
    return open_study("demo", streets, out, [*SMALL, *(f"training.{change}" for change in quick), *changes], "cpu")


def run_without_report(study, selection, **options):
    return run_study(study, selection, lambda *_: None, **options)[0]


def scores(folder):
    content = json.loads((folder / "scores.json").read_text())
    return {key: content[key] for key in ("segmentation", "depth", "joint")}


def unfinished(study):
    records = Records(study)
    return {job.name: state for job in list_jobs(study) if (state := records.status(job).state) != "done"}


def command(data, changes, out, *more):
    return ["study", "demo", "--data", data, "--out", out, *(f"--set={change}" for change in changes), *more]


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start(function, *arguments, log, **environment):
    """Calls the function in a process and a session of its own, with its output added to the file `log`."""
    process = FORKS.Process(target=_call, args=(function, arguments, log, {**os.environ, **environment}))
    process.start()
    return process


def _call(function, arguments, log, environment):
    os.setsid()
    os.environ.update(environment)
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # tests that run in the background inherit that it is ignored
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)


def _run_module(module, *arguments):
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        for name in ("bin", "scripts", "queue"):
            (folder / name).mkdir(parents=True)
        for name, text in PROGRAMS.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\ncd {shlex.quote(str(folder))}\n{text}\n")
            (folder / "bin" / name).chmod(0o755)

    def queue(self):
        return sorted(int(file.name) for file in (self.folder / "queue").iterdir())

    def set(self, id, state):
        file = self.folder / "queue" / str(id)
        file.write_text(f"{id}|{state}|None\n") if state else file.unlink()

    def run(self, id):
        """Runs the job's batch script as a node would, and returns its exit status."""
        environment = os.environ | {"SLURM_JOB_ID": str(id)}
        with self.log(id).open("a") as log:
            script = self.folder / "scripts" / str(id)
            return subprocess.run(["bash", script], env=environment, stdout=log, stderr=log).returncode

    def run_forked(self, id):
        """Runs only the script's Python command, which saves its imports."""
        words = shlex.split(self.lines(id)[-1])
        variables = dict(word.split("=") for word in words[2 : words.index(sys.executable)])
        variables |= {"SLURM_JOB_ID": str(id), "SUBMITIT_EXECUTOR": "slurm"}
        process = start(_run_module, *words[words.index("-m") + 1 :], log=self.log(id), **variables)
        process.join()
        return process.exitcode

    def log(self, id):
        return Path(self.options(id)["output"].replace("%j", str(id)))

    def lines(self, id):
        return (self.folder / "scripts" / str(id)).read_text().splitlines()

    def options(self, id):
        words = [shlex.split(line[8:]) for line in self.lines(id) if line.startswith("#SBATCH ")]
        return dict(word[2:].partition("=")[::2] for (word,) in words)


@dataclass(frozen=True)
class FakeJob:
    """Writes its device to `began`, does what `how` says, and writes its result."""

    name: str
    how: str = ""
    needs: tuple = ()
    result: ClassVar[str] = "result"

    def settings(self, study):
        return {"how": self.how}

    def source(self, study):
        return None

    def run(self, study, out, overwrite):
        out.mkdir(parents=True, exist_ok=True)
        (out / "began").write_text(f"{study.device} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
        verb, _, other = self.how.partition(" ")
        if verb == "meet":
            until((study.out / other / "began").exists)
        elif verb == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif verb == "fail":
            raise SegdepthError("It was told to fail.")
        elif verb == "fill":
            raise OSError(errno.ENOSPC, "No space left on device", str(out))
        elif verb == "linger":
            until(stop_requested)
            (out / "saved").touch()
            raise Stopped("Saved.")
        (out / self.result).touch()
