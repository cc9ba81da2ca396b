"""A recording in the format of the TUM RGB-D benchmark: colour and depth files, listed with their timestamps."""

import logging
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from segdepth.core.camera import Camera
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.data.cameras import PublishedCamera
from segdepth.data.dataset import Dataset, ExampleFiles, Layout, MapFile
from segdepth.data.description import JoinKeys
from segdepth.data.images import read_image
from segdepth.data.layouts.joined import open_frames
from segdepth.storage.files import read_text

log = logging.getLogger(__name__)

# fx, fy, cx and cy of the benchmark's three colour cameras.
_FREIBURG = {
    "1": (517.3, 516.5, 318.6, 255.3),
    "2": (520.9, 521.0, 325.1, 249.7),
    "3": (535.4, 539.2, 320.1, 247.6),
}
_Entry = tuple[float, Path]  # seconds, and the file


class Options(JoinKeys):
    depth_unit: float | None = Field(1 / 5000, gt=0, strict=True)
    max_time_difference: float = Field(0.02, ge=0, strict=True)


def _recognises(folder: Path) -> bool:
    return (folder / "rgb.txt").is_file() and (folder / "depth.txt").is_file()


def _open(folders: Sequence[Path], options: Options) -> Dataset:
    root = folders[0]
    images, depths = _read_list(root / "rgb.txt"), _read_list(root / "depth.txt")
    pairs = _pair(images, depths, options.max_time_difference)
    within = f"within max_time_difference = {options.max_time_difference:g} s"
    if not pairs:
        raise SegdepthError(
            f"No image in {root / 'rgb.txt'} has a depth map {within}. Give both lists in seconds on one clock, "
            'or raise that key in a dataset.toml with layout = "tum".'
        )
    if len(pairs) < len(images):
        log.warning(f"{len(images) - len(pairs)} image(s) of {root} have no depth map {within}, and are left out.")
    camera, remedy = _camera(root), "Restore it, or remove its line from the list."
    frames = [
        ExampleFiles(
            image.stem,
            MapFile(image, read_image, remedy),
            depth=MapFile(depth, options.read_depth, remedy),
            camera=camera,
        )
        for image, depth in pairs.items()
    ]
    domain = Domain(root.resolve().name, (), (), options.depth_range)
    return open_frames(root, domain, {"": frames}, options, folders[-1])


def _read_list(path: Path) -> list[_Entry]:
    """Read lines of a timestamp and a file, and return them in the order of time."""
    entries: dict[str, _Entry] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        found = re.fullmatch(r"([0-9]+\.?[0-9]*(?:[eE]\+?[0-9]+)?)[\s,]+([^\s,].*\.[A-Za-z]+)", line.strip())
        if found is None or math.isinf(float(found[1])):
            raise SegdepthError(
                f"Line {number} of {path} is {line[:80]!r}. Give the time in seconds and the file's path, "
                "as in `1305031102.175304 rgb/1305031102.175304.png`, or start the line with #."
            )
        file = path.parent / found[2].replace("\\", "/")
        if entries.setdefault(file.stem, (float(found[1]), file))[1] != file:
            raise SegdepthError(f"{path} lists two files that are named {file.stem}. Rename one.")
    return sorted(entries.values())


def _pair(images: Sequence[_Entry], depths: Sequence[_Entry], limit: float) -> dict[Path, Path]:
    """Return each image's depth map. The closest in time are paired first, and no file is used twice."""
    times = [time for time, _ in depths]
    candidates = sorted(
        (abs(depth_time - time), image, depth)
        for time, image in images
        for depth_time, depth in depths[bisect_left(times, time - limit) : bisect_right(times, time + limit)]
    )
    pairs: dict[Path, Path] = {}
    used = set()
    for _, image, depth in candidates:
        if image not in pairs and depth not in used:
            pairs[image] = depth
            used.add(depth)
    return pairs


def _camera(root: Path) -> PublishedCamera | None:
    """Return the benchmark's camera, if the list's header or the folder's name says which it was."""
    found = re.search("freiburg([123])", read_text(root / "rgb.txt")[:500] + root.resolve().name)
    return found and PublishedCamera(Camera(*_FREIBURG[found[1]], width=640, height=480, source=f"TUM {found[0]}"))


LAYOUT = Layout("tum", _recognises, Options, _open)
