"""Images on disk to predictions on disk."""

import errno
import logging
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_probabilities
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.images import open_picture, quiet_pillow
from segdepth.inference.index import Index
from segdepth.inference.predictor import Predictor, calibration_of, models_of
from segdepth.inference.prefetch import Photo, WriteQueue, read_ahead
from segdepth.inference.sources import ENDINGS
from segdepth.inference.writers import kinds_of, make_outputs
from segdepth.storage.run_dir import open_run_dir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How many images were predicted, were there already, could not be read, and are unfamiliar to the model."""

    written: int
    kept: int
    failed: int
    unfamiliar: int = 0


def predict_files(
    predictor: Predictor,
    images: Mapping[str, Path],
    out: Path,
    *,
    arrays: bool = False,
    overview: bool = True,
    overwrite: bool = False,
) -> Outcome:
    """Adds the images, by id, to `out`. One that cannot be read is logged as an error, and the others are done."""
    kinds = kinds_of(predictor, overview=overview, arrays=arrays)
    with open_run_dir(out, "predict", {}, overwrite=overwrite, adds=True) as folder:
        index = Index(folder, predictor)
        todo, outdated = index.review(images, kinds, overwrite)
        if arrays and todo:
            _require_room(predictor, todo, out)
        index.forget(outdated)
        _warn_if_no_alarm(predictor)
        try:
            # Python's warning filters are shared by all threads, so each must find Pillow silenced already.
            with quiet_pillow(), ThreadPoolExecutor(thread_name_prefix="segdepth") as pool:
                failed = _Run(predictor, index, kinds, pool).predict_all(todo)
        finally:
            index.save()
    unfamiliar = sum(index.entry(id).get("unfamiliar") is True for id in images)
    return Outcome(len(todo) - failed, len(images) - len(todo), failed, unfamiliar)


@dataclass(frozen=True)
class _Answer:
    """An image's entry for predictions.json, or why it has none."""

    id: str
    file: Path
    entry: dict[str, Any] | SegdepthError | OSError


class _Run:
    """The network and all messages stay in the caller's thread. The pool decodes, compresses and writes."""

    def __init__(self, predictor: Predictor, index: Index, kinds: list[str], pool: Executor) -> None:
        self.predictor, self.index, self.kinds, self.pool = predictor, index, kinds, pool
        self.backlog, self.failed = WriteQueue(self._finish), 0

    def predict_all(self, images: Mapping[str, Path]) -> int:
        """Returns how many failed."""
        try:
            readers = read_ahead(images.values(), self.pool)
            for id, file in track(images.items(), "Predicting"):
                self.backlog.add(*self._start(id, file, next(readers)))
        finally:  # also after Ctrl-C: what has been predicted is written and listed
            self.backlog.drain()
        return self.failed

    def _start(self, id: str, file: Path, read: Callable[[], Photo]) -> tuple[_Answer, list[Future[None]], int]:
        domain = self.predictor.domain
        try:
            photo = read()
            height, width, _ = photo.image.shape
            if "arrays" in self.kinds:
                check_probabilities(len(domain.classes), height, width, f"the image {id}")
            paths = {kind: self.index.folder.file(id + ENDINGS[kind]) for kind in self.kinds}
            prediction = self.predictor(photo.image)
            outputs = make_outputs(id, photo.image, prediction, domain, self.kinds)
        except (SegdepthError, OSError) as error:
            return _Answer(id, file, error), [], 0
        writes = [self.pool.submit(output.write, paths[kind]) for kind, output in outputs.items()]
        files = {kind: {"file": id + ENDINGS[kind], **output.about} for kind, output in outputs.items()}
        entry = {"source": str(file), "sha256": photo.sha256, "model": self.index.model, "height": height}
        entry |= {"width": width, **_alarm(prediction), "files": files}
        return _Answer(id, file, entry), writes, sum(output.size for output in outputs.values())

    def _finish(self, answer: _Answer, writes: Sequence[Future[None]]) -> None:
        errors = [answer.entry, *(write.exception() for write in writes)]
        error = next((error for error in errors if isinstance(error, BaseException)), None)
        if error is not None:
            self._report(error, answer.file)
        elif isinstance(answer.entry, dict):
            if answer.entry.get("unfamiliar"):
                log.warning(
                    "The image %s is unlike the model's training data, so its uncertainties may be too low.", answer.id
                )
            self.index.add(answer.id, answer.entry)

    def _report(self, error: BaseException, file: Path) -> None:
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
            log.error("The results of %s would have too long a name. Rename it.", file)
        elif isinstance(error, SegdepthError):
            log.error("%s", error)
        else:  # such as a full disk, which would hit every image
            raise error
        self.failed += 1


def _alarm(prediction: Prediction) -> dict[str, Any]:
    if prediction.unfamiliar is None or prediction.unfamiliarity is None:
        # With too few frames for an alarm, only never raising one keeps the rate of false alarms.
        return {"unfamiliar": False, "unfamiliarity": None} if prediction.calibration else {}
    unfamiliarity = float(prediction.unfamiliarity)
    listed = round(unfamiliarity, 4) if math.isfinite(unfamiliarity) else None
    return {"unfamiliar": bool(prediction.unfamiliar), "unfamiliarity": listed}


def _warn_if_no_alarm(predictor: Predictor) -> None:
    if (calibration := calibration_of(predictor)) and not calibration.familiarity:
        log.warning(
            "%s was calibrated on too few frames to tell unfamiliar images, so predictions.json says "
            "unfamiliar: false for every image. Calibrate it on more frames.",
            models_of(predictor)[0].name,
        )


def _require_room(predictor: Predictor, images: Mapping[str, Path], out: Path) -> None:
    classes, pixels = len(predictor.domain.classes), 0
    for file in images.values():
        try:
            with open_picture(file) as picture:
                pixels += picture.width * picture.height
        except SegdepthError:
            continue  # it is reported when its turn comes
    needed = 4 * pixels * (classes + bool(classes) + 3 * predictor.domain.has_depth)
    free = shutil.disk_usage(out).free
    amounts = f"The arrays need {decimal(needed)}, and {decimal(free)} are free in {out}."
    if needed > free:
        raise SegdepthError(f"{amounts} Choose another --out, or leave out --arrays.")
    log.info("%s", amounts)
