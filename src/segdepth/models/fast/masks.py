"""Dropout from 16 random bits for each value. torch's own draws cost a CPU more than the layers between them."""

import math

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


class Masks:
    """The masks for one use of one dropout. They are the same however the tensor is cut into bands of whole rows.

    Args:
        rate: The share that is dropped; it is rounded to a multiple of 1/65536.
        seed: Default: drawn from torch's generator, so that seeding torch settles the masks.
    """

    def __init__(self, rate: float, seed: int | None = None) -> None:
        self._rate, self._dropped = rate, min(round(rate * _LEVELS), _LEVELS - 1)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if self._dropped else 0
        self._seed, self._bits = seed, np.random.SFC64(seed) if self._dropped else None

    def __bool__(self) -> bool:
        return self._bits is not None

    def again(self) -> "Masks":
        """The same masks, from the first."""
        return Masks(self._rate, self._seed)

    def draw(self, shape: torch.Size) -> Tensor:
        """float32: 0 for each of the next values that is dropped, and the factor that keeps the mean for the rest."""
        assert self._bits is not None
        words = self._bits.random_raw((*shape[:-1], math.ceil(shape[-1] / 4)))
        levels = torch.from_numpy(words.view(np.int16))[..., : shape[-1]]
        return levels.float().ge_(self._dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - self._dropped))

    def __call__(self, values: Tensor) -> Tensor:
        """The next float32 values after dropout. They are left as they were."""
        return self.draw(values.shape).mul_(values) if self else values


def masks_of(dropout: torch.nn.Dropout) -> Masks:
    return Masks(dropout.p if dropout.training else 0)
