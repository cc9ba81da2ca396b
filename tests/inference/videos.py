"""Small videos, written and read back without segdepth."""

from fractions import Fraction

import av
import numpy as np
import tiny


def frames(count, height=32, width=48):
    return list(tiny.images(count, height, width).numpy())


def write(path, frames, *, codec="libx264rgb", milliseconds=None, rotation=0, mirrored=False, sound=False, **options):
    """The default codec is lossless. Frames are 40 ms apart unless their `milliseconds` are given."""
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, rate=25, options={"qp": "0"} if codec == "libx264rgb" else {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "rgb24" if codec == "libx264rgb" else "yuv420p"
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        track = container.add_stream("aac", rate=48_000) if sound else None
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = milliseconds[index] if milliseconds else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if track:  # it goes on after the last frame
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 60_000), np.float32), format="fltp", layout="stereo")
            silence.sample_rate, silence.pts = 48_000, 0
            container.mux(track.encode(silence) + track.encode())
    return path


def read(path):
    """Each frame's time in seconds, and its pixels."""
    with av.open(f"file:{path}") as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def cut(path, share=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    return path
