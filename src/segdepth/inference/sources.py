"""Finding the images and videos that a command was given, an id for each, and their maps of known depths."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from segdepth.core.errors import SegdepthError
from segdepth.data.images import IMAGE_ENDINGS, find_images
from segdepth.data.listing import require_file, walk
from segdepth.data.truth import MAP_ENDINGS
from segdepth.inference.video import is_video
from segdepth.inference.writers import is_saved_map
from segdepth.storage.manifest import FETCH, read_manifest

log = logging.getLogger(__name__)


def name_images(sources: Sequence[Path], known_depth: Path | None = None) -> dict[str, Path]:
    """Return the images and videos in files and folders, by id. What segdepth wrote below a folder is skipped.

    An id is the path below the folder, or the file's own name, without the extension. Of files that differ only in
    their extensions, as IMG_1.JPG and IMG_1.HEIC do, the commonest format gets that id and the others keep theirs.

    Args:
        known_depth: A file or a folder. Its maps are skipped too, if they lie among the images.
    """
    listed = {source: _list_source(source) for source in sources}
    maps = _maps_among(listed, known_depth) if known_depth else set()
    files: dict[str, Path] = {}
    for named in listed.values():
        for name, file in named.items():
            if file not in maps and files.setdefault(name, file) != file:
                raise _same_id(files[name], file, name.removesuffix(file.suffix))
    if not files:
        others = "known depths" if maps else "files that segdepth wrote"
        raise SegdepthError(f"{sources[0]} holds only {others}. Name a folder of your own images.")

    ids, taken = {}, dict[str, Path]()
    for name in sorted(files, key=_format_rank):
        stem = name.removesuffix(files[name].suffix)
        ids[name] = name if _folded(stem) in taken else stem
        if taken.setdefault(_folded(ids[name]), files[name]) != files[name]:
            raise _same_id(taken[_folded(ids[name])], files[name], ids[name])
    return {ids[name]: file for name, file in files.items()}


def frame_id(video: str, index: int) -> str:
    """Return the id of a frame of the video with the id `video`."""
    return f"{video}/{index:06d}"


def match_known_depths(path: Path, sources: Mapping[str, Path]) -> dict[str, Path]:
    """Return the maps of known depths in a file or a folder, by the id of their image or frame."""
    videos = {id for id, file in sources.items() if is_video(file)}
    first = next(iter(sources))
    example = f"{frame_id(first, 0) if first in videos else first}.png"
    if not path.is_dir():
        require_file(path)
        if videos or len(sources) > 1:
            raise SegdepthError(
                f"{path} holds the known depths of one image. Name a folder with a file for each id, such as {example}."
            )
        return {first: path}

    matched: dict[str, Path] = {}
    for name in filter(_has_map_ending, walk(path)):
        id = name.rpartition(".")[0]
        folder, _, number = id.rpartition("/")
        if folder in videos and number.isdecimal():
            id = frame_id(folder, int(number))
        elif id not in sources or id in videos or sources[id].resolve() == (path / name).resolve():
            continue
        if matched.setdefault(id, path / name) != path / name:
            raise SegdepthError(f"{matched[id]} and {path / name} both hold known depths for {id!r}. Move one.")
    if not matched:
        raise SegdepthError(f"{path} holds known depths for none of the ids. Name each file after one, as {example}.")
    if missing := [id for id in sources if id not in matched and id not in videos]:
        log.warning("%s has no known depths for %d of the images, such as %s.", path, len(missing), missing[0])
    return matched


def _list_source(source: Path) -> dict[str, Path]:
    """Return a file by its name, or the user's images below a folder by their relative paths."""
    if not source.exists():
        raise SegdepthError(f"{source} does not exist. Name an image, a video or a folder of them.")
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


def _maps_among(listed: Mapping[Path, Mapping[str, Path]], known_depth: Path) -> set[Path]:
    """Return those of the sources' files, given by name, that are maps of `known_depth`.

    A source that lies in that folder itself may hold both. There a map has a photo's stem, as a.png beside a.jpg.
    """
    inside = [known_depth, *(known_depth / name for name in walk(known_depth))]
    candidates = {file.resolve() for file in inside if _has_map_ending(file.name)}
    photos = {name.rpartition(".")[0] for named in listed.values() for name in named if not _has_map_ending(name)}
    maps = set()
    for source, named in listed.items():
        is_mixed = source.resolve().is_relative_to(known_depth.resolve())
        for name, file in named.items():
            if file.resolve() in candidates and (not is_mixed or name.rpartition(".")[0] in photos):
                maps.add(file)
    return maps


def _has_map_ending(name: str) -> bool:
    return name.lower().endswith(MAP_ENDINGS)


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
