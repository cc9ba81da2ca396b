"""The losses against the ground truth, and the module that computes them for a network."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segdepth.core.calibration import LEAST_DEPTH
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, nearest
from segdepth.core.fusion import Sample
from segdepth.core.transforms import upsample
from segdepth.inference.cache import FeatureCache
from segdepth.models.network import Network
from segdepth.models.preprocess import to_pixels
from segdepth.training.data import TrainBatch
from segdepth.training.recipe import Loss

VARIANCE_FLOOR = 1e-6
_VARIANCE_WEIGHT = 1 / 60  # small, so that the layers that both outputs share serve the mean


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum for logits (B, C, H, W), integer labels (B, H, W) with VOID, and class weights (C,)."""
    return F.cross_entropy(logits.float(), labels.long(), weights, ignore_index=VOID, reduction="sum")


def gaussian_nll(mean: Tensor, variance: Tensor, truth: Tensor) -> Tensor:
    """Sum ½((y − μ)² / s² + ln s²) over the pixels with a finite, positive truth. Maps are (B, H, W), in m and m²."""
    valid = torch.isfinite(truth) & (truth > 0)
    # Masked before the arithmetic: afterwards, 0 × NaN would still poison the gradient.
    error = mean.float() - truth.where(valid, 0)
    variance = variance.float()
    floored = variance + (VARIANCE_FLOOR - variance).clamp(min=0).detach()  # the gradient can lift it off the floor
    return (0.5 * (error.square() / floored + floored.log())).where(valid, 0).sum()


def log_depth_loss(mean: Tensor, relative_variance: Tensor, truth: Tensor) -> Tensor:
    """Sum |ln y − ln μ| and a small Gaussian NLL of the relative error, which trains only the variance.

    Under the NLL alone, a large variance would weaken the gradient of a wrong mean.
    """
    valid = torch.isfinite(truth) & (truth > 0)
    ratio = truth.where(valid, 1) / mean.float().clamp(min=LEAST_DEPTH)
    nll = gaussian_nll(torch.ones_like(ratio), relative_variance, ratio.detach().where(valid, 0))
    return ratio.log().abs().where(valid, 0).sum() + _VARIANCE_WEIGHT * nll


class Objective(nn.Module):
    """A network with its loss. It returns sums, so that a batch can be split over processes and accumulated."""

    weights: Tensor

    def __init__(self, network: Network, loss: Loss, weights: Tensor, cache: FeatureCache | None) -> None:
        super().__init__()
        self.network, self.loss, self.cache = network, loss, cache
        self.register_buffer("weights", weights, persistent=False)

    @property
    def terms(self) -> dict[str, float]:
        """The weight of each term of the loss, by its name in the log; 0 for a task that is not trained."""
        return {
            "class_loss": 1 if is_trainable(self.network.class_heads) else 0,
            "depth_loss": self.loss.depth_weight if is_trainable(self.network.depth_heads) else 0,
        }

    def forward(self, batch: TrainBatch, head: int) -> Tensor:
        """Return float32 (terms + 1,): the sum of each term, and the count of predicted depths above 0."""
        network, pixels = self.network, to_pixels(batch.images)
        features = self.cache.features(network.encoder, pixels) if self.cache else network.encoder(pixels)
        heads = range(network.architecture.heads) if self.loss.every_head else [head]
        samples = network.decode(pixels, features, heads, batch.focal)
        return torch.stack([self._supervised_terms(sample, batch) for sample in samples]).mean(0)

    def divisors(self, batch: TrainBatch) -> Tensor:
        """Return float32 (terms,): this batch's part of what each sum is divided by."""
        labels, depth = self._truths(batch)
        weights = torch.cat([self.weights.new_zeros(1), self.weights])
        labelled = weights[labels.long() - VOID].sum() if len(self.weights) else weights[0]
        return torch.stack([labelled, (depth > 0).sum().float()])

    def _supervised_terms(self, sample: Sample, batch: TrainBatch) -> Tensor:
        labels, depth = self._truths(batch)
        with torch.autocast(labels.device.type, enabled=False):
            return torch.stack([self._class_loss(sample, labels), *self._depth_loss(sample, depth)])

    def _truths(self, batch: TrainBatch) -> tuple[Tensor, Tensor]:
        return self._subsample(batch.labels), self._subsample(batch.depth)

    def _subsample(self, maps: Tensor) -> Tensor:
        """Return maps (B, H, W) at the size at which the loss is computed."""
        if self.loss.full_size:
            return maps
        rows, columns = (nearest(side, math.ceil(side / self.network.stride), maps.device) for side in maps.shape[1:])
        return maps[:, rows[:, None], columns]

    def _class_loss(self, sample: Sample, labels: Tensor) -> Tensor:
        if sample.logits is None:
            return self.weights.new_zeros(())
        return cross_entropy(upsample(sample.logits.float(), (labels.shape[1], labels.shape[2])), labels, self.weights)

    def _depth_loss(self, sample: Sample, truth: Tensor) -> tuple[Tensor, Tensor]:
        if sample.depth is None:
            return truth.new_zeros(()), truth.new_zeros(())
        mean, variance = sample.depth_at((truth.shape[1], truth.shape[2]))
        assert variance is not None
        positive = (mean > 0).sum().float()
        if self.loss.depth == "gaussian":
            return gaussian_nll(mean, variance, truth), positive
        # No gradient may reach the mean from here. An exponential head's variance has mean² as a factor, which cancels.
        divisor = mean if sample.activation == "exp" else mean.detach().clamp(min=LEAST_DEPTH)
        return log_depth_loss(mean, variance / divisor.square(), truth), positive


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def class_weights(loss: Loss, class_pixels: Sequence[int]) -> Tensor:
    """Return float32 (C,). Only their ratios matter, since the loss is divided by the weights of its pixels."""
    if loss.class_weights and class_pixels and len(loss.class_weights) != len(class_pixels):
        raise SegdepthError(
            f"loss.class_weights has {len(loss.class_weights)} values, and the dataset has {len(class_pixels)} "
            "classes. Give one for each class."
        )
    pixels = torch.tensor(class_pixels, dtype=torch.float64)
    shares = (pixels / pixels.sum()).clamp(min=1e-4)  # or a class of a few pixels would outweigh all others
    weights = shares.pow(-loss.class_balance).float()
    return weights * torch.tensor(loss.class_weights) if loss.class_weights and class_pixels else weights
