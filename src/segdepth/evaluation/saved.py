"""Scoring a folder of saved predictions."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split, match_classes
from segdepth.evaluation.loop import annotate, score_split
from segdepth.metrics.results import Result
from segdepth.metrics.settings import Scoring
from segdepth.metrics.validation import check_keys, prediction_from_arrays
from segdepth.storage.arrays import CLASS_KEYS, DEPTH_KEYS, list_arrays, read_prediction
from segdepth.storage.files import read_versioned_json
from segdepth.storage.fingerprint import json_digest

log = logging.getLogger(__name__)

_INDEX_FILE, _INDEX_FORMAT = "predictions.json", 1


class SavedEvaluation:
    """Saved predictions on a split. Creating one finds the file of each frame and checks which arrays it has.

    Attributes:
        split: The split, with its labels in the order of the predictions' classes.
        identity: A digest of the predictions' content, as JSON.
    """

    shift = None

    def __init__(self, folder: Path, split: Split, scoring: Scoring) -> None:
        self.name, self.scoring = folder.resolve().name, scoring
        self._files = _find_files(folder, split)
        classes = _recorded_classes(folder, self._files.values())
        if scoring.needs("segmentation"):
            split = match_classes(split, Domain(self.name, classes), f"the model of {folder}")
        self.split = split
        self.identity = {"predictions": _check_arrays(self._files.values(), split)}

    def predict(self, examples: Sequence[Example]) -> Iterator[tuple[Example, Prediction]]:
        """Yield each example with its saved prediction."""
        return ((example, self._read(example)) for example in examples)

    def score(self, state: Path | None = None, check: bool = True) -> Result:
        """Score every file. The arguments are those of `score_split`."""
        result = score_split(self.split, self.predict, self.scoring, state=state, check=check)
        return annotate(result, {"predictions": self.name})

    def _read(self, example: Example) -> Prediction:
        path, size = self._files[example.id], (example.image.shape[0], example.image.shape[1])
        with_classes = example.labels is not None and self.scoring.needs("segmentation")
        with_depth = example.depth is not None and self.scoring.needs("depth")
        arrays = read_prediction(path, _keys(with_classes, with_depth))
        return prediction_from_arrays(arrays, len(self.split.domain.classes), size, str(path))


def _keys(with_classes: bool, with_depth: bool) -> tuple[str, ...]:
    return (CLASS_KEYS if with_classes else ()) + (DEPTH_KEYS if with_depth else ())


def _find_files(folder: Path, split: Split) -> dict[str, Path]:
    if not folder.is_dir():
        raise SegdepthError(f"{folder} is no folder. Name a folder that has one <id>.npz for each frame.")
    index, names = _index(folder), Counter(split.image_names)
    files: dict[str, Path] = {}
    # A file whose whole path is an id belongs to that frame, whichever others it would match.
    owners = {path: image for image in split.ids for path in index.get(f"/{image}", ())}
    for image, name in zip(split.ids, split.image_names, strict=True):
        matches = {path for ending in _endings(image, name, names[name] == 1) for path in index.get(ending, ())}
        found = sorted(path for path in matches if owners.setdefault(path, image) == image)
        if len(found) > 1:
            raise SegdepthError(f"Both {found[0]} and {found[1]} match the frame {image!r}. Remove one of them.")
        if found:
            files[image] = found[0]
    if missing := [image for image in split.ids if image not in files]:
        others = ", ".join(f"{image}.npz" for image in missing[1:4]) + (", …" if len(missing) > 4 else "")
        raise SegdepthError(
            f"{folder / missing[0]}.npz is missing{f', as are {others}' if others else ''}: {len(missing)} of the "
            f"{len(split)} frames of the split {split.name!r} have no prediction. "
            f"Write them, or change {argument('split')}."
        )
    return files


def _endings(image: str, name: str, name_is_unique: bool) -> list[str]:
    """Return what the path of a frame's file may end in, given the frame's id and its image's name."""
    parent = image.rpartition("/")[0]
    endings = [image, f"{image}/{name}", *([f"{parent}/{name}"] if parent else [])]
    if name_is_unique:  # where ids have folders, the same name in another folder is another frame
        endings.append(f"/{name}" if parent else name)
    return endings


def _index(folder: Path) -> dict[str, list[Path]]:
    """Return the .npz files below a folder, by each tail of their relative paths; "/" starts a whole path."""
    index: dict[str, list[Path]] = {}
    for path in folder.rglob("*"):
        if path.suffix.lower() == ".npz" and path.is_file():
            parts = ("", *path.relative_to(folder).with_suffix("").parts)
            if not any(part.startswith(".") for part in parts[:-1]):
                for start in range(len(parts)):
                    index.setdefault("/".join(parts[start:]), []).append(path)
    return index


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
    """Return the class names that `segdepth predict` recorded for the files, if any. Refuse a mix of models."""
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
            f"({other.name}). Predict every frame with one model or, to score the mix, delete {_INDEX_FILE}."
        )
    return first.classes


def _model_of(file: Path, folder: Path, indexes: Mapping[Path, _Index]) -> tuple[str, _Model]:
    """Return the digest and the record of the model that wrote `file`, from the nearest index that covers it."""
    for parent in file.parents:
        index = indexes[parent]
        if image := index.images.get(file.relative_to(parent).with_suffix("").as_posix()):
            return image.model, index.models.get(image.model, _Model())
        if len(index.models) == 1 and parent.is_relative_to(folder):  # the file was renamed or moved
            return next(iter(index.models.items()))
    return "", _Model()


def _read_index(folder: Path) -> _Index:
    file = folder / _INDEX_FILE
    if not os.access(file, os.R_OK) or not file.is_file():
        return _Index()
    with file.open("rb") as stream:
        if b'"models"' not in stream.read(2**16):  # other programs write files of this name too
            return _Index()
    try:
        return _Index.model_validate(read_versioned_json(file, _INDEX_FORMAT))
    except ValidationError as error:
        raise SegdepthError(f"{file} is damaged, so the classes' order is unknown. Restore or delete it.") from error


def _check_arrays(files: Collection[Path], split: Split) -> str:
    """Check every file's keys before the first is scored. Return a digest of the checksums of their arrays."""
    usable = _keys(bool(split.domain.classes), split.domain.has_depth)
    first: tuple[Path, set[str]] | None = None
    unused: dict[str, Path] = {}
    digests = []
    for path in track(files, "Checking the predictions"):
        keys = list_arrays(path)
        digests.append(json_digest(keys))
        check_keys(keys, path)
        unused = dict.fromkeys(set(keys) - {"format", *usable}, path) | unused
        used = {"probs" if key == "logits" else key for key in keys if key in usable}
        if not used:
            raise SegdepthError(
                f"{path} has {', '.join(keys) or 'no arrays'}, and {split.domain.name} has "
                f"{split.domain.tasks or 'no truth'}, so there is nothing to score. "
                "Save classes as probs or logits, and metres as depth."
            )
        first = first or (path, used)
        if used != first[1]:
            key = min(used ^ first[1])
            has, lacks = (path, first[0]) if key in used else (first[0], path)
            raise SegdepthError(f"{lacks} has no {key}, but {has} does. Save the same arrays for every frame.")
    _warn_of_unused(unused, split)
    return json_digest(digests)


def _warn_of_unused(unused: Mapping[str, Path], split: Split) -> None:
    for key, path in sorted(unused.items()):
        if key in ("probs", "logits", "depth"):
            log.warning("%s has %s, which is not scored: %s has no such truth.", path, key, split.domain.name)
        elif key not in CLASS_KEYS + DEPTH_KEYS:
            log.warning("%s has the array %r, which is not one of a saved prediction and is not scored.", path, key)
