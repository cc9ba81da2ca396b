"""What a dataset.toml adds to the frames of any layout: depth maps, a camera, groups, and splits by share."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segdepth.core.camera import Camera
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.data.cameras import CameraChoice, CameraSource, FrameCameraFile
from segdepth.data.dataset import WITHOUT_CAMERA, Dataset, ExampleFiles, Index, MapFile, split_aliases
from segdepth.data.description import CameraNumbers, JoinKeys
from segdepth.data.listing import Matches, Pattern, find_files
from segdepth.data.splits import divide, divide_groups, find_copies, name_groups
from segdepth.data.truth import MAP_ENDINGS

log = logging.getLogger(__name__)
_DEFAULT_SHARES = {"train": 0.8, "test": 0.2}
_CAMERA_FILE = "camera.yaml"
_CAMERA_ENDINGS = (".yaml", ".yml", ".json", ".xml", ".txt", ".npy")


def open_frames(
    root: Path, domain: Domain, frames: Mapping[str, Sequence[ExampleFiles]], keys: JoinKeys, base: Path | None = None
) -> Dataset:
    """Return the dataset of a layout's frames, joined with what `keys` add.

    Args:
        frames: By split. Those under "" alone are divided by shares.
        base: The folder that the paths in `keys` are relative to. Default: `root`.
    """
    base = base or root
    if keys.splits and ("" not in frames or any(isinstance(share, str) for share in keys.splits.values())):
        raise SegdepthError(f"{root}: splits can only give shares, to frames that have no splits yet. Remove the key.")
    cameras = DatasetCameras.open(keys.camera, base, root)
    depth = _FrameFiles.find(Pattern(base, keys.depth, MAP_ENDINGS), "depth") if keys.depth else None
    joined: dict[str, dict[str, ExampleFiles]] = {}
    everywhere = Counter(name for listed in frames.values() for frame in listed for name in _names(frame))
    by_split = all("{split}" in key for key in (keys.depth, keys.camera) if isinstance(key, str) and "{id}" in key)
    for split, listed in frames.items():
        uses = Counter(name for frame in listed for name in _names(frame)) if by_split else everywhere
        groups = name_groups({frame.id: frame.original for frame in listed}, keys.groups)
        joined[split] = {}
        for frame in listed:
            # Of several versions of a photograph, one may be flipped or cropped, so they cannot share a file.
            names = [name for name in _names(frame) if uses[name] == 1]
            if not names and (depth or cameras.files):
                raise SegdepthError(f"Several frames of {root} are named {frame.id!r}. Put {{split}} in the patterns.")
            joined[split][frame.id] = replace(
                frame,
                depth=_depth_file(depth, split, names, keys) if depth else frame.depth,
                camera=cameras.of(split, names) or frame.camera,
                group=groups.get(frame.id, frame.group),
            )
    indexes: dict[str, Callable[[], Index]]
    if "" in joined:
        parts = divide_frames(root, joined[""].values(), keys)
        indexes = {name: partial(_index, ids, joined[""]) for name, ids in parts.items()}
    else:
        indexes = {name: partial(_index, by_id, by_id) for name, by_id in joined.items()}
    depth_range = keys.depth_range if depth else domain.depth_range
    return Dataset(
        root,
        replace(domain, name=keys.name or domain.name, depth_range=depth_range),
        indexes,
        unconfirmed=keys.unconfirmed(),
        reading=keys.reading(),
    )


def divide_frames(root: Path, frames: Collection[ExampleFiles], keys: JoinKeys) -> dict[str, list[str]]:
    """Return the ids of each split by its share. Groups, versions of one photograph and copies stay together."""
    shares = {name: float(share) for name, share in keys.splits.items()} or _DEFAULT_SHARES
    copies = []
    if len(shares) > 1 and "shared_images" not in keys.accept:
        copies = find_copies({frame.id: frame.image.path for frame in frames})
    if copies:
        log.info(f"{len(copies)} image(s) of {root} have copies, such as {copies[0][0]}. Copies stay in one split.")
    if any(frame.group or frame.original for frame in frames):
        parts = divide_groups({frame.id: (frame.group, frame.original) for frame in frames}, shares, copies)
    else:
        parts = divide([frame.id for frame in frames], shares, copies)
    if keys.groups and (empty := [name for name, ids in parts.items() if not ids]):
        raise SegdepthError(
            f"groups = {keys.groups!r} leaves {root} too few groups to fill the split {empty[0]}. "
            "Name smaller groups in dataset.toml, or fewer splits, as in splits = { test = 1 }."
        )
    if not keys.splits:
        log.info(
            f"{root} names no splits, so {len(parts['train'])} frames are train and {len(parts['test'])} are test. "
            "Set splits in its dataset.toml to choose: { train = 0.8, test = 0.2 } is this; { test = 1 } scores all."
        )
    return {name: ids for name, ids in parts.items() if ids}


def _names(frame: ExampleFiles) -> list[str]:
    """Return the names that a frame's further files may have, the most exact first."""
    return list(filter(None, dict.fromkeys((frame.id, frame.image_name, frame.original))))


def _index(ids: Collection[str], frames: Mapping[str, ExampleFiles]) -> Index:
    return ids, frames.__getitem__


def _depth_file(files: "_FrameFiles", split: str, names: Sequence[str], keys: JoinKeys) -> MapFile | None:
    path = files.path(split, names)
    if path is None and "depth" in keys.optional:
        return None
    remedy = 'Add it. If some frames have no depth, set optional = ["depth"] in dataset.toml.'
    return MapFile(path or files.pattern.expected(split, names[0]), keys.read_depth, remedy)


@dataclass(frozen=True)
class _FrameFiles:
    """The files that a pattern matches, one for each frame."""

    pattern: Pattern
    matches: Matches

    @classmethod
    def find(cls, pattern: Pattern, key: str) -> "_FrameFiles":
        matches = find_files({key: pattern})[key]
        if not matches:
            raise SegdepthError(f"No file in {pattern.folder} matches {key} = {pattern.text!r}. Correct dataset.toml.")
        return cls(pattern, matches)

    def path(self, split: str, names: Sequence[str]) -> Path | None:
        """Return the file of the frame that has one of those names."""
        for folder in (*split_aliases(split), ""):
            for name in names:
                if name in self.matches.get(folder, ()):
                    return self.pattern.folder / self.matches[folder][name]
        return None


@dataclass(frozen=True)
class DatasetCameras:
    """The cameras that a dataset.toml names: one for all frames, one file for each, or none."""

    shared: CameraSource | None = None
    files: _FrameFiles | None = None

    @classmethod
    def open(cls, key: CameraNumbers | str | bool | None, base: Path, *others: Path) -> "DatasetCameras":
        """Open the key `camera`. Without it, look for a camera.yaml in `base` and then in the `others`."""
        if isinstance(key, CameraNumbers):
            return cls(key.choice())
        if isinstance(key, bool):
            return cls(CameraChoice())
        if key and "{id}" in key:
            return cls(files=_FrameFiles.find(Pattern(base, key, _CAMERA_ENDINGS), "camera"))
        if key:
            path = base / os.path.expanduser(key)  # noqa: PTH111 (Path.expanduser raises on ~unknown)
        elif beside := [folder for folder in (base, *others) if os.path.lexists(folder / _CAMERA_FILE)]:
            path = beside[0] / _CAMERA_FILE
        else:
            return cls()
        try:
            return cls(CameraChoice(Camera.read(path)))
        except SegdepthError as error:
            raise SegdepthError(f"{error} {WITHOUT_CAMERA}") from error

    def of(self, split: str, names: Sequence[str]) -> CameraSource | None:
        """Return the camera of the frame that has one of those names, or None if the dataset names no camera."""
        if self.files is None:
            return self.shared
        return FrameCameraFile(self.files.path(split, names) or self.files.pattern.expected(split, names[0]))
