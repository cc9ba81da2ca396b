"""Progress reports of long work, and requests to stop it."""

import ctypes
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from segdepth.core.errors import SegdepthError

T = TypeVar("T")


class Advance(Protocol):
    """Reports that `amount` more of a task is done."""

    def __call__(self, amount: int = 1, note: str = "") -> None: ...


# Takes a task's description, its total and what is done already.
Watcher = Callable[[str, int | None, int], AbstractContextManager[Advance]]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Report the progress of the tasks in this block to `watcher`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def current_watcher() -> Watcher | None:
    """Return the watcher in force, to pass it to another process."""
    return _watcher.get()


def task(description: str, total: int | None, done: int = 0) -> AbstractContextManager[Advance]:
    """Return a context that yields `advance(amount, note)`. `done` is what an earlier run finished."""
    watcher = _watcher.get()
    return watcher(description, total, done) if watcher else nullcontext(lambda amount=1, note="": None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and report each as one step of a task."""
    with task(description, len(items) if isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance()


_stop_flag: Any = ctypes.c_bool()


class Stopped(SegdepthError):
    """The work was saved on request, and the same call resumes it."""


def request_stop() -> None:
    """Ask all long work in this process to save and stop. It is safe in a signal handler, and cannot be undone."""
    _stop_flag.value = True


def stop_requested() -> bool:
    """Return whether `request_stop` has been called."""
    return bool(_stop_flag.value)


def share_requests() -> Any:
    """Move the stop flag to shared memory and return it, for `follow_requests` in a child process."""
    global _stop_flag
    earlier, _stop_flag = _stop_flag, multiprocessing.RawValue(ctypes.c_bool)
    if earlier.value:
        request_stop()
    return _stop_flag


def follow_requests(shared: Any) -> None:
    """Use the stop flag that the parent process got from `share_requests`."""
    global _stop_flag
    _stop_flag = shared
