"""Which images `predict` was given, and the id of each."""

from collections.abc import Sequence
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.data.images import IMAGE_ENDINGS, find_images

ENDINGS = {
    "labels": ".labels.png",
    "entropy": ".entropy.png",
    "depth": ".depth.png",
    "depth_std": ".depth_std.png",
    "labels_trusted": ".labels_trusted.png",
    "depth_trusted": ".depth_trusted.png",
    "overview": ".overview.png",
    "arrays": ".npz",
}


def name_images(sources: Sequence[Path], out: Path) -> dict[str, Path]:
    """Each image by its id: its path below the folder given, or its own name, without the ending."""
    images: dict[str, Path] = {}
    for source in sources:
        for id, file in _below(source, out) if source.is_dir() else [(source.stem, source)]:
            if not file.exists() and file == source:
                raise SegdepthError(f"{source} does not exist. Name an image or a folder of images.")
            if id in images:
                raise SegdepthError(
                    f"{images[id]} and {file} both have the id {id!r}, so their results would share a name. "
                    "Rename one, or predict them into different folders."
                )
            images[id] = file
    return images


def _below(folder: Path, out: Path) -> list[tuple[str, Path]]:
    # --out may lie inside the folder, and our own pictures are no input.
    ours, results = tuple(ENDINGS.values()), out.resolve()
    files = [
        file
        for file in find_images(folder)
        if not (file.name.endswith(ours) and file.resolve().is_relative_to(results))
    ]
    if not files:
        raise SegdepthError(f"{folder} holds no image. segdepth looks for the endings {', '.join(IMAGE_ENDINGS)}.")
    return [(file.relative_to(folder).with_suffix("").as_posix(), file) for file in files]
