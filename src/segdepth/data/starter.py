"""A first dataset.toml for a folder: patterns guessed from the names in it, and tried on its files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np

from segdepth.core.errors import SegdepthError
from segdepth.data.decoding import IMAGE_ENDINGS
from segdepth.data.listing import Pattern, check_pattern, find_files, normalise_name, walk
from segdepth.data.truth import MAP_ENDINGS, looks_like_sunrgbd, read_depth_values, read_map

T = TypeVar("T")

# In this order, so that "depth_images" and "label_images" are not taken for the images.
_FOLDER_WORDS = {
    "depth": "depth",
    "labels": "label|mask|seg|annot|^gt|^ann",
    "images": "image|img|rgb|jpeg|photo|colou?r",
}
_FILE_WORDS = {"depth": "depth", "labels": "label|mask|(?<![a-z])(seg|segmentation|semantic|gt)(?![a-z])"}
_ENDINGS = {"images": IMAGE_ENDINGS, "labels": MAP_ENDINGS, "depth": MAP_ENDINGS}
_SPLIT = re.compile(r"(?<![^/])(train|training|val|valid|validation|test|testing)(?![^/])", re.IGNORECASE)
# Fixed parts of a name meet the id with a word, so that two timestamps are never paired by their first digits.
_SUFFIX_START = re.compile(r"(?=[-_. ][A-Za-z])|(?<=[0-9])(?=[A-Za-z])")
_PREFIX_END = re.compile(r"(?<=[A-Za-z][-_. ])|(?<=[A-Za-z])(?=[0-9])")
_MAX_FILES, _TRIED_IMAGES, _SEEDS, _READ_MASKS, _MAX_COLOURS = 300_000, 40, 3, 16, 64


def starter_toml(root: Path) -> str:
    """Return the text of a dataset.toml whose patterns match files in `root`, or "" if none was found.

    What only the user can know, such as the unit of depth, is left as a comment.
    """
    names = _names_by_role(root)
    patterns = _best_patterns(root, names)
    try:
        found = find_files(patterns)
    except SegdepthError:
        return ""
    frames = {(split, id) for split, ids in found.get("images", {}).items() for id in ids}
    if not frames:
        return ""
    lines = [f"images = {_toml(patterns['images'].text)}  # {len(frames)} found"]
    incomplete = []
    for role, further_keys in (("labels", _label_keys), ("depth", _depth_keys)):
        files = [
            patterns[role].folder / name
            for split, id in sorted(frames)
            if role in found and (name := found[role].get(split, found[role].get("", {})).get(id))
        ]
        if files:
            lines += [
                f"{role} = {_toml(patterns[role].text)}  # {len(files)} paired with an image",
                *further_keys(files),
            ]
        elif names[role]:
            lines.append(f"# {role}: files such as {_toml(names[role][0])} could not be paired with the images by name")
        if 0 < len(files) < len(frames):
            incomplete.append(role)
    if incomplete and len(patterns) == 3:
        lines.append(f"# optional = {_toml(incomplete)}  # if the other images are meant to have none")
    return "\n".join(lines)


def _names_by_role(root: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in islice(walk(root), _MAX_FILES):
        path = PurePosixPath(normalise_name(name))
        roles = (_role(folder, _FOLDER_WORDS) for folder in reversed(path.parent.parts))
        role = next(filter(None, roles), "images")
        if role == "images":
            role = _role(path.stem, _FILE_WORDS) or role
        if path.suffix.lower() in _ENDINGS[role]:
            names[role].append(str(path))
    return names


def _role(name: str, words: Mapping[str, str]) -> str:
    return next((role for role, regex in words.items() if re.search(regex, name, re.IGNORECASE)), "")


def _best_patterns(root: Path, names: Mapping[str, list[str]]) -> dict[str, Pattern]:
    """Return the patterns that pair the most of a sample of the images with truth. Among equals, the first wins."""
    candidates = {role: _candidates(root, role, names[role]) for role in _ENDINGS}
    stems = {role: _stems(names[role]) for role in _FILE_WORDS}
    sample = _spread(names["images"], _TRIED_IMAGES)
    best: dict[str, Pattern] = {}
    best_score = (0, 0)
    for images in candidates["images"]:
        frames = list(filter(None, (images.match_path(root / name) for name in sample)))
        patterns, paired = {"images": images}, 0
        for role in stems:
            counts = [_count_pairs(pattern, frames, stems[role]) for pattern in candidates[role]]
            if any(counts):
                patterns[role] = candidates[role][counts.index(max(counts))]
                paired += max(counts)
        if (paired, len(frames)) > best_score:
            best, best_score = patterns, (paired, len(frames))
    return best


def _stems(names: Sequence[str]) -> set[str]:
    """Return the names without their extensions, and "folder/*" for each folder that holds only one of them."""
    folders = Counter(name.rpartition("/")[0] for name in names)
    return {*map(_without_ending, names), *(f"{folder}/*" for folder, count in folders.items() if count == 1)}


def _count_pairs(pattern: Pattern, frames: Sequence[tuple[str, str]], stems: set[str]) -> int:
    stem = _without_ending(pattern.text)
    return sum(stem.replace("{split}", split).replace("{id}", id) in stems for split, id in frames)


def _candidates(root: Path, role: str, names: Sequence[str]) -> list[Pattern]:
    """Return patterns that match some of the files: those with {split} first, then with the most fixed folders."""
    endings = {PurePosixPath(name).suffix.lower() for name in names}
    ending = endings.pop() if len(endings) == 1 else ".*"
    texts = dict.fromkeys(text + ending for name in _spread(names, _SEEDS) for text in _generalise(name))
    patterns = []
    for text in sorted(texts, key=lambda text: ("{split}" not in text, "*/" in text or "/*" in text, -text.count("/"))):
        with suppress(ValueError):  # a name with braces, for example
            patterns.append(Pattern(root, check_pattern(text), _ENDINGS[role]))
    return patterns


def _generalise(name: str) -> Iterator[str]:
    """Yield patterns, without an extension, that match a file's name."""
    *folders, stem = _SPLIT.sub("{split}", _without_ending(name)).split("/")
    suffixes = ["{id}" + stem[found.start() :] for found in _SUFFIX_START.finditer(stem)]
    prefixes = [stem[: found.start()] + "{id}" for found in _PREFIX_END.finditer(stem)]
    stems = ["{id}", *suffixes[::-1][:8], *prefixes[:8]]
    for kept in range(len(folders) + 1):
        yield from ("/".join([*folders[:kept], each]) for each in stems)
    if len(folders) > 1:  # a folder for each frame, or for each recording
        yield f"{{id}}/{folders[-1]}/*"
        yield "/".join(["{split}", *folders[1:], "{id}"])


def _label_keys(files: Sequence[Path]) -> list[str]:
    """Return lines for the classes that a few masks hold. Keys that confirm a doubtful reading are only comments."""
    values, colours = {0, 1}, set()
    for path in _spread(files, _READ_MASKS):
        with suppress(SegdepthError):  # the check of the dataset reports it
            stored = read_map(path).values
            if stored.ndim == 3 and (stored != stored[..., :1]).any():
                colours |= set(map(tuple, np.unique(stored[::2, ::2].reshape(-1, 3), axis=0).tolist()))
            else:
                values |= {int(value) for value in np.unique(stored) if 0 <= value < 255}
    if 0 < len(colours) <= _MAX_COLOURS:
        return [_classes(len(colours)), f"colours = {_toml(sorted(colours))}"]
    return [
        _classes(max(values) + 1),
        "# first_label = 1  # the stored value of the first class, if it is not 0",
        "# void = [0]  # the stored values of unlabelled pixels, if they are not 255",
        '# mapping = { 0 = "class 0", 255 = "class 1" }  # for black and white masks',
    ]


def _classes(count: int) -> str:
    return f"classes = {_toml([f'class {index}' for index in range(count)])}  # as a few masks suggest: name them all"


def _depth_keys(files: Sequence[Path]) -> list[str]:
    try:
        stored = read_depth_values(files[0])
    except SegdepthError:  # the check of the dataset reports it
        return []
    if looks_like_sunrgbd(stored):
        return ['# depth_encoding = "sunrgbd"  # the values look like SUN RGB-D\'s: millimetres with rotated bits']
    known = stored[np.isfinite(stored) & (stored > 0)]
    median = f" The first map's median is {np.median(known):g}." if known.size else ""
    if stored.dtype.kind == "f":
        return [f"# The floats are read as metres, unless depth_unit gives the metres per stored unit.{median}"]
    return [f"# Add depth_unit, the metres per stored unit, from the sensor's documentation.{median}"]


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    return items[:: len(items) // count + 1]


def _without_ending(name: str) -> str:
    return name.rpartition(".")[0]


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
