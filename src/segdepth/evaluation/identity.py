"""Fingerprints of the data behind a result. They are stored, so that other work is not taken for the same."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from segdepth.data.dataset import DownscaledSplit, ExampleFiles, Split, hash_file
from segdepth.metrics.settings import Scoring
from segdepth.metrics.summary import to_json
from segdepth.storage.fingerprint import fingerprint, json_digest, tensors_digest

_DECODED_EXAMPLES = 8


def result_fingerprint(split: Split, scoring: Scoring) -> dict[str, Any]:
    """Return the fingerprint of the data and the scoring settings, as JSON."""
    groups = [frame.group for frame in split.frames()]
    grouping = {"groups": json_digest(groups)} if any(groups) else {}
    return {"data": split_fingerprint(split), **grouping, **fingerprint(scoring)}


def split_fingerprint(split: Split) -> dict[str, Any]:
    """Return JSON that changes with any image or truth and with how they are read, but not when they are moved."""
    return format_1_fingerprint(split) | {"images": images_digest(split)}


def images_digest(split: Split) -> str:
    """Return a hash of what `format_1_fingerprint` lacks: every image's content, and the settings for reading."""
    content: dict[str, Any] = {"images": split.content_hashes(), "reading": dict(split.reading)}
    if split.relabel:
        content["relabel"] = split.relabel
    if split.in_memory:
        content["truth"] = split.truth_hashes()
    if isinstance(split, DownscaledSplit):
        content["height"] = split.height
    return json_digest(content)


def format_1_fingerprint(split: Split) -> dict[str, Any]:
    """Return the fingerprint of the first release: every truth file, the images' file sizes, and a few examples."""
    decoded = [tensors_digest({"image": example.image, **example.truth()}) for example in _decoded_part(split)]
    sizes = [files.image.path.stat().st_size for files in _on_disk(split)]
    with ThreadPoolExecutor() as pool:
        truth = list(pool.map(hash_file, filter(Path.is_file, dict.fromkeys(_truth_files(split)))))
    return to_json(
        {
            "name": split.domain.name,
            "split": split.name,
            "frames": json_digest(split.ids),
            "content": json_digest([decoded, sizes, truth]),
            "classes": json_digest(split.domain.classes),
            "depth_range": split.domain.depth_range,
        }
    )


def edited_since(split: Split, written: float) -> bool:
    """Return whether an image whose edit `format_1_fingerprint` would miss was modified after the time `written`.

    An edit changes the size of a compressed file, so those do not count, and a copy of them stays valid.
    """
    covered = set(_truth_files(split)) | {files.image.path for files in _on_disk(_decoded_part(split))}
    others = {files.image.path for files in _on_disk(split)} - covered
    return any(path.stat().st_mtime > written and not _is_compressed(path) for path in others)


def migrate_settings(split: Split, stored: dict[str, Any], written: float) -> dict[str, Any]:
    """Add the images' hash to a result's settings from the first release, for `migrate` of `open_run_dir`."""
    data = stored.get("data")
    if not isinstance(data, dict) or "images" in data:
        return stored
    images = "older than the image files" if edited_since(split, written) else images_digest(split)
    return stored | {"data": data | {"images": images}}


def _decoded_part(split: Split) -> Split:
    return split[:: 1 + (len(split) - 1) // _DECODED_EXAMPLES]


def _on_disk(split: Split) -> Iterator[ExampleFiles]:
    return (frame for frame in split.frames() if isinstance(frame, ExampleFiles))


def _truth_files(split: Split) -> Iterator[Path]:
    for files in _on_disk(split):
        for part in (files.labels, files.depth):
            if part:
                yield from (part.path, *part.needs)


def _is_compressed(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return path.stat().st_size < image.width * image.height * len(image.getbands())
    except OSError:  # such as an .npy file
        return False
