"""NYUv2: its classes and official split, and its two common folder layouts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.config import Settings
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.data.cameras import PublishedCamera
from segdepth.data.dataset import Dataset, Layout
from segdepth.data.decoding import read_array
from segdepth.data.description import DepthRange, Description
from segdepth.data.images import read_image
from segdepth.data.layouts.described import open_described
from segdepth.data.layouts.joined import DatasetCameras
from segdepth.data.truth import LabelCode

FRAMES, RAW_CLASSES = 1449, 894
# The colour camera, from the dataset's toolbox.
CAMERA = PublishedCamera(Camera(518.8579, 519.4696, 325.5824, 253.7362, width=640, height=480, source="NYUv2"))

# fmt: off
_STRUCTURE = (
    8, 25, 33, 38, 51, 53, 57, 58, 62, 65, 79, 94, 104, 112, 134, 153, 215, 216, 223, 225, 238, 241, 242, 256, 295, 301,
    339, 342, 354, 363, 372, 380, 392, 408, 412, 453, 456, 463, 477, 497, 541, 550, 553, 567, 573, 582, 591, 609, 612,
    615, 642, 645, 657, 658, 659, 663, 667, 668, 686, 700, 702, 777, 778, 782, 850, 861, 868, 874,
)
_FURNITURE = (
    12, 43, 48, 50, 87, 106, 111, 161, 163, 174, 183, 204, 214, 219, 221, 224, 236, 262, 278, 291, 298, 313, 343, 344,
    356, 359, 373, 393, 401, 414, 418, 419, 430, 443, 444, 447, 448, 457, 458, 460, 462, 475, 479, 485, 486, 493, 494,
    498, 499, 509, 510, 515, 521, 524, 540, 549, 551, 554, 556, 558, 576, 580, 608, 625, 703, 734, 770, 772, 797, 800,
    803, 804, 813, 814, 815, 820, 829, 835, 858, 863, 882, 892,
)
# The official split, as the lengths of the runs of test and train frames in turn, from frame 1.
_RUNS = (
    2, 6, 1, 4, 5, 2, 1, 6, 16, 2, 2, 8, 2, 1, 5, 12, 4, 4, 8, 25, 3, 5, 5, 1, 4, 2, 1, 15, 3, 11, 3, 1, 6, 3, 23, 4, 6,
    7, 3, 27, 1, 13, 1, 6, 3, 5, 7, 10, 7, 7, 3, 2, 3, 7, 11, 15, 2, 2, 10, 19, 7, 4, 3, 13, 4, 15, 6, 5, 8, 13, 5, 2,
    9, 30, 6, 1, 12, 4, 3, 3, 3, 9, 3, 3, 17, 7, 5, 7, 4, 8, 5, 4, 2, 3, 5, 11, 6, 5, 2, 4, 2, 4, 3, 4, 2, 3, 6, 2, 6,
    4, 5, 2, 2, 2, 3, 6, 8, 3, 2, 5, 5, 2, 4, 8, 2, 14, 29, 12, 5, 5, 5, 6, 3, 9, 14, 3, 3, 4, 6, 6, 3, 34, 3, 8, 3, 6,
    3, 3, 4, 9, 3, 11, 4, 2, 3, 2, 8, 13, 5, 5, 4, 5, 3, 8, 3, 8, 3, 3, 2, 8, 2, 2, 2, 3, 2, 16, 10, 3, 9, 1, 7, 1, 4,
    7, 3, 3, 9, 3, 2, 7, 15, 3, 6, 2, 2, 2, 3, 2, 6, 7, 5, 4, 12, 3, 5, 5, 5, 2, 3, 11, 4, 3, 12, 9, 6, 4, 11, 1, 3, 2,
    7, 5, 2, 13, 4, 2, 6, 6, 3, 3, 4, 7, 2, 2, 2, 14, 8, 2, 8, 5, 8, 6, 4, 5, 4, 7, 9,
)
# fmt: on

# The 40 classes, spelt as published: each with its class among the 13, and its raw ids. The last takes all the rest.
_CLASSES: dict[str, tuple[str, tuple[int, ...]]] = {
    "wall": ("wall", (21,)),
    "floor": ("floor", (11,)),
    "cabinet": ("furniture", (3,)),
    "bed": ("bed", (157,)),
    "chair": ("chair", (5,)),
    "sofa": ("sofa", (83,)),
    "table": ("table", (19,)),
    "door": ("wall", (28,)),
    "window": ("window", (59,)),
    "bookshelf": ("furniture", (88,)),
    "picture": ("picture", (64,)),
    "counter": ("furniture", (7,)),
    "blinds": ("window", (80,)),
    "desk": ("table", (36,)),
    "shelves": ("furniture", (42,)),
    "curtain": ("window", (89,)),
    "dresser": ("furniture", (169,)),
    "pillow": ("objects", (119,)),
    "mirror": ("objects", (122,)),
    "floor mat": ("floor", (143,)),
    "clothes": ("objects", (141,)),
    "ceiling": ("ceiling", (4,)),
    "books": ("books", (85,)),
    "refridgerator": ("furniture", (17,)),
    "television": ("tv", (172,)),
    "paper": ("objects", (15,)),
    "towel": ("objects", (135,)),
    "shower curtain": ("objects", (123,)),
    "box": ("objects", (26,)),
    "whiteboard": ("objects", (45,)),
    "person": ("objects", (331,)),
    "night stand": ("furniture", (158,)),
    "toilet": ("objects", (124,)),
    "sink": ("objects", (24,)),
    "lamp": ("objects", (144,)),
    "bathtub": ("objects", (136,)),
    "bag": ("objects", (55,)),
    "otherstructure": ("objects", _STRUCTURE),
    "otherfurniture": ("furniture", _FURNITURE),
    "otherprop": ("objects", ()),
}
CLASSES = {40: tuple(_CLASSES), 13: tuple(sorted({coarse for coarse, _ in _CLASSES.values()}))}


class Options(Settings):
    classes: Literal[13, 40] | None = None
    depth: Literal["inpainted", "raw"] = "inpainted"
    depth_range: DepthRange = (0.001, 10.0)


def domain(classes: int, options: Options, *remarks: str) -> Domain:
    """Return the domain. Its name tells variants apart, because their scores cannot be compared."""
    notes = ["13 classes"] if classes == 13 else []
    if options.depth == "raw":
        notes.append("raw depth")
    notes += remarks
    name = f"NYUv2 ({', '.join(notes)})" if notes else "NYUv2"
    return Domain(name, CLASSES[classes], (), options.depth_range)


def require_inpainted(options: Options, root: Path) -> None:
    if options.depth == "raw":
        raise SegdepthError(f"depth = 'raw', but {root} has only the in-painted depth. Use the official .mat file.")


def from_forty(classes: int) -> list[int]:
    """Return for each of the 40 classes its index among `classes`."""
    return [index if classes == 40 else CLASSES[13].index(row[0]) for index, row in enumerate(_CLASSES.values())]


def from_raw(classes: int) -> dict[int, int]:
    """Return for each raw id, from 1, its index among `classes`."""
    indices = from_forty(classes)
    named = {raw: index for index, (_, ids) in zip(indices, _CLASSES.values(), strict=True) for raw in ids}
    return dict.fromkeys(range(1, RAW_CLASSES + 1), indices[-1]) | named


def official_splits() -> list[str]:
    """Return the split of each frame, in the order of the official file."""
    return [name for name, length in zip(cycle(("test", "train")), _RUNS) for _ in range(length)]


def _recognises_vainf(folder: Path) -> bool:
    labelled = (folder / "seg40").is_dir() or (folder / "seg13").is_dir()
    return labelled and any(folder.glob("image/t*/[0-9]*.png"))


def _open_vainf(folders: Sequence[Path], options: Options) -> Dataset:
    root = folders[0]
    require_inpainted(options, root)
    classes = options.classes or (40 if (root / "seg40").is_dir() else 13)
    stored = 13 if classes == 13 and (root / "seg13").is_dir() else 40
    code = LabelCode(
        dict(enumerate(from_forty(classes) if stored == 40 else range(13))) | {255: VOID},
        f"The toolkit stores 0 to {stored - 1}, and 255 for void. If this copy counts from 1, describe it in a "
        "dataset.toml with first_label = 1 and void = [0].",
    )
    description = Description(
        images="image/{split}/{id}.png",
        labels=f"seg{stored}/{{split}}/{{id}}.png",
        depth="depth/{split}/{id}.png",
        classes=CLASSES[classes],
        depth_unit=0.001,
    )
    dataset = open_described(root, description, {"labels": code.read}, "Run the toolkit again.", DatasetCameras(CAMERA))
    return replace(dataset, domain=domain(classes, options))


VAINF_LAYOUT = Layout("nyuv2", _recognises_vainf, Options, _open_vainf)


_MTAN_REMEDY = "Download MTAN's NYUv2 arrays again."


def _recognises_mtan(folder: Path) -> bool:
    return any(
        (folder / name / "label").is_dir() and any(folder.glob(f"{name}/image/*.npy")) for name in ("train", "val")
    )


def _open_mtan(folders: Sequence[Path], options: Options) -> Dataset:
    root = folders[0]
    require_inpainted(options, root)
    if options.classes == 40:
        raise SegdepthError(f"classes = 40, but MTAN's arrays in {root} have 13. Use the official .mat file for 40.")
    description = Description(
        images="{split}/image/{id}.npy",
        labels="{split}/label/{id}.npy",
        depth="{split}/depth/{id}.npy",
        classes=CLASSES[13],
    )
    code = LabelCode({index: index for index in range(13)} | {-1: VOID}, _MTAN_REMEDY)
    readers = {"images": _read_mtan_image, "labels": code.read}
    dataset = open_described(root, description, readers, _MTAN_REMEDY, DatasetCameras(CAMERA))
    # Its val is the official test split. Under that name, nobody takes it for frames that are free to tune on.
    indexes = {"test" if name == "val" else name: index for name, index in dataset.indexes.items()}
    return replace(dataset, domain=domain(13, options, "MTAN"), indexes=indexes)


def _read_mtan_image(path: Path) -> Tensor:
    values = read_array(path)
    white = 255 if values.dtype == np.uint8 else 1
    if values.ndim != 3 or not 0 <= values.min() <= values.max() <= white * 1.001:
        raise SegdepthError(
            f"{path} has the shape {values.shape} and values from {values.min()} to {values.max()}, "
            f"not RGB from 0 to 1. {_MTAN_REMEDY}"
        )
    return read_image(np.rint(values * (255 / white)).astype(np.uint8))


MTAN_LAYOUT = Layout("nyuv2", _recognises_mtan, Options, _open_mtan)
