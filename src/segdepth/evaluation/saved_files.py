"""Finding and reading the saved prediction of a frame: one .npz file, or an .npy or PNG file for each map."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import VOID
from segdepth.core.prediction import DepthKind
from segdepth.data.dataset import Split, hash_file
from segdepth.data.decoding import decoding_errors
from segdepth.data.truth import LabelCode, read_depth_values, read_map
from segdepth.storage.arrays import CLASS_KEYS, DEPTH_KEYS, list_arrays, open_npy, read_prediction, to_tensor

# The key of the map in a file that is named as in <id>.depth.png, <id>_depth.png or depth/<id>.png.
_KEYS = {key: key for key in (*CLASS_KEYS, *DEPTH_KEYS, "labels")} | {
    "entropy": "class_uncertainty",
    "depth_std": "depth_var",
}
_NAMED = re.compile(rf"(.+?)[._]({'|'.join(_KEYS)})")
_VOID_VALUE = 255
_RELATIVE_UNITS: dict[str, DepthKind] = {"relative": "relative", "inverse": "inverse"}


@dataclass(frozen=True)
class FrameFiles:
    """The files of one frame.

    Attributes:
        stem: Their path without the map's name and the extension.
        archive: An .npz file with all maps; or else
        paths: The file of each map, by its key in an .npz file or by "labels".
    """

    stem: Path
    archive: Path | None = None
    paths: Mapping[str, Path] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.archive or " with ".join(map(str, self.paths.values())))

    def checksums(self) -> Mapping[str, object]:
        """Return a checksum of each map, by its key."""
        return list_arrays(self.archive) if self.archive else {key: hash_file(path) for key, path in self.paths.items()}

    def read(
        self, keys: Collection[str], domain: Domain, depth_unit: float | None
    ) -> tuple[dict[str, Tensor], DepthKind]:
        """Return those of `keys` that the frame has, unchecked, and the kind of its depth."""
        if self.archive:
            return read_prediction(self.archive, set(keys) - {"labels"})
        maps = {
            key: _read_labels(path, domain) if key == "labels" else _read_values(path, key, depth_unit)
            for key, path in self.paths.items()
            if key in keys
        }
        unit = _png_texts(self.paths["depth"]).get("unit", "") if "depth" in maps else ""
        return maps, _RELATIVE_UNITS.get(unit, "metric")


def find_files(folder: Path, split: Split) -> dict[str, FrameFiles]:
    """Return the files of each frame, by id. Where a frame has an .npz file, its other files are ignored."""
    if not folder.is_dir():
        raise SegdepthError(f"{folder} is no folder. Name a folder with an .npz, .npy or PNG file for each frame.")
    names = Counter(split.image_names)
    own_names = {*names, *(image.rpartition("/")[2] for image in split.ids)}
    index, files = _index(folder, own_names), {}
    # A file whose whole path is an id belongs to that frame, whichever others it would match.
    owners = {path: image for image in split.ids for path in index.get(f"/{image}", ())}
    for image, name in zip(split.ids, split.image_names, strict=True):
        matches = {path for ending in _endings(image, name, names[name] == 1) for path in index.get(ending, ())}
        if found := sorted(path for path in matches if owners.setdefault(path, image) == image):
            files[image] = _frame_files(image, found, own_names, split.domain)
    if missing := [image for image in split.ids if image not in files]:
        others = ", ".join(f"{image}.npz" for image in missing[1:4]) + (", …" if len(missing) > 4 else "")
        raise SegdepthError(
            f"{folder / missing[0]}.npz is missing{f', as are {others}' if others else ''}: {len(missing)} of the "
            f"{len(split)} frames of the split {split.name!r} have no prediction, as .npz, .npy or PNG. "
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


def _index(folder: Path, own_names: Collection[str]) -> dict[str, list[Path]]:
    """Index the prediction files below a folder by every suffix of their stems' paths. A whole path starts with "/"."""
    index: dict[str, list[Path]] = {}
    for path in folder.rglob("*"):
        if path.suffix.lower() in (".npz", ".npy", ".png") and path.is_file():
            parts = ("", *_split_name(path, own_names)[0].relative_to(folder).parts)
            if not any(part.startswith(".") for part in parts[:-1]):
                for start in range(len(parts)):
                    index.setdefault("/".join(parts[start:]), []).append(path)
    return index


def _split_name(path: Path, own_names: Collection[str]) -> tuple[Path, str | None]:
    """Return a file's `FrameFiles.stem`, and the key of its map if its name or its folder's says it."""
    if path.suffix.lower() != ".npz" and path.stem not in own_names and (named := _NAMED.fullmatch(path.stem)):
        return path.with_name(named[1]), _KEYS[named[2]]
    return path.with_suffix(""), _KEYS.get(path.parent.name)


def _frame_files(image: str, found: Sequence[Path], own_names: Collection[str], domain: Domain) -> FrameFiles:
    archives = [path for path in found if path.suffix.lower() == ".npz"]
    paths: dict[str, Path] = {}
    for path in archives or found:
        key = "archive" if archives else _split_name(path, own_names)[1] or _key_by_content(path, domain)
        if paths.setdefault(key, path) != path:
            raise SegdepthError(f"Both {paths[key]} and {path} match the frame {image!r}. Remove one of them.")
    stem = _split_name((archives or found)[0], own_names)[0]
    if "probs" in paths or "logits" in paths:
        paths.pop("labels", None)
    return FrameFiles(stem, archives[0]) if archives else FrameFiles(stem, paths=paths)


def _key_by_content(path: Path, domain: Domain) -> str:
    """Return what a file holds that is named after its frame alone."""
    if path.suffix.lower() == ".png":
        with decoding_errors(str(path)), Image.open(path) as picture:
            may_be_depth = picture.mode.startswith("I")
    else:
        array = open_npy(path)
        if array.dtype.kind == "f" and domain.classes and math.prod(array.shape[:-2]) > 1:
            return "probs" if array.min() >= 0 and array.max() <= 1 + 1e-3 else "logits"
        if array.dtype.kind == "f":
            return "depth"
        may_be_depth = array.dtype == np.uint16
    return "depth" if not domain.classes or (may_be_depth and domain.has_depth) else "labels"


def _read_labels(path: Path, domain: Domain) -> Tensor:
    """Read class indices, or the classes' colours, as int16 (H, W) with `VOID` for 255."""
    classes = range(len(domain.classes))
    remedy = (
        f"Save predicted labels as class indices from 0 to {classes[-1]}, in the order of the dataset's classes. If "
        f"this is another map, say so in its name, as in {path.stem}.depth{path.suffix}."
    )
    values = {_VOID_VALUE: VOID} | {index: index for index in classes}
    code = LabelCode(values, remedy, dict(zip(domain.colours, classes, strict=True)))
    return code.decode(read_map(path).values, path)


def _read_values(path: Path, key: str, depth_unit: float | None) -> Tensor:
    """Read any map but labels, in metres, square metres or its own unit. Our own PNGs state their step."""
    stored = open_npy(path) if path.suffix.lower() == ".npy" else read_depth_values(path)
    values, step = to_tensor(stored, str(path)), _step(path)
    if key not in ("depth", "depth_var", "depth_var_epistemic"):
        return values if step is None else values.double().mul_(step).float()
    if step is None and depth_unit is None and stored.dtype.kind != "f":
        raise SegdepthError(
            f"{path} holds whole numbers up to {stored.max()}, and their unit is unknown. Give it in metres, as in "
            f"{argument('depth_unit', 0.001)} for millimetres. If these are labels, name the file "
            f"{path.stem}.labels{path.suffix}."
        )
    is_deviation = key == "depth_var" and (path.stem.endswith("depth_std") or path.parent.name == "depth_std")
    scaled = values.double() * (step or (depth_unit or 1) ** (1 if key == "depth" or is_deviation else 2))
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return (scaled.square() if is_deviation else scaled).to(dtype)


def _step(path: Path) -> float | None:
    """Return the quantisation step in a PNG's metadata, or None."""
    if (text := _png_texts(path).get("step")) is None:
        return None
    with decoding_errors(str(path)):
        return float(text)


def _png_texts(path: Path) -> Mapping[Any, Any]:
    """Return the texts of a PNG that `segdepth predict` wrote, and nothing for any other file."""
    if path.suffix.lower() != ".png":
        return {}
    with decoding_errors(str(path)), Image.open(path) as picture:
        return picture.info if "segdepth format" in picture.info else {}
