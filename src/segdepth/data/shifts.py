"""Simulated distribution shifts for any dataset: fog, rain and image corruptions."""

import io
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from PIL import Image, ImageFilter

from segdepth.core.devices import derive_seed
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.data.dataset import Split
from segdepth.data.weather import RAIN_LEVELS, STREET_DEPTH, Fog, Rain, median_depth, no_depth_error, to_bytes

_NOUNS = {"dark": "darkness", "jpeg": "JPEG compression"}
_MAX_JPEG_SIDE = 65_500


class Effect(Protocol):
    """A change to an image, as a dataclass whose fields are recorded with the result."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        """Return the changed image, uint8 (H, W, 3)."""


@dataclass(frozen=True)
class Shift:
    """An effect with its name and seed.

    Attributes:
        kind: "fog", "rain", "noise", "blur", "dark" or "jpeg".
        strength: In words, such as "level 2".
    """

    kind: str
    strength: str
    effect: Effect
    seed: int

    @property
    def label(self) -> str:
        """Return a name for reports, such as "simulated rain, level 2"."""
        return f"simulated {_NOUNS.get(self.kind, self.kind)}, {self.strength}"

    @property
    def settings(self) -> dict[str, Any]:
        """Return everything that decides the images, as JSON."""
        return {"kind": self.kind, "label": self.label, "simulated": True, "seed": self.seed} | asdict(self.effect)

    def __call__(self, example: Example) -> Example:
        """Return the example with a changed image. What is random depends only on the seed and the example's id."""
        rng = np.random.default_rng(derive_seed(self.seed, self.kind, example.id))
        return replace(example, image=torch.from_numpy(self.effect(example, rng)))


@dataclass(frozen=True)
class Noise:
    """Gaussian noise, independent for each pixel and channel. The deviation is a share of white."""

    deviation: float

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        values = rng.standard_normal(example.image.shape, dtype=np.float32)
        values *= 255 * self.deviation
        values += example.image.numpy()
        return to_bytes(values)


@dataclass(frozen=True)
class Blur:
    """Gaussian blur. The deviation is a share of the image's diagonal, so that resizing keeps the strength."""

    deviation: float

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        blur = ImageFilter.GaussianBlur(self.deviation * math.hypot(*example.image.shape[:2]))
        return np.array(Image.fromarray(example.image.numpy()).filter(blur))


@dataclass(frozen=True)
class Darkness:
    """Underexposure. Each stop halves the light, which is the stored value to the power of 2.2."""

    stops: float

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        return to_bytes(example.image.numpy() * np.float32(0.5 ** (self.stops / 2.2)))


@dataclass(frozen=True)
class Compression:
    """A round trip through JPEG."""

    quality: int

    def __call__(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        if (side := max(example.image.shape)) > _MAX_JPEG_SIDE:
            raise SegdepthError(
                f"{example.id} has a side of {side} pixels, and JPEG holds {_MAX_JPEG_SIDE}. Cut it into tiles."
            )
        file = io.BytesIO()
        Image.fromarray(example.image.numpy()).save(file, "JPEG", quality=self.quality)
        return np.array(Image.open(file))


_CHOICES = (
    "fog:GRADE (0.125, 0.25 and 0.5 are about the paper's three; 1.5 is dense), fog:beta=B (in 1/m), "
    "rain:1 to rain:3, rain:paper=1 to rain:paper=3 (not scaled to the dataset), "
    "or noise, blur, dark or jpeg with a level from 1 to 5, as in noise:3"
)

_CORRUPTIONS: dict[str, list[Effect]] = {
    "noise": [Noise(deviation) for deviation in (0.02, 0.04, 0.08, 0.13, 0.2)],
    "blur": [Blur(deviation) for deviation in (0.0015, 0.003, 0.005, 0.008, 0.012)],
    "dark": [Darkness(stops) for stops in (2, 3, 4, 5, 6)],
    "jpeg": [Compression(quality) for quality in (40, 25, 15, 10, 5)],
}


def make_shift(text: str, split: Split, seed: int) -> Shift:
    """Return the shift that a text such as "fog:0.5" names. Fog and rain read a few frames of the split."""
    kind, _, strength = (part.strip() for part in text.lower().partition(":"))
    key, _, value = (part.strip() for part in strength.rpartition("="))
    number = _number(value)
    if kind == "fog" and key in ("", "beta") and 0 < number < math.inf:
        median, sky = _median_and_sky(kind, split)
        if key:
            return Shift(kind, f"β = {number:g}/m", Fog(number, median, sky), seed)
        return Shift(kind, f"grade {number:g}", Fog(number / median, median, sky), seed)
    if kind == "rain" and key in ("", "paper") and number in RAIN_LEVELS:
        median, sky = _median_and_sky(kind, split)
        rain = Rain.at_level(int(number), 1 if key else median / STREET_DEPTH, median, sky)
        return Shift(kind, f"level {number:g}" + (" in the paper's metres" if key else ""), rain, seed)
    if kind in _CORRUPTIONS and not key and number in range(1, len(_CORRUPTIONS[kind]) + 1):
        return Shift(kind, f"level {number:g}", _CORRUPTIONS[kind][int(number) - 1], seed)
    raise SegdepthError(f"{argument('shift', text)} is no shift. Choose {_CHOICES}.")


def _number(text: str) -> float:
    """Parse a float, or return NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _median_and_sky(kind: str, split: Split) -> tuple[float, int | None]:
    """Return the split's median depth in metres and its sky class. Refuse now what would fail in mid-run."""
    if split.domain.depth_range is None:
        raise no_depth_error(kind, f"{split.domain.name} has none")
    where = f"the split {split.name!r} of {split.domain.name}"
    if lacking := [frame.id for frame in split.frames() if not frame.has("depth")]:
        raise no_depth_error(
            kind, f"{where} has none for {len(lacking)} of its {len(split)} frames, such as {lacking[0]}"
        )
    median = median_depth(split)
    if median is None:
        raise no_depth_error(
            kind, f"the frames sampled from {where} have none in depth_range = {split.domain.depth_range}"
        )
    names = [name.strip().lower() for name in split.domain.classes]
    return median, names.index("sky") if "sky" in names else None
