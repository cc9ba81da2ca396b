"""Jobs that do little, in a module that other processes can import."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from segdepth.core.errors import SegdepthError
from segdepth.core.stopping import Stopped, stop_requested
from segdepth.study.opening import open_study

SMALL = ['models=["joint"]', "methods.mc_dropout=[]", "methods.heads=0", "methods.members=2", "methods.curve=[]"]
SMALL += ["methods.student=false", "fog.simulated=[]", "rain.simulated=[]", "slurm.gpus=0"]


def small_study(streets, quick, out, *changes):
    return open_study("demo", streets, out, [*SMALL, *(f"training.{change}" for change in quick), *changes], "cpu")


def until(condition):
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


@dataclass(frozen=True)
class Act:
    """Writes its pid to `began`, does what `how` says, and writes its result."""

    name: str
    how: str = ""
    needs: tuple = ()
    result: ClassVar[str] = "result"

    def essence(self, study):
        return {"how": self.how}

    def run(self, study, out):
        out.mkdir(parents=True, exist_ok=True)
        (out / "pid").write_text(str(os.getpid()))
        (out / "began").touch()
        verb, _, other = self.how.partition(" ")
        if verb == "meet":
            until((study.out / other / "began").exists)
        elif verb == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif verb == "fail":
            raise SegdepthError("It was told to fail.")
        elif verb == "linger":
            until(stop_requested)
            (out / "saved").touch()
            raise Stopped("Saved.")
        (out / self.result).write_text(f"{study.device} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
