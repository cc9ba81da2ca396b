"""Edge-aware upsampling and smoothing of the heads' maps."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segdepth.core.devices import suits_fast_paths
from segdepth.models.neck import channels_first, channels_last

_GUIDE_WIDTH = 16


class Upsampler(nn.Module):
    """Convex upsampling: each fine pixel is a weighted mean of the 3×3 cells around it. All heads share the weights.

    A pixel favours the cells that look like it, and those to which the neck assigns it.
    """

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.guide = nn.Sequential(
            nn.Conv2d(3, _GUIDE_WIDTH, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(_GUIDE_WIDTH, _GUIDE_WIDTH, 3, padding=1),
        )
        self.norm = nn.LayerNorm(width)
        self.layout = nn.Linear(width, factor * factor * 9)
        self.key_from_cell = nn.Linear(width, _GUIDE_WIDTH)
        self.key_from_guide = nn.Linear(_GUIDE_WIDTH, _GUIDE_WIDTH)
        nn.init.zeros_(self.layout.weight)
        nn.init.zeros_(self.key_from_cell.weight)
        nn.init.eye_(self.key_from_guide.weight)
        self.layout.bias.data.copy_(_blur(factor))

    def forward(self, cells: Tensor, pixels: Tensor) -> Tensor:
        """Return weights (B, h, w, factor², 9) for a neck's cells (B, h, w, C) and the image (B, 3, H, W), 0 to 1."""
        (batch, height, width, _), factor = cells.shape, self.factor
        cells = self.norm(cells)
        image = F.interpolate(pixels, (2 * factor * height, 2 * factor * width), mode="bilinear", align_corners=False)
        queries = channels_last(self.guide((image - 0.45) / 0.225))
        queries = queries.reshape(batch, height, factor, width, factor, _GUIDE_WIDTH).transpose(2, 3).flatten(3, 4)
        keys = _neighbours(channels_first(self.key_from_cell(cells) + self.key_from_guide(queries.mean(3))))
        # Minus half the squared distance, less the pixel's own norm, which the softmax would cancel.
        similarity = keys @ queries.transpose(3, 4) - 0.5 * keys.square().sum(-1, keepdim=True)
        layout = self.layout(cells).reshape(batch, height, width, factor * factor, 9).transpose(3, 4)
        return (similarity + layout).softmax(3).transpose(3, 4)

    def mix(self, maps: Tensor, weights: Tensor) -> Tensor:
        """Upsample a head's maps (B, C, h, w) to (B, C, factor·h, factor·w)."""
        (batch, channels, height, width), factor = maps.shape, self.factor
        fine = (weights @ _neighbours(maps)).reshape(batch, height, width, factor, factor, channels)
        return channels_first(fine.transpose(2, 3).reshape(batch, height * factor, width * factor, channels))


def _neighbours(maps: Tensor) -> Tensor:
    """Gather the 3×3 neighbours of (B, C, h, w) as (B, h, w, 9, C), repeating the border."""
    padded = channels_last(F.pad(maps, (1, 1, 1, 1), mode="replicate"))
    shifts = (slice(None, -2), slice(1, -1), slice(2, None))
    return torch.stack([padded[:, rows, columns] for rows in shifts for columns in shifts], 3)


def _blur(factor: int) -> Tensor:
    """Return the logits (factor² · 9,) of a Gaussian blur, from which training starts."""
    offsets = (torch.arange(factor) + 0.5) / factor - 0.5
    squared = (offsets[:, None] - torch.tensor([-1.0, 0.0, 1.0])).square()
    return -2 * (squared[:, None, :, None] + squared[None, :, None, :]).flatten()


_COLOUR_DEVIATION = 0.04  # of the range from black to white


class Smoothing:
    """A joint bilateral filter of `radius` for maps of `size`, guided by `pixels`. It removes the encoder's grid."""

    def __init__(self, pixels: Tensor, size: tuple[int, int], radius: int) -> None:
        self.size, self.radius = size, radius
        guide = F.interpolate(pixels, size, mode="bilinear", align_corners=False, antialias=True)
        colours = (torch.cat(self._shifted(guide.contiguous())) - guide).square().mean(2, keepdim=True)
        steps = (torch.arange(-radius, radius + 1, device=pixels.device) / radius).square()
        places = (steps[:, None] + steps).view(-1, 1, 1, 1, 1)
        self.weights = (-0.5 * (colours / _COLOUR_DEVIATION**2 + places)).softmax(0)  # (neighbours, B, 1, h, w)

    def __call__(self, maps: Tensor) -> Tensor:
        """Filter float (B, C, h, w)."""
        if suits_fast_paths(maps):  # one pass over the maps, in place of one for each neighbour
            (sources, weights), cells = self._bags, channels_last(maps).contiguous()
            mixed = F.embedding_bag(sources, cells.flatten(0, 2), per_sample_weights=weights, mode="sum")
            return channels_first(mixed.view(cells.shape))
        rows, row_weights = self._shifted(maps.contiguous()), self.weights.chunk(2 * self.radius + 1)
        total = rows[0] * row_weights[0]
        for row, weight in zip(rows[1:], row_weights[1:], strict=True):
            total = total.addcmul(row, weight)
        return total.sum(0)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        """The index and the weight of each pixel's neighbours, both (B · h · w, neighbours)."""
        indices = torch.arange(self.weights[0].numel(), dtype=torch.int32, device="cpu").view(self.weights.shape[1:])
        return torch.cat(self._shifted(indices)).flatten(1).T.contiguous(), self.weights.flatten(1).T.contiguous()

    def _shifted(self, maps: Tensor) -> list[Tensor]:
        """Return the neighbours in each row of the filter, as (2 · radius + 1, B, C, h, w)."""
        padded, (height, width) = F.pad(maps, (self.radius,) * 4, mode="replicate"), self.size
        starts = range(2 * self.radius + 1)
        columns = torch.stack([padded[..., left : left + width] for left in starts])
        return [columns[..., top : top + height, :] for top in starts]
