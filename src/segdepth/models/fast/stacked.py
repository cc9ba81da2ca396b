"""Heads and members as batched products, for a GPU: the number of operations does not grow with theirs."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from segdepth.models.decoder import Decoder
from segdepth.models.fast.layers import has_only_known_code
from segdepth.models.neck import channels_first, channels_last

M = TypeVar("M", bound=nn.Module)

_STACK_PIXELS = 3 * 2**20  # ten passes at 480×640, for which MiT-B2's heads need about 1.2 GB
_STACK_WEIGHTS = 320_000_000  # ten such networks


def stacks(count: int, pixels: Tensor, passes: int = 1, weights: int = 1) -> list[slice]:
    """Split `count` parts into groups of bounded memory.

    Args:
        passes: How many each part makes over the images `pixels`, (B, 3, H, W).
        weights: How many each part has. Stacking copies them.
    """
    step = max(1, min(_STACK_PIXELS // (passes * pixels[:, 0].numel()), _STACK_WEIGHTS // weights))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def are_alike(modules: Sequence[nn.Module]) -> bool:
    """Return whether modules differ only in their weights, and have only layers that `map_modules` can batch."""
    return all(map(has_only_known_code, modules)) and (len(modules) == 1 or len(set(map(repr, modules))) == 1)


def map_modules(function: Callable[[M], Any], modules: Sequence[M]) -> Any:
    """Return `function(module)` for modules that `are_alike`, with a new first axis on each tensor of the result."""
    if len(modules) == 1:
        return tree_map(lambda tensor: tensor[None], function(modules[0]))
    calls = [_Call(function, module) for module in modules]
    states = [dict(chain(call.named_parameters(), call.named_buffers())) for call in calls]
    differing = [name for name, tensor in states[0].items() if any(state[name] is not tensor for state in states)]
    if not differing:  # one module, given several times
        return tree_map(lambda tensor: tensor.expand(len(modules), *tensor.shape), function(modules[0]))
    stacked = {name: torch.stack([state[name] for state in states]) for name in differing}
    return torch.vmap(lambda state: torch.func.functional_call(calls[0], state, ()))(stacked)


class _Call(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run any function of a module."""

    def __init__(self, function: Callable[[Any], Any], module: nn.Module) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self) -> Any:
        return self.function(self.module)


def run_decoders(heads: Sequence[Decoder], features: Sequence[Tensor]) -> Tensor:
    """Return each `head(features)` in evaluation mode, as (heads, B, outputs, h, w).

    Bilinear upsampling is a matrix product along each axis. The second one also adds up the coarse stages.
    """
    weights, bias, output_weight, output_bias = map_modules(_weights, heads)
    count, (batch, _, height, width), channels = len(heads), features[0].shape, bias.shape[1]

    def project(stage: int) -> Tensor:
        cells = channels_last(features[stage]).flatten(0, 2)
        return torch.bmm(cells.expand(count, -1, -1), weights[stage].mT)

    def widen(stage: int) -> Tensor:
        part = project(stage)
        if stage == len(features) - 1:
            part = part + bias[:, None].to(part.dtype)  # upsampling keeps a constant
        high, wide = features[stage].shape[2:]
        rows = part.view(-1, wide, channels)
        return torch.bmm(_upsampling(wide, width, part).expand(len(rows), -1, -1), rows).view(count * batch, high, -1)

    down = torch.cat([_upsampling(maps.shape[2], height, maps) for maps in features[1:]], 1)
    total = torch.bmm(down.expand(count * batch, -1, -1), torch.cat([widen(i) for i in range(1, len(features))], 1))
    hidden = heads[0].dropout(total.view(count, -1, channels).add_(project(0)).relu_())
    scores = torch.bmm(hidden, output_weight.mT) + output_bias[:, None]
    return channels_first(scores.view(count * batch, height, width, -1)).unflatten(0, (count, batch))


def _weights(head: Decoder) -> tuple[list[Tensor], Tensor, Tensor, Tensor | None]:
    with torch.autocast("cuda", enabled=False):
        return *head.fold_with_norm(), head.output.weight.flatten(1), head.output.bias


def _upsampling(length: int, resized: int, like: Tensor) -> Tensor:
    """Return the float32 matrix (resized, length) of linear interpolation, corners not aligned."""
    return F.interpolate(torch.eye(length, device=like.device)[None], resized, mode="linear")[0].T.contiguous()
