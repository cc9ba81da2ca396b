"""The files below a folder, without what operating systems leave among them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from segdepth.core.errors import SegdepthError

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts frame9 before frame10, so that frames taken one after another stay neighbours."""
    pieces = re.split(r"([0-9]{1,100})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def require_file(path: Path) -> None:
    """Refuses what is missing, and pipes and devices too, which could block a reader for ever."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        state = "is not a file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
        raise SegdepthError(f"{path} {state}. Check the path.")


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in `folder`, in natural order."""
    return [folder / entry.name for entry in _entries(folder) if os.path.isdir(entry)]  # noqa: PTH112


def walk(folder: Path) -> Iterator[str]:
    """Every file below `folder`, relative to it and with /. Links are followed; a missing folder is empty."""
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
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _LITTER]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SegdepthError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: natural_key(entry.name))
