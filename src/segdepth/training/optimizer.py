"""AdamW, and the polynomial schedule."""

from torch import nn

from segdepth.models.network import Network
from segdepth.training.muon import MuonAdamW
from segdepth.training.recipe import Optimizer

_LEAST_MUON_SIDE = 32


def make_optimizer(network: Network, settings: Optimizer) -> MuonAdamW:
    """Each group's `factor` is its rate as a multiple of the schedule's."""
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        part = name.partition(".")[0]
        hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= _LEAST_MUON_SIDE and ".output." not in name
        muon = settings.muon and hidden and part != "upsampler"
        factor = 1.0 if part == "encoder" else settings.head_factor
        turns = network.architecture.heads if settings.catch_up and part.endswith("_heads") else 1
        if parameter.requires_grad:
            groups.setdefault((factor * turns, muon), []).append(parameter)
    listed = [{"params": members, "factor": factor, "muon": muon} for (factor, muon), members in groups.items()]
    return MuonAdamW(listed, settings.learning_rate, weight_decay=settings.weight_decay)


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """For the step that has `step` others before it, of `steps` in all."""
    rise = min(1.0, (step + 1) / (settings.warmup * steps)) if settings.warmup else 1.0
    return settings.learning_rate * rise * (1 - step / steps) ** settings.power
