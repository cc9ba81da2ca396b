"""NYUv2 from the official nyu_depth_v2_labeled.mat."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.core.limits import check_pixels
from segdepth.data.dataset import Dataset, ExampleFiles, Index, Layout, MapFile
from segdepth.data.fetch import NYUV2
from segdepth.data.images import read_image
from segdepth.data.layouts import nyuv2
from segdepth.data.listing import require_file
from segdepth.data.truth import LabelCode, to_metres

log = logging.getLogger(__name__)
_REMEDY = "Get the official file with `segdepth data fetch nyuv2 --out DIR`."


def _recognises(place: Path) -> bool:
    return _file(place).exists() or (place / NYUV2.partial_name).exists()


def _file(place: Path) -> Path:
    return place if place.suffix.lower() == ".mat" and place.is_file() else place / NYUV2.name


def _open(places: Sequence[Path], options: nyuv2.Options) -> Dataset:
    path, classes = _file(places[0]), options.classes or 40
    if not path.exists():
        raise SegdepthError(f"{path} is not complete. Resume with `segdepth data fetch nyuv2 --out {places[0]}`.")
    code = LabelCode({0: VOID} | nyuv2.from_raw(classes), _REMEDY)
    frames = _Frames(path, code, "rawDepths" if options.depth == "raw" else "depths")
    count = frames.count()
    if count != nyuv2.FRAMES:
        log.warning(f"{path} has {count} frames, not {nyuv2.FRAMES}. They are split as the official file's first.")
    splits = nyuv2.official_splits()[:count]
    indexes = {name: partial(frames.index, name, splits) for name in sorted(set(splits), reverse=True)}
    return Dataset(places[0], nyuv2.domain(classes, options), indexes)


@dataclass(frozen=True)
class _Frames:
    """The frames of the file. It is opened for each read, since an open HDF5 file cannot be pickled or forked."""

    path: Path
    code: LabelCode
    depth_key: str

    def count(self) -> int:
        with _opened(self.path) as file:
            keys = ("images", "labels", self.depth_key)
            shapes: dict[str, tuple[int, ...]] = {key: getattr(file.get(key), "shape", None) or () for key in keys}
        images, labels, depth = shapes.values()
        if len(labels) != 3 or 0 in labels or depth != labels or images != (labels[0], 3, *labels[1:]):
            raise SegdepthError(f"{self.path} does not hold the labelled frames: its shapes are {shapes}. {_REMEDY}")
        check_pixels(labels[2], labels[1], self.path)
        return labels[0]

    def index(self, name: str, splits: Sequence[str]) -> Index:
        return [f"{number:05d}" for number, split in enumerate(splits, 1) if split == name], self.locate

    def locate(self, id: str) -> ExampleFiles:
        """Return the readers of one frame's image, labels and depth, without reading them."""
        readers = (self._image, self._labels, self._depth)
        image, labels, depth = (MapFile(self.path, partial(read, number=int(id)), _REMEDY) for read in readers)
        return ExampleFiles(id, image, labels, depth, name=id, camera=nyuv2.CAMERA)

    def _image(self, path: Path, number: int) -> Tensor:
        return read_image(_read(path, "images", number))

    def _labels(self, path: Path, number: int) -> Tensor:
        return self.code.decode(_read(path, "labels", number), f"Frame {number} of {path}")

    def _depth(self, path: Path, number: int) -> Tensor:
        return to_metres(_read(path, self.depth_key, number))


def _read(path: Path, key: str, number: int) -> np.ndarray:
    with _opened(path) as file:
        # MATLAB stores columns first, so HDF5 shows every axis in reverse.
        return file[key][number - 1].T


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open the MATLAB file with h5py, and turn any failure into a `SegdepthError`."""
    try:
        import h5py
    except ImportError:
        raise SegdepthError(f"Reading {path} needs h5py. Install it with: pip install h5py") from None
    require_file(path)
    try:
        # Cluster file systems often refuse HDF5's lock, and a reader needs none.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SegdepthError(f"{path} is damaged, cut short or not a MATLAB 7.3 file ({error}). {_REMEDY}") from error


LAYOUT = Layout("nyuv2", _recognises, nyuv2.Options, _open)
