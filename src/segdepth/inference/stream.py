"""Predicting a video's frames, or any other stream of images, one after the other."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.cameras import CameraChoice
from segdepth.data.images import ImageSource, read_photo
from segdepth.data.loader import read_ahead
from segdepth.inference.engine import Engine
from segdepth.inference.video import Video


def predict_stream(
    engine: Engine,
    source: str | os.PathLike[str] | Iterable[ImageSource],
    cameras: CameraChoice,
    bits: int | None = None,
) -> Iterator[Prediction]:
    """Return an iterator over the unbatched predictions for a video file, or for any iterable of images.

    A file, a list, a tuple or an array (N, H, W, 3) is read ahead and batched. Any other iterable may be a live
    camera, so each frame is predicted before the next is asked for, and its buffer may then be used again.
    """

    def read(frame: ImageSource) -> Example:
        image, exif_camera = read_photo(frame, bits)
        return Example("", image, camera=cameras.for_image(image.shape[0], image.shape[1], exif_camera))

    if isinstance(source, str | os.PathLike):
        return _predict_file(engine, Video(Path(source)), read)
    if not isinstance(source, Iterable) or _is_one_image(source):
        raise SegdepthError("stream takes a video's path or an iterable of images. For one image, call the predictor.")
    if isinstance(source, list | tuple | np.ndarray | Tensor):
        return (prediction for _, prediction in engine.predict_each(read_ahead(read, source)))
    return (engine.predict(Batch.of([read(frame)]))[0] for frame in source)  # a batch is a copy


def predict_frames(
    engine: Engine, video: Video, to_example: Callable[[Tensor], Example], start: int = 0
) -> Iterator[Prediction]:
    """Yield the prediction for each readable frame from the index `start` on, with its timestamp."""
    timestamps: deque[float] = deque()

    def examples() -> Iterator[Example]:
        for frame in video.frames(start):
            timestamps.append(frame.seconds)
            yield to_example(frame.image)

    for _, prediction in engine.predict_each(examples()):
        yield replace(prediction, seconds=timestamps.popleft())


def _predict_file(engine: Engine, video: Video, to_example: Callable[[Tensor], Example]) -> Iterator[Prediction]:
    yield from track(predict_frames(engine, video, to_example), f"Predicting {video.path.name}", video.length)
    video.check_whole()


def _is_one_image(source: object) -> bool:
    if not isinstance(source, np.ndarray | Tensor):
        return False
    return source.ndim < 3 or (source.ndim == 3 and source.shape[-1] in (1, 3, 4))
