"""AdamW with optional Muon, and the polynomial schedule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from segdepth.models.network import Network
from segdepth.training.recipe import Optimizer

_MOMENTUM, _ITERATIONS = 0.9, 4
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_LEAST_MUON_SIDE = 32


class MuonAdamW(AdamW):
    """AdamW, with Muon for the groups that set `muon`: orthogonalised Nesterov momentum, scaled to AdamW's rates."""

    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    self._orthogonal_step(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # so that AdamW skips it
        return super().step()

    @torch.no_grad()
    def _orthogonal_step(self, weight: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        if not self.state[weight]:
            # AdamW expects a count in every state that it loads.
            self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        momentum = self.state[weight]["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        update = _orthogonalise(gradient.lerp(momentum, _MOMENTUM).flatten(1))
        weight.mul_(1 - rate * decay).add_(update.reshape(weight.shape), alpha=-rate * 0.2 * max(update.shape) ** 0.5)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1 with Newton–Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


def make_optimizer(network: Network, settings: Optimizer, heads_take_turns: bool = True) -> MuonAdamW:
    """Return the optimiser. Each parameter group's `factor` multiplies the schedule's learning rate."""
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        part = name.partition(".")[0]
        hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= _LEAST_MUON_SIDE and ".output." not in name
        muon = settings.muon and hidden and part != "upsampler"
        factor = 1.0 if part == "encoder" else settings.head_factor
        catches_up = settings.catch_up and heads_take_turns and part.endswith("_heads")
        turns = network.architecture.heads if catches_up else 1
        if parameter.requires_grad:
            groups.setdefault((factor * turns, muon), []).append(parameter)
    listed = [{"params": members, "factor": factor, "muon": muon} for (factor, muon), members in groups.items()]
    return MuonAdamW(listed, settings.learning_rate, weight_decay=settings.weight_decay)


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """Return the learning rate at `step`, counted from 0: a linear warm-up times a polynomial decay."""
    warmup = min(1.0, (step + 1) / (settings.warmup * steps)) if settings.warmup else 1.0
    return settings.learning_rate * warmup * (1 - step / steps) ** settings.power
