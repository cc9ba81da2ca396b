"""The earlier interface, until its callers have moved to `Prediction`."""

from dataclasses import dataclass

from segdepth.core.prediction import Prediction
from segdepth.metrics.validation import prediction_from_arrays


@dataclass
class Estimate:
    source: str
    prediction: Prediction
    depth_uncertainty: object = None

    @classmethod
    def of_prediction(cls, prediction, source):
        return cls(source, prediction, prediction.depth_uncertainty)

    @classmethod
    def of_maps(cls, maps, size, source):
        classes = next((maps[key].shape[-3] for key in ("probs", "logits") if key in maps), 0)
        return cls.of_prediction(prediction_from_arrays(maps, classes, size, source, check=False), source)

    def probs(self):
        return self.prediction.prob_chunks()

    def __getattr__(self, name):
        return getattr(self.prediction, name)
