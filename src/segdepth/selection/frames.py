"""The frames to choose from: image files and videos, behind one interface."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Protocol

from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.progress import track
from segdepth.data.dataset import hash_file
from segdepth.data.images import read_photo
from segdepth.data.loader import read_ahead
from segdepth.inference.video import Video, is_video, read_frames
from segdepth.storage.fingerprint import json_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A frame and where it comes from. `index` and `seconds` are its place in a video."""

    example: Example
    path: Path
    index: int | None = None
    seconds: float | None = None


class Source(Protocol):
    """A sequence of frames. Reading it again gives the same ones."""

    @property
    def digest(self) -> str:
        """Return a hash of all that decides its frames."""

    @property
    def length(self) -> int | None:
        """Return about how many frames it has, if that is known."""

    def read(self, start: int) -> Iterator[Candidate | None]:
        """Yield the frames from position `start` on. What cannot be read is logged, and yields None."""

    def pick(self, positions: Sequence[int]) -> Iterator[Candidate]:
        """Yield the frames at some positions, which are in rising order."""


@dataclass(frozen=True)
class ImageFiles:
    """Image files by id, in that order."""

    files: Mapping[str, Path]
    bits: int | None

    @cached_property
    def digest(self) -> str:
        hashes = track(read_ahead(_hash_or_nothing, self.files.values()), "Hashing the images", len(self.files))
        return json_digest([self.bits, list(self.files), list(hashes)], 20)

    @property
    def length(self) -> int:
        return len(self.files)

    def read(self, start: int) -> Iterator[Candidate | None]:
        ids = list(self.files)[start:]
        for id, result in zip(ids, read_ahead(self._try_reading, ids), strict=True):
            if isinstance(result, SegdepthError):
                log.error("%s", result)
                yield None
            else:
                yield Candidate(result, self.files[id])

    def pick(self, positions: Sequence[int]) -> Iterator[Candidate]:
        ids = list(self.files)
        return (Candidate(self._read(ids[position]), self.files[ids[position]]) for position in positions)

    def _read(self, id: str) -> Example:
        image, camera = read_photo(self.files[id], self.bits)
        return Example(id, image, camera=camera)

    def _try_reading(self, id: str) -> Example | SegdepthError:
        try:
            return self._read(id)
        except SegdepthError as error:
            return error


@dataclass(frozen=True)
class VideoFrames:
    """Every `every`-th frame of a video."""

    id: str
    path: Path
    every: int

    @cached_property
    def digest(self) -> str:
        return json_digest([self.every, self.id, _hash_or_nothing(self.path)], 20)

    @property
    def length(self) -> int | None:
        try:
            frames = Video(self.path).length
        except SegdepthError:  # `read` reports it
            return None
        return frames and len(range(0, frames, self.every))

    def read(self, start: int) -> Iterator[Candidate | None]:
        try:
            yield from islice(self._candidates(), start, None)
        except SegdepthError as error:
            log.error("%s", error)
            yield None

    def pick(self, positions: Sequence[int]) -> Iterator[Candidate]:
        wanted = set(positions)
        frames = islice(self._candidates(), max(wanted, default=-1) + 1)
        return (candidate for position, candidate in enumerate(frames) if position in wanted)

    def _candidates(self) -> Iterator[Candidate]:
        for frame in islice(read_frames(self.path), 0, None, self.every):
            example = Example(f"{self.id}-{frame.index:06d}", frame.image)
            yield Candidate(example, self.path, frame.index, frame.seconds)


def sources_of(files: Mapping[str, Path], every: int, bits: int | None) -> list[Source]:
    """Return one source for all the images among `files`, which are given by id, and one for each video."""
    images = {id: path for id, path in files.items() if not is_video(path)}
    videos: list[Source] = [VideoFrames(id, path, every) for id, path in files.items() if is_video(path)]
    return [ImageFiles(images, bits), *videos] if images else videos


def _hash_or_nothing(path: Path) -> str:
    try:
        return hash_file(path)
    except SegdepthError:  # it is reported when the file is read
        return ""
