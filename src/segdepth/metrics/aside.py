"""Work on a second thread. Much of scoring, such as sorting, uses one core however many torch has."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Generic, Self, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

Outcome = TypeVar("Outcome")
_LEAST_PIXELS = 2**20  # on fewer, the two threads lose at the interpreter's lock what they gain


class Aside(Generic[Outcome]):
    """Runs a job during a `with` block, on half of torch's threads. The block has the other half.

    For small `maps`, any on an accelerator, or a single thread, the job simply runs after the block.
    """

    outcome: Outcome

    def __init__(self, job: Callable[[], Outcome], *maps: Tensor) -> None:
        self._job, self._threads = job, torch.get_num_threads()
        self._pays = self._threads > 1 and all(each.is_cpu and each.numel() >= _LEAST_PIXELS for each in maps)
        self._running: Future[Outcome] | None = None
        self._sharing = ExitStack()

    def __enter__(self) -> Self:
        if self._pays:
            self._running = self._sharing.enter_context(ThreadPoolExecutor(1)).submit(self._run)
            self._sharing.enter_context(_limited(self._threads - self._threads // 2))
        return self

    def regain_threads(self) -> None:
        """Gives the block all threads once the job is done. Only a thread itself can change its number."""
        if self._running and self._running.done():
            self._sharing.close()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._sharing.close()
        if error is None:
            self.outcome = self._running.result() if self._running else self._job()

    @torch.inference_mode()
    def _run(self) -> Outcome:
        torch.get_num_threads()  # a thread's first call takes on the process's number, which would undo the limit
        with _limited(self._threads // 2):
            return self._job()


def _limited(threads: int) -> AbstractContextManager[object]:
    """For the calling thread alone. `torch.set_num_threads` would also reach any that start meanwhile."""
    return _openmp().limit(limits=threads)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
