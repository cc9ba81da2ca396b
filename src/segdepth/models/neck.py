"""A trainable part between the encoder and light heads, which all heads of both tasks share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from segdepth.core.config import Settings

_CONTEXT_WIDTH = 64


class NeckSettings(Settings):
    """The recipe's [neck].

    Attributes:
        width: Its channels. With 0 there is no neck, and each head is the paper's decoder.
        stages: Each has two blocks that mix neighbouring cells, and one that mixes the whole image.
        dropout: The share of the encoder's channels that is dropped in training.
        upsample: By how much the heads' maps are enlarged along the image's edges; 1 for not at all.
    """

    width: int = Field(0, ge=0, le=4096)
    stages: int = Field(2, ge=0, le=64)
    dropout: float = Field(0.1, ge=0, lt=1)
    upsample: int = Field(4, ge=1, le=16)


def channels_last(maps: Tensor) -> Tensor:
    """View (B, C, h, w) as (B, h, w, C)."""
    return maps.permute(0, 2, 3, 1)


def channels_first(cells: Tensor) -> Tensor:
    """View (B, h, w, C) as (B, C, h, w)."""
    return cells.permute(0, 3, 1, 2)


def normalised(features: Sequence[Tensor]) -> list[Tensor]:
    """Return maps (B, C, h, w) with each cell's channels at a mean of 0 and a variance of 1."""
    return [channels_first(F.layer_norm(channels_last(maps), (int(maps.shape[1]),))) for maps in features]


class Neck(nn.Module):
    """Projects the encoder's maps to one width, adds positions, and mixes them locally and globally."""

    def __init__(self, channels: Sequence[int], settings: NeckSettings, uses_camera: bool = False) -> None:
        super().__init__()
        width = settings.width
        # Whole channels drop: a draw for each element would cost as much as the projections.
        self.dropout = nn.Dropout2d(settings.dropout)
        self.projections = nn.ModuleList(nn.Linear(count, width) for count in channels)
        self.position = nn.Linear(4, width)
        self.blocks = nn.Sequential(*(kind(width) for kind in (_Local, _Context, _Local) * settings.stages))
        self.camera = nn.Linear(4, width) if uses_camera else None
        for parameter in self.camera.parameters() if self.camera else ():
            nn.init.zeros_(parameter)  # so that a neck that is fine-tuned starts with the outputs that it had

    def forward(self, features: Sequence[Tensor], lens: Tensor | None = None) -> Tensor:
        """Turn `normalised` maps (B, channels[i], h, w), finest first, into cells (B, h, w, width) of the first's size.

        Args:
            lens: float32 (B, 4), for a neck that uses the camera: the tangents of half the vertical and horizontal
                fields of view, the logarithm of the zoom, and 1 if the camera is known or else 0.
        """
        positions = _positions(features[0])
        cells = self.position(positions)
        if self.camera is not None:
            assert lens is not None
            angles = (positions[..., :2] * lens[:, None, None, :2]).atan()  # of each cell's ray, from the optical axis
            cells = cells + self.camera(torch.cat([angles, lens[:, None, None, 2:].expand_as(angles)], -1))
        for feature, projection in zip(features, self.projections, strict=True):
            cells = cells + _resize(projection(channels_last(self.dropout(feature))), cells)
        return self.blocks(cells)


class LightHead(nn.Module):
    """A perceptron on each of a neck's cells: (B, h, w, width) to (B, outputs, h, w)."""

    def __init__(self, width: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Dropout(0))
        self.output = nn.Linear(hidden, outputs)

    def forward(self, cells: Tensor) -> Tensor:
        return channels_first(self.output(self.hidden(cells)))


class _Local(nn.Module):
    """Mixes each cell with its eight neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, cells: Tensor) -> Tensor:
        return cells + self.mlp(cells + channels_last(self.spatial(channels_first(cells))))


class _Context(nn.Module):
    """Adds global context, computed on a grid three times coarser. Depth needs it for its scale."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = _CONTEXT_WIDTH
        self.pool = nn.AvgPool2d(3, stride=3, padding=1, count_include_pad=False)
        self.reduce = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU())
        self.whole = nn.Linear(inner, inner)
        self.spatial = nn.Sequential(
            nn.Conv2d(inner, inner, 3, padding=1), nn.GELU(), nn.Conv2d(inner, inner, 3, padding=1), nn.GELU()
        )
        self.expand = nn.Linear(inner, width)

    def forward(self, cells: Tensor) -> Tensor:
        coarse = self.reduce(channels_last(self.pool(channels_first(cells))))
        coarse = coarse + self.whole(coarse.mean((1, 2), keepdim=True))
        return cells + _resize(self.expand(coarse + channels_last(self.spatial(channels_first(coarse)))), cells)


def _positions(like: Tensor) -> Tensor:
    """Return float32 (1, h, w, 4): each cell's row and column from −1 to 1, and their squares."""
    axes = [(2 * torch.arange(length, device=like.device) + 1) / length - 1 for length in like.shape[-2:]]
    rows, columns = torch.meshgrid(*axes, indexing="ij")
    return torch.stack([rows, columns, rows.square(), columns.square()], -1)[None]


def _resize(cells: Tensor, like: Tensor) -> Tensor:
    if cells.shape[1:3] == like.shape[1:3]:
        return cells
    return channels_last(F.interpolate(channels_first(cells), like.shape[1:3], mode="bilinear", align_corners=False))
