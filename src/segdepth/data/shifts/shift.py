"""A simulated condition, ready to be applied to scenes."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from segdepth.core.scene import Example
from segdepth.core.seeding import derive_seed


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
