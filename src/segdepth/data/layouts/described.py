"""Any files that a `Description` can name."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import Dataset, ExampleFiles, Index, MapFile
from segdepth.data.description import Description
from segdepth.data.images import IMAGE_ENDINGS, read_image
from segdepth.data.listing import Matches, Pattern, find_files, natural_key, walk
from segdepth.data.splits import divide, read_list
from segdepth.data.truth import MAP_ENDINGS, read_depth

log = logging.getLogger(__name__)
_Readers = Mapping[str, Callable[[Path], Tensor]]  # by role: images, labels or depth
_DEFAULT_SHARES = {"train": 0.8, "test": 0.2}


def open_described(root: Path, description: Description, readers: _Readers | None = None, remedy: str = "") -> Dataset:
    """A layout built on this may bring its own `readers`, and its own `remedy` for a missing file."""
    patterns = {
        role: Pattern(root, text, IMAGE_ENDINGS if role == "images" else MAP_ENDINGS)
        for role in ("images", "labels", "depth")
        if (text := getattr(description, role))
    }
    found = find_files(patterns)
    if not found["images"]:
        raise _no_images(patterns["images"])
    usual: _Readers = {
        "images": read_image,
        "labels": description.label_code().read,
        "depth": partial(read_depth, unit=description.depth_unit),
    }
    files = _Files(patterns, found, {**usual, **(readers or {})}, description.optional, remedy)
    reading = {} if readers else description.reading()
    return Dataset(root, description.domain(root.resolve().name), _indexes(root, description, files), reading=reading)


@dataclass(frozen=True)
class _Files:
    """Every mapping is by role: images, labels or depth."""

    patterns: Mapping[str, Pattern]
    found: Mapping[str, Matches]
    readers: _Readers
    optional: Collection[str]
    remedy: str

    def folder_index(self, split: str) -> Index:
        self.warn_of_strays(split)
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
        parts = {role: self._part(role, split, id) for role in ("images", *wanted)}
        return ExampleFiles(id, parts["images"], parts.get("labels"), parts.get("depth"))

    def warn_of_strays(self, split: str) -> None:
        images = self.patterns["images"]
        for role, matches in self.found.items():
            strays = [name for id, name in matches.get(split, {}).items() if id not in self.found["images"][split]]
            if strays:
                log.warning(
                    f"{len(strays)} file(s) of {role} have no image that matches {images.text!r} and are left out, "
                    f"such as {self.patterns[role].folder / strays[0]}."
                )

    def _names(self, role: str, split: str) -> Mapping[str, str]:
        return self.found[role].get(split) or self.found[role].get("", {})

    def _part(self, role: str, split: str, id: str) -> MapFile:
        pattern, name = self.patterns[role], self._names(role, split).get(id)
        if name is not None:
            return MapFile(pattern.folder / name, self.readers[role])
        remedy = "Add it, or remove the image."
        if len(self.patterns) == 3 and role not in self.optional:
            remedy += f' If some frames have no {role}, set optional = ["{role}"] in dataset.toml.'
        return MapFile(pattern.expected(split, id), self.readers[role], self.remedy or remedy)


def _indexes(root: Path, description: Description, files: _Files) -> dict[str, Callable[[], Index]]:
    images = files.found["images"]
    if "" not in images:
        return {split: partial(files.folder_index, split) for split in sorted(images, key=_split_order)}
    if lists := {name: root / path for name, path in description.splits.items() if isinstance(path, str)}:
        return {name: partial(files.list_index, path) for name, path in lists.items()}

    files.warn_of_strays("")
    parts = divide(images[""], {name: float(share) for name, share in description.splits.items()} or _DEFAULT_SHARES)
    if not description.splits:
        log.info(
            f"{root} names no splits, so {len(parts['train'])} frames are train and {len(parts['test'])} are test. "
            "Set splits in its dataset.toml to choose: { train = 0.8, test = 0.2 } is this; { test = 1 } scores all."
        )
    return {name: partial(files.index, ids) for name, ids in parts.items() if ids}


def _split_order(name: str) -> tuple[bool, object]:
    return name != "train", natural_key(name)


def _no_images(pattern: Pattern) -> SegdepthError:
    others = ", ".join(islice(walk(pattern.folder), 3))
    there = f"holds files such as {others}" if others else "is empty or missing"
    return SegdepthError(
        f"No file matches images = {pattern.text!r}: {pattern.folder} {there}. Correct images in dataset.toml."
    )
