"""The classes, class colours and depth range of a dataset or a model."""

import logging
import math
import re
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice

import numpy as np

from segdepth.core.errors import SegdepthError

_MOST = 256  # more could not be told apart, so they repeat
_FIRST = (0, 114, 178)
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


def palette(count: int) -> tuple[tuple[int, int, int], ...]:
    """RGB from 0 to 255. A longer palette begins with the shorter one."""
    return tuple(islice(cycle(_farthest_apart(min(count, _MOST))), count))


def appearances(colours: np.ndarray) -> np.ndarray:
    """CIELAB (visions, N, 3) of sRGB (N, 3) from 0 to 255."""
    shares = colours / 255
    linear = np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
    xyz = (linear @ _VISIONS.swapaxes(1, 2)).clip(0, 1) @ _TO_XYZ.T / _TO_XYZ.sum(1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)


@cache
def _farthest_apart(count: int) -> list[tuple[int, int, int]]:
    """Each next colour is the farthest from those before it, for the vision to which it is nearest."""
    levels = np.linspace(20, 240, 12).round()
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    lightness = appearances(colours)[0, :, 0]
    colours = np.concatenate([[_FIRST], colours[(lightness > _LIGHTNESS[0]) & (lightness < _LIGHTNESS[1])]])
    seen, nearest, chosen = appearances(colours), np.full(len(colours), np.inf), []
    for _ in range(count):
        index = nearest.argmax()
        nearest = np.minimum(nearest, np.linalg.norm(seen - seen[:, index, None], axis=-1).min(0))
        red, green, blue = map(int, colours[index])
        chosen.append((red, green, blue))
    return chosen


log = logging.getLogger(__name__)

Colour = tuple[int, int, int]
ANY_DEPTH = (0.0, math.inf)


@dataclass(frozen=True)
class Domain:
    """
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
        """In words, such as "40 classes and depth"."""
        return " and ".join([f"{len(self.classes)} classes"] * bool(self.classes) + ["depth"] * self.has_depth)


def class_mismatch(first: Domain, first_name: str, second: Domain, second_name: str) -> str | None:
    """Says where two equally long lists of classes differ, if they do. Numbered classes match any name."""
    for index, names in enumerate(zip(first.classes, second.classes, strict=True)):
        plain = set(map(_plain, names))
        if len(plain) > 1 and not plain & {str(index), f"label{index}"}:
            return f"Class {index} is {names[0]!r} in {first_name} and {names[1]!r} in {second_name}"
    return None


def check_classes(model: Domain, name: str, data: Domain, remedy: str, *, same_names: bool = False) -> None:
    """Refuses data whose labels cannot be the model's. Other names are only warned of, unless `same_names`."""
    if len(model.classes) != len(data.classes):
        raise SegdepthError(
            f"{name} predicts {len(model.classes)} classes, and {data.name} has {len(data.classes)}. {remedy}."
        )
    if not (mismatch := class_mismatch(model, name, data, data.name)):
        return
    if set(map(_plain, model.classes)) == set(map(_plain, data.classes)):
        raise SegdepthError(f"{mismatch}: they have the same classes in another order. Map the dataset's labels.")
    if same_names:
        raise SegdepthError(f"{mismatch}. {remedy}.")
    log.warning("%s. Classes are compared by their index, whatever their names.", mismatch)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
