"""Reading ahead of the network and writing behind it, in threads and in bounded memory."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar, cast

from torch import Tensor

from segdepth.data.images import decode_picture, open_picture

T = TypeVar("T")
_IMAGES_AHEAD, _PIXELS_AHEAD = 4, 2**24  # a larger image is decoded only when its turn comes
_IMAGES_BEHIND, _BYTES_BEHIND = 8, 2**28


@dataclass(frozen=True)
class Photo:
    """
    Attributes:
        image: uint8 (H, W, 3).
        sha256: Of the file that it was decoded from.
    """

    image: Tensor
    sha256: str


def read_ahead(files: Iterable[Path], pool: Executor) -> Iterator[Callable[[], Photo]]:
    """For each file in turn, a function that gives its photo or raises what reading it raised."""
    started = (_start_reading(file, pool) for file in files)
    ahead = deque(islice(started, _IMAGES_AHEAD))
    while ahead:
        ahead.extend(islice(started, 1))
        yield ahead.popleft()


def _start_reading(file: Path, pool: Executor) -> Callable[[], Photo]:
    early = pool.submit(_read, file, only_small=True)
    return lambda: early.result() or cast(Photo, _read(file, only_small=False))


def _read(file: Path, *, only_small: bool) -> Photo | None:
    with open_picture(file) as picture:
        if only_small and picture.width * picture.height > _PIXELS_AHEAD:
            return None
        # From the open file, so that the digest is of these very pixels even if the file is being replaced.
        stream = cast(BufferedReader, picture.fp)
        stream.seek(0)
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return Photo(decode_picture(picture, file), digest)


class WriteQueue(Generic[T]):
    """Items whose files are being written. Each is handed to `finish`, in order and in the caller's thread."""

    def __init__(self, finish: Callable[[T, Sequence[Future[None]]], None]) -> None:
        self._finish = finish
        self._waiting: deque[tuple[T, Sequence[Future[None]], int]] = deque()

    def add(self, item: T, writes: Sequence[Future[None]] = (), size: int = 0) -> None:
        """`size` is the bytes that the writes hold. It waits for the oldest items while too much is held."""
        self._waiting.append((item, writes, size))
        while self._waiting and (self._is_full() or all(write.done() for write in self._waiting[0][1])):
            self._finish_oldest()

    def drain(self) -> None:
        while self._waiting:
            self._finish_oldest()

    def _is_full(self) -> bool:
        return len(self._waiting) > _IMAGES_BEHIND or sum(size for _, _, size in self._waiting) > _BYTES_BEHIND

    def _finish_oldest(self) -> None:
        item, writes, _ = self._waiting.popleft()
        self._finish(item, writes)
