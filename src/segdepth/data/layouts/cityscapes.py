"""Cityscapes as it is downloaded, with Foggy Cityscapes and RainCityscapes as further splits."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.config import Settings
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.data.dataset import Dataset, ExampleFiles, Index, Layout, MapFile
from segdepth.data.description import DepthRange
from segdepth.data.images import read_image
from segdepth.data.listing import require_file, subfolders, walk
from segdepth.data.truth import LabelCode, read_depth_values, to_metres
from segdepth.storage.files import read_json

log = logging.getLogger(__name__)

# By label id, in the order of the train ids.
_SCORED = {
    7: ("road", (128, 64, 128)),
    8: ("sidewalk", (244, 35, 232)),
    11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)),
    13: ("fence", (190, 153, 153)),
    17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)),
    20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)),
    22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)),
    24: ("person", (220, 20, 60)),
    25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)),
    27: ("truck", (0, 0, 70)),
    28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)),
    32: ("motorcycle", (0, 0, 230)),
    33: ("bicycle", (119, 11, 32)),
}
CLASSES = tuple(name for name, _ in _SCORED.values())
COLOURS = tuple(colour for _, colour in _SCORED.values())
LABEL_IDS = LabelCode(
    dict.fromkeys(range(-1, 34), VOID) | {label_id: index for index, label_id in enumerate(_SCORED)},
    remedy="Label ids are 0 to 33, so it may hold train ids. Restore it from gtFine_trainvaltest.zip.",
)


def read_disparity(path: Path, camera: Path) -> Tensor:
    """Read depth as float32 (H, W) in metres, with 0 for no match (stored 0) and for infinity (stored 1)."""
    stored = read_depth_values(path)
    if stored.dtype.kind == "f":
        raise SegdepthError(f"{path} holds floats, not 16-bit disparity. Restore it from disparity_trainvaltest.zip.")
    require_file(camera)
    content = read_json(camera)
    baseline = _number(content, "extrinsic", "baseline", camera)
    focal_length = _number(content, "intrinsic", "fx", camera)
    with np.errstate(divide="ignore"):
        return to_metres(256 / (stored - 1.0), baseline * focal_length)


def _number(content: dict[str, Any], group: str, key: str, camera: Path) -> float:
    """Return a positive number from a camera file, and refuse a missing or invalid one."""
    value = content[group].get(key) if isinstance(content.get(group), dict) else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e9:
        found = "missing" if value is None else f"{value!r:.40}"
        raise SegdepthError(
            f"{camera}: {group}.{key} is {found}, and must be a positive number. "
            "Restore the file from camera_trainvaltest.zip."
        )
    return value


@dataclass(frozen=True)
class _FrameCamera:
    """A frame's camera file, which does not say the size of its image."""

    path: Path

    def for_image(self, height: int, width: int) -> Camera | None:
        """Return the camera. A scaled copy of the dataset may have scaled camera files, or the original ones."""
        intrinsics = self.to_json()
        if intrinsics is None:
            return None
        for size in ((None, None), _FULL_SIZE):
            with suppress(SegdepthError):
                camera = Camera.from_intrinsics(*intrinsics, height=size[0], width=size[1], source="Cityscapes")
                return camera.for_image(height, width)
        return None

    def to_json(self) -> list[Any] | None:
        if not self.path.is_file():  # depth reports it, and labels alone need none
            return None
        content = read_json(self.path)
        return [_number(content, "intrinsic", "fx", self.path), *map(content["intrinsic"].get, ("fy", "u0", "v0"))]


_FULL_SIZE = (1024, 2048)
_CLEAR, _FOG, _RAIN = "leftImg8bit", "leftImg8bit_foggy", "leftImg8bit_rain"
_ZIPS = {
    _CLEAR: "leftImg8bit_trainvaltest.zip",
    _FOG: "leftImg8bit_trainvaltest_foggy.zip",
    _RAIN: "leftImg8bit_trainval_rain.zip",
    "gtFine": "gtFine_trainvaltest.zip",
    "disparity": "disparity_trainvaltest.zip",
    "camera": "camera_trainvaltest.zip",
}
_SPLITS = ("train", "val", "test")
_RAIN_LEVELS = {
    "alpha_0.01_beta_0.005_dropsize_0.01": 1,
    "alpha_0.02_beta_0.01_dropsize_0.005": 2,
    "alpha_0.03_beta_0.015_dropsize_0.002": 3,
}
_IMAGE = re.compile(
    rf"(?P<split>{'|'.join(_SPLITS)})/[^/]+/(?P<frame>[^/]+_\d+_\d+)(?:_leftImg8bit)?"
    rf"(?P<weather>|_foggy_beta_(?P<beta>[\d.]+)|_rain_(?P<rain>{'|'.join(_RAIN_LEVELS)})_pattern_\d+)\.png"
)


class Options(Settings):
    depth_range: DepthRange = (0.001, 100.0)


def _recognises(folder: Path) -> bool:
    return bool(_find_packages([folder])) or any((folder / name).exists() for name in _ZIPS.values())


def _open(folders: Sequence[Path], options: Options) -> Dataset:
    packages = _find_packages(folders)
    _require_packages(packages, folders[0])
    splits = _list_images(packages)
    if not splits:
        raise SegdepthError(f"{folders[0]} has no image named as in Cityscapes. Unzip {_ZIPS[_CLEAR]} there.")
    domain = Domain("Cityscapes", CLASSES, COLOURS, options.depth_range if "disparity" in packages else None)
    indexes = {name: _Images(packages, *split).index for name, split in splits.items()}
    # The labels of test are withheld, so val is what every paper reports.
    return Dataset(folders[0], domain, indexes, default_split="val")


def _find_packages(folders: Sequence[Path]) -> dict[str, Path]:
    """Return each package's folder. Archive managers unzip in place, or into a folder named after the zip."""
    packages = {}
    for name, archive in _ZIPS.items():
        places = [place / name for folder in folders for place in (folder, folder / archive.removesuffix(".zip"))]
        if found := next((place for place in places if place.is_dir() and _holds_cities(place)), None):
            packages[name] = found
    return packages


def _holds_cities(package: Path) -> bool:
    # Other datasets have folders called camera or disparity too.
    return package.name not in ("camera", "disparity") or any(subfolders(package / split) for split in _SPLITS)


def _require_packages(packages: Mapping[str, Path], root: Path) -> None:
    needed = ["gtFine"]
    if "disparity" in packages:
        needed.append("camera")
    if _FOG not in packages and _RAIN not in packages:
        needed.append(_CLEAR)
    if missing := [name for name in needed if name not in packages]:
        only_weather = _CLEAR not in packages and _CLEAR not in missing
        apart = ", or name the folder that has it as root in a dataset.toml" if only_weather else ""
        raise SegdepthError(
            f"{root} lacks the Cityscapes folder {' and '.join(missing)}. Get "
            f"{' and '.join(_ZIPS[name] for name in missing)} from cityscapes-dataset.com and unzip it there{apart}."
        )
    if "disparity" not in packages:
        archives = " and ".join(_ZIPS[name] for name in ("disparity", "camera") if name not in packages)
        log.warning(f"{root} has labels but no depth. For depth, unzip {archives} there.")


def _list_images(packages: Mapping[str, Path]) -> dict[str, tuple[str, str, dict[str, str]]]:
    """Return for each split the package of its images, the official split of its truth, and its files by id."""
    files: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for package in filter(packages.__contains__, (_CLEAR, _FOG, _RAIN)):
        for found in _matches(packages[package]):
            # RainCityscapes has no test frames, but its authors call val "test".
            split = "val" if found["rain"] and found["split"] == "test" else found["split"]
            files[split + _variant(found), package, split][found["frame"] + found["weather"]] = found[0]
            if found["rain"] and _CLEAR in packages:
                clear = _file_name(split, found["frame"], "leftImg8bit.png")
                files[f"{split}-rain-clear", _CLEAR, split][found["frame"]] = clear
    order = sorted(files, key=lambda key: ("-" in key[0], _SPLITS.index(key[2]), key[0]))
    return {name: (package, split, files[name, package, split]) for name, package, split in order}


def _matches(package: Path) -> Iterator[re.Match[str]]:
    """Yield the match of each Cityscapes image name in a package, and warn of other files."""
    misnamed = []
    for name in (f"{split}/{name}" for split in _SPLITS for name in walk(package / split)):
        if found := _IMAGE.fullmatch(name):
            yield found
        else:
            misnamed.append(name)
    if misnamed:
        log.warning(
            f"{len(misnamed)} file(s) have no Cityscapes name and are left out, such as {package / misnamed[0]}."
        )


def _variant(image: re.Match[str]) -> str:
    """Return the suffix that an image's weather adds to its split's name, such as "-fog-0.01"."""
    if image["rain"]:
        return f"-rain-{_RAIN_LEVELS[image['rain']]}"
    return f"-fog-{image['beta']}" if image["beta"] else ""


def _file_name(split: str, frame: str, ending: str) -> str:
    return f"{split}/{frame.rsplit('_', 2)[0]}/{frame}_{ending}"


@dataclass(frozen=True)
class _Images:
    """The images of one split. In fog and rain, the truth is that of the clear frame."""

    packages: Mapping[str, Path]
    package: str
    split: str
    files: Mapping[str, str]

    def index(self) -> Index:
        return self.files, self.locate

    def locate(self, id: str) -> ExampleFiles:
        frame = re.split("_foggy_beta_|_rain_alpha_", id)[0]
        image = MapFile(self.packages[self.package] / self.files[id], read_image, _unzip_remedy(self.package))
        labels = depth = None
        if self.split != "test":
            labels = MapFile(
                self._path("gtFine", frame, "gtFine_labelIds.png"), LABEL_IDS.read, _unzip_remedy("gtFine")
            )
        if "disparity" in self.packages:
            disparity = self._path("disparity", frame, "disparity.png")
            camera = self._path("camera", frame, "camera.json")
            depth = MapFile(
                disparity, partial(read_disparity, camera=camera), _unzip_remedy("disparity", "camera"), (camera,)
            )
        own = _FrameCamera(self._path("camera", frame, "camera.json")) if "camera" in self.packages else None
        return ExampleFiles(id, image, labels, depth, original=frame, camera=own)

    def _path(self, package: str, frame: str, ending: str) -> Path:
        return self.packages[package] / _file_name(self.split, frame, ending)


def _unzip_remedy(*packages: str) -> str:
    return f"Unzip {' and '.join(_ZIPS[package] for package in packages)} again."


LAYOUT = Layout("cityscapes", _recognises, Options, _open)
