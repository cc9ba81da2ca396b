"""The losses against a teacher, and the module that computes them for a student."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from segdepth.core.calibration import LEAST_DEPTH
from segdepth.core.fusion import TINY, Sample
from segdepth.core.transforms import upsample
from segdepth.models.network import Network
from segdepth.models.preprocess import to_pixels
from segdepth.training.data import TrainBatch
from segdepth.training.distillation.data import StudentBatch
from segdepth.training.distillation.recipe import StudentRecipe
from segdepth.training.distillation.teacher import TargetCache, Targets, Teacher
from segdepth.training.losses import VARIANCE_FLOOR, Objective


def kl_divergence(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Sum Σ q ln(q / p) in nats over the masked pixels, for student logits and teacher q, each (B, C, H, W)."""
    log_ratio = target.clamp(min=TINY).log() - logits.float().log_softmax(1)
    return (target * log_ratio).sum(1).where(mask, 0).sum()


def rmsle(variance: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Sum each image's √mean((ln(1 + s²) − ln(1 + target))²), for maps (B, H, W) in m².

    A root over the whole batch could not be added up over processes or accumulated chunks.
    """
    error = (variance.float().log1p() - target.log1p()).where(mask, 0)
    # The norm's gradient at 0 is 0, where that of a square root would be infinite.
    return (torch.linalg.vector_norm(error, dim=(1, 2)) / mask.sum((1, 2)).clamp(min=1).sqrt()).sum()


def gaussian_mean_loss(mean: Tensor, target: Tensor, target_variance: Tensor, mask: Tensor) -> Tensor:
    """Sum ½(μ − target)² / target variance over the masked pixels, for maps (B, H, W) in m and m²."""
    return (0.5 * (mean.float() - target).square() / target_variance.clamp(min=VARIANCE_FLOOR)).where(mask, 0).sum()


def log_mean_loss(mean: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Sum |ln μ − ln target| over the masked pixels, for maps (B, H, W) in m."""
    return (mean.float().clamp(min=LEAST_DEPTH) / target.clamp(min=LEAST_DEPTH)).log().abs().where(mask, 0).sum()


class StudentObjective(Objective):
    """A student with its loss. The teacher is not a submodule, so nothing trains it, saves it or changes its mode.

    Attributes:
        target_cache: Set together with `cache` where the views are fixed.
    """

    def __init__(self, network: Network, recipe: StudentRecipe, weights: Tensor, teacher: Teacher) -> None:
        super().__init__(network, recipe.loss, weights, None)
        self.settings, self.teacher = recipe.distill, teacher
        self.target_cache: TargetCache | None = None

    @property
    def terms(self) -> dict[str, float]:
        supervised, settings, teacher = super().terms, self.settings, self.teacher.domain
        classes = bool(self.network.class_heads and teacher.classes)
        depth = bool(self.network.depth_heads and teacher.has_depth)
        return {
            "class_loss": supervised["class_loss"] * settings.cross_entropy,
            "depth_loss": supervised["depth_loss"] * settings.depth,
            "kl_loss": settings.kl if classes else 0,
            "rmsle_loss": settings.rmsle if depth else 0,
            "mean_loss": settings.mean * self.loss.depth_weight if depth else 0,
        }

    def forward(self, batch: TrainBatch, head: int) -> Tensor:
        features, targets = self.inputs(batch)
        sample = self.network(to_pixels(batch.images), head, features, batch.focal)
        supervised, mask = self._supervised_terms(sample, batch), self._mask(batch)
        without_depth = ~(batch.depth > 0).any((1, 2), keepdim=True)
        with torch.autocast(mask.device.type, enabled=False):
            distilled = [self._kl(sample, targets, mask), *self._depth_terms(sample, targets, mask, without_depth)]
        return torch.cat([supervised[:-1], torch.stack(distilled), supervised[-1:]])

    def divisors(self, batch: TrainBatch) -> Tensor:
        # The mean's term is divided by all pixels too, so that a lone unlabelled image weighs no more than any other.
        mask = self._mask(batch)
        pixels, images = mask.sum(), mask.any((1, 2)).sum()
        return torch.cat([super().divisors(batch), torch.stack([pixels, images, pixels]).float()])

    @torch.no_grad()
    def inputs(self, batch: TrainBatch) -> tuple[Sequence[Tensor] | None, Targets]:
        """Return the encoder's features if it is frozen, and the teacher's targets."""
        encoder, (_, height, width) = self.network.encoder, self._mask(batch).shape
        if not encoder.frozen:
            return None, self.teacher(batch.images, batch.focal, (height, width), {})
        pixels = to_pixels(batch.images)
        features = self.cache.features(encoder, pixels) if self.cache else encoder(pixels)
        if self.target_cache:
            return features, self.target_cache.targets(batch.images, batch.focal, (height, width), features)
        return features, self.teacher(batch.images, batch.focal, (height, width), {encoder: features})

    def _mask(self, batch: TrainBatch) -> Tensor:
        """Return the mask of the pixels that are not padding, at the size of the loss."""
        assert isinstance(batch, StudentBatch)
        return self._subsample(batch.mask)

    def _kl(self, sample: Sample, targets: Targets, mask: Tensor) -> Tensor:
        """Return the summed KL divergence from the teacher's probabilities, or 0 if either has no classes."""
        if sample.logits is None or targets.probs is None:
            return self.weights.new_zeros(())
        return kl_divergence(upsample(sample.logits.float(), (mask.shape[1], mask.shape[2])), targets.probs, mask)

    def _depth_terms(self, sample: Sample, targets: Targets, mask: Tensor, without_depth: Tensor) -> list[Tensor]:
        if sample.depth is None or targets.depth is None:
            return [self.weights.new_zeros(())] * 2
        size = mask.shape[1], mask.shape[2]
        mean, _ = sample.depth_at(size)
        # An exponential head's variance has mean² as a factor, and must not be fitted by moving the mean.
        _, variance = replace(sample, depth=sample.depth.detach()).depth_at(size)
        assert variance is not None
        if targets.depth_var is None:  # the student then learns its variance from the ground truth alone
            return [self.weights.new_zeros(()), log_mean_loss(mean, targets.depth, mask & without_depth)]
        if self.loss.depth == "gaussian":
            mean_loss = gaussian_mean_loss(mean, targets.depth, targets.depth_var, mask & without_depth)
        else:
            mean_loss = log_mean_loss(mean, targets.depth, mask & without_depth)
        return [rmsle(variance, targets.depth_var, mask), mean_loss]
