"""From an export to a dataset: its classes, its splits, and the ids of its frames."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.core.limits import check_class_limit
from segdepth.data.dataset import Dataset, ExampleFiles, Layout
from segdepth.data.layouts.exports import coco, labelme, masks, yolo
from segdepth.data.layouts.exports.export import (
    IGNORED,
    UNANNOTATED,
    Drawing,
    Export,
    ExportOptions,
    Frame,
    crosses_border,
    is_background,
    is_void_box,
)
from segdepth.data.layouts.joined import open_frames
from segdepth.data.listing import normalise_name
from segdepth.storage.fingerprint import tensors_digest

log = logging.getLogger(__name__)

_Reader = Callable[[Path, ExportOptions], Export]
_VOID_NAMES = (IGNORED, "ignored")  # LabelMe's and CVAT's
_ROBOFLOW_COPY = re.compile(r"(.+?)(?:[_-](?i:jpe?g|png|bmp|webp))?\.rf\.\w+")


@dataclass(frozen=True)
class _ExportedFiles(ExampleFiles):
    """Its labels are hashed by their pixels, since they depend on class files and rules, and may share one file."""

    def content_hash(self, role: str) -> str:
        if role == "labels" and self.labels:
            return tensors_digest({role: self.labels.read(self.labels.path)})
        return super().content_hash(role)


def _open(read: _Reader, places: Sequence[Path], options: ExportOptions) -> Dataset:
    """Open the export at the first of `places`. The paths in `options` start from the last."""
    root = places[0]
    export = read(root, options)
    export = replace(export, frames=_usable_frames(root, export.frames, options))
    classes, indices = _classes(root, export, options)
    colours = {indices[name]: colour for name, colour in export.colours.items() if indices[name] != VOID}
    in_order = tuple(colours[index] for index in sorted(colours)) if len(colours) == len(classes) else ()
    splits: dict[str, list[ExampleFiles]] = {}
    for split, frames in _split(export.frames, options).items():
        splits[split] = []
        for id, frame in _by_id(frames).items():
            labels = frame.annotation.labels(frame.image, indices, options)
            splits[split].append(_ExportedFiles(id, frame.image, labels, original=_source_frame(frame)))
    folder, base = (place.parent if place.is_file() else place for place in (root, places[-1]))
    return open_frames(root, Domain(folder.resolve().name, classes, in_order), splits, options, base)


def _usable_frames(root: Path, frames: Sequence[Frame], options: ExportOptions) -> Sequence[Frame]:
    """Leave out the frames that the options say, refuse an export without labels, and log what is unusual."""
    corrected = {frame.image.path for frame in frames if not frame.is_model_labelled}
    frames = [frame for frame in frames if not (frame.is_model_labelled and frame.image.path in corrected)]
    if "missing_images" in options.accept:
        frames = [frame for frame in frames if not frame.image.missing]
    if not frames:
        raise SegdepthError(f"{root} holds no image with an annotation. Export the images and their annotations.")
    drawings = [(frame, frame.annotation) for frame in frames if isinstance(frame.annotation, Drawing)]
    shapes = [(frame, drawing, shape) for frame, drawing in drawings for shape in drawing.shapes]
    boxes = [frame for frame, _, shape in shapes if is_void_box(shape, options)]
    if drawings and not shapes and not any(frame.image.missing for frame in frames):
        raise SegdepthError(f"No image of {root} has an annotation. Label some, and export them again.")
    if boxes and len(boxes) == len(shapes):
        raise SegdepthError(
            f"{root} has only boxes, which do not say which pixels belong to an object. Export polygons or masks, "
            'or label whole boxes with boxes = "fill" in dataset.toml.'
        )
    if boxes:
        log.warning(f"{len(boxes)} box(es) have no shape, so their pixels are void, as in {boxes[0].image.path}.")
    if crossing := [frame for frame, drawing, shape in shapes if crosses_border(shape, drawing.size)]:
        log.warning(f"{len(crossing)} shape(s) reach outside their image and are cut, as in {crossing[0].image.path}.")
    empty = {frame.image.path for frame, drawing in drawings if not drawing.shapes}
    if options.empty_images == "skip":
        return [frame for frame in frames if frame.image.path not in empty]
    if empty and options.unannotated != "void" and not any(frame.is_model_labelled for frame in frames):
        log.warning(
            f"{len(empty)} image(s) have no shape and count as all background, such as {min(empty)}. "
            'If they are not labelled yet, set empty_images = "skip" in dataset.toml.'
        )
    return frames


def _classes(root: Path, export: Export, options: ExportOptions) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes, and the class index or `VOID` for each name of the export and for `UNANNOTATED`."""
    if unknown := [name for name in options.mapping if name not in export.names]:
        known = ", ".join(dict.fromkeys(export.names))
        raise SegdepthError(f"[mapping] names {unknown[0]!r}, which {root} does not have. Use one of: {known:.500}.")
    targets = {name: "void" if name in _VOID_NAMES else name for name in (*export.names, IGNORED)}
    backgrounds = [name for name in (*options.classes, *export.names) if is_background(name)]
    rest = options.unannotated or next(iter(backgrounds), "background")
    if all(frame.is_model_labelled for frame in export.frames):
        targets[UNANNOTATED] = options.unannotated or "void"
    elif any(isinstance(frame.annotation, Drawing) for frame in export.frames):
        targets = targets | {UNANNOTATED: rest} if rest in targets else {UNANNOTATED: rest} | targets
    else:  # in a mask, what no annotation covers is the background
        targets |= {name: rest for name in backgrounds if name in targets}
    targets |= options.mapping

    classes = tuple(dict.fromkeys(options.classes or (name for name in targets.values() if name != "void")))
    check_class_limit(len(classes), root)
    order = {"void": VOID} | {name: index for index, name in enumerate(classes)}
    for name, target in targets.items():
        if target not in order:
            remedy = 'set unannotated = "void"' if name == UNANNOTATED else f'write "{name}" = "void" under [mapping]'
            raise SegdepthError(f"{root} needs the class {target!r}. Add it to classes in dataset.toml, or {remedy}.")
    return classes, {name: order[target] for name, target in targets.items()}


def _source_frame(frame: Frame) -> str:
    """Return the name of the frame that Roboflow made an image from, or "" for any other image."""
    found = _ROBOFLOW_COPY.fullmatch(frame.image.path.stem)
    return found[1] if found else ""


def _split(frames: Sequence[Frame], options: ExportOptions) -> dict[str, list[Frame]]:
    """Return the frames of each split, or all under "" if they are to be divided by shares."""
    if not any(frame.split or frame.is_model_labelled for frame in frames):
        return {"": list(frames)}
    if options.splits and not any(frame.is_model_labelled for frame in frames):
        return {"": list({frame.image.path: frame for frame in frames}.values())}  # VOC's trainval repeats frames
    parts: dict[str, list[Frame]] = {"train": []}
    named = {frame.image.path for frame in frames if frame.split}
    for frame in frames:
        if frame.is_model_labelled:  # a model's own labels must never be the truth that it is scored on
            parts["train"].append(frame)
        elif frame.split or frame.image.path not in named:
            parts.setdefault(frame.split or "train", []).append(frame)
    held_out = {_source_frame(frame) for frame in frames if frame.split and "train" not in frame.split} - {""}
    leaks = [frame for frame in parts["train"] if _source_frame(frame) in held_out]
    if leaks and "shared_images" not in options.accept:
        log.warning(
            f"{len(leaks)} image(s) of train are copies of frames in another split and are left out, such as "
            f'{leaks[0].image.path}. If only the names are alike, add accept = ["shared_images"] to dataset.toml.'
        )
        parts["train"] = [frame for frame in parts["train"] if _source_frame(frame) not in held_out]
    return {name: parts[name] for name in sorted(parts, key=lambda name: (name != "train", name)) if parts[name]}


def _by_id(frames: Sequence[Frame]) -> dict[str, Frame]:
    """Return the frames by id: the image's path below their common folder, without the extension if unambiguous."""
    paths = [frame.image.path.absolute() for frame in frames]
    common = os.path.commonpath([path.parent for path in paths])
    stems = Counter(path.with_suffix("") for path in paths)
    by_id: dict[str, Frame] = {}
    for frame, path in zip(frames, paths, strict=True):
        name = path.with_suffix("") if stems[path.with_suffix("")] == 1 else path
        earlier = by_id.setdefault(normalise_name(str(name.relative_to(common))), frame)
        if earlier is not frame:
            files = " and in ".join(dict.fromkeys(str(each.annotation.file) for each in (earlier, frame)))
            raise SegdepthError(f"{frame.image.path} is annotated twice, in {files}. Remove one of the two.")
    return by_id


def _layout(name: str, find: Callable[[Path], list[Path]], read: _Reader) -> Layout[ExportOptions]:
    return Layout(name, lambda root: bool(find(root)), ExportOptions, partial(_open, read))


LAYOUTS = (
    _layout("roboflow", masks.find_roboflow, masks.read_roboflow),
    _layout("voc", masks.find_voc, masks.read_voc),
    _layout("yolo", yolo.find, yolo.read),
    _layout("labelme", labelme.find, labelme.read),
    _layout("coco", coco.find, coco.read),
)
