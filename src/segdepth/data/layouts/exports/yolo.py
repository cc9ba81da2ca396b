"""YOLO polygons: a text file for each image, and the classes and splits in a data.yaml or classes.txt."""

import logging
import os
from pathlib import Path
from typing import Any

import yaml

from segdepth.core.errors import SegdepthError, first_line
from segdepth.core.progress import track
from segdepth.data.layouts.exports.export import Drawing, Export, ExportOptions, Frame, image_file
from segdepth.data.layouts.exports.files import files_ending, images_below, reading, resolve, split_in, starts_with_key
from segdepth.data.layouts.exports.shapes import Polygons, as_points
from segdepth.data.listing import walk
from segdepth.storage.files import read_text

log = logging.getLogger(__name__)

_NAMES_KEY = rb"(?m)^(\xef\xbb\xbf)?names\s*:"  # perhaps after a byte order mark


def find(root: Path) -> list[Path]:
    """Return the files that could name an export's classes, the likeliest first. `root` may also be one."""
    files = [root] if root.suffix.lower() in (".yaml", ".yml") else files_ending(root, ".yaml", ".yml")
    configs = [file for file in files if file.is_file() and starts_with_key(file, _NAMES_KEY)]
    if not configs and (root / "classes.txt").is_file():
        has_labels = any(name.endswith(".txt") for name in walk(root / "labels"))
        return [root / "classes.txt"] if has_labels else []
    return sorted(configs, key=lambda file: file.stem != "data")


def read(root: Path, options: ExportOptions) -> Export:
    """Read the polygons of every image. As in YOLO, an image without a text file shows no object."""
    config_file = find(root)[0]
    with reading(config_file, "as a YOLO dataset file"):
        config = _read_config(config_file)
        listed = config["names"]
        pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
        names = dict(sorted((int(index), name.strip() or str(index)) for index, name in pairs))
        splits = _list_images(config_file, config)
    images = [(split, image) for split, images in splits.items() for image in images]
    frames = []
    for split, image in track(images, "Reading the annotations"):
        file = _label_folder(image.parent) / f"{image.stem}.txt"
        drawing = Drawing(file, _read_shapes(file, names)) if file.exists() else Drawing(config_file, [])
        frames.append(Frame(image_file(image), drawing, split))
    return Export(frames, list(names.values()))


def _read_config(file: Path) -> Any:
    if file.suffix == ".txt":
        return {"names": read_text(file).strip().split("\n")}
    try:
        config = yaml.load(read_text(file), yaml.BaseLoader)  # every value stays text, also a class called "no"
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(first_line(error)) from error
    if "kpt_shape" in config:
        raise SegdepthError(f"{file} describes key points, which have no area. Export polygons.")
    return config


def _list_images(config_file: Path, config: dict[str, Any]) -> dict[str, list[Path]]:
    """Return the images of each split. A key names folders, or files that list images."""
    root, stated = config_file.parent, config.get("path") or ""
    base = resolve(stated, [root])
    folders = [base, root] if base else [root, root / stated]  # root first: a copied export states its old place
    splits: dict[str, list[Path]] = {}
    for key in sorted(filter(split_in, config), key=lambda key: split_in(key) != "train"):
        entries = config[key] if isinstance(config[key], list) else [config[key]]
        images = [image for entry in entries for image in _images_of(entry, folders)]
        if images in splits.values():  # YOLO demands a val, so people name train twice
            log.warning(f"{config_file}: {key} names the images of another split, and is left out.")
        elif images:
            splits.setdefault(split_in(key), []).extend(images)
    if not splits:
        for image in _images_in(root / "images"):
            splits.setdefault(split_in(image.parent.relative_to(root)), []).append(image)
    return splits


def _images_of(entry: str, folders: list[Path]) -> list[Path]:
    path = resolve(entry, folders)
    if path is None and Path(entry).is_absolute() and os.path.exists(entry):  # noqa: PTH110 (any length)
        path = Path(entry)
    if path is None and "images" in entry and (labels := resolve(entry.replace("images", "labels"), folders)):
        raise SegdepthError(f"{labels} is there, but the folder of its images, {entry}, is missing. Export them too.")
    if path is None:  # Roboflow names a test split even where there is none
        return []
    if path.is_dir():
        return _images_in(path)
    lines = filter(None, map(str.strip, read_text(path).split("\n")))
    return [resolve(line, [path.parent, *folders]) or path.parent / line for line in lines]


def _images_in(folder: Path) -> list[Path]:
    """Return a folder's images, and where one would be for each text file that has lost its own."""
    if (folder / "images").is_dir():
        folder /= "images"
    images = images_below(folder)
    stems, labels = {image.with_suffix("") for image in images}, _label_folder(folder)
    texts = [name for name in walk(labels) if name.endswith(".txt") and name != "classes.txt"]
    lost = [folder / name for name in texts if (folder / name).with_suffix("") not in stems]
    return images + [path.with_suffix(".jpg") for path in lost]


def _label_folder(folder: Path) -> Path:
    """Return the folder with `labels` in place of its last `images`, or else the folder itself."""
    for parent in (folder, *folder.parents):
        if parent.name == "images" and parent.with_name("labels").is_dir():
            return parent.with_name("labels") / folder.relative_to(parent)
    return folder


def _read_shapes(file: Path, names: dict[int, str]) -> list[Polygons]:
    shapes = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        with reading(f"Line {number} of {file}", "YOLO"):
            index, *values = map(float, line.split())
            if index not in names:
                raise ValueError(f"its class is {index:g}, and the names go from {min(names)} to {max(names)}")
            if len(values) < 4:
                raise ValueError("it has too few numbers for a box or a polygon")
            label = names[int(index)]
            if len(values) < 6:  # a box by its centre, perhaps with a confidence or a track's id after it
                x, y, width, height = values[:4]
                shapes.append(Polygons.box(label, x - width / 2, y - height / 2, width, height, relative=True))
            else:
                shapes.append(Polygons(label, (as_points(values),), relative=True))
    return shapes
