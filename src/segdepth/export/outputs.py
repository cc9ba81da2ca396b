"""The outputs of an ONNX file."""

from torch import Tensor, nn

from segdepth.core.prediction import Prediction
from segdepth.inference.engine import Engine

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


class ExportedGraph(nn.Module):
    """An engine's graph with a flat tuple of outputs, as a tracer needs it.

    Args:
        fixed: The height and width of every image, if only one size will come.
        probs: Whether the outputs with a class axis are wanted.
    """

    def __init__(self, engine: Engine, fixed: tuple[int, int] | None, probs: bool) -> None:
        super().__init__()
        self.graph, self.fixed, self.probs = engine.graph, fixed, probs
        self.models, self.calibration = engine.models, engine.calibration

    def outputs(self, prediction: Prediction) -> dict[str, Tensor]:
        """Return the maps of a prediction that go into the file, in its order."""
        maps = {name: getattr(prediction, name) for name in UNITS if self.probs or name not in PER_CLASS}
        return {name: value for name, value in maps.items() if value is not None}

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the values of `outputs` for uint8 (B, H, W, 3)."""
        return tuple(self.outputs(self.graph(image, fixed_size=self.fixed)).values())
