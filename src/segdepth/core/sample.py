"""One stochastic draw: what a member, a head or a dropout pass says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.resizing import upsample

DepthActivation = Literal["none", "relu", "exp"]


@dataclass(frozen=True)
class Sample:
    """Maps at any resolution. They are upsampled first and activated afterwards.

    Attributes:
        logits: float (B, C, h, w).
        probs: float (B, C, h, w), in place of `logits`.
        depth: float (B, h, w); metres once activated.
        depth_var: float (B, h, w); square metres once activated.
        activation: "none" if the depth maps are final; "relu" for the paper's ReLU and Softplus; "exp" if they
            are the logarithms of the depth and of the variance relative to the squared depth.
    """

    logits: Tensor | None = None
    probs: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None
    activation: DepthActivation = "none"

    @property
    def class_scores(self) -> Tensor | None:
        return self.probs if self.logits is None else self.logits

    @property
    def maps(self) -> dict[str, Tensor]:
        """The tensors that it has, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def probs_at(self, size: tuple[int, int], rows: slice | None = None) -> Tensor:
        """float32 (B, C, H, W) probabilities at `size`, or only some rows of them."""
        assert self.class_scores is not None
        scores = upsample(self.class_scores.float(), size, rows)
        return scores if self.logits is None else scores.softmax(1)

    def depth_at(self, size: tuple[int, int], rows: slice | None = None) -> tuple[Tensor, Tensor | None]:
        """float32 (B, H, W) depth in metres and variance in square metres at `size`, or only some rows of them."""
        assert self.depth is not None
        depth = upsample(self.depth[:, None].float(), size, rows)[:, 0]
        if self.depth_var is None:
            return depth, None
        variance = upsample(self.depth_var[:, None].float(), size, rows)[:, 0]
        if self.activation == "relu":
            return F.relu(depth), F.softplus(variance)
        if self.activation == "exp":
            return torch.exp(depth), torch.exp(variance + 2 * depth)
        return depth, variance


def concatenate(samples: Sequence[Sample]) -> Sample:
    """One sample for all their images."""
    maps: dict[str, Any] = {name: torch.cat([sample.maps[name] for sample in samples]) for name in samples[0].maps}
    return replace(samples[0], **maps)
