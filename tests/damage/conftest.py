"""Whatever a file holds, its reader gives a sound result or our own error: no traceback, hang or huge allocation."""

import re
import resource
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

from segdepth import SegdepthError
from segdepth.models import hub

CPU_SECONDS, MORE_BYTES = 3, 2**30  # for one reading, which needs a small part of either


class Hang(BaseException):
    """No reader's `except Exception` catches it."""


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    def offline(*_):
        raise ConnectionError("no network")

    monkeypatch.setattr(hub, "hf_hub_download", offline)


@pytest.fixture
def withstands():
    """Calls `read` after each damage to `file`, and fails with one example for each place where it went wrong."""

    def check(read, file, *damages):
        sound, faults, refused = file.read_bytes(), {}, 0
        read()
        for what, content in (each for damage in damages for each in damage):
            file.write_bytes(content)
            try:
                with _bounded():
                    read()
            except (Exception, Hang) as error:
                if isinstance(error, SegdepthError) and not _ran_out_of_memory(error):
                    refused += 1
                else:
                    faults.setdefault(f"{type(error).__name__} in {_place(error)}", f"{what}: {str(error)!r:.200}")
        file.write_bytes(sound)
        if faults:
            pytest.fail("\n".join(f"{place}, after {what}" for place, what in faults.items()), pytrace=False)
        assert refused

    return check


@contextmanager
def _bounded():
    def hang(*_):
        raise Hang

    limits, status = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/status")
    if status.exists() and limits[0] == resource.RLIM_INFINITY:
        used = 1024 * int(re.search(r"VmData:\s*(\d+)", status.read_text())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + MORE_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, hang)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def _ran_out_of_memory(error):
    """Without the limit it might have been given the memory, so a message of ours does not excuse this."""
    if error is None:
        return False
    return isinstance(error, MemoryError) or "allocate memory" in str(error) or _ran_out_of_memory(error.__context__)


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if "/segdepth/" in frame.filename] or frames)[-1]
    return f"{last.filename.rpartition('/segdepth/')[2]}:{last.lineno}"
