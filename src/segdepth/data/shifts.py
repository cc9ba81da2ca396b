"""Simulated distribution shifts for any dataset: fog, rain and camera faults."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from segdepth.core.devices import derive_seed
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.data.corruptions import Blur, Compression, Darkness, Noise
from segdepth.data.dataset import Split
from segdepth.data.weather import RAIN_LEVELS, STREET_DEPTH, Fog, Rain, median_depth, no_depth


class Effect(Protocol):
    """A dataclass whose fields are the numbers that a result should record."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __call__(self, scene: Example, rng: np.random.Generator) -> np.ndarray:
        """The changed image, uint8 (H, W, 3)."""


@dataclass(frozen=True)
class Shift:
    """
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
        """For people, such as "simulated rain, level 2"."""
        return f"simulated {_NOUNS.get(self.kind, self.kind)}, {self.strength}"

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the images, as JSON values."""
        return {"kind": self.kind, "label": self.label, "simulated": True, "seed": self.seed} | asdict(self.effect)

    def __call__(self, scene: Example) -> Example:
        """The scene with another image. What is random depends on the seed and the scene's id alone."""
        rng = np.random.default_rng(derive_seed(self.seed, self.kind, scene.id))
        return replace(scene, image=torch.from_numpy(self.effect(scene, rng)))


_NOUNS = {"dark": "darkness", "jpeg": "JPEG compression"}


CHOICES = (
    "fog:GRADE (0.125, 0.25 and 0.5 are about the paper's three; 1.5 is dense), fog:beta=B (in 1/m), "
    "rain:1 to rain:3, rain:paper=1 to rain:paper=3 (not scaled to the dataset), "
    "or noise, blur, dark or jpeg with a level from 1 to 5, as in noise:3"
)

_FAULTS: dict[str, list[Effect]] = {
    "noise": [Noise(deviation) for deviation in (0.02, 0.04, 0.08, 0.13, 0.2)],
    "blur": [Blur(deviation) for deviation in (0.0015, 0.003, 0.005, 0.008, 0.012)],
    "dark": [Darkness(stops) for stops in (2, 3, 4, 5, 6)],
    "jpeg": [Compression(quality) for quality in (40, 25, 15, 10, 5)],
}


def make_shift(text: str, split: Split, seed: int) -> Shift:
    """The shift that a text such as "fog:0.5" names (see `CHOICES`). Fog and rain read a few frames of the split."""
    kind, _, strength = (part.strip() for part in text.lower().partition(":"))
    key, _, value = (part.strip() for part in strength.rpartition("="))
    number = _number(value)
    if kind == "fog" and key in ("", "beta") and 0 < number < math.inf:
        median, sky = _survey(kind, split)
        if key:
            return Shift(kind, f"β = {number:g}/m", Fog(number, median, sky), seed)
        return Shift(kind, f"grade {number:g}", Fog(number / median, median, sky), seed)
    if kind == "rain" and key in ("", "paper") and number in RAIN_LEVELS:
        median, sky = _survey(kind, split)
        rain = Rain.at_level(int(number), 1 if key else median / STREET_DEPTH, median, sky)
        return Shift(kind, f"level {number:g}" + (" in the paper's metres" if key else ""), rain, seed)
    if kind in _FAULTS and not key and number in range(1, len(_FAULTS[kind]) + 1):
        return Shift(kind, f"level {number:g}", _FAULTS[kind][int(number) - 1], seed)
    raise SegdepthError(f"--shift {text!r} is no shift. Choose {CHOICES}.")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _survey(kind: str, split: Split) -> tuple[float, int | None]:
    """The split's median depth in metres and its label for the sky. Refuses now what would fail in mid-run."""
    if split.domain.depth_range is None:
        raise no_depth(kind, f"{split.domain.name} has none")
    where = f"the split {split.name!r} of {split.domain.name}"
    if lacking := [frame.id for frame in split.frames() if not frame.has("depth")]:
        raise no_depth(kind, f"{where} has none for {len(lacking)} of its {len(split)} frames, such as {lacking[0]}")
    median = median_depth(split)
    if median is None:
        raise no_depth(kind, f"the frames sampled from {where} have none in depth_range = {split.domain.depth_range}")
    names = [name.strip().lower() for name in split.domain.classes]
    return median, names.index("sky") if "sky" in names else None


__all__ = ["CHOICES", "Shift", "make_shift"]
