"""Splits that are not folders: list files, and shares of the frames or of their groups."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from scipy.cluster.hierarchy import DisjointSet

from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import hash_file
from segdepth.data.listing import Pattern, natural_key, normalise_name, require_file
from segdepth.storage.files import read_text

K = TypeVar("K")
_FRAMES_PER_ROUND, _MAX_ROUNDS = 200, 10
_SHOWN = 5
# A space separates columns only after a file's extension: "room 2" must never be read as the frame "room".
_CELL = re.compile(r'"([^"]+)"|(\S[^\t,;]*?\.[A-Za-z][A-Za-z0-9]{2,3})(?= )|([^\s,;][^\t,;]*)')
_ENDING_BEFORE_COLUMN = re.compile(r"\.[A-Za-z][A-Za-z0-9]{2,3}[\s,;]")


def divide(
    ids: Collection[str], shares: Mapping[str, float], copies: Iterable[Sequence[str]] = ()
) -> dict[str, list[str]]:
    """Divide frames into splits in runs of consecutive ids, since neighbours often show the same place.

    Args:
        copies: Groups of ids with the same image. Each group joins the split of its first frame.
    """
    ordered = sorted(ids, key=natural_key)
    counts = _counts(len(ordered), shares)
    rounds = min(max(len(ordered) // _FRAMES_PER_ROUND, 1), _MAX_ROUNDS)
    parts: dict[str, list[str]] = {name: [] for name in shares}
    start = 0
    for turn in range(1, rounds + 1):
        for name in _largest_first(shares):
            length = counts[name] * turn // rounds - len(parts[name])
            parts[name] += ordered[start : start + length]
            start += length
    split_of = {id: name for name, part in parts.items() for id in part}
    for group in copies:
        split_of |= dict.fromkeys(group, split_of[min(group, key=natural_key)])
    return {name: [id for id in ordered if split_of[id] == name] for name in shares}


def divide_groups(
    names: Mapping[str, Sequence[str]], shares: Mapping[str, float], copies: Iterable[Sequence[str]] = ()
) -> dict[str, list[str]]:
    """Divide whole groups into splits, as `divide` does frames. The shares count groups.

    Args:
        names: For each id, the names of its groups, or "" for none. Groups that share a frame or a copy are one.
    """
    ordered = sorted(names, key=natural_key)
    members = defaultdict(list)
    for id in ordered:
        for kind, name in enumerate(names[id]):
            if name:
                members[kind, name].append(id)
    linked = DisjointSet(ordered)
    for first, *others in (*members.values(), *copies):
        for id in others:
            linked.merge(first, id)
    groups = {min(group, key=natural_key): group for group in linked.subsets()}
    split_of = {id: name for name, part in divide(groups, shares).items() for first in part for id in groups[first]}
    return {name: [id for id in ordered if split_of[id] == name] for name in shares}


def name_groups(originals: Mapping[str, str], rule: int | str | None) -> dict[str, str]:
    """Return each id's group by the key `groups` of a dataset.toml, or {} without it.

    Args:
        originals: For each id, the photograph that it is a version of, or "". Versions count as one frame.
        rule: The number of consecutive frames in a group, or a pattern on the id with {group} and *.
    """
    if rule is None:
        return {}
    if isinstance(rule, int):
        frames = list(dict.fromkeys(originals[id] or id for id in sorted(originals, key=natural_key)))
        first = {frame: frames[index - index % rule] for index, frame in enumerate(frames)}
        return {id: first[original or id] for id, original in originals.items()}
    pieces = re.split(r"(\{group\}|\*)", rule)
    regex = re.compile("".join({"{group}": "(.+)", "*": ".*"}.get(piece, re.escape(piece)) for piece in pieces))
    groups = {}
    for id in originals:
        found = regex.fullmatch(id)
        if found is None:
            raise SegdepthError(f"groups = {rule!r} does not match the frame {id!r}. Correct it in dataset.toml.")
        groups[id] = found[1]
    return groups


def find_copies(files: Mapping[K, Path]) -> list[list[K]]:
    """Return the groups of keys whose files have the same bytes. Only files that share a size are read."""
    sizes = {}
    for key, path in files.items():
        with suppress(OSError):  # a missing or unreadable file is reported when its frame is read
            sizes[key] = path.stat().st_size
    counts, groups = Counter(sizes.values()), defaultdict(list)
    for key, size in sizes.items():
        if counts[size] > 1:
            with suppress(SegdepthError):
                groups[hash_file(files[key])].append(key)
    return [group for group in groups.values() if len(group) > 1]


def _largest_first(shares: Mapping[str, float]) -> list[str]:
    # The order of the keys in the file must not decide which frames are tested.
    return sorted(shares, key=lambda name: (-shares[name], name))


def _counts(total: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Return the number of frames for each split. The largest split takes the remainder."""
    largest, *others = _largest_first(shares)
    counts = {}
    for name in others:
        counts[name] = min(max(1, round(total * shares[name])), total)
    while sum(counts.values()) >= total and any(counts.values()):
        counts[max(counts, key=counts.__getitem__)] -= 1
    return counts | {largest: total - sum(counts.values())}


def read_list(path: Path, images: Pattern, files: Mapping[str, str]) -> set[str]:
    """Read a list file with one frame a line, given by its id or its image's path, and return the ids.

    Args:
        files: The image of each id, below `images.folder`.
    """
    require_file(path)
    finder = _FrameFinder(path.parent, images, files)
    ids, unknown = set(), []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        entry = normalise_name(line).strip()
        named = finder.frames_in(entry)
        if len(named) > 1:
            raise SegdepthError(
                f"Line {number} of {path} names several frames: {entry[:200]!r}. "
                "Put each frame on a line of its own, with nothing after it."
            )
        ids |= named
        if not named and entry.strip(",;\t ") and not entry.startswith("#"):
            unknown.append(f"line {number}: {entry[:200]!r}")
    if unknown:
        raise SegdepthError(
            f"{path} names {len(unknown)} frame(s) without an image ({'; '.join(unknown[:_SHOWN])}). "
            f"Each line must start with the {{id}} of a file {images.root / images.text}, "
            f"such as {next(iter(files))!r}, or that file's path. Correct those lines, or start them with #."
        )
    return ids


class _FrameFinder:
    """Finds the frames that a line of a list file names."""

    def __init__(self, list_folder: Path, images: Pattern, files: Mapping[str, str]) -> None:
        self._id_of = {normalise_name(name): id for id, name in files.items()}
        self._ids = files.keys()
        self._folder, *self._bases = map(_absolute, (images.folder, images.root, list_folder))

    def frames_in(self, line: str) -> set[str]:
        """Return the ids in a line's columns, or none if its first column names no frame."""
        if line in self._ids:
            return {line}
        if not _ENDING_BEFORE_COLUMN.search(line) and (whole := self._by_path(line)):  # it may hold a comma
            return {whole}
        cells = ["".join(groups).strip() for groups in _CELL.findall(line)]
        if cells and cells[0] in self._ids:
            return {cell if cell in self._ids else self._by_path(cell) for cell in cells} - {""}
        # After a path, a number is a class or a focal length, even if a frame has that id.
        by_path = [self._by_path(cell) for cell in cells]
        return set(by_path) - {""} if by_path and by_path[0] else set()

    def _by_path(self, text: str) -> str:
        """Return the id of the image at a path, or ""."""
        path = posixpath.normpath(text)
        parts = path.split("/")
        for start in range(max(0, len(parts) - 32), len(parts)):
            name = "/".join(parts[start:])
            if name in self._id_of and self._leads_to(path, name):
                return self._id_of[name]
        return ""

    def _leads_to(self, path: str, name: str) -> bool:
        """Return whether a path that ends in `name` means that image, and not one of that name in another folder."""
        image = f"{self._folder}/{name}"
        if image.endswith(f"/{path.lstrip('/')}"):
            return True
        if any(posixpath.normpath(posixpath.join(base, path)) == image for base in self._bases):
            return True
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            return Path(path).resolve() == Path(image).resolve()
        # A list from another computer has other leading folders, but the dataset's own folders must agree.
        own = image.removeprefix(f"{self._bases[0]}/")
        if "/" not in own or own == image:
            own = f"{posixpath.basename(self._folder)}/{name}"
        return bool(re.match("/|[A-Za-z]:/", path)) and path.endswith(f"/{own}")


def _absolute(folder: Path) -> str:
    return normalise_name(os.path.abspath(folder))  # noqa: PTH100 (links must keep their names)
