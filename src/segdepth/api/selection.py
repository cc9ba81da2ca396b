"""`segdepth.select`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from segdepth.core.devices import choose_device
from segdepth.core.errors import SegdepthError, argument
from segdepth.data.images import find_images
from segdepth.inference.predictor import Predictor
from segdepth.inference.sources import name_images
from segdepth.selection.frames import sources_of
from segdepth.selection.scan import Measure
from segdepth.selection.select import SHEET_FILE, select_frames
from segdepth.storage.run_dir import require_apart

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def select(
    images: Paths,
    predictor: Predictor | None = None,
    *,
    count: int,
    out: str | os.PathLike[str],
    labelled: Paths = (),
    every: int = 1,
    bits: int | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Choose the frames to label next, and write them to `out` with the model's trusted labels as COCO pre-labels.

    The same call resumes work that was cut off.

    Args:
        images: Paths of images, videos, or folders of them.
        predictor: Without one, frames are chosen for their diversity alone, and have no pre-labels.
        labelled: Folders of images that have labels already, besides those that the model has seen.
        every: Look only at every N-th frame of a video.
        bits: How many bits the camera fills, if it stores fewer than 16 in a 16-bit image.
        device: For the encoder that runs where there is no predictor.
        overwrite: Replace another selection in `out`.

    Returns:
        The content of selection.json. Its `ranking` lists the frames, the most useful first.
    """
    if predictor is not None and not isinstance(predictor, Predictor):
        raise SegdepthError(f"select takes a predictor, and got a {type(predictor).__name__}. Use segdepth.load.")
    for name, value in (("count", count), ("every", every)):
        if type(value) is not int or value < 1:
            raise SegdepthError(f"{argument(name, value)} is not possible. Give a whole number from 1 up.")
    offered, known = _paths(images), _paths(labelled)
    if not offered:
        raise SegdepthError("select got no images. Name a folder, a video or some image files.")
    require_apart(Path(out), [*offered, *known])
    sources = sources_of(name_images(offered), every, bits)
    labelled_sources = sources_of({str(number): file for number, file in enumerate(_images_in(known))}, every, bits)
    measure = Measure(predictor.engine, predictor.device) if predictor else Measure(None, choose_device(device))
    return select_frames(sources, labelled_sources, measure, count, Path(out), overwrite)


def _paths(given: Paths) -> list[Path]:
    """Convert one path or several to a list, and refuse anything else."""
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise SegdepthError("select takes the paths of images, videos or folders. Save other images to files first.")
    return [Path(path) for path in paths]


def _images_in(folders: Sequence[Path]) -> list[Path]:
    """Return the images below some folders, also those that an earlier selection wrote."""
    files = []
    for folder in folders:
        found = [file for file in find_images(folder) if file.name != SHEET_FILE]
        if not found:
            raise SegdepthError(f"{argument('labelled', folder)} is no folder with images. Check the path.")
        files += found
    return files
