"""A predictor as one module of tensor operations, from the image to every output."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, nn

from segdepth.core.calibration import Calibration
from segdepth.core.fusion import TINY, Sample, entropy, temper
from segdepth.core.prediction import Prediction
from segdepth.export.tracing import prepare
from segdepth.inference.predictor import Predictor, models_of
from segdepth.inference.samplers import Inputs
from segdepth.models.encoder import Encoder
from segdepth.models.preprocess import Preprocess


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


# Each is the attribute of that name of a Prediction. Their order in a file is part of its format.
UNITS = {
    "labels": "class index",
    "entropy": "nats",
    "depth": "metres",
    "depth_var": "square metres",
    "entropy_epistemic": "nats",
    "depth_var_epistemic": "square metres",
    "labels_trusted": "true or false",
    "depth_trusted": "true or false",
    "set_size": "classes",
    "depth_low": "metres",
    "depth_high": "metres",
    "unfamiliarity": "standard deviations",
    "unfamiliar": "true or false",
    "probs": "probability",
    "class_sets": "true or false",
}
PER_CLASS = ("probs", "class_sets")


class Graph(nn.Module):
    """
    Args:
        fixed: The height and width of every image, if only one size will come.
        probs: Whether the outputs with a class axis are wanted.
    """

    def __init__(self, predictor: Predictor, fixed: tuple[int, int] | None, probs: bool) -> None:
        super().__init__()
        self.models, self.fixed, self.probs = models_of(predictor), fixed, probs
        self.calibration = self.models[0].calibration if len(self.models) == 1 else None
        self.networks = nn.ModuleList(member for model in self.models for member in model.members)

    def outputs(self, prediction: Prediction) -> dict[str, Tensor]:
        """Those of a prediction's maps that go into the file, in its order."""
        maps = {name: getattr(prediction, name) for name in UNITS if self.probs or name not in PER_CLASS}
        return {name: value for name, value in maps.items() if value is not None}

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """uint8 (B, H, W, 3) to the values of `outputs`."""
        inputs, first = _TracedInputs(image, self.fixed), self.models[0]
        samples: list[Sample] = []
        for model in self.models:
            for network in model.members:
                view = model.intake, network.encoder
                heads = range(network.architecture.heads)
                samples += network.decode(inputs.pixels(*view), inputs.features(*view), heads)
        fused = fuse_whole(samples, self.fixed or (image.shape[1], image.shape[2]), self.calibration)
        unfamiliarity = None
        if self.calibration and self.calibration.familiarity and first.reference:
            unfamiliarity = first.reference.unfamiliarity(
                inputs.pooled_features(first.intake, first.members[0].encoder)
            )
        return tuple(self.outputs(replace(fused, unfamiliarity=unfamiliarity, calibration=self.calibration)).values())


class _TracedInputs(Inputs):
    def __init__(self, images: Tensor, fixed: tuple[int, int] | None) -> None:
        super().__init__(images)
        self._prepared = cache(lambda intake, multiple: prepare(images, intake, multiple, fixed))

    def pixels(self, intake: Preprocess, encoder: Encoder) -> Tensor:
        return self._prepared(intake, encoder.multiple)
