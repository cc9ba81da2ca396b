"""The measured pixels of a map of known depths."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from segdepth.core.errors import SegdepthError, argument

KnownDepth = Tensor | np.ndarray

_ALL_POINTS = 256  # up to so many measurements all represent the map
_CELLS = 600  # of more, one does from each of about so many cells of the image
_RADIUS = 2  # pixels each way: a measurement's neighbourhood
_AGREEMENT = 0.1  # neighbours agree within this share of the depth, plus twice the noise


@dataclass(frozen=True)
class Measurements:
    """N measured pixels, in row order.

    Attributes:
        known: float32 (H, W), metres, with 0 where there is no measurement.
        rows, columns: int64 (N,).
        noise: Their standard deviation, as a share of the depth.
    """

    known: Tensor
    rows: Tensor
    columns: Tensor
    noise: float

    @classmethod
    def of(cls, known: KnownDepth, noise: float, size: torch.Size, device: torch.device) -> Self:
        """Check a user's map for an image of `size`, and find its measurements."""
        name = argument("known_depth")
        if not isinstance(noise, int | float | np.floating) or not 0 <= noise <= 1:
            given = argument("known_depth_noise", noise)
            raise SegdepthError(f"{given} is not possible. Give a share of the depth, such as 0.01 for 1 %.")
        if not isinstance(known, Tensor | np.ndarray) or "float" not in str(known.dtype):
            raise SegdepthError(
                f"{name} takes an array of floats, in metres, and got {getattr(known, 'dtype', type(known).__name__)}. "
                "Convert it, as in millimetres / 1000."
            )
        if known.shape != size:
            raise SegdepthError(
                f"{name} has the shape {tuple(known.shape)}, and the image {tuple(size)}. "
                "Project the measurements into the image, with 0 at every other pixel."
            )
        if isinstance(known, np.ndarray):
            known = torch.from_numpy(np.array(np.ma.filled(known, 0), np.float32))
        known = known.detach().float().to(device).nan_to_num(0, 0, 0)
        if (least := float(known.min())) < 0:
            raise SegdepthError(f"{name} holds the negative depth {least:g}. Use 0 or NaN where nothing was measured.")
        rows, columns = known.nonzero().T
        return cls(known, rows, columns, float(noise))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor) -> "Measurements":
        return Measurements(self.known, self.rows[index], self.columns[index], self.noise)

    @property
    def pixels(self) -> tuple[Tensor, Tensor]:
        """The index that takes their N values from a map (H, W)."""
        return self.rows, self.columns

    @property
    def depths(self) -> Tensor:
        """float32 (N,), metres."""
        return self.known[self.pixels]

    def representatives(self) -> Tensor:
        """Return the indices of a bounded subset that covers the image, without those that neighbours contradict."""
        indices = torch.arange(len(self), device=self.known.device)
        if len(self) <= _ALL_POINTS:
            return indices
        height, width = self.known.shape
        down = min(max(round(math.sqrt(_CELLS * height / width)), 1), _CELLS)
        across = _CELLS // down
        cells = self.rows * down // height * across + self.columns * across // width
        shuffled = indices * 2654435761 % 2**30 * len(self) + indices  # a hash, so that every device picks the same
        picked = cells.new_full((_CELLS,), -1).scatter_reduce(0, cells, shuffled, "amax")
        picked = picked[picked >= 0] % len(self)
        neighbours, agreeing = self[picked].votes()
        outvoted = (neighbours >= 3) & (3 * agreeing < neighbours)
        return picked if outvoted.float().mean() > 0.5 else picked[~outvoted]  # so many: the map is only noisy

    def votes(self) -> tuple[Tensor, Tensor]:
        """Return how many other pixels near each are measured, and how many of those agree with it, each int64 (N,)."""
        padded, own = pad(self.known, [_RADIUS] * 4), self.depths[:, None]
        offsets = torch.arange(2 * _RADIUS + 1, device=padded.device)
        neighbours, agreeing = torch.full_like(self.rows, -1), torch.full_like(self.rows, -1)  # each finds itself too
        for down in range(2 * _RADIUS + 1):
            others = padded[self.rows[:, None] + down, self.columns[:, None] + offsets]
            neighbours += (others > 0).sum(1)
            agreeing += ((others > 0) & ((others - own).abs() <= (_AGREEMENT + 2 * self.noise) * own)).sum(1)
        return neighbours, agreeing
