"""The distillation losses, and the module that joins them with a student."""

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
from segdepth.training.distillation.teacher import AnswerCache, Answers, Teacher
from segdepth.training.losses import VARIANCE_FLOOR, Objective


def kl_divergence(logits: Tensor, target: Tensor, shown: Tensor) -> Tensor:
    """Σ q ln(q / p) in nats, summed over pixels, for the student's logits and the teacher's q, each (B, C, H, W)."""
    surprise = target.clamp(min=TINY).log() - logits.float().log_softmax(1)
    return (target * surprise).sum(1).where(shown, 0).sum()


def rmsle(variance: Tensor, target: Tensor, shown: Tensor) -> Tensor:
    """√mean((ln(1 + s²) − ln(1 + target))²) of each image, summed over images, for maps (B, H, W) in m².

    A root over the whole batch could not be added up from the batch's pieces.
    """
    error = (variance.float().log1p() - target.log1p()).where(shown, 0)
    # The norm's gradient at 0 is 0, where that of a square root would be infinite.
    return (torch.linalg.vector_norm(error, dim=(1, 2)) / shown.sum((1, 2)).clamp(min=1).sqrt()).sum()


def gaussian_mean_loss(mean: Tensor, target: Tensor, target_variance: Tensor, shown: Tensor) -> Tensor:
    """½(μ − target)² / target variance, summed over pixels, for maps (B, H, W) in m and m²."""
    return (0.5 * (mean.float() - target).square() / target_variance.clamp(min=VARIANCE_FLOOR)).where(shown, 0).sum()


def log_mean_loss(mean: Tensor, target: Tensor, shown: Tensor) -> Tensor:
    """|ln μ − ln target|, summed over pixels, for maps (B, H, W) in m."""
    return (mean.float().clamp(min=LEAST_DEPTH) / target.clamp(min=LEAST_DEPTH)).log().abs().where(shown, 0).sum()


class StudentObjective(Objective):
    """The teacher is no submodule, so nothing trains it, saves it or changes its mode.

    Attributes:
        stored: Set together with `cache` where the views are fixed.
    """

    def __init__(self, network: Network, recipe: StudentRecipe, weights: Tensor, teacher: Teacher) -> None:
        super().__init__(network, recipe.loss, weights, None)
        self.settings, self.teacher = recipe.distill, teacher
        self.stored: AnswerCache | None = None

    @property
    def terms(self) -> dict[str, float]:
        plain, settings, taught = super().terms, self.settings, self.teacher.predictor.domain
        classes = bool(self.network.class_heads and taught.classes)
        depth = bool(self.network.depth_heads and taught.has_depth)
        return {
            "class_loss": plain["class_loss"] * settings.cross_entropy,
            "depth_loss": plain["depth_loss"] * settings.depth,
            "kl_loss": classes * settings.kl,
            "rmsle_loss": depth * settings.rmsle,
            "mean_loss": depth * settings.mean * self.loss.depth_weight,
        }

    def forward(self, batch: TrainBatch, head: int) -> Tensor:
        features, targets = self.inputs(batch)
        sample = self.network(to_pixels(batch.images), head, features)
        plain, shown = self._against_truth(sample, batch), self._shown(batch)
        without_depth = ~(batch.depth > 0).any((1, 2), keepdim=True)
        with torch.autocast(shown.device.type, enabled=False):
            taught = [self._kl(sample, targets, shown), *self._depth_terms(sample, targets, shown, without_depth)]
        return torch.cat([plain[:-1], torch.stack(taught), plain[-1:]])

    def divisors(self, batch: TrainBatch) -> Tensor:
        # The mean's term is divided by all pixels too, so that a lone unlabelled image weighs no more than any other.
        shown = self._shown(batch)
        pixels, images = shown.sum(), shown.any((1, 2)).sum()
        return torch.cat([super().divisors(batch), torch.stack([pixels, images, pixels]).float()])

    @torch.no_grad()
    def inputs(self, batch: TrainBatch) -> tuple[Sequence[Tensor] | None, Answers]:
        """The features if the encoder is frozen, and the teacher's targets."""
        encoder, (_, height, width) = self.network.encoder, self._shown(batch).shape
        if not encoder.frozen:
            return None, self.teacher(batch.images, (height, width), {})
        pixels = to_pixels(batch.images)
        features = self.cache.features(encoder, pixels) if self.cache else encoder(pixels)
        if self.stored:
            return features, self.stored.answers(batch.images, (height, width), features)
        return features, self.teacher(batch.images, (height, width), {encoder: features})

    def _shown(self, batch: TrainBatch) -> Tensor:
        assert isinstance(batch, StudentBatch)
        return self._sampled(batch.shown)

    def _kl(self, sample: Sample, targets: Answers, shown: Tensor) -> Tensor:
        if sample.logits is None or targets.probs is None:
            return self.weights.new_zeros(())
        return kl_divergence(upsample(sample.logits.float(), (shown.shape[1], shown.shape[2])), targets.probs, shown)

    def _depth_terms(self, sample: Sample, targets: Answers, shown: Tensor, without_depth: Tensor) -> list[Tensor]:
        if sample.depth is None or targets.depth is None or targets.depth_var is None:
            return [self.weights.new_zeros(())] * 2
        size = shown.shape[1], shown.shape[2]
        mean, _ = sample.depth_at(size)
        # An exponential head's variance has mean² as a factor, and must not be fitted by moving the mean.
        _, variance = replace(sample, depth=sample.depth.detach()).depth_at(size)
        assert variance is not None
        if self.loss.depth == "gaussian":
            held = gaussian_mean_loss(mean, targets.depth, targets.depth_var, shown & without_depth)
        else:
            held = log_mean_loss(mean, targets.depth, shown & without_depth)
        return [rmsle(variance, targets.depth_var, shown), held]
