"""Predicting image files into a folder."""

import errno
import hashlib
import logging
import math
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.filesize import decimal
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.limits import check_probabilities
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.decoding import image_size
from segdepth.data.images import read_image
from segdepth.data.listing import require_file
from segdepth.data.loader import read_ahead
from segdepth.inference.engine import Engine
from segdepth.inference.index import Index
from segdepth.inference.writers import ENDINGS, StagedFiles, make_outputs, output_kinds
from segdepth.storage.run_dir import RunDir, open_run_dir

log = logging.getLogger(__name__)

# How far writing may lag behind the network.
_MAX_IMAGES_BEHIND, _MAX_BYTES_BEHIND = 8, 2**28


@dataclass(frozen=True)
class PredictCounts:
    """How many images were predicted, were there already, failed, and are unfamiliar to the model."""

    written: int
    kept: int
    failed: int
    unfamiliar: int = 0


def predict_files(
    engine: Engine,
    images: Mapping[str, Path],
    out: Path,
    *,
    arrays: bool = False,
    overview: bool = True,
    bits: int | None = None,
    overwrite: bool = False,
) -> PredictCounts:
    """Add the predictions for images, given by id, to `out`. An image that fails is logged, and the others are done."""
    kinds = output_kinds(engine.domain, engine.calibration, overview=overview, arrays=arrays)
    with open_run_dir(out, "predict", {}, overwrite=overwrite, adds=True) as folder:
        index = Index(folder, engine)
        done = index.find_done(images, kinds, bits, overwrite)
        todo = {id: file for id, file in images.items() if id not in done}
        if arrays and todo:
            _require_room(engine.domain, todo, folder)
        with closing(index), ThreadPoolExecutor(thread_name_prefix="segdepth-write") as pool:
            failed = _Run(engine, todo, kinds, bits, folder, index, pool).predict_all()
    unfamiliar = sum(index.entry(id).get("unfamiliar") is True for id in images)
    return PredictCounts(len(todo) - failed, len(done), failed, unfamiliar)


class _Pending(NamedTuple):
    """An image whose files are being written, with its entry for predictions.json."""

    id: str
    entry: dict[str, Any]
    files: StagedFiles


class _Run:
    """One pass over the images. Threads decode and write, while the network and all messages stay in the caller's."""

    def __init__(
        self,
        engine: Engine,
        images: Mapping[str, Path],
        kinds: list[str],
        bits: int | None,
        folder: RunDir,
        index: Index,
        pool: Executor,
    ) -> None:
        self._engine, self._images, self._kinds, self._bits = engine, images, kinds, bits
        self._folder, self._index, self._pool = folder, index, pool
        self._digests: dict[str, str] = {}
        self._writing: deque[_Pending] = deque()
        self._failed = 0

    def predict_all(self) -> int:
        """Predict and write every image, and return how many failed."""
        try:
            for example, prediction in self._engine.predict_each(self._readable_examples()):
                try:
                    self._start_writing(example.id, prediction)
                except SegdepthError as error:
                    self._report(error)
                while self._writing and (self._is_too_far_behind() or self._writing[0].files.is_done()):
                    self._finish_oldest()
        finally:  # also after Ctrl-C, so that what has been predicted is kept
            self._finish_all()
        return self._failed

    def _readable_examples(self) -> Iterator[Example]:
        results = track(read_ahead(self._read, self._images), "Predicting", len(self._images))
        for result, id in zip(results, self._images, strict=True):
            if isinstance(result, SegdepthError):
                self._report(result)
            else:
                image, self._digests[id] = result
                yield Example(id, image)

    def _read(self, id: str) -> tuple[Tensor, str] | SegdepthError:
        """Return an image and its file's SHA-256, or the reason why it cannot be predicted."""
        path = self._images[id]
        try:
            require_file(path)
            # Both come from one open file, so they match even if the file is being replaced.
            with path.open("rb") as file:
                image = read_image(file, bits=self._bits)
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if "arrays" in self._kinds:
                check_probabilities(len(self._engine.domain.classes), image.shape[0], image.shape[1], path)
        except SegdepthError as error:
            return error
        except OSError as error:
            return SegdepthError(f"Cannot read {path}: {error.strerror}.")
        return image, digest

    def _start_writing(self, id: str, prediction: Prediction) -> None:
        assert prediction.image is not None
        height, width, _ = prediction.image.shape
        entry = {"source": str(self._images[id]), "sha256": self._digests.pop(id), "height": height, "width": width}
        if self._bits is not None:
            entry["bits"] = self._bits
        paths = {kind: self._folder.file(id + ENDINGS[kind]) for kind in self._kinds}
        _check_name_length(max(paths.values(), key=lambda path: len(path.name)), self._images[id])
        outputs = make_outputs(id, prediction, self._kinds)
        entry |= _ood_entry(prediction)
        entry["files"] = {kind: {"file": id + ENDINGS[kind], **output.metadata} for kind, output in outputs.items()}
        if entry.get("unfamiliar"):
            log.warning("The image %s is unlike the model's training data, so its uncertainties may be too low.", id)
        files = StagedFiles({paths[kind]: output for kind, output in outputs.items()}, self._pool)
        self._writing.append(_Pending(id, entry, files))

    def _is_too_far_behind(self) -> bool:
        held = sum(pending.files.size for pending in self._writing)
        return len(self._writing) > _MAX_IMAGES_BEHIND or held > _MAX_BYTES_BEHIND

    def _finish_oldest(self) -> None:
        """Hand the oldest image to the index once it is written. An error, such as a full disk, ends the run."""
        self._writing[0].files.wait()
        oldest = self._writing.popleft()
        self._index.add(oldest.id, oldest.entry, oldest.files)

    def _finish_all(self) -> None:
        try:
            while self._writing:
                self._finish_oldest()
        finally:
            for pending in self._writing:
                pending.files.discard()

    def _report(self, error: SegdepthError) -> None:
        log.error("%s", error)
        self._failed += 1


def _ood_entry(prediction: Prediction) -> dict[str, Any]:
    """Return an entry's out-of-distribution keys. They are null for a calibrated model that cannot tell."""
    if prediction.unfamiliar is None or prediction.unfamiliarity is None:
        return {"unfamiliar": None, "unfamiliarity": None} if prediction.calibration else {}
    score = float(prediction.unfamiliarity)
    return {
        "unfamiliar": None if math.isnan(score) else bool(prediction.unfamiliar),
        "unfamiliarity": round(score, 4) if math.isfinite(score) else None,
    }


def _check_name_length(path: Path, source: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            path.lstat()
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise SegdepthError(f"The results of {source} would have too long a name. Rename it.") from error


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
