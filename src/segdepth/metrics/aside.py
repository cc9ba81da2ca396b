"""Work on a second thread. Much of scoring, such as sorting, uses one core however many torch has."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

Outcome = TypeVar("Outcome")
_LEAST_PIXELS = 2**20  # on fewer, the two threads lose at the interpreter's lock what they gain


class Aside(Generic[Outcome]):
    """Runs a job during a `with` block, on half of torch's threads. The block has the other half.

    For a small `image`, one on an accelerator, or a single thread, the job simply runs after the block.
    """

    outcome: Outcome

    def __init__(self, job: Callable[[], Outcome], image: Tensor) -> None:
        self._job, self._threads = job, torch.get_num_threads()
        self._pays = image.is_cpu and image.numel() >= _LEAST_PIXELS and self._threads > 1
        self._running: Future[Outcome] | None = None

    def __enter__(self) -> Self:
        if self._pays:
            self._pool = ThreadPoolExecutor(1)
            self._running = self._pool.submit(self._run)
            torch.set_num_threads(self._threads - self._threads // 2)
        return self

    def regain_threads(self) -> None:
        """Gives the block all threads once the job is done. Only a thread itself can change its number."""
        if self._running and self._running.done() and torch.get_num_threads() < self._threads:
            torch.set_num_threads(self._threads)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._running:
            try:
                self._pool.shutdown()
            finally:
                torch.set_num_threads(self._threads)
        if error is None:
            self.outcome = self._running.result() if self._running else self._job()

    @torch.inference_mode()
    def _run(self) -> Outcome:
        torch.get_num_threads()  # a thread's first call takes on the process's number, which would undo the next line
        torch.set_num_threads(self._threads // 2)
        return self._job()
