"""The classes, class colours and depth range of a dataset or a model."""

import logging
import math
import re
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice

import numpy as np

from segdepth.core.errors import SegdepthError

log = logging.getLogger(__name__)

Colour = tuple[int, int, int]
ANY_DEPTH = (0.0, math.inf)

_MAX_COLOURS = 256  # more could not be told apart, so they repeat
_FIRST_COLOUR = (0, 114, 178)
_LIGHTNESS = (38, 90)  # darker would look hidden, and lighter unknown
# On linear RGB: ordinary vision, then protanopia, deuteranopia and tritanopia after Machado et al. (2009).
_VISIONS = np.array(
    [
        np.eye(3),
        [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
        [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
        [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
    ]
)
_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def palette(count: int) -> tuple[Colour, ...]:
    """Return `count` distinct RGB colours, 0 to 255. A longer palette begins with the shorter one."""
    return tuple(islice(cycle(_farthest_apart(min(count, _MAX_COLOURS))), count))


def appearances(colours: np.ndarray) -> np.ndarray:
    """Convert sRGB (N, 3), 0 to 255, to CIELAB (4, N, 3) as seen with each kind of colour vision."""
    shares = colours / 255
    linear = np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
    xyz = (linear @ _VISIONS.swapaxes(1, 2)).clip(0, 1) @ _TO_XYZ.T / _TO_XYZ.sum(1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)


@cache
def _farthest_apart(count: int) -> list[Colour]:
    """Choose colours greedily, maximising the smallest distance to earlier ones under any colour vision."""
    levels = np.linspace(20, 240, 12).round()
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    lightness = appearances(colours)[0, :, 0]
    colours = np.concatenate([[_FIRST_COLOUR], colours[(lightness > _LIGHTNESS[0]) & (lightness < _LIGHTNESS[1])]])
    seen, nearest, chosen = appearances(colours), np.full(len(colours), np.inf), []
    for _ in range(count):
        index = nearest.argmax()
        nearest = np.minimum(nearest, np.linalg.norm(seen - seen[:, index, None], axis=-1).min(0))
        red, green, blue = map(int, colours[index])
        chosen.append((red, green, blue))
    return chosen


@dataclass(frozen=True)
class Domain:
    """What a dataset labels, or a model predicts.

    Attributes:
        name: For people, such as "NYUv2".
        classes: Class names by index; empty without segmentation.
        colours: One RGB colour, 0 to 255, per class; made up where none are given.
        depth_range: Metres between which depth truth is valid, ends included; None without depth.
    """

    name: str
    classes: tuple[str, ...] = ()
    colours: tuple[Colour, ...] = ()
    depth_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.classes and not self.colours:
            object.__setattr__(self, "colours", palette(len(self.classes)))

    @property
    def has_depth(self) -> bool:
        return self.depth_range is not None

    @property
    def tasks(self) -> str:
        """Return the tasks in words, such as "40 classes and depth"."""
        tasks = [f"{len(self.classes)} classes"] if self.classes else []
        if self.has_depth:
            tasks.append("depth")
        return " and ".join(tasks)


def class_mismatch(first: Domain, first_name: str, second: Domain, second_name: str) -> str | None:
    """Describe the first difference between two equally long lists of classes. Numbered classes match any name."""
    for index, (one, other) in enumerate(zip(first.classes, second.classes, strict=True)):
        if not _same_class(one, other, index):
            return f"Class {index} is {one!r} in {first_name} and {other!r} in {second_name}"
    return None


def class_order(model: Domain, model_name: str, data: Domain) -> tuple[int, ...]:
    """Return the model's index of each class of `data`, matched by name, or refuse classes that do not match.

    A few classes may have other names, if every shared name has the same index on both sides.
    """
    remedy = (
        "List the model's classes under `classes` in dataset.toml, and assign the stored labels to them under "
        f"[mapping]. They are: {', '.join(model.classes[:50])}{', ...' if len(model.classes) > 50 else ''}."
    )
    count = len(model.classes)
    if len(data.classes) != count:
        raise SegdepthError(f"{model_name} predicts {count} classes, and {data.name} has {len(data.classes)}. {remedy}")
    mismatch = class_mismatch(model, model_name, data, data.name)
    if mismatch is None:
        return tuple(range(count))
    indices = {_normalised(name): index for index, name in enumerate(model.classes)}
    order = [indices.get(_normalised(name), -1) for name in data.classes]
    if sorted(order) == list(range(count)):
        return tuple(order)
    if any(found not in (-1, index) for index, found in enumerate(order)) or order.count(-1) > count / 2:
        raise SegdepthError(f"{mismatch}, and the classes cannot be matched by name. {remedy}")
    log.warning("%s. The other names agree, so these are taken to be the same class.", mismatch)
    return tuple(range(count))


def _same_class(one: str, other: str, index: int) -> bool:
    names = {_normalised(one), _normalised(other)}
    return len(names) == 1 or bool(names & {str(index), f"label{index}"})


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
