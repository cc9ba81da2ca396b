"""A predictor as one module, from the image to every output."""

from dataclasses import replace
from functools import cache

from torch import Tensor, nn

from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample
from segdepth.export.fusion import fuse_whole
from segdepth.export.intake import prepare
from segdepth.inference.inputs import Inputs
from segdepth.inference.predictor import Predictor, models_of
from segdepth.models.encoder import Encoder
from segdepth.models.intake import Preprocess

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
            unfamiliarity = first.reference.unfamiliarity(inputs.signature(first.intake, first.members[0].encoder))
        return tuple(self.outputs(replace(fused, unfamiliarity=unfamiliarity, calibration=self.calibration)).values())


class _TracedInputs(Inputs):
    def __init__(self, images: Tensor, fixed: tuple[int, int] | None) -> None:
        super().__init__(images)
        self._prepared = cache(lambda intake, multiple: prepare(images, intake, multiple, fixed))

    def pixels(self, intake: Preprocess, encoder: Encoder) -> Tensor:
        return self._prepared(intake, encoder.multiple)
