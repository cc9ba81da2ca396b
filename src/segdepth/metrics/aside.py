"""Work on a second thread. Much of scoring, such as sorting, uses one core however many torch has."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

Outcome = TypeVar("Outcome")
_LEAST_PIXELS = 2**20  # on fewer, the two threads lose at the interpreter's lock what they gain


class BackgroundWorker:
    """Takes one job at a time. Without a pool it takes none."""

    def __init__(self, pool: ThreadPoolExecutor | None = None) -> None:
        self._pool = pool
        self._last: Future[Any] | None = None

    def offer(self, job: Callable[[], Outcome]) -> Callable[[], Outcome]:
        """Starts the job on the second thread if that is free, or else does it now. Call the result to await it."""
        if self._pool is None or (self._last and not self._last.done()):
            outcome = job()
            return lambda: outcome
        self._last = self._pool.submit(torch.inference_mode()(job))
        return self._last.result


def pays(*maps: Tensor | None) -> bool:
    """Not for small maps, nor for any on an accelerator, which only one thread should use."""
    large = (each is not None and each.is_cpu and each.numel() >= _LEAST_PIXELS for each in maps)
    return torch.get_num_threads() > 1 and all(large)


@contextmanager
def second_thread() -> Iterator[BackgroundWorker]:
    """Meanwhile it has half of torch's threads, and the caller has the other half."""
    threads = torch.get_num_threads()
    with _limit(threads - threads // 2), ThreadPoolExecutor(1, initializer=_limit, initargs=(threads // 2,)) as pool:
        yield BackgroundWorker(pool)


def _limit(threads: int) -> AbstractContextManager[object]:
    """At once, and for the calling thread alone. `torch.set_num_threads` would also reach any that start meanwhile."""
    torch.get_num_threads()  # a thread's first call takes on the process's number, which would undo the limit
    return _openmp().limit(limits=threads)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
