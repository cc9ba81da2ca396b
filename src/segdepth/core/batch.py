"""Images of one size and from one camera, as a model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.example import Example


@dataclass(frozen=True)
class Batch:
    """A stack of images.

    Attributes:
        images: uint8 (B, H, W, 3), RGB.
        examples: The B examples that they came from, with their ids and ground truth. Empty for bare images.
        camera: For all the images; None if it is unknown.
    """

    images: Tensor
    examples: Sequence[Example] = ()
    camera: Camera | None = None

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        """Stack examples that have one size and one camera."""
        return cls(torch.stack([example.image for example in examples]), examples, examples[0].camera)
