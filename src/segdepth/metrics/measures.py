"""Which uncertainty is scored."""

import torch
from torch import Tensor

from segdepth.core.bounds import relative_deviation
from segdepth.core.errors import SegdepthError
from segdepth.core.probabilities import TINY
from segdepth.metrics.class_pixels import ClassPixels
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.settings import Scoring
from segdepth.metrics.tally import Basis


def class_basis(estimate: Estimate, scoring: Scoring) -> Basis:
    measure: str = scoring.class_uncertainty
    if measure == "auto":
        measure = "total" if estimate.class_uncertainty is None else "own"
    needs = {"own": "class_uncertainty", "aleatoric": "entropy_epistemic", "epistemic": "entropy_epistemic"}
    _require(estimate, needs.get(measure), f"class uncertainty {measure!r}")
    return Basis(measure)


def depth_basis(estimate: Estimate, scoring: Scoring) -> Basis:
    measure: str = scoring.depth_uncertainty
    if measure == "auto" and estimate.depth_uncertainty is None and estimate.depth_var is None:
        return Basis(None)
    if measure == "auto":
        measure = "total" if estimate.depth_uncertainty is None else "own"
    needs = {"own": "depth_uncertainty", "total": "depth_var", "relative": "depth_var"}
    _require(estimate, needs.get(measure, "depth_var_epistemic"), f"depth uncertainty {measure!r}")
    return Basis(measure, estimate.depth_var is not None)


def _require(estimate: Estimate, key: str | None, measure: str) -> None:
    if key is not None and getattr(estimate, key) is None:
        remedy = "Give it, or several samples," if key.endswith("epistemic") else "Give it,"
        raise SegdepthError(
            f"{estimate.source} has no {key}, which the {measure} needs. {remedy} or score another uncertainty."
        )


def class_uncertainty(measure: str | None, pixels: ClassPixels, given: Tensor | None) -> Tensor:
    """float32 (N,). `given` is the own or the epistemic map (N,)."""
    if measure == "confidence":
        return 1 - pixels.confidence
    if measure == "total":
        return pixels.over_classes(_entropy)
    assert given is not None
    return (pixels.over_classes(_entropy) - given).clamp_(min=0) if measure == "aleatoric" else given


def _entropy(probs: Tensor) -> Tensor:
    # Summed in float32, the same probabilities in another order or place would differ in the last bit and not tie.
    return probs.clamp(min=TINY).log_().mul_(probs).sum(0, dtype=torch.float64).neg_().float()


def depth_uncertainty(measure: str, estimate: Estimate) -> Tensor:
    """float32 (H, W): square metres, but a pure number for "relative" and in the user's unit for "own"."""
    maps = {
        key: value.float() for key, value in vars(estimate).items() if key.startswith("depth") and value is not None
    }
    if measure == "relative":
        return relative_deviation(maps["depth"], maps["depth_var"])
    if measure == "aleatoric":
        return (maps["depth_var"] - maps["depth_var_epistemic"]).clamp_(min=0)
    return maps[{"own": "depth_uncertainty", "total": "depth_var", "epistemic": "depth_var_epistemic"}[measure]]
