"""What the fast paths share: dropout masks for a CPU, and checks that a module is unmodified."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from segdepth.models.decoder import Decoder

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LAYERS = (Decoder, nn.ModuleList, nn.Identity, nn.Linear, nn.Conv2d, nn.LayerNorm, nn.BatchNorm2d, nn.Dropout)


def is_unmodified(model: nn.Module) -> bool:
    """Return whether a module has no hooks, and no layers of other kinds, such as adapters."""
    return all(_is_plain_layer(module) and not _has_hooks(module) for module in model.modules())


def has_only_known_code(model: nn.Module) -> bool:
    """Return whether a module has no hooks, and only layers of torch, transformers and segdepth."""
    packages = ("torch.nn.modules.", "transformers.", "segdepth.")
    return all(type(module).__module__.startswith(packages) and not _has_hooks(module) for module in model.modules())


def child_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}


def _is_plain_layer(module: nn.Module) -> bool:
    if type(module) is nn.BatchNorm2d:
        return module.affine and module.running_mean is not None
    if type(module) is nn.Conv2d:
        return module.bias is not None
    return type(module) in _LAYERS or _is_from_transformers(type(module))


def _has_hooks(module: nn.Module) -> bool:
    """Return whether it has hooks other than those with which transformers collects its outputs."""
    return not all(_is_from_transformers(hook) for kind in _HOOKS for hook in getattr(module, kind).values())


def _is_from_transformers(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


_LEVELS = 2**16


class Masks:
    """The masks for one use of one dropout. They are the same however the tensor is cut into chunks of whole rows.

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
        """Return a copy that draws the same masks from the start."""
        return Masks(self._rate, self._seed)

    def draw(self, shape: torch.Size) -> Tensor:
        """Return the next float32 mask: 0 where a value is dropped, and elsewhere the factor that keeps the mean."""
        assert self._bits is not None
        words = self._bits.random_raw((*shape[:-1], math.ceil(shape[-1] / 4)))
        levels = torch.from_numpy(words.view(np.int16))[..., : shape[-1]]
        return levels.float().ge_(self._dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - self._dropped))

    def __call__(self, values: Tensor) -> Tensor:
        """Return float32 values with the next mask applied."""
        return self.draw(values.shape).mul_(values) if self else values


def masks_of(dropout: torch.nn.Dropout) -> Masks:
    return Masks(dropout.p if dropout.training else 0)
