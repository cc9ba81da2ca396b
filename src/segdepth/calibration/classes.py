"""Calibrating the classes: temperature scaling, conformal sets, and a trust threshold for each predicted class."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from segdepth.calibration.conformal import (
    EDGES,
    MiscoverageCurve,
    conformal_threshold,
    frames_needed,
    sample_pixels,
)
from segdepth.calibration.selective import RiskCurve, highest_threshold, warn_of_empty_mask
from segdepth.core.calibration import CalibrationTargets, ConformalThreshold, TrustThreshold
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, Example
from segdepth.core.prediction import Prediction
from segdepth.core.sample import TINY, entropy, temper

log = logging.getLogger(__name__)

TEMPERATURE_BOUNDS = (0.2, 5.0)
_EVEN_ODDS_ENTROPY = math.log(2)  # up to here, the predicted class has a probability of at least a half
MAX_SAMPLED_VALUES = 2**26  # classes × pixels of all frames together
_TEMPERATURE_VALUES = 2**23  # one temperature needs no more
# Each class has a threshold of its own, so some would be too high by chance. They get a wider margin than depth's one.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class ClassPixels:
    """A random sample of one frame's labelled pixels, on the CPU.

    Attributes:
        probs: float32 (N, C), uncalibrated.
        labels: int64 (N,), the true classes.
        weight: How many of the frame's pixels each stands for.
    """

    probs: Tensor
    labels: Tensor
    weight: float

    @classmethod
    def of(cls, example: Example, prediction: Prediction, count: int) -> "ClassPixels":
        """Sample at most `count` pixels of an example that has labels, and of its unbatched prediction."""
        assert example.labels is not None
        pixels, weight = sample_pixels(example.labels != VOID, example.id, count)
        picked, first = [], 0
        for chunk in prediction.prob_chunks():
            probs = chunk.flatten(1)
            inside = pixels[(pixels >= first) & (pixels < first + probs.shape[1])] - first
            picked.append(probs[:, inside.to(probs.device)].T.cpu())
            first += probs.shape[1]
        if any(part.isnan().any() for part in picked):
            raise SegdepthError(f"The prediction for frame {example.id!r} is not finite: the weights may be damaged.")
        return cls(torch.cat(picked), example.labels.flatten()[pixels].long(), weight)


def fit_classes(frames: Sequence[ClassPixels], targets: CalibrationTargets) -> dict[str, Any]:
    """Return the parts of a `Calibration` that concern the classes, by name. Each frame must have some pixels."""
    step = math.ceil(sum(frame.probs.numel() for frame in frames) / _TEMPERATURE_VALUES)
    temperature = best_temperature(
        torch.cat([frame.probs[::step] for frame in frames]), torch.cat([frame.labels[::step] for frame in frames])
    )
    return {
        "temperature": temperature,
        "class_sets": _fit_sets(frames, temperature, targets),
        "class_trust": _fit_trust(frames, temperature, targets.class_risk),
    }


def best_temperature(probs: Tensor, labels: Tensor) -> float:
    """Return the bounded temperature with the least NLL, for float32 probabilities (N, C) and int64 labels (N,)."""
    logits = probs.clamp(min=TINY).log().double()

    def nll(log_temperature: float) -> float:
        return float(F.cross_entropy(logits / math.exp(log_temperature), labels))

    ends = [math.log(bound) for bound in TEMPERATURE_BOUNDS]
    found = minimize_scalar(nll, bounds=ends, method="bounded", options={"xatol": 1e-4})
    for bound, end in zip(TEMPERATURE_BOUNDS, ends, strict=True):
        if nll(end) <= found.fun:
            log.warning(
                "The temperature stops at its bound of %g: the calibration pixels are nearly all right, or nearly "
                "all wrong. Calibrate on more frames, like the ones that the model will see.",
                bound,
            )
            return bound
    return math.exp(found.x)


def _fit_sets(
    frames: Sequence[ClassPixels], temperature: float, targets: CalibrationTargets
) -> ConformalThreshold | None:
    # A temperature only scales these scores, so the sets do not depend on one that was fitted on the same frames.
    scores = []
    for frame in frames:
        of_truth = frame.probs.gather(1, frame.labels[:, None])[:, 0]
        scores.append((frame.probs.amax(1).log() - of_truth.clamp(min=TINY).log()) / temperature)
    overall = conformal_threshold([MiscoverageCurve(scores)], targets.level, "class sets")
    if overall is None or not targets.per_class:
        return overall
    by_class = [0.0] * frames[0].probs.shape[1]
    for group in _class_groups((frame.labels for frame in frames), len(by_class), frames_needed(1 - targets.level)):
        curve = MiscoverageCurve(
            each[torch.isin(frame.labels, group)] for frame, each in zip(frames, scores, strict=True)
        )
        # Without enough frames, only a set that always holds these classes is sure to cover them.
        threshold = curve.threshold(targets.level) or float(EDGES[-1])
        for index in group.tolist():
            by_class[index] = threshold
    return overall.model_copy(update={"by_class": tuple(by_class)})


def _fit_trust(frames: Sequence[ClassPixels], temperature: float, risk: float) -> TrustThreshold:
    predicted = [frame.probs.argmax(1) for frame in frames]
    images = [
        (entropy(temper(frame.probs, temperature)), labels != frame.labels, frame.weight)
        for frame, labels in zip(frames, predicted, strict=True)
    ]
    by_class: list[float | None] = [None] * frames[0].probs.shape[1]
    kept = 0.0
    for group in _class_groups(predicted, len(by_class), frames_needed(risk)):
        masks = (torch.isin(labels, group) for labels in predicted)
        own = ((values[mask], wrong[mask], weight) for (values, wrong, weight), mask in zip(images, masks, strict=True))
        curve = RiskCurve(own, _STANDARD_ERRORS)
        # A class that is seen in few places may be easy in all of them, which says little of its doubtful pixels.
        limit = math.inf if curve.effective_frames >= 2 / risk else _EVEN_ODDS_ENTROPY
        threshold = highest_threshold([curve], risk, limit)
        kept += curve.kept(threshold)
        for index in group.tolist():
            by_class[index] = threshold
    everything = RiskCurve(images, _STANDARD_ERRORS)
    if not kept:
        warn_of_empty_mask([everything], risk, "labels")
        return TrustThreshold(risk=risk, frames=len(frames), threshold=None, kept=0)
    return TrustThreshold(
        risk=risk,
        frames=len(frames),
        threshold=max(threshold for threshold in by_class if threshold is not None),
        kept=min(1, kept / everything.pixels),
        by_class=tuple(by_class),
    )


def _class_groups(labels: Iterable[Tensor], classes: int, least_frames: int) -> Iterator[Tensor]:
    """Yield each class that occurs in at least `least_frames` frames by itself, and then all the rare ones together."""
    frames = Counter(index for each in labels for index in each.unique().tolist())
    yield from (torch.tensor([index]) for index in range(classes) if frames[index] >= least_frames)
    if rare := [index for index in range(classes) if frames[index] < least_frames]:
        yield torch.tensor(rare)
