"""Reading a video's frames through PyAV."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_pixels
from segdepth.data.decoding import VIDEO_ENDINGS
from segdepth.data.listing import require_file
from segdepth.data.loader import read_ahead

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer

_USUAL_RATE = Fraction(25)  # for a file that states none
# A whole file may end this much before its stated duration, if its last frame or piece of sound has no length.
_SLACK_FRAMES, _SLACK_SECONDS = 1.5, 0.05


@dataclass(frozen=True)
class Frame:
    """One frame of a video.

    Attributes:
        index: Its position among the frames, from 0.
        seconds: Its timestamp, from the start of the video.
        image: uint8 (H, W, 3), RGB and upright.
    """

    index: int
    seconds: float
    image: Tensor


def is_video(path: Path) -> bool:
    """Return whether a file is a video, by its extension."""
    return path.suffix.lower() in VIDEO_ENDINGS


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield a video's frames. A file that is damaged or cut short gives those that it has, and then an error."""
    video = Video(path)
    yield from video.frames()
    video.check_whole()


def cut_short(path: Path, frames: int) -> SegdepthError:
    """Return the error for a video of which only so many frames could be read."""
    return SegdepthError(
        f"{path} is cut short or damaged: {frames} of its frames could be read. Copy it again from its source."
    )


class Video:
    """A video file. It is open only while its frames are being read.

    Attributes:
        rate: Frames a second, on average.
        length: How many frames the header states, if it does.
        is_whole: False once `frames` has met damage, or has ended before the video should.
    """

    def __init__(self, path: Path) -> None:
        require_file(path)
        if find_spec("av") is None:
            raise SegdepthError(f'{path} is a video, which needs PyAV. Run: pip install "segdepth[video]"')
        self.path, self._count, self.is_whole = path, 0, True
        with self._open() as container:
            stream = container.streams.video[0]
            self.rate = stream.average_rate or stream.guessed_rate or _USUAL_RATE
            self.length = stream.frames or round((container.duration or 0) / 1e6 * self.rate) or None
            self._pixel_shape = stream.sample_aspect_ratio or Fraction(1)
            self._start = float((stream.start_time or 0) * (stream.time_base or 0))

    def frames(self, start: int = 0) -> Iterator[Frame]:
        """Yield the frames that can be decoded, from the index `start` on. Call `check_whole` afterwards."""
        # Earlier frames are decoded and dropped: seeking is not exact in every format.
        return read_ahead(self._convert, islice(enumerate(self._decode()), start, None))

    def check_whole(self) -> None:
        """Raise an error if `frames` could not give them all."""
        if not self.is_whole or not self._count:
            raise cut_short(self.path, self._count)

    def _open(self) -> "InputContainer":
        import av

        try:
            # The prefix keeps FFmpeg from taking a name with a colon for an address, and a playlist off the network.
            container = av.open(f"file:{self.path}", mode="r", metadata_errors="replace")
        except av.FFmpegError as error:
            raise SegdepthError(
                f"Cannot read {self.path} as a video: {error.strerror}. Copy it again. An MP4 or MOV file that is cut "
                "short has usually lost its index, and all its frames with it."
            ) from error
        if not container.streams.video or container.streams.video[0].codec_context is None:
            container.close()
            raise SegdepthError(f"{self.path} holds no video that FFmpeg can decode. Export it as H.264.")
        return container

    def _decode(self) -> Iterator["VideoFrame"]:
        """Yield the decoded frames in the order in which they are shown, and note whether any are missing."""
        import av

        self._count, self.is_whole = 0, True
        with self._open() as container:
            stream = container.streams.video[0]
            for packet in self._packets(container):
                try:
                    decoded = stream.decode(packet)
                except av.FFmpegError:
                    self.is_whole = False
                    continue
                for frame in decoded:
                    if frame.is_corrupt:
                        self.is_whole = False
                    frame.time_base = stream.time_base  # the frames that the decoder held back lack it
                    self._count += 1
                    yield frame

    def _packets(self, container: "InputContainer") -> Iterator["Packet | None"]:
        """Yield the video's intact packets, and then None, which makes the decoder give up the frames that it holds."""
        import av

        stream, end = container.streams.video[0], 0.0
        try:
            for packet in container.demux():  # with the sound, since the file's duration covers that too
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.is_corrupt:
                    self.is_whole = False
                elif packet.stream.index == stream.index and packet.size:
                    yield packet
        except av.FFmpegError:
            self.is_whole = False
        if end and end < (container.duration or 0) / 1e6 - max(_SLACK_FRAMES / self.rate, _SLACK_SECONDS):
            self.is_whole = False
        yield None

    def _convert(self, numbered: tuple[int, "VideoFrame"]) -> Frame:
        """Convert a decoded frame to upright RGB with square pixels, with its index and timestamp."""
        index, frame = numbered
        seconds = float(index / self.rate) if frame.pts is None else frame.time - self._start
        width = max(1, round(frame.width * self._pixel_shape))  # with square pixels
        check_pixels(frame.height, width, self.path)
        pixels = frame.to_ndarray(format="rgb24", width=width)
        return Frame(index, round(seconds, 6), torch.from_numpy(_upright(pixels, frame).copy()))


def _upright(pixels: np.ndarray, frame: "VideoFrame") -> np.ndarray:
    """Turn and mirror (H, W, 3) pixels as a player would. `frame.rotation` would take a mirror for a half turn."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return pixels
    (x_by_x, y_by_x), (x_by_y, y_by_y) = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]
    across, down = x_by_x, y_by_y
    if abs(y_by_x) > abs(x_by_x):
        pixels, across, down = pixels.swapaxes(0, 1), x_by_y, y_by_x
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
