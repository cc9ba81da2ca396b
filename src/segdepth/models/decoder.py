"""SegFormer's all-MLP decoder, with its linear layers folded together."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segdepth.models.neck import channels_first, channels_last


class Decoder(nn.Module):
    """Has the parameters of the paper's decoder, and gives its outputs and gradients.

    The paper projects each stage, upsamples, concatenates and fuses. All of that is linear, so each projection is
    multiplied by its block of the fuse matrix and applied before upsampling; the concatenation never exists.
    """

    def __init__(self, channels: Sequence[int], width: int, outputs: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(count, width) for count in channels)
        self.fuse = nn.Linear(len(channels) * width, width, bias=False)  # its columns run from coarse to fine
        self.norm = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Conv2d(width, outputs, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Decode maps (B, channels[i], h, w), finest first, to (B, outputs, h, w) at the finest one's size."""
        size, (weights, bias) = features[0].shape[-2:], self.fold()
        total = channels_first(F.linear(channels_last(features[0]), weights[0], bias))
        for feature, weight in zip(features[1:], weights[1:], strict=True):
            part = channels_first(F.linear(channels_last(feature), weight))
            if part.shape[-2:] != size:
                part = F.interpolate(part, size, mode="bilinear", align_corners=False)
            total = total + part
        return self.output(self.dropout(F.relu(self.norm(total), inplace=True)))

    def fold(self) -> tuple[list[Tensor], Tensor]:
        """Return each stage's folded weight (width, channels[i]), finest first, and the bias (width,) of their sum."""
        blocks = self.fuse.weight.split(self.fuse.out_features, dim=1)[::-1]
        layers = cast(Sequence[nn.Linear], self.projections)
        weights = [block @ layer.weight for block, layer in zip(blocks, layers, strict=True)]
        return weights, self.fuse(torch.cat([layer.bias for layer in reversed(layers)]))

    def fold_with_norm(self) -> tuple[list[Tensor], Tensor]:
        """Return `fold()` with the BatchNorm of evaluation mode folded in too."""
        norm, (weights, bias) = self.norm, self.fold()
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return [weight * scale[:, None] for weight in weights], (bias - norm.running_mean) * scale + norm.bias
