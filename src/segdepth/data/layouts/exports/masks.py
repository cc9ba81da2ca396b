"""Exports with a mask for each image: Pascal VOC, as CVAT and LabelMe also write it, and Roboflow's."""

import logging
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from segdepth.core.domain import Colour
from segdepth.core.errors import SegdepthError
from segdepth.data.decoding import IMAGE_ENDINGS
from segdepth.data.layouts.exports.export import (
    IGNORED,
    Export,
    ExportOptions,
    Frame,
    MaskFile,
    image_file,
    is_background,
)
from segdepth.data.layouts.exports.files import files_ending, find_parts, images_below, reading, split_in
from segdepth.data.listing import walk
from segdepth.data.truth import MAP_ENDINGS
from segdepth.storage.files import read_text

log = logging.getLogger(__name__)

_Names = dict[int | Colour, str]
_VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_VOC_VOID: _Names = {255: IGNORED, -1: IGNORED, (224, 224, 192): IGNORED}
_MASK_FOLDERS = ("SegmentationClassPNG", "SegmentationClass")  # where LabelMe wrote both, the second holds arrays
_ROBOFLOW_CLASSES, _ROBOFLOW_MASK = "_classes.csv", "_mask.png"


def find_voc(root: Path) -> list[Path]:
    """Return the folders of masks: one, or one for each split or batch."""
    return find_parts(root, lambda folder: [folder / name for name in _MASK_FOLDERS if (folder / name).is_dir()][:1])


def read_voc(root: Path, options: ExportOptions) -> Export:
    """Pair each mask with its image, and take the splits from ImageSets/Segmentation."""
    frames: list[Frame] = []
    classes: list[str] = []
    colours: dict[str, Colour] = {}
    for folder in find_voc(root):
        home = folder.parent
        masks = {_id(name): folder / name for name in walk(folder) if name.lower().endswith(MAP_ENDINGS)}
        images = {_id(path.relative_to(home / "JPEGImages")): path for path in images_below(home / "JPEGImages")}
        class_file, names = _read_voc_classes(home, list(masks), options)
        classes += names.values()
        if class_file.name == "labelmap.txt":
            colours |= {name: key for key, name in names.items() if isinstance(key, tuple)}
        _warn_of_unmasked([path for id, path in images.items() if id not in masks])
        splits, names = _read_voc_splits(home, set(masks)), _VOC_VOID | names
        for id, mask in masks.items():
            image = image_file(images.get(id, home / "JPEGImages" / f"{id}.jpg"))
            for split in splits.get(id) or [split_in(home.relative_to(root))]:
                frames.append(Frame(image, MaskFile(mask, names, class_file), split))
    return Export(frames, classes, colours)


def _id(name: str | Path) -> str:
    return posixpath.splitext(Path(name).as_posix())[0]


def _read_voc_classes(home: Path, ids: Sequence[str], options: ExportOptions) -> tuple[Path, _Names]:
    """Return the file that names the classes, and the name for each stored value and colour."""
    if (file := home / "labelmap.txt").is_file():
        return file, _read_labelmap(file)
    file = home / "class_names.txt"
    if file.is_file():
        classes: Sequence[str] = [line for line in _lines(file) if line != IGNORED]
    else:
        classes = options.classes or _VOC_CLASSES
        if not options.classes and not all(re.fullmatch(r"20\d\d_\d{6}", id) for id in ids):
            log.warning(
                f"{home} has no labelmap.txt or class_names.txt, so its classes are taken to be Pascal VOC's 21. "
                f"If they are others, write {file} with one name a line, starting with that of the value 0."
            )
    names: _Names = dict(enumerate(classes))
    return file, names | {_voc_colour(index): name for index, name in enumerate(classes)}


def _read_labelmap(file: Path) -> _Names:
    """Read CVAT's lines of the form name:red,green,blue:parts:actions."""
    entries = [line.rsplit(":", 3) for line in _lines(file) if not line.startswith("#")]
    if not any(is_background(entry[0]) or entry[1:2] == ["0,0,0"] for entry in entries):
        entries.insert(0, ["background", "0,0,0"])
    names: _Names = {}
    for index, (name, *rest) in enumerate(entries):
        with reading(f"The line for {name!r} in {file}", "as name:red,green,blue::"):
            red, green, blue = bytes(map(int, rest[0].split(","))) if rest and rest[0] else _voc_colour(index)
        if (other := names.setdefault((red, green, blue), name)) != name:
            raise SegdepthError(
                f"{file} gives {other!r} and {name!r} one colour, so the masks cannot tell them apart. "
                "Give them different colours and export again, or remove one of the two lines."
            )
        names[index] = name
    return names


def _voc_colour(index: int) -> Colour:
    """Return the colour of Pascal VOC's palette: the index's bits go to the channels in turn, from their top bits."""
    red, green, blue = (sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3))
    return red, green, blue


def _read_voc_splits(home: Path, ids: set[str]) -> dict[str, set[str]]:
    """Return the splits of each listed frame."""
    files = files_ending(home / "ImageSets" / "Segmentation", ".txt")
    splits: dict[str, set[str]] = {}
    for file in files:
        listed = [line if line in ids else _id(line.strip('"')) for line in _lines(file)]
        if absent := [id for id in listed if id not in ids]:
            log.warning(f"{file} lists {len(absent)} frame(s) that have no mask and are left out, such as {absent[0]}.")
        if name := split_in(file.stem):
            for id in listed:
                splits.setdefault(id, set()).add(name)
    return splits


def find_roboflow(root: Path) -> list[Path]:
    """Return the class file of each split."""
    return find_parts(root, lambda folder: [file for file in [folder / _ROBOFLOW_CLASSES] if file.is_file()])


def read_roboflow(root: Path, options: ExportOptions) -> Export:
    """Pair each `<name>_mask.png` with the image beside it."""
    frames: list[Frame] = []
    classes: list[str] = []
    for class_file in find_roboflow(root):
        folder = class_file.parent
        with reading(class_file, "as a list of pixel values and classes"):
            rows = [line.split(",", 1) for line in _lines(class_file)[1:]]
            names: _Names = {int(value): name.strip() or value for value, name in rows}
        classes += names.values()
        names = {255: IGNORED} | names
        files = files_ending(folder, *IMAGE_ENDINGS)
        masks = {file.name.removesuffix(_ROBOFLOW_MASK): file for file in files if file.name.endswith(_ROBOFLOW_MASK)}
        images = {file.stem: file for file in files if not file.name.endswith(_ROBOFLOW_MASK)}
        _warn_of_unmasked([path for id, path in images.items() if id not in masks])
        for id, mask in masks.items():
            image = image_file(images.get(id, folder / f"{id}.jpg"))
            frames.append(Frame(image, MaskFile(mask, names, class_file), split_in(folder.relative_to(root))))
    return Export(frames, classes)


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).split("\n") if line.strip()]


def _warn_of_unmasked(images: Sequence[Path]) -> None:
    if images:
        log.warning(f"{len(images)} image(s) have no mask and are left out, such as {images[0]}.")
