"""Datasets, their splits, and the files of each example."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, overload
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.config import S
from segdepth.core.domain import Domain, class_order
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import VOID, Example
from segdepth.core.progress import track
from segdepth.core.transforms import Transform
from segdepth.data.cameras import CameraChoice, CameraSource
from segdepth.data.exif import exif_camera
from segdepth.data.listing import natural_key, require_file
from segdepth.storage.fingerprint import file_digest, json_digest, tensors_digest

WITHOUT_CAMERA = "To do without a camera, set camera = false in dataset.toml."
_HASHING_THREADS = 4
_VALIDATION_NAMES = ("val", "valid", "validation")
_CACHED_PIXELS = 2**27  # in all downscaled splits together: 1.2 GB with labels and depth


class ExampleSource(Protocol):
    """Where one example comes from: files, or an item of a user's sequence. A role is image, labels or depth."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def id(self) -> str: ...

    @property
    def original(self) -> str:
        """Return the name of the photograph that it was made from, if a split has several versions of one."""

    @property
    def group(self) -> str:
        """Return the name of the frames that it is not independent of, such as those of one video, or ""."""

    @property
    def camera(self) -> CameraSource | None:
        """Return the camera that the dataset names for it. Without one, the image's EXIF tags are read."""

    @property
    def image_name(self) -> str:
        """Return the image's file name without its extension."""

    def has(self, role: str) -> bool:
        """Return whether the example has that field."""

    def missing(self) -> Iterable[str]:
        """Return a message for each file that is not there."""

    def inspect(self) -> tuple[Example | None, list[str]]:
        """Return the example if nothing is wrong with it, and a message for each thing that is."""

    def read(self, role: str) -> Tensor | None:
        """Return one field of the example, or None if it has none."""

    def content_hash(self, role: str) -> str:
        """Return a hash of what is stored for one field, or "" if it has none."""


@dataclass(frozen=True)
class MapFile:
    """The file of an image, a mask or a depth map.

    Attributes:
        read: Decodes `path` to that field of an `Example`.
        remedy: What to tell the user if a file is missing.
        needs: Further files that `read` opens.
    """

    path: Path
    read: Callable[[Path], Tensor]
    remedy: str = "Restore the file."
    needs: tuple[Path, ...] = ()

    @property
    def missing(self) -> list[Path]:
        return [path for path in (self.path, *self.needs) if not path.exists()]


@dataclass(frozen=True)
class ExampleFiles:
    """An `ExampleSource` on disk.

    Attributes:
        name: Set where all frames share one file, in place of the image's file name.
    """

    id: str
    image: MapFile
    labels: MapFile | None = None
    depth: MapFile | None = None
    name: str = ""
    original: str = ""
    group: str = ""
    camera: CameraSource | None = None

    @property
    def image_name(self) -> str:
        return self.name or self.image.path.stem

    def has(self, role: str) -> bool:
        return role in self._files()

    def missing(self) -> Iterator[str]:
        for role, file in self._files().items():
            for path in file.missing:
                owner = f"frame {self.id}" if role == "image" else self.image.path
                yield f"{path} is missing, and is needed for the {role} of {owner}. {file.remedy}"

    def inspect(self) -> tuple[Example | None, list[str]]:
        problems, maps = list(self.missing()), {}
        for role, file in self._files().items():
            try:
                if not file.missing:
                    maps[role] = file.read(file.path)
            except SegdepthError as error:
                problems.append(str(error))
        problems.extend(self._size_mismatches(maps))
        if problems:
            return None, problems
        try:
            camera = self._camera_for(maps["image"].shape[0], maps["image"].shape[1])
        except SegdepthError as error:
            return None, [f"{self.image.path}: {error} {WITHOUT_CAMERA}"]
        return Example(self.id, maps["image"], maps.get("labels"), maps.get("depth"), camera=camera), []

    def read(self, role: str) -> Tensor | None:
        file = self._files().get(role)
        return None if file is None else file.read(file.path)

    def content_hash(self, role: str) -> str:
        file = self._files().get(role)
        if file is None:
            return ""
        if self.name:
            return tensors_digest({role: file.read(file.path)})
        return "".join(map(hash_file, (file.path, *file.needs)))

    def _camera_for(self, height: int, width: int) -> Camera | None:
        if self.camera is None:
            return exif_camera(self.image.path, height, width)
        return self.camera.for_image(height, width)

    def _files(self) -> dict[str, MapFile]:
        files = {"image": self.image, "labels": self.labels, "depth": self.depth}
        return {role: file for role, file in files.items() if file is not None}

    def _size_mismatches(self, maps: dict[str, Tensor]) -> Iterator[str]:
        if "image" not in maps:
            return
        height, width = maps["image"].shape[:2]
        for role, values in maps.items():
            if values.shape[:2] != (height, width):
                remedy = "Save both at one size."
                if values.shape == (width, height):
                    remedy = "An image is turned upright by its EXIF tag, so turn its truth upright too."
                yield (
                    f"{self._files()[role].path} has {values.shape[1]}×{values.shape[0]} pixels, "
                    f"but its image {self.image.path} has {width}×{height}. {remedy}"
                )


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a dataset's file, or raise an error that names it."""
    require_file(path)
    try:
        return file_digest(path)
    except OSError as error:
        raise SegdepthError(f"Cannot read {path}: {error.strerror}.") from error


Locate = Callable[[str], ExampleSource]
# The ids of a split, and a picklable function that finds the source of each.
Index = tuple[Iterable[str], Locate]


@dataclass(frozen=True, eq=False)
class Split(Sequence[Example]):
    """Examples that are read when they are asked for. It can be sent to a DataLoader's workers.

    Attributes:
        relabel: For each class as it is stored, its index in `domain`. Empty if they are the same.
        reading: The settings that decide how the files are read, as JSON, for fingerprints.
        in_memory: Whether the examples come from a user's sequence, and have no files.
    """

    name: str
    domain: Domain = field(repr=False)
    ids: tuple[str, ...] = field(repr=False)
    locate: Locate = field(repr=False)
    relabel: tuple[int, ...] = field(default=(), repr=False, kw_only=True)
    reading: Mapping[str, Any] = field(default_factory=dict, repr=False, kw_only=True)
    in_memory: bool = field(default=False, kw_only=True)

    @cached_property
    def image_names(self) -> tuple[str, ...]:
        """Return each image's file name without its extension."""
        return tuple(frame.image_name for frame in self.frames())

    @cached_property
    def groups(self) -> tuple[str, ...] | None:
        """Return the name of each frame's group, or None if all frames are independent.

        A group is one that the dataset names, or else the versions of one photograph.
        """
        names = tuple(frame.group or frame.original or frame.id for frame in self.frames())
        return names if len(set(names)) < len(names) else None

    def with_camera(self, choice: CameraChoice) -> "Split":
        """Return the split with that camera for every frame, or as it is if none was chosen."""
        return replace(self, locate=partial(_locate_with_camera, self.locate, choice)) if choice.given else self

    def camera_fingerprint(self) -> str:
        """Return a hash of the cameras that the dataset names, or "" if it names none.

        Cameras from EXIF tags are covered by `content_hashes`.
        """
        cameras = [frame.camera and frame.camera.to_json() for frame in self.frames()]
        return json_digest(cameras) if any(camera is not None for camera in cameras) else ""

    def frames(self) -> Iterator[ExampleSource]:
        """Return the source of each example, without reading any."""
        return map(self.locate, self.ids)

    def subset(self, indices: Iterable[int]) -> "Split":
        """Return the examples at `indices`, in that order."""
        return replace(self, ids=tuple(self.ids[index] for index in indices))

    def content_hashes(self) -> list[str]:
        """Return a hash of each image as it is stored: of its file's bytes, or else of its pixels."""
        return self._hash_each(lambda frame: frame.content_hash("image"), "Hashing the images")

    def truth_hashes(self) -> list[str]:
        """Return a hash of each example's labels and depth as they are stored, before any mapping or unit."""
        return self._hash_each(
            lambda frame: json_digest([frame.content_hash("labels"), frame.content_hash("depth")]), "Hashing the truth"
        )

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "Example | Split":
        if isinstance(index, slice):
            return replace(self, ids=self.ids[index])
        example = self._read(self.ids[index])
        if not self.relabel or example.labels is None:
            return example
        table = torch.tensor([*self.relabel, VOID], dtype=torch.int16)  # VOID indexes the last entry
        return replace(example, labels=table[example.labels.long()])

    def _read(self, id: str) -> Example:
        example, problems = self.locate(id).inspect()
        if example is None:
            raise SegdepthError("\n".join(problems))
        return example

    def _hash_each(self, hash_frame: Callable[[ExampleSource], str], description: str) -> list[str]:
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return list(track(pool.map(hash_frame, self.frames()), description, len(self)))


def _locate_with_camera(locate: Locate, camera: CameraSource, id: str) -> ExampleSource:
    return replace(locate(id), camera=camera)


def split_aliases(name: str) -> tuple[str, ...]:
    """Return the names of a split, its own first: val, valid and validation are one."""
    return (name, *_VALIDATION_NAMES) if name in _VALIDATION_NAMES else (name,)


def match_classes(split: Split, model_domain: Domain, model_name: str) -> Split:
    """Return the split with its labels in the model's order of classes, matched by name, or refuse it."""
    if not model_domain.classes or not split.domain.classes:
        return split
    order = class_order(model_domain, model_name, split.domain)
    if list(order) == sorted(order):
        return split
    by_model_index = sorted(zip(order, split.domain.classes, split.domain.colours, strict=True))
    _, classes, colours = zip(*by_model_index, strict=True)
    relabel = tuple(order[index] for index in split.relabel or range(len(order)))
    return replace(split, domain=replace(split.domain, classes=classes, colours=colours), relabel=relabel)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A domain and its splits.

    Attributes:
        root: Where it is, for messages.
        indexes: For each split's name, a function that lists it, or that returns it ready made.
        default_split: The split that is scored when none is named.
        unconfirmed: The checks of `data.check` that no key of its dataset.toml overrides: any of "void",
            "first_label", "depth_outside_range" and "shared_images".
        reading: Passed on to each `Split`.
        single: Whether it only wraps one split, which answers to any name.
    """

    root: Path
    domain: Domain = field(repr=False)
    indexes: Mapping[str, Callable[[], Index | Split]] = field(repr=False)
    default_split: str = "test"
    unconfirmed: frozenset[str] = frozenset()
    reading: Mapping[str, Any] = field(default_factory=dict, repr=False)
    single: bool = False

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.indexes)

    def split(self, name: str | None = None) -> Split:
        """Return one split, unchecked, with its frames in the natural order of their ids."""
        name = self.default_split if name is None else name
        name = next(filter(self.indexes.__contains__, split_aliases(name)), name)
        if name not in self.indexes and not self.single:
            close = difflib.get_close_matches(name, self.splits, n=1) or self.splits[-1:]
            raise SegdepthError(
                f"{self.root} has no split {name!r}. It has: {', '.join(self.splits)}. "
                f"Add the split, or name one of those, as in {argument('split', close[0])}."
            )
        index = self.indexes[self.default_split if self.single else name]()
        if isinstance(index, Split):
            return index
        ids, locate = index
        ordered = tuple(sorted(ids, key=natural_key))
        if not ordered:
            raise SegdepthError(f"The split {name!r} of {self.root} has no frames. Add some, or use another split.")
        return Split(name, self.domain, ordered, locate, reading=self.reading)


@dataclass(frozen=True)
class Layout(Generic[S]):
    """The arrangement of files in which a public dataset is distributed.

    Attributes:
        name: The value of `layout` in a dataset.toml. Forms of one dataset share it.
        recognises: Whether a path holds this layout, or some of it. It is quick and reads no file.
        options: The keys that may stand beside `layout`, all with defaults.
        open: Takes the recognised paths: one, or two where both a dataset.toml's `root` and its own folder are.
    """

    name: str
    recognises: Callable[[Path], bool]
    options: type[S]
    open: Callable[[Sequence[Path], S], Dataset]


class _ExampleCache(dict[str, Example]):
    """Examples by id. All caches of a process share one budget, and a pickled copy starts empty."""

    def __init__(self) -> None:
        self.pixels = 0
        _caches[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the cache as an empty one."""
        return _ExampleCache, ()


_caches: WeakValueDictionary[int, _ExampleCache] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class DownscaledSplit(Split):
    """A split in which no example is taller than `height`. Examples are cached while all caches fit `cached_pixels`."""

    height: int
    cached_pixels: int = _CACHED_PIXELS
    cache: _ExampleCache = field(default_factory=_ExampleCache, repr=False)

    @classmethod
    def of(cls, split: Split, height: int, cached_pixels: int = _CACHED_PIXELS) -> "DownscaledSplit":
        inherited = {each.name: getattr(split, each.name) for each in fields(Split)}
        return cls(**inherited, height=height, cached_pixels=cached_pixels)

    def with_camera(self, choice: CameraChoice) -> Split:
        return replace(self, locate=super().with_camera(choice).locate, cache=_ExampleCache()) if choice.given else self

    def _read(self, id: str) -> Example:
        if id in self.cache:
            return self.cache[id]
        example = _downscale(super()._read(id), self.height)
        if sum(cache.pixels for cache in _caches.values()) < self.cached_pixels:
            self.cache[id] = example
            self.cache.pixels += example.image.shape[0] * example.image.shape[1]
        return example


def _downscale(example: Example, height: int) -> Example:
    """Resize to `height`, keeping the aspect ratio. The image is averaged, and truth comes from the nearest pixel."""
    before = example.image.shape[:2]
    if before[0] <= height:
        return example
    after = height, max(1, round(before[1] * height / before[0]))
    return replace(Transform.resize((before[0], before[1]), after)(example), original=example.digest())
