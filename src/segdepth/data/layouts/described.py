"""A dataset whose files a `Description` names."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import Dataset, ExampleFiles, Index, MapFile
from segdepth.data.decoding import IMAGE_ENDINGS, UNREADABLE
from segdepth.data.description import Description
from segdepth.data.images import MEDIA_ENDINGS, UnknownBitsError, read_image
from segdepth.data.layouts.joined import DatasetCameras, divide_frames
from segdepth.data.listing import Matches, Pattern, find_files, natural_key, walk
from segdepth.data.splits import name_groups, read_list
from segdepth.data.truth import MAP_ENDINGS

log = logging.getLogger(__name__)
_Readers = Mapping[str, Callable[[Path], Tensor]]  # by role: images, labels or depth
_UNUSABLE_MAP_ENDINGS = (".exr", ".jpg", ".jpeg")


def open_described(
    root: Path,
    description: Description,
    readers: _Readers | None = None,
    remedy: str = "",
    cameras: DatasetCameras | None = None,
) -> Dataset:
    """Open the dataset. A known layout passes its own `readers`, `cameras`, and `remedy` for a missing file."""
    patterns = {
        role: Pattern(root, text, IMAGE_ENDINGS if role == "images" else MAP_ENDINGS)
        for role in ("images", "labels", "depth")
        if (text := getattr(description, role))
    }
    found = find_files(patterns)
    if not found["images"]:
        raise _no_images_error(patterns["images"])
    usual: _Readers = {
        "images": partial(_read_image, bits=description.bits),
        "labels": description.label_code().read,
        "depth": description.read_depth,
    }
    cameras = cameras or DatasetCameras.open(description.camera, root)
    groups = {split: name_groups(dict.fromkeys(ids, ""), description.groups) for split, ids in found["images"].items()}
    files = _Files(patterns, found, {**usual, **(readers or {})}, description.optional, remedy, cameras, groups)
    dataset = Dataset(root, description.domain(root.resolve().name), _indexes(root, description, files))
    if readers:  # the layout's conventions are known, so there is nothing to confirm
        return dataset
    return replace(dataset, unconfirmed=description.unconfirmed(), reading=description.reading())


def _read_image(path: Path, bits: int | None) -> Tensor:
    try:
        return read_image(path, bits)
    except UnknownBitsError as error:
        raise SegdepthError(
            f"{error.cause} Give the camera's bits in dataset.toml, as in bits = 12, or 16 if it is really that dark."
        ) from error


@dataclass(frozen=True)
class _Files:
    """The files that were found. Mappings are by role (images, labels or depth), but `groups` by split and id."""

    patterns: Mapping[str, Pattern]
    found: Mapping[str, Matches]
    readers: _Readers
    optional: Collection[str]
    remedy: str
    cameras: DatasetCameras
    groups: Mapping[str, Mapping[str, str]]

    def folder_index(self, split: str) -> Index:
        self.warn_of_unpaired_truth(split)
        return self.found["images"][split], partial(self.locate, split)

    def list_index(self, path: Path) -> Index:
        return self.index(read_list(path, self.patterns["images"], self.found["images"][""]))

    def index(self, ids: Collection[str]) -> Index:
        return ids, partial(self.locate, "")

    def locate(self, split: str, id: str) -> ExampleFiles:
        truths = [role for role in self.patterns if role != "images"]
        present = [role for role in truths if id in self._names(role, split)]
        # A frame with no truth at all is a mistake, even where each truth is optional.
        wanted = [role for role in truths if role in present or role not in self.optional or not present]
        parts = {role: self._map_file(role, split, id) for role in ("images", *wanted)}
        return ExampleFiles(
            id,
            parts["images"],
            parts.get("labels"),
            parts.get("depth"),
            group=self.groups[split].get(id, ""),
            camera=self.cameras.of(split, [id]),
        )

    def warn_of_unpaired_truth(self, split: str) -> None:
        images = self.patterns["images"]
        for role, matches in self.found.items():
            unpaired = [name for id, name in matches.get(split, {}).items() if id not in self.found["images"][split]]
            if unpaired:
                log.warning(
                    f"{len(unpaired)} file(s) of {role} have no image that matches {images.text!r} and are left out, "
                    f"such as {self.patterns[role].folder / unpaired[0]}."
                )

    def check_skipped_images(self) -> None:
        """Warn of images and videos that the pattern skips only for their extension. Refuse any with ground truth."""
        images = self.patterns["images"]
        any_ending = Pattern(images.root, re.sub(r"\.\w+$", ".*", images.text), MEDIA_ENDINGS)
        skipped = []
        for name in walk(images.folder):
            key = any_ending.match(name)
            if key is None or key[1] in self._names("images", key[0]):
                continue
            path = images.folder / name
            if any(pattern.match_path(path) for pattern in self.patterns.values()):
                continue
            if any(key[1] in self._names(role, key[0]) for role in self.patterns):
                what = UNREADABLE.get(path.suffix.lower())
                remedy = f"It is {what}" if what else "End that pattern with .* to read every kind of image"
                raise SegdepthError(
                    f"{path} has ground truth, but does not match images = {images.text!r}. {remedy}. "
                    'To leave such files out, add accept = ["skipped_images"] to dataset.toml.'
                )
            skipped.append(path)
        if skipped:
            log.warning(f"{len(skipped)} file(s) do not match {images.text!r} and are left out, such as {skipped[0]}.")

    def _names(self, role: str, split: str) -> Mapping[str, str]:
        return self.found[role].get(split) or self.found[role].get("", {})

    def _map_file(self, role: str, split: str, id: str) -> MapFile:
        pattern, name = self.patterns[role], self._names(role, split).get(id)
        if name is not None:
            return MapFile(pattern.folder / name, self.readers[role])
        expected = pattern.expected(split, id)
        if pattern.text.endswith(".*"):
            for path in map(expected.with_suffix, _UNUSABLE_MAP_ENDINGS):
                if os.path.exists(path) and not self.patterns["images"].match_path(path):  # noqa: PTH110 (any length)
                    return MapFile(path, self.readers[role])  # whose error names the format
        remedy = "Add it, or remove the image."
        if len(self.patterns) == 3 and role not in self.optional:
            remedy += f' If some frames have no {role}, set optional = ["{role}"] in dataset.toml.'
        return MapFile(expected, self.readers[role], self.remedy or remedy)


def _indexes(root: Path, description: Description, files: _Files) -> dict[str, Callable[[], Index]]:
    """Return, for each split, a function that lists its frames: by list file, by folder or by share."""
    images = files.found["images"]
    if lists := {name: root / path for name, path in description.splits.items() if isinstance(path, str)}:
        return {name: partial(files.list_index, path) for name, path in lists.items()}
    if "skipped_images" not in description.accept:
        files.check_skipped_images()
    if "" not in images:
        return {split: partial(files.folder_index, split) for split in sorted(images, key=_split_order)}

    files.warn_of_unpaired_truth("")
    parts = divide_frames(root, [files.locate("", id) for id in images[""]], description)
    return {name: partial(files.index, ids) for name, ids in parts.items()}


def _split_order(name: str) -> tuple[bool, object]:
    return name != "train", natural_key(name)


def _no_images_error(pattern: Pattern) -> SegdepthError:
    others = ", ".join(islice(walk(pattern.folder), 3))
    there = f"holds files such as {others}" if others else "is empty or missing"
    return SegdepthError(
        f"No file matches images = {pattern.text!r}: {pattern.folder} {there}. Correct images in dataset.toml."
    )
