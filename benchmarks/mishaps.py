"""Runs a segdepth command in a fork of this process, and lets something happen to it on the way. For Linux.

A fork has everything imported, so the mishap meets the work and not Python's start.
"""

import gc
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from segdepth.cli.app import main

Kind = Literal["kill", "full", "interrupt"]


@dataclass(frozen=True)
class Mishap:
    """
    Attributes:
        kind: SIGKILL, a disk that is full from then on, or Ctrl-C.
        change: It comes at that change to a file, counted from 1. If that is a write, a kill comes in its middle.
        seconds: Or after that much processor time, for a kill or Ctrl-C.
        room: The bytes that each file can still take, before the disk is full or the kill comes.
    """

    kind: Kind
    change: int = 0
    seconds: float = 0
    room: int = 0

    @property
    def number(self) -> int:
        return signal.SIGINT if self.kind == "interrupt" else signal.SIGKILL

    def strike(self, writes: bool) -> None:
        if self.kind == "full" or (self.kind == "kill" and writes):
            # The system itself cuts the write short, so libraries in C and Rust meet it too.
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, self.room))
        else:
            os.kill(os.getpid(), self.number)


@dataclass(frozen=True)
class Ending:
    """
    Attributes:
        code: The exit status, or minus the signal.
        changes: How often it wrote, renamed or removed a file; 0 if it was killed.
        seconds: Of processor time, likewise.
    """

    code: int
    output: str
    changes: int
    seconds: float


def run(arguments: Sequence[object], mishap: Mishap | None = None, prepare: Callable[[], object] = list) -> Ending:
    """`prepare` is called in the fork, before the command."""
    (output, theirs), (alarm, bell), (counts, counted) = os.pipe(), os.pipe(), os.pipe()
    if not (child := os.fork()):
        code = 70
        try:
            gc.freeze()  # a collection would copy every page of the parent
            os.dup2(theirs, 1), os.dup2(theirs, 2)
            sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8")
            prepare()
            code = _command([str(each) for each in arguments], mishap, bell, counted)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    for end in (theirs, bell, counted):
        os.close(end)
    with os.fdopen(output, errors="replace") as text, os.fdopen(alarm, "rb") as rung, os.fdopen(counts) as totals:
        if mishap and mishap.seconds and rung.read(1):
            os.kill(child, mishap.number)
        said, (changes, seconds) = text.read(), totals.read().split() or ("0", "0")
    return Ending(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), said, int(changes), float(seconds))


def _command(arguments: list[str], mishap: Mishap | None, bell: int, counted: int) -> int:
    changes, began = 0, time.process_time()

    def watch(event: str, details: tuple[Any, ...]) -> None:
        nonlocal changes
        writes = event == "open" and not isinstance(details[0], int) and details[2] & (os.O_WRONLY | os.O_CREAT)
        if writes or event in ("os.rename", "os.remove"):
            changes += 1
            if mishap and changes == mishap.change:
                mishap.strike(bool(writes))

    sys.dont_write_bytecode = True
    sys.addaudithook(watch)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if mishap and mishap.kind == "kill":  # Python ignores this signal otherwise, and the write fails
        signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(signal.SIGKILL))
    if mishap and mishap.seconds:
        # The byte is written at once, also in the middle of a library's C code, and the parent answers it.
        os.set_blocking(bell, False)
        signal.set_wakeup_fd(bell)
        signal.signal(signal.SIGPROF, lambda *_: None)
        signal.setitimer(signal.ITIMER_PROF, mishap.seconds)
    try:
        main(arguments)
    except SystemExit as stop:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.write(counted, f"{changes} {time.process_time() - began}".encode())
        return int(stop.code or 0)
    raise AssertionError("main always exits")
