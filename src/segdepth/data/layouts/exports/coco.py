"""COCO JSON, as CVAT, Roboflow, Label Studio, LabelMe's converter and `select` write it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from segdepth.data.layouts.exports.export import Drawing, Export, ExportOptions, Frame, image_file
from segdepth.data.layouts.exports.files import (
    IMAGE_FOLDERS,
    files_ending,
    find_parts,
    reading,
    resolve,
    split_in,
    starts_with_key,
)
from segdepth.data.layouts.exports.shapes import Polygons, RunLengths, Shape, as_points
from segdepth.data.listing import subfolders
from segdepth.storage.files import check_format, read_json

PRELABELS_FORMAT = 1  # of the key `segdepth` under `info`
_USUAL_NAME = re.compile(r"annotations\.json|.*\.coco\.json|instances_.*\.json")
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "labels_", "panoptic_")


def find(root: Path) -> list[Path]:
    """Return the annotation files of an export's folder. `root` may also be one such file."""
    if root.suffix.lower() == ".json" and root.is_file():
        return [root]
    return find_parts(root, _find_in)


def _find_in(folder: Path) -> list[Path]:
    files = [*files_ending(folder, ".json"), *files_ending(folder / "annotations", ".json")]
    return [file for file in files if not file.name.startswith(_OTHER_TASKS) and _is_coco(file)]


def _is_coco(file: Path) -> bool:
    keys = rb'"file_name"\s*:|"(categories|annotations)"\s*:\s*\['
    return bool(_USUAL_NAME.fullmatch(file.name)) or starts_with_key(file, keys)


def read(root: Path, options: ExportOptions) -> Export:
    """Read every annotation file, and match their categories by name."""
    frames: list[Frame] = []
    names: list[str] = []
    for file in find(root):
        content = read_json(file)
        with reading(file, "COCO"):
            frames += _frames(file, content, "" if file == root else split_in(file.relative_to(root)))
            categories = sorted(content["categories"], key=lambda category: category["id"])
            used = {annotation["category_id"] for annotation in content["annotations"]}
            if _starts_with_heading(categories) and categories[0]["id"] not in used:
                categories = categories[1:]
            names += map(_name, categories)
    return Export(frames, names)


def _name(category: dict[str, Any]) -> str:
    return str(category["name"]).strip() or str(category["id"])


def _starts_with_heading(categories: list[dict[str, Any]]) -> bool:
    """Return whether the first category is only the supercategory of the others, as in Roboflow's exports."""
    if len(categories) < 2:
        return False
    first, *others = categories
    is_parent = any(other.get("supercategory") == first["name"] for other in others)
    return is_parent or (first["id"] == 0 and first.get("supercategory") == "none")


def _holds_prelabels(file: Path, content: dict[str, Any]) -> bool:
    info = content.get("info")
    if not isinstance(info, dict) or "segdepth" not in info:
        return False
    check_format(info["segdepth"]["format"], PRELABELS_FORMAT, file)
    return True


def _frames(file: Path, content: dict[str, Any], split: str) -> list[Frame]:
    """Return the frames of one annotation file, with their shapes."""
    names = {category["id"]: _name(category) for category in content["categories"]}
    images = {image["id"]: image for image in content["images"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise ValueError("two of its images, or two of its categories, have the same id")
    shapes = defaultdict(list)
    for number, annotation in enumerate(content["annotations"], 1):
        with reading(f"Annotation {number} of {file}", "COCO"):
            for key, known in (("image_id", images), ("category_id", names)):
                if annotation[key] not in known:
                    raise ValueError(f"its {key} is {annotation[key]!r}, which the file does not list")
            shapes[annotation["image_id"]].append(_shape(annotation, names[annotation["category_id"]]))

    folders, model_labelled = _image_folders(file, split), _holds_prelabels(file, content)
    frames = []
    for id, image in images.items():
        path = resolve(image["file_name"], folders) or file.parent / image["file_name"].replace("\\", "/")
        height, width = int(image.get("height") or 0), int(image.get("width") or 0)
        drawing = Drawing(file, shapes[id], (height, width) if min(height, width) > 0 else None, model_labelled)
        frames.append(Frame(image_file(path), drawing, split))
    return frames


def _shape(annotation: dict[str, Any], label: str) -> Shape:
    """Convert an annotation to run lengths, to polygons, or else to its bounding box."""
    segmentation = annotation.get("segmentation") or []
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        return RunLengths(label, (height, width), segmentation["counts"])
    if segmentation and not isinstance(segmentation[0], list):  # one polygon, without the list around it
        segmentation = [segmentation]
    if outlines := tuple(points for points in map(as_points, segmentation) if len(points) >= 3):
        return Polygons(label, outlines)
    left, top, box_width, box_height = map(float, annotation["bbox"])
    return Polygons.box(label, left, top, box_width, box_height)


def _image_folders(file: Path, split: str) -> list[Path]:
    """Return where a file's images may be. Its own split comes first, since splits may use the same file names."""
    homes = [file.parent, file.parent.parent] if file.parent.name == "annotations" else [file.parent]
    general = [folder for home in homes for folder in (home, *(home / name for name in IMAGE_FOLDERS))]
    below = [folder for parent in general for folder in subfolders(parent)]
    subset = file.stem.removeprefix("instances_")
    named = [folder for folder in below if folder.name == subset]
    same_split = [folder for folder in below if split and split_in(folder.name) == split]
    own = [folder for each in (*named, *same_split) for folder in (each, each / "images")]
    return [folder for folder in dict.fromkeys([*own, *general]) if folder.is_dir()]
