"""Finding the files of an export, and the splits that their names stand for."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from segdepth.core.errors import SegdepthError, first_line
from segdepth.data.decoding import IMAGE_ENDINGS
from segdepth.data.listing import files_in, subfolders, walk

IMAGE_FOLDERS = ("images", "JPEGImages", "image", "img", "imgs", "photos", "frames", "rgb", "data")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|valid|test)(?:ing|idation)?(?![a-z])")
_HEAD_BYTES = 2**16


def split_in(name: str | Path) -> str:
    """Return the split that a relative path names, as `instances_Train2017.json` does, or "" if it names none."""
    found = _SPLIT.search(str(name).lower())
    return found[1] if found else ""


def find_parts(root: Path, find: Callable[[Path], list[Path]]) -> list[Path]:
    """Return the files that `find` gives for an export's folder and for the subfolders that are parts of it.

    A subfolder is a part if it is named after a split, or if all the others hold such files too, as batches do.
    """
    folders = subfolders(root)
    if own := find(root):
        return own + [file for folder in folders if split_in(folder.name) for file in find(folder)]
    if any(split_in(folder.name) for folder in folders) or all(map(find, folders)):
        return [file for folder in folders for file in find(folder)]
    return []


def files_ending(folder: Path, *endings: str) -> list[Path]:
    """Return the files directly in `folder` that have one of the extensions, in any case."""
    return [file for file in files_in(folder) if file.name.lower().endswith(endings)]


def images_below(folder: Path) -> list[Path]:
    """Return the images at any depth below `folder`."""
    return [folder / name for name in walk(folder) if name.lower().endswith(IMAGE_ENDINGS)]


def starts_with_key(file: Path, pattern: bytes) -> bool:
    """Return whether the first part of a file matches a regular expression. The rest may be broken."""
    with suppress(OSError), file.open("rb") as stream:
        return re.search(pattern, stream.read(_HEAD_BYTES)) is not None
    return False


def resolve(name: str, folders: Iterable[Path]) -> Path | None:
    """Return the file or folder that an export means by `name`, or None if it is not there.

    Tools write paths from where they ran, so leading parts are dropped until the rest lies in one of `folders`.
    """
    parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part != ".." and "/" not in part]
    folders = list(folders)
    candidates = (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
    return next(filter(os.path.exists, candidates), None)


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Turn the errors that content of the wrong form causes into one that names `source`."""
    try:
        yield
    except SegdepthError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise SegdepthError(f"{source} is not valid {kind}: {cause}. Correct it, or export it again.") from error
