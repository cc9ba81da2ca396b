"""A trained model: its networks, and all that is needed to use them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from segdepth.core.calibration import Calibration
from segdepth.core.config import Settings
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.ood import MahalanobisDetector
from segdepth.core.prediction import DepthKind
from segdepth.models.member import Member
from segdepth.models.network import Network
from segdepth.models.preprocess import FlipsAndScales, Preprocess
from segdepth.storage.fingerprint import fingerprint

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
    """Return how each frame was used, by its hash. Training outranks validation, which outranks calibration."""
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
    """Members with their classes, preprocessing and calibration.

    Attributes:
        name: For messages and reports.
        members: Several make a deep ensemble.
        samples: How many a member with MC dropout draws.
        detector: For the first member's encoder. It counts only while the calibration has a `familiarity`.
        recipe: As its folder records it.
        source: The name or path that it was opened by; empty if it was made in memory.
        augmentation: Its flips and scales at test time.
        calibrated_weights: Its `weights_digests` when it was calibrated. A user may go on training a wrapped module.
    """

    name: str
    members: tuple[Member, ...]
    domain: Domain
    preprocess: Preprocess = field(default_factory=Preprocess)
    samples: int = DEFAULT_SAMPLES
    frames: SeenFrames = field(default_factory=SeenFrames)
    calibration: Calibration | None = None
    detector: MahalanobisDetector | None = None
    recipe: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    augmentation: FlipsAndScales = field(default_factory=FlipsAndScales)
    calibrated_weights: tuple[str | None, ...] = ()

    @property
    def method(self) -> str:
        """How it is sampled, in words."""
        kinds = list(dict.fromkeys(member.describe_sampling(self.samples) for member in self.members))
        ensemble = f"deep ensemble of {len(self.members)} members"
        if len(self.members) == 1:
            parts = kinds
        elif len(kinds) == 1:
            parts = [ensemble, *kinds]
        else:
            parts = [f"{ensemble} ({', '.join(kind or 'single pass' for kind in kinds)})"]
        single = "single-pass student" if "student_of" in self.recipe else "single pass"
        return "; ".join(filter(None, [*parts, self.augmentation.describe()])) or single

    @property
    def input_fingerprint(self) -> dict[str, Any]:
        """The settings that decide what its members are shown, as JSON."""
        return fingerprint(self.preprocess) | fingerprint(self.augmentation)

    @property
    def input_description(self) -> str:
        """The size at which its members see an image, in words."""
        return ", ".join(dict.fromkeys(member.describe_input(self.preprocess) for member in self.members))

    def weights_digests(self) -> tuple[str | None, ...]:
        """Return each member's `weights_digest`."""
        return tuple(member.weights_digest() for member in self.members)

    @property
    def depth_kind(self) -> DepthKind:
        """What its depth maps hold. Only "metric" is metres."""
        return self.members[0].depth_kind

    @property
    def networks(self) -> tuple[Network, ...]:
        """The members, for work that only our own networks support: training them further."""
        networks = tuple(member for member in self.members if isinstance(member, Network))
        if len(networks) < len(self.members):
            raise SegdepthError(
                f"{self.name} was not built by segdepth, so segdepth cannot train it. Use your own loop."
            )
        return networks

    @property
    def uses_camera(self) -> bool:
        """Whether its depth depends on the camera that it is given."""
        return any(member.focal_range for member in self.members)

    @property
    def is_stochastic(self) -> bool:
        """Whether any member draws random samples."""
        return any(member.is_stochastic for member in self.members)

    @classmethod
    def of(cls, member: Member) -> "Model":
        """Wrap a bare member. It takes images at their own size, and has numbers for class names."""
        classes = tuple(str(index) for index in range(member.classes))
        return cls("network", (member,), Domain("", classes, (), ANY_DEPTH if member.has_depth else None))
