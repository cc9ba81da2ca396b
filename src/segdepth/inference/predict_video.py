"""Predicting one video file into a folder: an overview video, a row for each frame, and files for some frames."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.core.progress import task
from segdepth.inference.engine import Engine
from segdepth.inference.index import changed_input
from segdepth.inference.job import CameraLog, Job
from segdepth.inference.sources import frame_id
from segdepth.inference.stream import predict_frames
from segdepth.inference.video import Video
from segdepth.inference.write_queue import WriteQueue, check_name_length, describe_view, summarise
from segdepth.inference.writers import ENDINGS, Output, make_outputs
from segdepth.storage.fingerprint import file_digest, json_digest
from segdepth.viz.notes import trust_warnings
from segdepth.viz.overview import DepthScales, Thumbnails, draw_video_frame, video_panel_size

if TYPE_CHECKING:
    from segdepth.inference.video_parts import Parts

log = logging.getLogger(__name__)


class VideoRun:
    """The work on the video `file`, whose results are named after `id`."""

    def __init__(self, id: str, file: Path, engine: Engine, job: Job, queue: WriteQueue) -> None:
        self._id, self._file, self._engine, self._queue = id, file, engine, queue
        self._job, self._index = replace(job, bits=None), queue.index
        self._has_overview, self._frame_extras = "overview" in job.extras, job.extras - {"overview"}
        self._every = job.every or (1 if self._frame_extras else None)
        self._warned: set[str] = set()

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """The hashes and settings that the maps depend on. The entries of the video and of its frames share them."""
        measured = [id for id in self._job.known_depth.files if id.startswith(f"{self._id}/")]
        return self._job.inputs(self._index.model, file_digest(self._file), measured)

    def stored_ids(self) -> list[str]:
        """Return the ids in predictions.json that predicting this video would replace: its own and its frames'."""
        own = [self._id] if self._index.entry(self._id) else []
        return own + (self._frame_ids(self._index.ids_below(self._id)) if self._every else self._stored_frames())

    def require_free_ids(self, sources: Mapping[str, Path]) -> None:
        """Refuse sources, given by id, whose files would have the names of this video's frames."""
        if self._every and (taken := self._frame_ids(sources)):
            raise SegdepthError(
                f"{sources[taken[0]]} and a frame of {self._file} both have the id {taken[0]!r}, so their results "
                "would share a name. Predict them into separate folders, or rename one."
            )

    def has_files(self) -> bool:
        """Return whether every file that the job asks for is there."""
        if not self._index.has_files(self._id, ["frames", "video"] if self._has_overview else ["frames"]):
            return False
        return self._has_frame_files(range(self._index.entry(self._id)["frames"]))

    def predict(self, cameras: CameraLog) -> None:
        """Predict the frames that no earlier run has finished, and write the video's files."""
        video, queue = Video(self._file), self._queue
        from segdepth.inference.video_parts import Parts  # it imports PyAV, whose absence `Video` has reported

        check_name_length(queue.folder.path / (self._id + ENDINGS["video"]), self._file)
        self._check_numbering(video)
        key = json_digest([self.inputs, sorted(self._job.extras), self._every])
        with closing(Parts(queue.folder.inside(f"{self._id}/.parts"), key, queue.pool, self._has_frame_files)) as parts:
            if parts.frames:
                log.info("Resuming %s at frame %d.", self._file, parts.frames)
            try:
                self._predict_rest(video, parts, cameras)
            finally:  # also after Ctrl-C, so that what has been predicted is kept
                self._save(parts)
            if not parts.frames:
                video.check_whole()
            self._join(video, parts)
            parts.delete()

    def _check_numbering(self, video: Video) -> None:
        """Refuse known depths that are numbered from 1, as ffmpeg numbers files: each would be a frame late."""
        files = self._job.known_depth.files
        if not video.length or frame_id(self._id, 0) in files:
            return
        if last := files.get(frame_id(self._id, video.length)):
            raise SegdepthError(
                f"{last} is for frame {video.length}, but {self._file} has the frames 0 to {video.length - 1}. "
                "Number the known depths from 0."
            )

    def _has_frame_files(self, frames: range) -> bool:
        """Return whether those of the frames that get files have them, and from the same inputs."""
        ids = (frame_id(self._id, index) for index in frames if self._every and index % self._every == 0)
        return all(
            self._index.has_files(id, self._frame_extras) and not changed_input(self._index.entry(id), self.inputs)
            for id in ids
        )

    def _predict_rest(self, video: Video, parts: "Parts", cameras: CameraLog) -> None:
        saved, to_example = time.monotonic(), partial(self._job.example, self._engine, self._id, self._file)
        with task(f"Predicting {self._id}", video.length, parts.frames) as advance:
            frames = predict_frames(self._engine, video, to_example, parts.frames)
            for index, prediction in enumerate(frames, parts.frames):
                cameras.tell(self._id, prediction.camera)
                self._add_frame(index, prediction, parts)
                advance()
                if time.monotonic() - saved > self._index.interval:
                    self._save(parts)
                    saved = time.monotonic()

    def _add_frame(self, index: int, prediction: Prediction, parts: "Parts") -> None:
        id, known_depth = frame_id(self._id, index), self._job.known_depth
        prediction = known_depth.apply(id, prediction, known_depth.read(id))
        row = {"frame": index, "seconds": prediction.seconds, **summarise(prediction)}
        if self._every and index % self._every == 0:
            about = describe_view(prediction) | known_depth.describe(id) | row
            entry = {"source": str(self._file), **self.inputs, **about}
            self._queue.add(id, entry, make_outputs(id, prediction, self._frame_extras))
        for warning in trust_warnings(prediction):
            if warning not in self._warned:
                log.warning("%s, first at frame %d: %s", self._id, index, warning)
                self._warned.add(warning)
        if index == 0:
            parts.view = describe_view(prediction)
        parts.add(row, self._drawing(index, prediction, parts) if self._has_overview else None)

    def _drawing(self, index: int, prediction: Prediction, parts: "Parts") -> Callable[[], Image.Image]:
        """Return a function that draws a frame's overview in any thread. The first frame fixes the style."""
        assert prediction.image is not None
        style, domain = parts.style, self._engine.domain
        style.panel = style.panel or video_panel_size(prediction.image)
        maps = Thumbnails.of(prediction.image, prediction, style.panel)
        if maps.depth_kind not in style.farthest:
            style.farthest[maps.depth_kind] = _farthest(maps, domain.depth_range)
        scales = DepthScales.for_video(style.farthest[maps.depth_kind], maps.depth_kind)
        return partial(draw_video_frame, maps, domain, scales, f"Frame {index}, {prediction.seconds:.2f} s.")

    def _save(self, parts: "Parts") -> None:
        if self._every:
            self._queue.flush()  # first, since a finished part stands for its frames' files too
        parts.finish_part()

    def _join(self, video: Video, parts: "Parts") -> None:
        """Write and list the video's own files, and delete the frames of the work that it replaces."""
        outputs = {"frames": Output(parts.write_table, size=0)}
        if self._has_overview:
            outputs["video"] = Output(partial(parts.write_video, rate=video.rate), size=0)
        entry = {"source": str(self._file), **self.inputs, **parts.view, "frames": parts.frames}
        self._queue.add(self._id, entry | {"complete": video.is_whole}, outputs)
        outdated = [id for id in self._stored_frames() if changed_input(self._index.entry(id), self.inputs)]
        self._queue.flush(removed=outdated)

    def _frame_ids(self, ids: Iterable[str]) -> list[str]:
        pattern = re.compile(rf"{re.escape(self._id)}/\d{{6,}}")
        return [id for id in ids if pattern.fullmatch(id)]

    def _stored_frames(self) -> list[str]:
        return [id for id in self._index.ids_below(self._id) if "frame" in self._index.entry(id)]


def _farthest(maps: Thumbnails, depth_range: tuple[float, float] | None) -> float:
    """Return the end of a video's depth scale: that of the model's range, or well beyond this frame's depths."""
    if maps.depth is None or depth_range is None:
        return 1.0
    if maps.depth_kind == "metric" and math.isfinite(depth_range[1]):
        return depth_range[1]
    valid = maps.depth[np.isfinite(maps.depth) & (maps.depth > 0)]
    return 2 * float(np.percentile(valid, 99)) if valid.size else 1.0
