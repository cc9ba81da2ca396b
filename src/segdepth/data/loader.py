"""The loader that every command uses: it reads ahead in threads, and groups examples into batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.example import Example

K = TypeVar("K")
T = TypeVar("T")

_THREADS = 4
_MAX_BYTES_AHEAD = 2**27
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 8, 2**22


def read_ahead(read: Callable[[K], T], keys: Iterable[K]) -> Iterator[T]:
    """Yield `read(key)` for each key in order, while threads read the next few.

    An error is raised when its turn comes. The larger the items are, the fewer are read ahead.
    """
    remaining, largest = iter(keys), 1
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="segdepth-read")
    try:
        pending: deque[Future[T]] = deque(pool.submit(read, key) for key in islice(remaining, 1))
        while pending:
            item = pending.popleft().result()
            largest = max(largest, _tensor_bytes(item))
            wanted = min(_THREADS, max(1, _MAX_BYTES_AHEAD // largest))
            pending.extend(pool.submit(read, key) for key in islice(remaining, max(0, wanted - len(pending))))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def batches(examples: Iterable[Example], device: torch.device) -> Iterator[Batch]:
    """Group consecutive examples of one size and camera into batches. A CPU is fastest with one image at a time."""
    group: list[Example] = []
    for example in examples:
        if group and (example.image.shape, example.camera) != (group[0].image.shape, group[0].camera):
            yield Batch.of(group)
            group = []
        group.append(example)
        height, width, _ = example.image.shape
        if device.type == "cpu" or len(group) >= min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // (height * width)):
            yield Batch.of(group)
            group = []
    if group:
        yield Batch.of(group)


def _tensor_bytes(item: object) -> int:
    """Return the size of a tensor, or of the tensors in a tuple or an object's attributes."""
    if isinstance(item, Tensor):
        return item.nbytes
    if isinstance(item, tuple):
        return sum(map(_tensor_bytes, item))
    return sum(value.nbytes for value in getattr(item, "__dict__", {}).values() if isinstance(value, Tensor))
