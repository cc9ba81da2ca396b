"""Asking long work to save and stop. It looks after each step, so every run gets at least one step further."""

import ctypes
import multiprocessing
from typing import Any

from segdepth.core.errors import SegdepthError

_flag: Any = ctypes.c_bool()


class Stopped(SegdepthError):
    """The work was saved on request, and the same call resumes it."""


def request_stop() -> None:
    """Safe in a signal handler. It holds for the rest of this process's life."""
    _flag.value = True


def stop_requested() -> bool:
    return bool(_flag.value)


def share_requests() -> Any:
    """To hand to `follow_requests` in a process that this one starts."""
    global _flag
    earlier, _flag = _flag, multiprocessing.RawValue(ctypes.c_bool)
    if earlier.value:
        request_stop()
    return _flag


def follow_requests(shared: Any) -> None:
    global _flag
    _flag = shared
