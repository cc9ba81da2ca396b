"""Images of one size, as a model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from segdepth.core.example import Example


@dataclass(frozen=True)
class Batch:
    """A stack of images.

    Attributes:
        images: uint8 (B, H, W, 3), RGB.
        examples: The B examples that they came from, with their ids and ground truth. Empty for bare images.
    """

    images: Tensor
    examples: Sequence[Example] = ()

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        """Stack examples whose images have one size."""
        return cls(torch.stack([example.image for example in examples]), examples)
