"""A user's sequence of dicts, such as a list or a torch Dataset, as a dataset with one split."""

import difflib
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.config import Settings, parse
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, Example
from segdepth.core.limits import MAX_CLASSES, check_class_limit
from segdepth.core.progress import track
from segdepth.data.cameras import CameraChoice, CameraSource
from segdepth.data.dataset import Dataset, Split
from segdepth.data.decoding import drop_single_channel
from segdepth.data.description import DepthRange
from segdepth.data.images import UnknownBitsError, read_photo
from segdepth.data.truth import read_map, to_metres, without_markers
from segdepth.storage.fingerprint import tensors_digest

_KEYS = ("image", "labels", "depth", "id", "camera", "group", "bits", "depth_range")
_OTHER_NAMES = {"mask": "labels", "masks": "labels", "target": "labels", "annotation": "labels", "seg": "labels"}
_WHITE = 255
_NEGATIVE_VOID = (-1, -100)  # -100 is torch's ignore_index
_lock = threading.RLock()  # examples are read in threads, and a user's Dataset need not be thread-safe


class Items(Protocol):
    """A list, a torch Dataset, or anything else with a length and an index."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class _Range(Settings):
    depth_range: DepthRange | None


def open_sequence(items: Items, domain: Domain | None = None) -> Dataset:
    """Read every item once, for its id, its hashes and its classes, and return the dataset.

    Args:
        domain: The model's, whose classes the labels count. Without it, classes are numbered up to the highest label.
    """
    if isinstance(items, Mapping | bytes) or not hasattr(items, "__len__") or not hasattr(items, "__getitem__"):
        raise SegdepthError(
            f"The data is a {type(items).__name__}. Give a dataset's folder, or a list or torch Dataset of dicts "
            "with `image` and any of `labels` and `depth`."
        )
    if not len(items):
        raise SegdepthError("The data has no examples. Give at least one.")
    entries: dict[str, _Entry] = {}
    label_sets: set[frozenset[int]] = set()  # which values occur together in a mask
    depth_range: tuple[float, float] | None = ANY_DEPTH
    for index in track(range(len(items)), "Reading the examples"):
        item = _read_item(items, index)
        id, maps = item.id, item.maps
        depth_range = item.depth_range or depth_range
        if id in entries:
            raise SegdepthError(f"Examples {entries[id].index} and {index} both have the id {id!r}. Give each its own.")
        hashes = {role: tensors_digest({role: values}) for role, values in maps.items()}
        entries[id] = _Entry(index, hashes, item.group, item.camera)
        if "labels" in maps:
            counts = np.bincount(maps["labels"].numpy().ravel() - VOID)
            label_sets.add(frozenset(np.flatnonzero(counts[1:]).tolist()))
    classes = _classes(label_sets, domain) if label_sets else ()
    colours = domain.colours if domain and domain.classes == classes else ()
    if not any("depth" in entry.hashes for entry in entries.values()):
        depth_range = None
    source = _Sequence(items, entries, white_is_void=len(classes) <= _WHITE)
    own_domain = Domain("examples", classes, colours, depth_range)
    split = Split("all", own_domain, tuple(entries), source.locate, in_memory=True)
    return Dataset(Path("The data"), own_domain, {"all": lambda: split}, default_split="all", single=True)


def _classes(label_sets: set[frozenset[int]], domain: Domain | None) -> tuple[str, ...]:
    """Return the class names for the label values that occur, and refuse labels that do not fit the model's."""
    highest = max((value for values in label_sets for value in values if value != _WHITE), default=0)
    classes = domain.classes if domain and domain.classes else tuple(map(str, range(max(2, highest + 1))))
    check_class_limit(len(classes), "The data")
    if highest >= len(classes):
        raise SegdepthError(
            f"The labels hold the value {highest}, and the model's {len(classes)} classes are 0 to {len(classes) - 1}. "
            "Map the labels to those, and use 255 for void."
        )
    with_white = [values for values in label_sets if _WHITE in values]
    if with_white and highest <= 1 and all(values <= {0, _WHITE} for values in with_white):
        raise SegdepthError(
            "The labels that hold 255 hold nothing else but 0, so they are probably black and white masks, and 255 "
            "means void. If white is a class, give `labels = mask // 255`. If it is void, write it as -1."
        )
    return classes


@dataclass(frozen=True)
class _Content:
    """One item as it was read. `maps` are as an `Example` holds them, but with 255 still in the labels."""

    id: str
    maps: dict[str, Tensor]
    depth_range: tuple[float, float] | None
    group: str
    camera: Camera | None


@dataclass(frozen=True)
class _Entry:
    """What is kept of an item: its place in the sequence, the hash of each map, its group and its camera."""

    index: int
    hashes: Mapping[str, str]
    group: str
    camera: Camera | None


@dataclass(frozen=True)
class _Sequence:
    """The items, and their entries by id."""

    items: Items
    entries: Mapping[str, _Entry]
    white_is_void: bool

    def locate(self, id: str) -> "_Item":
        entry = self.entries[id]
        camera = CameraChoice(entry.camera) if entry.camera else None
        return _Item(self, id, image_name=id, group=entry.group, camera=camera)


@dataclass(frozen=True)
class _Item:
    """The `ExampleSource` of one item."""

    sequence: _Sequence
    id: str
    image_name: str
    group: str
    camera: CameraSource | None
    original: str = ""

    def has(self, role: str) -> bool:
        return bool(self.content_hash(role))

    def missing(self) -> list[str]:
        return []

    def inspect(self) -> tuple[Example | None, list[str]]:
        maps = self._maps()
        camera = self.camera.for_image(maps["image"].shape[0], maps["image"].shape[1]) if self.camera else None
        return Example(self.id, maps["image"], maps.get("labels"), maps.get("depth"), camera=camera), []

    def read(self, role: str) -> Tensor | None:
        return self._maps().get(role)

    def content_hash(self, role: str) -> str:
        return self.sequence.entries[self.id].hashes.get(role, "")

    def _maps(self) -> dict[str, Tensor]:
        """Read the item and return its tensors by key, with 255 as void where that applies."""
        maps = _read_item(self.sequence.items, self.sequence.entries[self.id].index).maps
        if "labels" in maps and self.sequence.white_is_void:
            maps["labels"] = maps["labels"].masked_fill(maps["labels"] == _WHITE, VOID)
        return maps


def _read_item(items: Items, index: int) -> _Content:
    with _lock:
        item = items[index]
    item = vars(item) if isinstance(item, Example) else item
    try:
        _check_keys(item)
        image, from_exif = read_photo(item["image"], item.get("bits"))
        maps, size = {"image": image.cpu()}, (image.shape[0], image.shape[1])
        camera = CameraChoice(item.get("camera")).for_image(*size, from_exif)
        if item.get("labels") is not None:
            maps["labels"] = _labels(_as_map(item["labels"], "labels", size))
        if item.get("depth") is not None:
            maps["depth"] = to_metres(without_markers(_as_map(item["depth"], "depth", size)))
        depth_range = parse(_Range, {"depth_range": item.get("depth_range")}, "Its keys").depth_range
    except UnknownBitsError as error:
        raise SegdepthError(f"Example {index}: {error.cause} Give the camera's bits under the key `bits`.") from error
    except SegdepthError as error:
        raise SegdepthError(f"Example {index}: {error}") from error
    return _Content(_name(item.get("id"), str(index)), maps, depth_range, _name(item.get("group"), ""), camera)


def _name(value: object, default: str) -> str:
    if value is None:
        return default
    return str(value.tolist() if isinstance(value, Tensor) else value)


def _check_keys(item: object) -> None:
    if not isinstance(item, Mapping) or "image" not in item:
        found = f"has the keys {list(item)}" if isinstance(item, Mapping) else f"is a {type(item).__name__}"
        raise SegdepthError(f"It {found}. Give a dict with `image` and any of `labels`, `depth`, `camera` and `id`.")
    # Further keys are the user's own, but truth under a wrong name must not be dropped.
    for key in item.keys() - set(_KEYS):
        close = difflib.get_close_matches(str(key).lower(), ("labels", "depth"), n=1, cutoff=0.7)
        meant = close[0] if close else _OTHER_NAMES.get(key)
        if meant and meant not in item and not np.isscalar(item[key]):
            raise SegdepthError(f"It has the key {key!r}, but not {meant!r}. Rename the key, or remove it.")


def _as_map(value: object, role: str, size: tuple[int, ...]) -> np.ndarray:
    if isinstance(value, str | os.PathLike):
        value = read_map(Path(value)).values
    elif isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    elif not isinstance(value, np.ndarray | Image.Image | list):
        raise SegdepthError(f"`{role}` is a {type(value).__name__}. Give an array or a tensor shaped (H, W).")
    values = drop_single_channel(np.asarray(value))
    if values.shape != size or values.dtype.kind not in "biuf":
        raise SegdepthError(
            f"`{role}` is {values.dtype} with the shape {values.shape}. Give numbers in the image's shape, {size}."
        )
    if role == "depth" and values.dtype.itemsize == 1:
        raise SegdepthError("`depth` has only 8 bits, so it is probably a picture of depth. Give floats in metres.")
    return values


def _labels(values: np.ndarray) -> Tensor:
    """Convert an item's labels to int16 with `VOID` for the negative void values, and refuse invalid ones."""
    void = np.isin(values, _NEGATIVE_VOID)
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int16, order="C")
    wrong = ~void & ((labels != values) | (labels < 0) | (labels >= MAX_CLASSES))
    if wrong.any():
        raise SegdepthError(f"`labels` holds {values[wrong][0]}. Give class indices from 0, and 255 for void.")
    labels[void] = VOID
    return torch.from_numpy(labels)
