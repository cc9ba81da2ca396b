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
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


Watcher = Callable[[str, int | None, int], AbstractContextManager[Advance]]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def current_watcher() -> Watcher | None:
    """To hand on to another process."""
    return _watcher.get()


def task(description: str, total: int | None, done: int = 0) -> AbstractContextManager[Advance]:
    """A context that gives `advance(amount, note)`. `done` is what an earlier run had finished."""
    watcher = _watcher.get()
    return watcher(description, total, done) if watcher else nullcontext(lambda amount=1, note="": None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    with task(description, len(items) if isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance()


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
