"""Scoring a folder of saved predictions."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.evaluation.examples import make_examples
from segdepth.evaluation.identity import result_fingerprint
from segdepth.evaluation.loop import score_split
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.settings import Scoring
from segdepth.metrics.validation import check_keys, check_shapes, check_values
from segdepth.report.results import report_result
from segdepth.storage.arrays import CLASS_KEYS, DEPTH_KEYS, list_arrays, read_prediction
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import open_run_dir, require_apart

log = logging.getLogger(__name__)


def score_saved(
    folder: Path, split: Split, scoring: Scoring, out: Path, *, images: bool = True, overwrite: bool = False
) -> dict[str, Any]:
    """Scores one .npz file per scene into the folder `out`, with a report. Returns the content of scores.json."""
    files = _find_files(folder, split)
    require_apart(out, [folder])
    settings = {"predictions": _survey(files.values(), split), **result_fingerprint(split, scoring)}
    name = folder.resolve().name

    def read(scene: Example) -> Estimate:
        path, size = files[scene.id], (scene.image.shape[0], scene.image.shape[1])
        with_classes = scene.labels is not None and scoring.needs("segmentation")
        maps = read_prediction(path, _keys(with_classes, scene.depth is not None and scoring.needs("depth")))
        check_shapes(maps, len(split.domain.classes), size, str(path))
        check_values(maps, size, str(path))
        return Estimate.of_maps(maps, size, str(path))

    with open_run_dir(out, "score", settings, overwrite=overwrite) as ours:
        scores = score_split(split, read, scoring, ours, {"predictions": name})
        report_result(name, ours, partial(make_examples, split, read) if images else None)
    return scores


def _keys(with_classes: bool, with_depth: bool) -> tuple[str, ...]:
    return CLASS_KEYS * with_classes + DEPTH_KEYS * with_depth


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
            f"{len(split)} frames of the split {split.name!r} have no prediction. Write them, or change --split."
        )
    return files


def _endings(image: str, name: str, name_is_unique: bool) -> list[str]:
    """What the path of a frame's file may end in, given the frame's id and its image's name."""
    parent = image.rpartition("/")[0]
    endings = [image, f"{image}/{name}", *([f"{parent}/{name}"] if parent else [])]
    if name_is_unique:  # where ids have folders, the same name in another folder is another frame
        endings.append(f"/{name}" if parent else name)
    return endings


def _index(folder: Path) -> dict[str, list[Path]]:
    """The .npz files below a folder, under each tail of their relative paths; "/" starts a whole path."""
    index: dict[str, list[Path]] = {}
    for path in folder.rglob("*"):
        if path.suffix.lower() == ".npz" and path.is_file():
            parts = ("", *path.relative_to(folder).with_suffix("").parts)
            if not any(part.startswith(".") for part in parts[:-1]):
                for start in range(len(parts)):
                    index.setdefault("/".join(parts[start:]), []).append(path)
    return index


def _survey(files: Collection[Path], split: Split) -> str:
    """Checks every file's keys before the first is scored. Returns a name for their content, wherever they lie."""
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
