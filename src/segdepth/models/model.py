"""A trained model: its networks, and all that is needed to use them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from segdepth.core.calibration import Calibration
from segdepth.core.config import Settings
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.ood import MahalanobisDetector
from segdepth.models.network import Network
from segdepth.models.preprocess import Preprocess

DEFAULT_SAMPLES = 10


class SeenFrames(Settings):
    """The frames that a model has seen, each as its id and the digest of its pixels.

    Attributes:
        inherited: The digests of the frames that shaped the model it was fine-tuned from.
    """

    train: dict[str, str] = Field(default_factory=dict)
    validation: dict[str, str] = Field(default_factory=dict)
    calibration: dict[str, str] = Field(default_factory=dict)
    inherited: tuple[str, ...] = ()


def frame_uses(records: Sequence[SeenFrames]) -> dict[str, str]:
    """For each digest, the weightiest use that any of some models has made of that frame."""
    uses: dict[str, str] = {}
    for frames in records:
        uses |= dict.fromkeys(frames.calibration.values(), "calibration")
    for frames in records:
        uses |= dict.fromkeys(frames.validation.values(), "validation")
    for frames in records:
        uses |= dict.fromkeys((*frames.inherited, *frames.train.values()), "training")
    return uses


@dataclass(frozen=True)
class Model:
    """
    Attributes:
        name: For people.
        members: Several make a deep ensemble.
        samples: How many a member with MC dropout draws.
        reference: For the first member's encoder. It counts only while the calibration has a `familiarity`.
        recipe: As its folder records it.
    """

    name: str
    members: tuple[Network, ...]
    domain: Domain
    intake: Preprocess = field(default_factory=Preprocess)
    samples: int = DEFAULT_SAMPLES
    frames: SeenFrames = field(default_factory=SeenFrames)
    calibration: Calibration | None = None
    reference: MahalanobisDetector | None = None
    recipe: Mapping[str, Any] = field(default_factory=dict)

    @property
    def method(self) -> str:
        """How it is sampled, in words."""
        kinds = list(dict.fromkeys(map(self._sampling, self.members)))
        if len(self.members) == 1:
            return kinds[0] or ("single-pass student" if "student_of" in self.recipe else "single pass")
        ensemble = f"deep ensemble of {len(self.members)} members"
        if len(kinds) > 1:
            return f"{ensemble} ({', '.join(kind or 'single pass' for kind in kinds)})"
        return f"{ensemble}; {kinds[0]}" if kinds[0] else ensemble

    def _sampling(self, network: Network) -> str:
        """Empty for a single pass."""
        heads, rate = network.architecture.heads, network.architecture.mc_dropout
        parts = [f"sub-ensemble of {heads} heads"] if heads > 1 else []
        if rate:
            where = " after the frozen encoder" if network.encoder.frozen else ""
            parts.append(f"MC dropout at {100 * rate:g} %{where}, {self.samples} samples")
        return "; ".join(parts)

    @classmethod
    def of(cls, network: Network) -> "Model":
        """A bare network, which takes images whole and has numbers for class names."""
        architecture = network.architecture
        classes = tuple(str(index) for index in range(architecture.classes))
        return cls("network", (network,), Domain("", classes, (), ANY_DEPTH if architecture.depth else None))
