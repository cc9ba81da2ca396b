"""The keys of a dataset.toml that describes a user's own files."""

import logging
import math
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictFloat, StrictInt, model_validator
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.config import Settings, parse
from segdepth.core.domain import ANY_DEPTH, Colour, Domain
from segdepth.core.example import VOID
from segdepth.core.limits import check_class_limit
from segdepth.data.cameras import CameraChoice
from segdepth.data.listing import check_path, check_pattern
from segdepth.data.truth import HIGHEST_VALUE, LOWEST_VALUE, DepthEncoding, LabelCode, read_depth

log = logging.getLogger(__name__)

FORMAT = 1  # of dataset.toml, in which it is optional


def _colour(value: Any) -> Colour:
    """Validate a colour given as "#rrggbb" or [red, green, blue], and return it as a tuple."""
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        value = list(bytes.fromhex(value[1:]))
    if not isinstance(value, list | tuple) or len(value) != 3 or any(type(v) is not int or v >> 8 for v in value):
        raise ValueError('a colour is "#rrggbb", or [red, green, blue] from 0 to 255')
    return value[0], value[1], value[2]


def _stored(value: Any) -> int | Colour:
    """Validate a label as a mask stores it: an integer or a colour."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}", value):  # the keys of a TOML table are text
        value = int(value)
    if isinstance(value, list | tuple) or str(value).startswith("#"):
        return _colour(value)
    if type(value) is not int or not LOWEST_VALUE <= value <= HIGHEST_VALUE:
        raise ValueError(f'a stored label is a whole number from {LOWEST_VALUE} to {HIGHEST_VALUE}, or "#rrggbb"')
    return value


def _depth_range(value: Any) -> tuple[float, float]:
    numbers = isinstance(value, list | tuple) and len(value) == 2 and all(type(v) in (int, float) for v in value)
    if not numbers or not 0 <= value[0] < value[1] or 1e300 < value[1] < math.inf:
        raise ValueError("give [nearest, farthest] in metres, from 0 up, such as [0.001, 80]")
    return float(value[0]), float(value[1])


def _split(value: Any) -> str | float:
    if isinstance(value, str):
        return check_path(value)
    if type(value) not in (int, float) or not 0 < value <= 1:
        raise ValueError("give the path of a list file, or a share of the frames above 0 and up to 1")
    return float(value)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class CameraNumbers(Settings):
    """The key `camera` as a table: the arguments of `Camera`, or a horizontal field of view in degrees."""

    fx: StrictFloat | None = None
    fy: StrictFloat | None = None
    cx: StrictFloat | None = None
    cy: StrictFloat | None = None
    width: StrictInt | None = None
    height: StrictInt | None = None
    fov: StrictFloat | None = None

    def choice(self) -> CameraChoice:
        if self.model_fields_set == {"fov"}:
            return CameraChoice(fov=self.fov)
        if self.fov is None and self.fx is not None:
            return CameraChoice(
                Camera.from_intrinsics(
                    self.fx, self.fy, self.cx, self.cy, width=self.width, height=self.height, source="dataset.toml"
                )
            )
        raise ValueError("give fx, width and height, with fy, cx and cy if you know them, or else only fov")


def _camera(value: Any) -> CameraNumbers | str | bool:
    """Validate the key `camera`: intrinsics, a file, a pattern or false."""
    if isinstance(value, dict):
        numbers = parse(CameraNumbers, value, "its numbers")
        numbers.choice()
        return numbers
    if isinstance(value, str) and value:
        return check_pattern(value) if "{" in value else check_path(value)
    if value is not False:
        raise ValueError("give a camera file, a pattern with {id}, false, or { fx = 525, width = 640, height = 480 }")
    return value


def _groups(value: Any) -> int | str:
    """Validate the key `groups`: a number of consecutive frames, or a pattern with {group}."""
    is_pattern = isinstance(value, str) and value.count("{group}") == 1 and value.count("*") <= 4
    if not is_pattern and not (type(value) is int and value > 0):
        raise ValueError('give a number of consecutive frames, or a pattern on the id such as "{group}_*"')
    return value


DepthRange = Annotated[tuple[float, float], PlainValidator(_depth_range)]
PathText = Annotated[str, AfterValidator(check_path)]
_PatternText = Annotated[str, AfterValidator(check_pattern)]
_Stored = Annotated[int | Colour, PlainValidator(_stored)]
CameraKey = Annotated[CameraNumbers | str | bool, PlainValidator(_camera)] | None
GroupsKey = Annotated[int | str, PlainValidator(_groups)] | None
_Acceptable = Literal["depth_outside_range", "shared_images", "skipped_images", "missing_images", "shapes_outside"]
_KEYS_OF = {
    "labels": ("classes", "colours", "first_label", "void", "mapping", "transparent"),
    "depth": ("depth_unit", "depth_range", "depth_void", "depth_encoding"),
}


class JoinKeys(Settings):
    """The keys of a dataset.toml that can also be added to a layout's frames. docs/datasets.md explains each."""

    name: str = ""
    optional: Annotated[tuple[Literal["labels", "depth"], ...], BeforeValidator(_listed)] = ()
    splits: dict[str, Annotated[str | float, PlainValidator(_split)]] = Field(default_factory=dict)
    accept: Annotated[tuple[_Acceptable, ...], BeforeValidator(_listed)] = ()
    camera: CameraKey = None
    groups: GroupsKey = None

    depth: _PatternText | None = None
    depth_unit: float | None = Field(None, gt=0, strict=True)
    depth_range: DepthRange = ANY_DEPTH
    depth_void: Annotated[tuple[StrictFloat, ...], BeforeValidator(_listed)] | None = None
    depth_encoding: DepthEncoding | None = None

    def unconfirmed(self) -> frozenset[str]:
        """Return the checks of `data.check` that no key overrides."""
        return frozenset({"depth_outside_range", "shared_images"} - set(self.accept))

    def read_depth(self, path: Path) -> Tensor:
        """Read a depth map as float32 (H, W), metres, with 0 where it is unknown."""
        return read_depth(path, self.depth_unit, self.depth_void, self.depth_encoding)

    def reading(self) -> dict[str, Any]:
        """Return, as JSON, all that decides how the files are decoded. Keys that are not set are left out."""
        return self.model_dump(mode="json", include={"depth_unit", "depth_void", "depth_encoding"}, exclude_none=True)

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        shares = [share for share in self.splits.values() if isinstance(share, float)]
        if shares and (len(shares) < len(self.splits) or abs(sum(shares) - 1) > 1e-6):
            raise ValueError(f"splits = {self.splits}: give only list files, or only shares that add up to 1")
        return self


class Description(JoinKeys):
    """The content of a dataset.toml that names every file by a pattern."""

    images: _PatternText
    labels: _PatternText | None = None
    bits: StrictInt | None = Field(None, ge=8, le=16)

    classes: tuple[str, ...] = ()
    colours: tuple[Annotated[Colour, PlainValidator(_colour)], ...] = ()
    first_label: StrictInt = Field(0, ge=0, le=HIGHEST_VALUE // 2)
    void: Annotated[tuple[_Stored, ...], BeforeValidator(_listed)] = (255,)
    mapping: dict[_Stored, str] = Field(default_factory=dict)
    transparent: str | None = None

    def domain(self, fallback_name: str) -> Domain:
        return Domain(self.name or fallback_name, self.classes, self.colours, self.depth_range if self.depth else None)

    def unconfirmed(self) -> frozenset[str]:
        checks = {"void", "first_label"} - self.model_fields_set
        if self.mapping:
            checks.discard("first_label")
        return super().unconfirmed() | checks

    def label_code(self) -> LabelCode:
        """Return how the masks store the classes."""
        code = dict.fromkeys(self.void, VOID) | self._classes_by_stored()
        last = self.first_label + len(self.classes) - 1
        stored_as = "those under [mapping]" if self.mapping else f"{self.first_label} to {last}"
        return LabelCode(
            values={key: index for key, index in code.items() if isinstance(key, int)},
            colours={key: index for key, index in code.items() if isinstance(key, tuple)},
            wide=last > 255 and not self.mapping,
            transparent=VOID if self.transparent is None else self.classes.index(self.transparent),
            remedy=f"The classes are {stored_as}: correct classes, first_label, void, colours or [mapping] in "
            "dataset.toml.",
        )

    def reading(self) -> dict[str, Any]:
        code = self.label_code()
        return {
            "values": sorted([value, index] for value, index in code.values.items()),
            "colours": sorted([*colour, index] for colour, index in code.colours.items()),
            **self.model_dump(mode="json", include={"bits", "transparent"}, exclude_none=True),
            **super().reading(),
        }

    def _classes_by_stored(self) -> dict[int | Colour, int]:
        if self.mapping:
            indices = {name: index for index, name in enumerate(self.classes)}
            return {stored: indices[name] for stored, name in self.mapping.items()}
        by_value: dict[int | Colour, int] = dict(enumerate(range(len(self.classes)), self.first_label))
        uses = Counter(self.colours)
        # A colour that two classes share, or that also means void, serves only for drawing.
        distinct = {c: index for index, c in enumerate(self.colours) if uses[c] == 1 and c not in self.void}
        return by_value | distinct

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        for truth, own in _KEYS_OF.items():
            if truth not in keys and (unused := [key for key in own if key in keys]):
                log.warning(f"The dataset has no pattern for {truth}, so this has no effect: {', '.join(unused)}.")
                keys = {key: value for key, value in keys.items() if key not in unused}
        return keys

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.labels and not self.classes:
            raise ValueError("labels is set, but classes is not. Add classes, or remove labels")
        patterns = [text for text in (self.images, self.labels, self.depth) if text]
        if len(set(patterns)) < len(patterns):
            raise ValueError(f"images, labels and depth must be different files, but are {patterns}")
        if "{split}" not in self.images and any("{split}" in text for text in patterns):
            raise ValueError(f"images = {self.images!r} needs {{split}}, since labels or depth has it")
        return self

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.splits and "{split}" in self.images:
            raise ValueError("[splits] and {split} in images both say how to split. Remove one")
        return self

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        check_class_limit(len(self.classes), "classes")
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise ValueError(f"classes names {repeated[0]!r} twice. Rename one, or join them under [mapping]")
        if self.colours and len(self.colours) != len(self.classes):
            raise ValueError(f"colours has {len(self.colours)} entries for {len(self.classes)} classes. Give one each")
        if self.mapping and "first_label" in self.model_fields_set:
            raise ValueError("[mapping] replaces first_label. Remove one")
        if unknown := set(self.mapping.values()) - set(self.classes):
            raise ValueError(f"[mapping] names {min(unknown)!r}, which is not in classes. Add it, or use void")
        if self.transparent is not None and self.transparent not in self.classes:
            raise ValueError(f"transparent = {self.transparent!r} is not in classes. Name a class, or remove the key")
        return self

    @model_validator(mode="after")
    def _check_void(self) -> Self:
        classes = self._classes_by_stored()
        if "void" in self.model_fields_set:
            for stored in filter(classes.__contains__, self.void):
                raise ValueError(
                    f"void has {stored}, which is also the class {self.classes[classes[stored]]!r}. "
                    "Set first_label to the stored value of the first class, or correct void or [mapping]"
                )
        elif len(self.classes) > 255 or (255 in classes and not self.mapping):
            raise ValueError(
                f"with {len(self.classes)} classes, void cannot default to 255. Give it, as in void = [65535] or []"
            )
        return self
