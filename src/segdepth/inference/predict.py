"""Predicting image and video files into a folder."""

import hashlib
import logging
import math
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.filesize import decimal
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.decoding import image_size
from segdepth.data.images import read_photo
from segdepth.data.listing import require_file
from segdepth.data.loader import read_ahead
from segdepth.inference.engine import Engine
from segdepth.inference.index import INPUTS, Index, changed_input
from segdepth.inference.job import CameraLog, Job
from segdepth.inference.predict_video import VideoRun
from segdepth.inference.video import cut_short, is_video
from segdepth.inference.write_queue import WriteQueue, describe_view, summarise
from segdepth.inference.writers import ENDINGS, make_outputs
from segdepth.storage.fingerprint import file_digest
from segdepth.storage.run_dir import RunDir, open_run_dir
from segdepth.viz.notes import trust_warnings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictCounts:
    """How many files were predicted, were there already, failed, are unfamiliar images, and are incomplete videos."""

    written: int
    kept: int
    failed: int
    unfamiliar: int = 0
    cut_short: int = 0


def predict_files(
    engine: Engine,
    sources: Mapping[str, Path],
    out: Path,
    job: Job,
    *,
    overwrite: bool = False,
    save_every: float = 5,
) -> PredictCounts:
    """Add the predictions for images and videos, given by id, to `out`. One that fails is logged, and the others done.

    Args:
        save_every: About the seconds of work that a kill loses.
    """
    job.check_model(engine)
    with open_run_dir(out, "predict", {}, overwrite=overwrite, adds=True) as folder:
        index, cameras = Index(folder, engine, save_every), CameraLog(engine)
        with ThreadPoolExecutor(thread_name_prefix="segdepth-write") as pool:
            queue = WriteQueue(folder, index, pool)
            videos = {id: VideoRun(id, file, engine, job, queue) for id, file in sources.items() if is_video(file)}
            for video in videos.values():
                video.require_free_ids(sources)
            done = _find_done(sources, videos, job, index, folder, overwrite)
            images = {id: file for id, file in sources.items() if id not in done and id not in videos}
            if "arrays" in job.extras and images:
                _require_room(engine.domain, images, folder)
            with closing(index), closing(queue):
                failed = _ImageRun(images, engine, job, queue, cameras).predict_all() if images else 0
                for id in (id for id in videos if id not in done):
                    try:
                        videos[id].predict(cameras)
                    except SegdepthError as error:
                        log.error("%s", error)
                        failed += 1
    incomplete = [id for id in videos if index.entry(id).get("complete") is False]
    for id in incomplete:
        log.error("%s", cut_short(sources[id], index.entry(id)["frames"]))
    unfamiliar = sum(index.entry(id).get("unfamiliar") is True for id in sources)
    return PredictCounts(len(sources) - len(done) - failed, len(done), failed, unfamiliar, len(incomplete))


def _find_done(
    sources: Mapping[str, Path], videos: Mapping[str, VideoRun], job: Job, index: Index, folder: RunDir, overwrite: bool
) -> set[str]:
    """Return the ids that are already predicted. Without `overwrite`, refuse any stored from other inputs.

    With `overwrite`, finished ids count only while others are outdated, so that a killed replacement resumes.
    """
    listed = [id for id in sources if id in videos or index.entry(id)]
    done, any_outdated = set(), False
    for id in track(listed, "Comparing with earlier predictions") if listed else ():
        video = videos.get(id)
        try:
            require_file(sources[id])
            inputs = video.inputs if video else job.inputs(index.model, file_digest(sources[id]), [id])
        except (SegdepthError, OSError):
            continue  # it is reported when its turn comes
        stored = video.stored_ids() if video else [id]
        changes = {changed_input(index.entry(each), inputs): each for each in stored}
        if key := next((key for key in INPUTS if key in changes and key != "bits"), None):
            any_outdated = True
            if not overwrite:
                raise SegdepthError(
                    f"{folder.path} holds a prediction with the id {changes[key]!r} from another {INPUTS[key]}. "
                    f"Choose another {argument('out')}, or pass {argument('overwrite', True)} to replace it."
                )
        elif "bits" not in changes and (video.has_files() if video else index.has_files(id, job.extras)):
            done.add(id)
    return set() if overwrite and not any_outdated else done


class _Read(NamedTuple):
    """An image that is ready to be predicted, with its entry's `INPUTS`, and its measurements (H, W) in metres."""

    example: Example
    inputs: dict[str, Any]
    known: Tensor | None


class _ImageRun:
    """One pass over the images. Threads decode and write, while the network and all messages stay in the caller's."""

    def __init__(
        self, images: Mapping[str, Path], engine: Engine, job: Job, queue: WriteQueue, cameras: CameraLog
    ) -> None:
        self._images, self._engine, self._job, self._queue, self._cameras = images, engine, job, queue, cameras
        self._waiting: dict[str, _Read] = {}
        self._failed = 0

    def predict_all(self) -> int:
        """Predict every image and queue its files, and return how many failed."""
        for example, prediction in self._engine.predict_each(self._readable_examples()):
            try:
                self._write(self._waiting.pop(example.id), prediction)
            except SegdepthError as error:
                self._report(error)
        return self._failed

    def _readable_examples(self) -> Iterator[Example]:
        for result in track(read_ahead(self._read, self._images), "Predicting", len(self._images)):
            if isinstance(result, SegdepthError):
                self._report(result)
            else:
                self._waiting[result.example.id] = result
                yield result.example

    def _read(self, id: str) -> _Read | SegdepthError:
        """Return an image, or the reason why it cannot be predicted."""
        path, job = self._images[id], self._job
        try:
            require_file(path)
            # Both come from one open file, so they match even if the file is being replaced.
            with path.open("rb") as file:
                image, exif_camera = read_photo(file, bits=job.bits)
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            example = job.example(self._engine, id, path, image, exif_camera)
            return _Read(example, job.inputs(self._queue.index.model, digest, [id]), job.known_depth.read(id))
        except SegdepthError as error:
            return error
        except OSError as error:
            return SegdepthError(f"Cannot read {error.filename or path}: {error.strerror}.")

    def _write(self, read: _Read, prediction: Prediction) -> None:
        id, known_depth = read.example.id, self._job.known_depth
        self._cameras.tell(id, prediction.camera)
        prediction = known_depth.apply(id, prediction, read.known)
        outputs = make_outputs(id, prediction, self._job.extras)
        for warning in trust_warnings(prediction):
            log.warning("%s: %s", id, warning)
        about = describe_view(prediction) | known_depth.describe(id) | summarise(prediction)
        self._queue.add(id, {"source": str(self._images[id]), **read.inputs, **about}, outputs)

    def _report(self, error: SegdepthError) -> None:
        log.error("%s", error)
        self._failed += 1


def _require_room(domain: Domain, images: Mapping[str, Path], folder: RunDir) -> None:
    """Refuse to start if the disk cannot hold the .npz files. One that replaces another frees as much as it takes."""
    maps = 0
    if domain.classes:
        maps += len(domain.classes) + 1
    if domain.has_depth:
        maps += 3
    needed = 0
    for id, file in images.items():
        if not folder.has(id + ENDINGS["arrays"]):
            with suppress(SegdepthError):  # it is reported when its turn comes
                needed += 4 * maps * math.prod(image_size(file))
    free = shutil.disk_usage(folder.path).free
    amounts = f"The arrays need {decimal(needed)}, and {decimal(free)} are free in {folder.path}."
    if needed > free:
        raise SegdepthError(f"{amounts} Choose another {argument('out')}, or leave out {argument('arrays', True)}.")
    log.info("%s", amounts)
