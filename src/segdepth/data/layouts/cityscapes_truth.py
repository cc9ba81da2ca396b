"""The 19 classes of Cityscapes, and its depth from disparity."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.files import read_json
from segdepth.core.scene import VOID
from segdepth.data.depth import read_depth_values, to_metres
from segdepth.data.labels import LabelCode
from segdepth.data.listing import require_file

# By label id, in the order of the train ids.
_SCORED = {
    7: ("road", (128, 64, 128)),
    8: ("sidewalk", (244, 35, 232)),
    11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)),
    13: ("fence", (190, 153, 153)),
    17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)),
    20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)),
    22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)),
    24: ("person", (220, 20, 60)),
    25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)),
    27: ("truck", (0, 0, 70)),
    28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)),
    32: ("motorcycle", (0, 0, 230)),
    33: ("bicycle", (119, 11, 32)),
}
CLASSES = tuple(name for name, _ in _SCORED.values())
COLOURS = tuple(colour for _, colour in _SCORED.values())
LABEL_IDS = LabelCode(
    dict.fromkeys(range(-1, 34), VOID) | {label_id: index for index, label_id in enumerate(_SCORED)},
    remedy="Label ids are 0 to 33, so it may hold train ids. Restore it from gtFine_trainvaltest.zip.",
)


def read_disparity(path: Path, camera: Path) -> Tensor:
    """float32 (H, W), metres, and 0 where the match failed (stored 0) or is infinitely far (stored 1)."""
    stored = read_depth_values(path)
    if stored.dtype.kind == "f":
        raise SegdepthError(f"{path} holds floats, not 16-bit disparity. Restore it from disparity_trainvaltest.zip.")
    require_file(camera)
    content = read_json(camera)
    baseline, focal_length = (
        _number(content, "extrinsic", "baseline", camera),
        _number(content, "intrinsic", "fx", camera),
    )
    with np.errstate(divide="ignore"):
        return to_metres(256 / (stored - 1.0), baseline * focal_length)


def _number(content: dict[str, Any], group: str, key: str, camera: Path) -> float:
    value = content[group].get(key) if isinstance(content.get(group), dict) else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e9:
        found = "missing" if value is None else f"{value!r:.40}"
        raise SegdepthError(
            f"{camera}: {group}.{key} is {found}, and must be a positive number. "
            "Restore the file from camera_trainvaltest.zip."
        )
    return value
