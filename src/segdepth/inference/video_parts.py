"""A video's results in parts of a few seconds' work, so that a killed run resumes, and their joining at the end."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from segdepth.core.config import Record
from segdepth.core.errors import SegdepthError
from segdepth.inference.write_queue import MAX_IMAGES_BEHIND
from segdepth.storage.files import atomic, read_versioned_json, write_csv, write_json, writing
from segdepth.storage.run_dir import RunDir

FORMAT = 1
_TICK = Fraction(1, 90_000)  # seconds
# Without B-frames, packets come in the order of their frames. `stitchable` gives all parts the same header.
_H264_OPTIONS = {"preset": "superfast", "crf": "21", "bf": "0", "x264-params": "stitchable=1"}


class VideoStyle(BaseModel):
    """What all frames of an overview video share. The first frame fixes it.

    Attributes:
        panel, canvas: The height and width of one map, and of the whole picture.
        farthest: The end of the colour scale, for each kind of depth.
    """

    panel: tuple[PositiveInt, PositiveInt] | None = None
    canvas: tuple[PositiveInt, PositiveInt] | None = None
    farthest: dict[str, PositiveFloat] = {}


class _StoredPart(BaseModel):
    view: Record
    style: VideoStyle
    rows: list[Record] = Field(min_length=1)


class Parts:
    """The parts of one video: for each a JSON file with its rows and, written before that, its piece of the overview.

    Args:
        folder: Holds nothing but this video's parts, which are named after their first frames.
        key: A digest of the work. Parts of other work are not resumed.
        pool: Draws the pictures. One further thread encodes them in order.
        has_files: Returns whether these frames' own files are still there. A part without them is not resumed.

    Attributes:
        frames: How many frames are in finished parts.
        view: The size and the camera of the first frame, as predictions.json gives them.
    """

    def __init__(self, folder: RunDir, key: str, pool: Executor, has_files: Callable[[range], bool]) -> None:
        self._folder, self._key, self._pool = folder, key, pool
        self._starts: list[int] = []
        self.frames, self.style = 0, VideoStyle()
        self.view: dict[str, Any] = {}
        while folder.has(self._name(self.frames, ".json")):
            part = self._read(self.frames)
            lacks_piece = part.style.canvas and not folder.has(self._name(self.frames, ".mp4"))
            if lacks_piece or not has_files(range(self.frames, self.frames + len(part.rows))):
                folder.file(self._name(self.frames, ".json")).unlink()
                break
            self._starts.append(self.frames)
            self.frames, self.view, self.style = self.frames + len(part.rows), part.view, part.style
        self._rows: list[Mapping[str, Any]] = []
        self._container: av.container.OutputContainer | None = None
        self._encoder = ThreadPoolExecutor(1, thread_name_prefix="segdepth-encode")
        self._encoding: deque[Future[None]] = deque()

    def add(self, row: Mapping[str, Any], draw: Callable[[], Image.Image] | None) -> None:
        """Add a frame to the open part: its row, and a function that draws its overview."""
        if draw is None:
            self._rows.append(row)
            return
        piece = self._folder.file(self._name(self.frames, ".mp4"))
        self._encoding.append(self._encoder.submit(self._encode, piece, row, self._pool.submit(draw)))
        self._wait(MAX_IMAGES_BEHIND)

    def finish_part(self) -> None:
        """Write the open part, so that its frames count as done."""
        self._wait(0)
        if self._container:
            with writing(self._folder.path):
                self._container.mux(self._container.streams.video[0].encode())
                self._container.close()
            self._container = None
        if self._rows:
            part = {"format": FORMAT, "view": self.view, "style": self.style.model_dump(), "rows": self._rows}
            write_json(self._folder.file(self._name(self.frames, ".json")), part)
            self._starts.append(self.frames)
            self.frames, self._rows = self.frames + len(self._rows), []

    def rows(self) -> Iterator[Mapping[str, Any]]:
        """Yield the row of each frame in the finished parts."""
        return chain.from_iterable(self._read(start).rows for start in self._starts)

    def write_table(self, path: Path) -> None:
        """Write all rows as one CSV file."""
        header = list(dict.fromkeys(key for row in self.rows() for key in row))
        write_csv(path, header, ([row.get(key) for key in header] for row in self.rows()))

    def write_video(self, path: Path, rate: Fraction) -> None:
        """Join the pieces into one MP4 file, without encoding them again. Each frame gets its row's timestamp."""
        rows, ticks = self.rows(), -1
        with (
            atomic(path) as temporary,
            av.open(f"file:{temporary}", mode="w", format="mp4", options={"movflags": "faststart"}) as joined,
        ):
            joined.metadata["comment"] = f"segdepth format {FORMAT}"
            for start in self._starts:
                with av.open(f"file:{self._folder.path / self._name(start, '.mp4')}", mode="r") as piece:
                    if not joined.streams:
                        stream = joined.add_stream_from_template(piece.streams.video[0])
                        stream.time_base = _TICK
                    for packet in piece.demux():
                        if packet.size:
                            ticks = max(ticks + 1, round(next(rows)["seconds"] / _TICK))
                            packet.stream, packet.time_base = stream, _TICK
                            packet.pts, packet.dts, packet.duration = ticks, ticks, round(1 / rate / _TICK)
                            joined.mux(packet)

    def delete(self) -> None:
        """Delete the parts, and those that other work on this video has left."""
        for file in list(self._folder.path.iterdir()):
            if self._folder.has(file.name):
                file.unlink()
        with suppress(OSError):  # it stops at the first folder that holds something else
            os.removedirs(self._folder.path)

    def close(self) -> None:
        """Stop encoding. An unfinished part does not count."""
        self._encoder.shutdown(cancel_futures=True)
        if self._container:
            with suppress(av.FFmpegError):  # a full disk must not hide the first error
                self._container.close()

    def _wait(self, most_left: int) -> None:
        while len(self._encoding) > most_left:
            self._encoding[0].result()  # it stays if it failed, so that the part can never be finished
            self._encoding.popleft()

    def _encode(self, piece: Path, row: Mapping[str, Any], drawing: Future[Image.Image]) -> None:
        picture = drawing.result()
        height, width = picture.height // 2 * 2, picture.width // 2 * 2  # H.264 needs even sides; the margin gives way
        if self._container is None:
            self.style.canvas = self.style.canvas or (height, width)
            piece.parent.mkdir(parents=True, exist_ok=True)
            self._container = av.open(f"file:{piece}", mode="w", format="mp4")
            stream = self._container.add_stream("h264", rate=25, options=_H264_OPTIONS)
            stream.height, stream.width = self.style.canvas
        frame = av.VideoFrame.from_ndarray(np.asarray(picture)[:height, :width], format="rgb24")
        with writing(piece):
            self._container.mux(self._container.streams.video[0].encode(frame))
        self._rows.append(row)

    def _read(self, start: int) -> _StoredPart:
        file = self._folder.path / self._name(start, ".json")
        content = read_versioned_json(file, FORMAT)
        try:
            return _StoredPart.model_validate(content)
        except ValidationError as error:
            raise SegdepthError(f"{file} is damaged. Delete it, and its frames are predicted again.") from error

    def _name(self, start: int, ending: str) -> str:
        return f"{self._key}-{start}{ending}"
