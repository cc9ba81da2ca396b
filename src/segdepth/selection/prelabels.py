"""The chosen images and the model's trusted labels for them, as a COCO dataset for a labelling tool."""

import shutil
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from torch import Tensor

from segdepth.core.example import VOID
from segdepth.data.layouts.exports.coco import PRELABELS_FORMAT
from segdepth.selection.frames import Candidate
from segdepth.storage.files import atomic
from segdepth.storage.run_dir import RunDir


def write_image(candidate: Candidate, folder: RunDir) -> str:
    """Write a frame under images/ and return its name. The pixels stay the same, so a model knows it once trained."""
    is_copy = _reads_alike_everywhere(candidate)
    name = f"images/{candidate.example.id}{candidate.path.suffix if is_copy else '.png'}"
    with atomic(folder.file(name)) as temporary:
        if is_copy:
            shutil.copyfile(candidate.path, temporary)
        else:
            Image.fromarray(candidate.example.image.numpy()).save(temporary)
    return name


def _reads_alike_everywhere(candidate: Candidate) -> bool:
    """Return whether it is an upright 8-bit JPEG or PNG file. Tools differ on EXIF rotation and other formats."""
    if candidate.path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return False
    with Image.open(candidate.path) as picture:
        if picture.format not in ("JPEG", "MPO", "PNG") or picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return False
        return np.array_equal(np.asarray(picture.convert("RGB")), candidate.example.image.numpy())


@dataclass
class Prelabels:
    """Collects a COCO file. Each class of an image is one mask in run lengths, since polygons cannot hold holes.

    Attributes:
        model: Its name, or None if there is no model and so no label.
    """

    classes: tuple[str, ...]
    model: str | None
    images: list[dict[str, Any]] = field(default_factory=list)
    annotations: list[dict[str, Any]] = field(default_factory=list)

    def add(self, id: int, file_name: str, image: Tensor, labels: Tensor | None) -> None:
        """Add an image, uint8 (H, W, 3), and its labels (H, W), which are `VOID` where they are not trusted."""
        self.images.append({"id": id, "file_name": file_name, "height": image.shape[0], "width": image.shape[1]})
        if labels is None:
            return
        for index in labels[labels != VOID].unique().tolist():
            runs = coco_mask.encode(np.asfortranarray((labels == index).numpy(), np.uint8))
            annotation = {
                "id": len(self.annotations) + 1,
                "image_id": id,
                "category_id": index + 1,
                "segmentation": {"size": runs["size"], "counts": runs["counts"].decode()},
                "area": int(coco_mask.area(runs)),
                "bbox": coco_mask.toBbox(runs).tolist(),
                "iscrowd": 0,
                "attributes": {"origin": "model-labelled"},
            }
            self.annotations.append(annotation)

    def to_json(self) -> dict[str, Any]:
        """Return the content of annotations.json. The key `segdepth` tells our reader that the rest is void."""
        info: dict[str, Any] = {"description": "Images to label, chosen by segdepth."}
        if self.classes:
            info = {
                "description": f"model-labelled: the trusted regions of {self.model}, which no person has checked.",
                "segdepth": {"format": PRELABELS_FORMAT, "model": self.model},
            }
        return {
            "info": info,
            "licenses": [],
            "categories": [{"id": id, "name": name, "supercategory": ""} for id, name in enumerate(self.classes, 1)],
            "images": sorted(self.images, key=lambda image: image["id"]),
            "annotations": self.annotations,
        }
