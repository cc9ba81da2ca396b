"""Finding the images that a command was given, and an id for each."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from segdepth.core.errors import SegdepthError
from segdepth.data.images import IMAGE_ENDINGS, find_images
from segdepth.inference.writers import is_saved_map
from segdepth.storage.manifest import FETCH, read_manifest


def name_images(sources: Sequence[Path]) -> dict[str, Path]:
    """Return the images in files and folders, by id. What segdepth itself wrote below a folder is passed over.

    An id is the path below the folder, or the file's own name, without the ending. Of files that differ only in
    their endings, as IMG_1.JPG and IMG_1.HEIC do, the commonest format gets that id and the others keep their endings.
    """
    files: dict[str, Path] = {}
    for source in sources:
        for name, file in _list_source(source).items():
            if files.setdefault(name, file) != file:
                raise _same_id(files[name], file, name.removesuffix(file.suffix))
    if not files:
        raise SegdepthError(f"{sources[0]} holds only files that segdepth wrote. Name a folder of your own images.")

    ids, taken = {}, dict[str, Path]()
    for name in sorted(files, key=_format_rank):
        stem = name.removesuffix(files[name].suffix)
        ids[name] = name if _folded(stem) in taken else stem
        if taken.setdefault(_folded(ids[name]), files[name]) != files[name]:
            raise _same_id(taken[_folded(ids[name])], files[name], ids[name])
    return {ids[name]: file for name, file in files.items()}


def _list_source(source: Path) -> dict[str, Path]:
    """Return a file by its name, or the user's images below a folder by their relative paths."""
    if not source.exists():
        raise SegdepthError(f"{source} does not exist. Name an image or a folder of images.")
    if not source.is_dir():
        return {source.name: source}
    files = {file.relative_to(source).as_posix(): file for file in find_images(source)}
    if not files:
        raise SegdepthError(f"{source} holds no image. segdepth looks for the endings {', '.join(IMAGE_ENDINGS)}.")
    outputs: set[Path] = set()
    for folder in {source / parent for name in files for parent in PurePosixPath(name).parents}:
        with suppress(SegdepthError):
            manifest = read_manifest(folder)
            # A fetched dataset is meant as input if it is the very folder that was named.
            if manifest and not (folder == source and manifest.command == FETCH):
                outputs.update(folder / name for name in manifest.files)
    return {name: file for name, file in files.items() if file not in outputs and not is_saved_map(file)}


def _format_rank(name: str) -> int:
    ending = PurePosixPath(name).suffix.lower()
    return IMAGE_ENDINGS.index(ending) if ending in IMAGE_ENDINGS else len(IMAGE_ENDINGS)


def _folded(id: str) -> str:
    """Return an id as the file system compares it: those of macOS and Windows ignore case."""
    return id if sys.platform == "linux" else id.casefold()


def _same_id(one: Path, other: Path, id: str) -> SegdepthError:
    return SegdepthError(
        f"{one} and {other} both have the id {id!r}, so their results would share a name. "
        "Name a folder that holds both, or rename one."
    )
