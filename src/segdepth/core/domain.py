"""What a dataset or a model speaks of: its classes and its range of depths."""

import logging
import math
import re
from dataclasses import dataclass

from segdepth.core.errors import SegdepthError
from segdepth.core.palette import palette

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
