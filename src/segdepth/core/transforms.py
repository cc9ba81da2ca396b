"""Bilinear resizing, corners not aligned, of a whole map or of some of its rows."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.devices import suits_fast_paths


def upsample(maps: Tensor, size: tuple[int, int], rows: slice | None = None) -> Tensor:
    """float (B, C, h, w) at `size`; only `rows` of the result if given."""
    if maps.shape[-2:] == size:
        return maps[..., rows or slice(None), :]
    if rows is None or rows.stop - rows.start == size[0]:
        return F.interpolate(maps, size, mode="bilinear", align_corners=False)
    band = RowChunk(maps.shape[-2], size, rows)
    return band.resize(maps[..., band.source, :])


class RowChunk:
    """Some rows of maps that are resized from `height` rows to `size`.

    Attributes:
        source: The rows of the maps that they are made from.
    """

    def __init__(self, height: int, size: tuple[int, int], rows: slice) -> None:
        sources, self._weights = (part[rows] for part in taps(height, size[0]))
        self._size, self._whole, self._same_height = size, len(sources) == size[0], height == size[0]
        first, stop = (0, height) if self._whole else (int(sources[0, 0]), int(sources[-1, 1]) + 1)
        self.source, self._sources = rows if self._same_height else slice(first, stop), sources - first

    def resize(self, part: Tensor) -> Tensor:
        """The `source` rows, float (B, C, k, w), to the band (B, C, rows, W)."""
        return self._on_a_cpu(part) if suits_fast_paths(part) else self._anywhere(part)

    def _anywhere(self, part: Tensor) -> Tensor:
        if self._whole:  # the usual case on an accelerator: one operation, and nothing comes from the host
            return upsample(part, self._size)
        part = upsample(part, (part.shape[2], self._size[1]))
        if self._same_height:
            return part
        above, below = (part.index_select(2, index) for index in self._sources.to(part.device).unbind(1))
        return above.lerp_(below, self._weights[:, 1:].to(part.device, part.dtype))

    def _on_a_cpu(self, part: Tensor) -> Tensor:
        (batch, channels, count, _), width = part.shape, self._size[1]
        if part.shape[3] != width:
            part = F.interpolate(part.flatten(1, 2), width, mode="linear").unflatten(1, (channels, count))
        if self._same_height:
            return part
        # One pass over the result, in place of three.
        starts = torch.arange(0, batch * channels * count, count, device=part.device).view(-1, 1, 1)
        sources, weights = (starts + self._sources).view(-1, 2), self._weights.repeat(len(starts), 1)
        mixed = F.embedding_bag(sources, part.flatten(0, 2), per_sample_weights=weights, mode="sum")
        return mixed.view(batch, channels, -1, width)


@lru_cache(64)
@torch.inference_mode(False)  # autograd may come to keep what is made from these
def taps(length: int, resized: int) -> tuple[Tensor, Tensor]:
    """Along one axis, each new position's two sources (int64) and their weights (float32): (resized, 2), on the CPU."""
    centres = torch.arange(resized, dtype=torch.float64, device="cpu") + 0.5
    positions = (centres * (length / resized) - 0.5).clamp(min=0)
    before, share = positions.long(), positions.frac().float()
    return torch.stack([before, (before + 1).clamp(max=length - 1)], 1), torch.stack([1 - share, share], 1)
