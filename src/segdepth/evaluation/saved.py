"""Scoring a folder of saved predictions."""

import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example, nearest
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split, match_classes
from segdepth.evaluation.loop import annotate, score_split
from segdepth.evaluation.saved_files import FrameFiles, find_files
from segdepth.metrics.results import Result
from segdepth.metrics.settings import Scoring
from segdepth.metrics.validation import check_keys, check_size, prediction_from_arrays
from segdepth.storage.arrays import CLASS_KEYS, DEPTH_KEYS, INDEX_FILE, INDEX_FORMAT
from segdepth.storage.files import read_versioned_json
from segdepth.storage.fingerprint import json_digest

log = logging.getLogger(__name__)


class SavedEvaluation:
    """Saved predictions on a split. Creating one finds the files of each frame and checks which maps they hold.

    `depth_unit` is the metres of a stored 1 in depth files of their own.

    Attributes:
        split: The split, with its labels in the order of the predictions' classes.
        identity: A digest of the predictions' content, as JSON.
    """

    as_scored = None

    def __init__(self, folder: Path, split: Split, scoring: Scoring, depth_unit: float | None = None) -> None:
        if depth_unit is not None and not 0 < depth_unit < math.inf:
            raise SegdepthError(f"{argument('depth_unit', depth_unit)} is not possible. Give the metres of a stored 1.")
        self.name, self.scoring = folder.resolve().name, scoring
        self._files = find_files(folder, split)
        self._depth_unit = depth_unit or (1.0 if scoring.align else None)  # an alignment finds the unit
        classes = _recorded_classes(folder, [each.stem for each in self._files.values()])
        if scoring.needs("segmentation"):
            split = match_classes(split, Domain(self.name, classes), f"the model of {folder}")
        self.split = split
        self.identity: dict[str, object] = {"predictions": _check_arrays(self._files.values(), split)}
        if depth_unit:
            self.identity["depth_unit"] = depth_unit

    def predict(self, examples: Sequence[Example]) -> Iterator[tuple[Sequence[Example], Prediction]]:
        """Yield each example with its saved prediction, as a batch of one."""
        return (([example], self._read(example)) for example in examples)

    def score(self, state: Path | None = None, check: bool = True) -> Result:
        """Score every file. The arguments are those of `score_split`."""
        result = score_split(self.split, self.predict, self.scoring, state=state, check=check)
        return annotate(result, {"predictions": self.name})

    def _read(self, example: Example) -> Prediction:
        files, size = self._files[example.id], (example.image.shape[0], example.image.shape[1])
        with_classes = example.labels is not None and self.scoring.needs("segmentation")
        with_depth = example.depth is not None and self.scoring.needs("depth")
        domain = self.split.domain
        arrays, depth_kind = files.read(_keys(with_classes, with_depth), domain, self._depth_unit)
        labels = arrays.pop("labels", None)
        prediction = prediction_from_arrays(arrays, len(domain.classes), size, str(files))
        if labels is not None and example.labels is not None:
            prediction = replace(prediction, labels=_full_size(labels, example.labels, files.paths["labels"])[None])
        return replace(prediction, depth_kind=depth_kind)


def _keys(with_classes: bool, with_depth: bool) -> tuple[str, ...]:
    return ((*CLASS_KEYS, "labels") if with_classes else ()) + (DEPTH_KEYS if with_depth else ())


def _full_size(labels: Tensor, truth: Tensor, path: Path) -> Tensor:
    """Return predicted int (h, w) labels as int64 at the size of the truth. Refuse void where the truth has a class."""
    height, width = truth.shape
    check_size(tuple(labels.shape), (height, width), str(path))
    labels = labels[nearest(labels.shape[0], height)][:, nearest(labels.shape[1], width)].long()
    if missing := int(((labels < 0) & (truth >= 0)).sum()):
        raise SegdepthError(
            f"{path} has void (255) at {missing:,} pixels that have a true class. Give each pixel a class index "
            "from 0; in a black and white mask, save white as 1."
        )
    return labels.clamp_(min=0)


class _Model(BaseModel):
    name: str = "an unnamed model"
    classes: tuple[str, ...] = ()


class _Image(BaseModel):
    model: str


class _Index(BaseModel):
    """The part of `segdepth predict`'s index that says which model wrote each file."""

    models: dict[str, _Model] = {}
    images: dict[str, _Image] = {}


def _recorded_classes(folder: Path, files: Collection[Path]) -> tuple[str, ...]:
    """Return the class names that `segdepth predict` recorded for `FrameFiles.stem`s. Refuse a mix of models."""
    root = folder.resolve()
    files = [root / file.relative_to(folder) for file in files]
    parents = {parent for file in files for parent in file.parents}
    indexes = {parent: _read_index(parent) for parent in parents}
    models: dict[str, tuple[Path, _Model]] = {}
    for file in files:
        digest, model = _model_of(file, root, indexes)
        models.setdefault(digest, (file, model))
    (first_file, first), *others = models.values()
    if others:
        other_file, other = others[0]
        raise SegdepthError(
            f"{folder} mixes two models: {first_file} is from {first.name}, and {other_file} from another model "
            f"({other.name}). Predict every frame with one model or, to score the mix, delete {INDEX_FILE}."
        )
    return first.classes


def _model_of(file: Path, folder: Path, indexes: Mapping[Path, _Index]) -> tuple[str, _Model]:
    """Return the digest and the record of the model that wrote `file`, from the nearest index that covers it."""
    for parent in file.parents:
        index = indexes[parent]
        if image := index.images.get(file.relative_to(parent).as_posix()):
            return image.model, index.models.get(image.model, _Model())
        if len(index.models) == 1 and parent.is_relative_to(folder):  # the file was renamed or moved
            return next(iter(index.models.items()))
    return "", _Model()


def _read_index(folder: Path) -> _Index:
    file = folder / INDEX_FILE
    if not os.access(file, os.R_OK) or not file.is_file():
        return _Index()
    with file.open("rb") as stream:
        if b'"models"' not in stream.read(2**16):  # other programs write files of this name too
            return _Index()
    try:
        return _Index.model_validate(read_versioned_json(file, INDEX_FORMAT))
    except ValidationError as error:
        raise SegdepthError(f"{file} is damaged, so the classes' order is unknown. Restore or delete it.") from error


def _check_arrays(frames: Collection[FrameFiles], split: Split) -> str:
    """Check every file's keys before the first is scored. Return a digest of the checksums of their arrays."""
    first: tuple[FrameFiles, set[str]] | None = None
    unused: dict[str, FrameFiles] = {}
    digests = []
    for files in track(frames, "Checking the predictions"):
        keys, usable = files.checksums(), set(_keys(bool(split.domain.classes), split.domain.has_depth))
        if files.archive:
            usable.discard("labels")  # beside a prediction, that is often the truth
        digests.append(json_digest(keys))
        check_keys(["probs" if key == "labels" else key for key in keys] if files.archive is None else keys, files)
        unused = dict.fromkeys(set(keys) - {"format", "depth_kind", *usable}, files) | unused
        used = {"probs" if key == "logits" else key for key in keys if key in usable}
        if not used:
            raise SegdepthError(
                f"{files} has {', '.join(keys) or 'no arrays'}, and {split.domain.name} has "
                f"{split.domain.tasks or 'no truth'}, so there is nothing to score. "
                "Save classes as probs or logits, and metres as depth."
            )
        first = first or (files, used)
        if used != first[1]:
            key = min(used ^ first[1])
            has, lacks = (files, first[0]) if key in used else (first[0], files)
            raise SegdepthError(f"{lacks} has no {key}, but {has} does. Save the same arrays for every frame.")
    _warn_of_unused(unused, split)
    return json_digest(digests)


def _warn_of_unused(unused: Mapping[str, FrameFiles], split: Split) -> None:
    for key, files in sorted(unused.items()):
        if key in ("probs", "logits", "depth") or (key == "labels" and not files.archive):
            log.warning("%s has %s, which is not scored: %s has no such truth.", files, key, split.domain.name)
        elif key not in CLASS_KEYS + DEPTH_KEYS:
            log.warning("%s has the array %r, which is not one of a saved prediction and is not scored.", files, key)
