"""What `core.fusion.fuse` gives, from whole maps: a trace would fix the number of its bands."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from segdepth.core.calibration import Calibration
from segdepth.core.prediction import Prediction
from segdepth.core.probabilities import TINY, entropy, temper
from segdepth.core.sample import Sample


def fuse_whole(samples: Sequence[Sample], size: tuple[int, int], calibration: Calibration | None) -> Prediction:
    """For samples of networks, which give a variance with each depth."""
    calibration, first = calibration or Calibration(), samples[0]
    classes = {} if first.logits is None else _classes(samples, size, calibration.temperature)
    depth = {} if first.depth is None else _depth(samples, size, calibration.variance_scale)
    return Prediction(**classes, **depth)


def _classes(samples: Sequence[Sample], size: tuple[int, int], temperature: float) -> dict[str, Any]:
    each = [sample.probs_at(size) for sample in samples]
    probs = _mean(each)
    total = entropy(probs)
    epistemic = (total - _mean(map(entropy, each))).clamp(min=0) if len(each) > 1 else torch.zeros_like(total)
    if temperature != 1:
        share = (epistemic / total.clamp(min=TINY)).clamp(max=1)
        probs = temper(probs, temperature)
        total = entropy(probs)
        epistemic = share * total
    return {"labels": probs.argmax(1), "entropy": total, "entropy_epistemic": epistemic, "_probs": lambda: probs}


def _depth(samples: Sequence[Sample], size: tuple[int, int], scale: float) -> dict[str, Any]:
    depths, variances = zip(*(sample.depth_at(size) for sample in samples), strict=True)
    mean = _mean(depths)
    epistemic = scale * _mean((depth - mean).square() for depth in depths)
    return {"depth": mean, "depth_var": scale * _mean(variances) + epistemic, "depth_var_epistemic": epistemic}


def _mean(maps: Iterable[Tensor]) -> Tensor:
    # Not stacked, so that a runtime may free each map once it is added.
    first, *others = maps
    return reduce(torch.add, others, first) / (1 + len(others)) if others else first
