"""Finding a dataset's files."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from segdepth.core.errors import SegdepthError

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts frame9 before frame10, so that consecutive frames stay neighbours."""
    pieces = re.split(r"([0-9]{1,100})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def require_file(path: Path) -> None:
    """Refuse a missing file, and pipes and devices too, which could block a reader for ever."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        state = "is not a file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
        raise SegdepthError(f"{path} {state}. Check the path.")


def subfolders(folder: Path) -> list[Path]:
    """Return the folders directly in `folder`, in natural order."""
    return [folder / entry.name for entry in _entries(folder) if os.path.isdir(entry)]  # noqa: PTH112


def files_in(folder: Path) -> list[Path]:
    """Return the regular files directly in `folder`, in natural order."""
    return [folder / entry.name for entry in _entries(folder) if os.path.isfile(entry)]  # noqa: PTH113


def walk(folder: Path) -> Iterator[str]:
    """Yield every file below `folder`, relative to it and with /. Links are followed; a missing folder is empty."""
    return _walk(folder, "", frozenset())


def _walk(folder: Path, prefix: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(folder):
        if os.path.isdir(entry):  # noqa: PTH112
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries in natural order, without hidden and system files."""
    try:
        with os.scandir(folder) as entries:
            kept = [
                entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SegdepthError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: natural_key(entry.name))


# Split ("" if the pattern has none), then id, to the file's name below the pattern's folder.
Matches = dict[str, dict[str, str]]
_TOKEN = re.compile(r"(\{id\}|\{split\}|\*)")
_MAX_TOKENS = 6  # matching time grows with the length of a name to this power


def normalise_name(name: str) -> str:
    """Spell a path from Windows, macOS or Linux in one way. Bytes that are not UTF-8 become %E9 and so on."""
    name = re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 255:X}", name)
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def check_path(text: str) -> str:
    """Validate a path from a dataset.toml, and return it with forward slashes."""
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("it holds a control character; write a path with / or in 'single quotes'")
    return text.replace("\\", "/")


def check_pattern(text: str) -> str:
    """Validate a pattern from a dataset.toml, and return it with forward slashes."""
    if "{id}" not in text:
        raise ValueError('it needs {id} where the names of frames differ, as in "images/{id}.png"')
    if unknown := re.search(r"\{\w*\}", _TOKEN.sub("", text)):
        raise ValueError(f"{unknown[0]} means nothing here; use {{id}}, {{split}} and *")
    if "**" in text or len(_TOKEN.findall(text)) > _MAX_TOKENS:
        raise ValueError("it has too many wildcards; {id} alone already reaches into subfolders")
    return re.sub(r"(?<=[^/])/+", "/", check_path(text))


@dataclass(frozen=True)
class Pattern:
    """A path with placeholders, such as "rgb/{split}/{id}.png".

    Attributes:
        root: What `text` is relative to.
        text: `{id}` may span folders; `{split}` and `*` stay within one name. The extension matches in any case.
        endings: What an extension of `.*` stands for.
    """

    root: Path
    text: str
    endings: tuple[str, ...]

    @cached_property
    def folder(self) -> Path:
        """Return the deepest folder that holds every match."""
        return self.root / os.path.expanduser(self._head)  # noqa: PTH111 (Path.expanduser raises on ~unknown)

    def expected(self, split: str, id: str) -> Path:
        """Return where a frame's file would be."""
        return self.folder / self._tail.replace("{split}", split).replace("{id}", id)

    def match(self, name: str) -> tuple[str, str] | None:
        """Return the split and id of a file, named relative to `folder`, if it matches."""
        found = self._regex.fullmatch(normalise_name(name))
        return found and (found.groupdict().get("split", ""), found["id"])

    def match_path(self, path: Path) -> tuple[str, str] | None:
        """Return the split and id of any file, if it matches."""
        return self.match(path.relative_to(self.folder).as_posix()) if path.is_relative_to(self.folder) else None

    @property
    def _head(self) -> str:
        return self.text[: _TOKEN.split(self.text)[0].rfind("/") + 1]

    @property
    def _tail(self) -> str:
        return self.text[len(self._head) :]

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        """Compile the pattern to a regular expression with the groups `id` and `split`."""
        stem, ending = normalise_name(self._tail), ""
        if found := re.search(r"\.(\w+|\*)$", stem):
            endings = self.endings if found[1] == "*" else (found[0],)
            stem, ending = stem[: found.start()], f"(?i:{'|'.join(map(re.escape, endings))})"
        fresh = {"{id}": "(?P<id>.+)", "{split}": "(?P<split>[^/]+?)"}
        again = {"{id}": "(?P=id)", "{split}": "(?P=split)", "*": "[^/]*"}
        pieces = [fresh.pop(piece, again.get(piece, re.escape(piece))) for piece in _TOKEN.split(stem)]
        return re.compile("".join(pieces) + ending)


def find_files(patterns: Mapping[str, Pattern]) -> dict[str, Matches]:
    """Return the matches of each pattern. A file that fits several, such as `a_mask.png`, goes to the most exact."""
    found: dict[str, Matches] = {}
    for role, pattern in patterns.items():
        matches = found[role] = {}
        others = [other for other in patterns.values() if other is not pattern and _overlap(pattern, other)]
        for name in walk(pattern.folder):
            key = pattern.match(name)
            if key is None or any(_fits_better(other, pattern, name, key[1]) for other in others):
                continue
            earlier = matches.setdefault(key[0], {}).setdefault(key[1], name)
            if earlier != name:
                raise SegdepthError(
                    f"{pattern.folder / earlier} and {pattern.folder / name} are both the {role} of frame {key[1]!r}. "
                    f"Remove one, or make the pattern {pattern.text!r} tell them apart."
                )
    return found


def _overlap(one: Pattern, other: Pattern) -> bool:
    return one.folder.is_relative_to(other.folder) or other.folder.is_relative_to(one.folder)


def _fits_better(other: Pattern, pattern: Pattern, name: str, id: str) -> bool:
    """Return whether `other` matches a file of `pattern` with a shorter id, or else with a fixed extension."""
    key = other.match_path(pattern.folder / name)
    return key is not None and (len(key[1]), other.text.endswith(".*")) < (len(id), pattern.text.endswith(".*"))
