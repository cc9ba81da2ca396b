"""LabelMe's JSON files, one for each image."""

import base64
import io
import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.progress import track
from segdepth.data.dataset import MapFile
from segdepth.data.decoding import IMAGE_ENDINGS
from segdepth.data.images import read_image
from segdepth.data.layouts.exports.export import Drawing, Export, ExportOptions, Frame, image_file
from segdepth.data.layouts.exports.files import (
    IMAGE_FOLDERS,
    files_ending,
    find_parts,
    images_below,
    reading,
    resolve,
    split_in,
    starts_with_key,
)
from segdepth.data.layouts.exports.shapes import LabelMeShape, as_points
from segdepth.data.listing import walk
from segdepth.storage.files import read_json, read_text

log = logging.getLogger(__name__)

_KEYS = rb'"(shapes|imagePath|imageData)"\s*:'
_ANNOTATION_FOLDERS = ("annotations", "ann", "json", "jsons", "labels", "data_annotated")
_LOOKED_AT = 10  # files of a folder, to recognise it


def find(root: Path) -> list[Path]:
    """Return a few of the export's JSON files."""
    return find_parts(root, _find_in)


def _find_in(folder: Path) -> list[Path]:
    places = [folder, *(folder / name for name in _ANNOTATION_FOLDERS)]
    files = [file for place in places for file in files_ending(place, ".json")[:_LOOKED_AT]]
    return [file for file in files if starts_with_key(file, _KEYS)]


def read(root: Path, options: ExportOptions) -> Export:
    """Read the JSON files at any depth. The classes are those of labels.txt, then the others by the alphabet."""
    images = images_below(root)
    stems = {image.with_suffix("") for image in images}
    candidates = [root / name for name in walk(root) if name.lower().endswith(".json")]
    # One that is named after an image is an annotation, however broken it is.
    files = [file for file in candidates if file.with_suffix("") in stems or starts_with_key(file, _KEYS)]
    frames, used = [], set()
    for file in track(files, "Reading the annotations"):
        content = read_json(file)
        with reading(file, "LabelMe JSON"):
            shapes = [_shape(shape) for shape in content["shapes"]]
            height, width = int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0)
            drawing = Drawing(file, shapes, (height, width) if min(height, width) > 0 else None)
            frames.append(Frame(_image(file, content), drawing, split_in(file.parent.relative_to(root))))
        used |= {shape.label for shape in shapes}

    annotated = {frame.image.path for frame in frames}
    folders = {path.parent for path in annotated}
    if left_out := [image for image in images if image.parent in folders and image not in annotated]:
        log.warning(f"{len(left_out)} image(s) have no JSON file and are left out, such as {left_out[0]}.")
    listed = read_text(root / "labels.txt").split("\n") if (root / "labels.txt").is_file() else []
    return Export(frames, [*filter(None, map(str.strip, listed)), *sorted(used)])


def _shape(shape: dict[str, Any]) -> LabelMeShape:
    label = shape["label"].strip()
    if not label:
        raise ValueError("a shape has an empty label")
    return LabelMeShape(
        label, shape.get("shape_type") or "polygon", as_points(shape["points"]), shape.get("mask") or ""
    )


def _image(file: Path, content: dict[str, Any]) -> MapFile:
    """Return the image of a JSON file. One with the same stem is preferred, since renaming leaves `imagePath` stale."""
    name = (content.get("imagePath") or f"{file.stem}.jpg").replace("\\", "/")
    named = file.parent / name
    for path in (file.with_suffix(named.suffix), named):
        if path != file and path.is_file():
            return image_file(path)
    if content.get("imageData"):
        return MapFile(file, _read_embedded_image)
    # Files that were sorted into folders for images and for annotations keep the path that they had before.
    nearby = [file.parent, *(file.parent.parent / name for name in IMAGE_FOLDERS), file.parent.parent]
    namesakes = (path for ending in IMAGE_ENDINGS if (path := file.with_suffix(ending)).is_file())
    return image_file(next(namesakes, None) or resolve(name, nearby) or named)


def _read_embedded_image(file: Path) -> Tensor:
    with reading(file, "LabelMe JSON"):
        stream = io.BytesIO(base64.b64decode(read_json(file)["imageData"]))
    stream.name = f"the imageData of {file}"
    return read_image(stream)
