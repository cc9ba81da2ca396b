"""What the scores of classes are counted from."""

import operator
from functools import cached_property

import torch
from torch import Tensor

from segdepth.core.fusion import top_class
from segdepth.metrics.pixels import holds


class ClassPixels:
    """Some pixels of one image. What not every score needs is computed on first use. Change nothing in place.

    The void pixels are among them, since removing them costs more than counting them with the weight 0.

    Attributes:
        probs: float32 (C, N).
        valid: bool (N,), the pixels that have a label.
        labels: int32 (N,), and 0 where void.
        confidence: float32 (N,), the highest probability.
        predicted: int32 (N,), the first class that has it.
        wrong: bool (N,), the valid pixels whose predicted class is not their label.
    """

    def __init__(self, probs: Tensor, labels: Tensor) -> None:
        """`labels` is integer (N,), and negative where void."""
        confidence, predicted = top_class(probs[None, :, None])
        self.probs, self.confidence, self.predicted = probs, confidence.flatten(), predicted.flatten().int()
        self.valid, self.labels = holds(labels, operator.ge, 0), labels.int().clamp(min=0)
        self.wrong = holds(self.predicted, operator.ne, self.labels) & self.valid

    @cached_property
    def weights(self) -> Tensor:
        """int64 (N,): 1 where valid and 0 where void."""
        return self.valid.long()

    @cached_property
    def outcome(self) -> Tensor:
        """int32 (N,): 0 where void, 1 where right and 2 where wrong."""
        return (self.valid.view(torch.uint8) + self.wrong.view(torch.uint8)).int()

    @cached_property
    def of_label(self) -> Tensor:
        """float32 (N,), the probability of the label."""
        return self.probs.gather(0, self.labels.long()[None])[0]

    def total(self, values: Tensor) -> Tensor:
        """float64 (): the sum of finite (N,) values over the valid pixels."""
        return values.double() @ self._weights

    @cached_property
    def _weights(self) -> Tensor:
        return self.valid.view(torch.uint8).double()
