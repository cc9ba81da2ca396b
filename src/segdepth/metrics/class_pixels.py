"""What the scores of classes are counted from."""

import operator
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from segdepth.core.bands import row_chunks
from segdepth.core.probabilities import top_class
from segdepth.metrics.pixels import holds


class ClassPixels:
    """Some pixels of one image. What not every score needs is computed on first use. Change nothing in place.

    The void pixels are among them, since removing them costs more than counting them with the weight 0.

    Attributes:
        classes: Their number, C.
        probs: float32 (C, N).
        valid: bool (N,), the pixels that have a label.
        labels: int32 (N,), and 0 where void.
        confidence: float32 (N,), the highest probability.
        predicted: int32 (N,), the first class that has it.
        wrong: bool (N,), the valid pixels whose predicted class is not their label.
    """

    def __init__(self, probs: Tensor, labels: Tensor, bins: int) -> None:
        """From (C, rows, W), and integer (rows, W) labels that are negative where void. `bins` are ECE's."""
        confidence, predicted = top_class(probs.transpose(0, 1)[:, :, None])  # threads share the rows of a batch
        self.confidence, self.predicted = confidence.flatten(), predicted.flatten().int()
        self.classes, self.bins, self.probs = len(probs), bins, probs.flatten(1)
        self.valid, self.labels = holds(labels.flatten(), operator.ge, 0), labels.flatten().int().clamp(min=0)
        self.wrong = holds(self.predicted, operator.ne, self.labels) & self.valid

    @cached_property
    def weights(self) -> Tensor:
        """int64 (N,): 1 where valid and 0 where void."""
        return self.valid.long()

    @cached_property
    def exact_weights(self) -> Tensor:
        """The same in float64."""
        return self.valid.view(torch.uint8).double()

    @cached_property
    def outcome(self) -> Tensor:
        """int32 (N,), a cell of a (C, bins, 3) table: by predicted class, by confidence, and void, right or wrong."""
        group = self.predicted
        if self.bins > 1:
            group = self.confidence_bin(self.bins).add_(self.predicted, alpha=self.bins)
        return (self.valid.view(torch.uint8) + self.wrong.view(torch.uint8)).int().add_(group, alpha=3)

    @cached_property
    def exact_confidence(self) -> Tensor:
        """float64 (N,)."""
        return self.confidence.double()

    @cached_property
    def of_label(self) -> Tensor:
        """float32 (N,), the probability of the label."""
        return self.probs.gather(0, self.labels.long()[None])[0]

    def confidence_bin(self, bins: int) -> Tensor:
        """int32 (N,), a new tensor. The bins are equal and include their lower edge, and the last also includes 1."""
        return (self.exact_confidence * bins).int().clamp_(0, bins - 1)

    def row_chunks(self) -> Iterator[slice]:
        """Slices of the N pixels whose probabilities fit the cache, with a few temporaries."""
        return row_chunks(len(self.labels), self.classes, self.probs.device)

    def over_classes(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """(N,), by a function from probabilities (C, n) to (n,), which gets one band at a time."""
        return torch.cat([reduce(self.probs[:, band]) for band in self.bands()])

    def total(self, values: Tensor) -> Tensor:
        """float64 (): the sum of finite (N,) values over the valid pixels."""
        return values.double() @ self.exact_weights
