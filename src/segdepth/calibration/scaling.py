"""Temperature scaling, and scaling of the depth variance."""

import logging
import math
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from segdepth.core.devices import derive_seed
from segdepth.core.domain import ANY_DEPTH
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, valid_depth
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine

log = logging.getLogger(__name__)

TEMPERATURE_BOUNDS = (0.2, 5.0)
SCALE_BOUNDS = (0.01, 100.0)
_MAX_VALUES = 2**24  # classes × pixels: one temperature needs no more, and memory does not grow with the frames


def best_temperature(probs: Tensor, labels: Tensor) -> float:
    """Return the bounded temperature with the least NLL, for float32 probabilities (N, C) and int64 labels (N,)."""
    logits = probs.clamp(min=torch.finfo(torch.float32).tiny).log().double()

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


def fit_scales(engine: Engine, frames: Split, cache: FeatureCache | None = None) -> dict[str, Any]:
    """Return the `temperature` and the `variance_scale`, each only if the frames have ground truth for its task."""
    domain = engine.domain
    per_frame = max(1, _MAX_VALUES // max(1, len(domain.classes) * len(frames)))
    sampled: list[tuple[Tensor, Tensor]] = []
    squared_errors, depth_pixels = 0.0, 0
    predictions = engine.predict_each(frames, cache)
    for example, prediction in track(predictions, "Fitting the temperature and the scale", len(frames)):
        if domain.classes and example.labels is not None:
            sampled.append(_sample_pixels(prediction, example.labels, per_frame, derive_seed(example.id)))
        if prediction.depth is not None and prediction.depth_var is not None and example.depth is not None:
            valid = valid_depth(example.depth, frames.domain.depth_range or ANY_DEPTH)
            error, variance = (prediction.depth.cpu() - example.depth)[valid], prediction.depth_var.cpu()[valid]
            squared_errors += float((error.square() / variance.clamp(min=1e-12)).sum(dtype=torch.float64))
            depth_pixels += len(error)
        if math.isnan(squared_errors) or (sampled and sampled[-1][0].isnan().any()):
            raise SegdepthError(f"The prediction for frame {example.id!r} is not finite: the weights may be damaged.")

    scales = {}
    if depth_pixels:
        scales["variance_scale"] = _bounded_scale(squared_errors / depth_pixels)
    if any(len(labels) for _, labels in sampled):
        scales["temperature"] = best_temperature(*map(torch.cat, zip(*sampled, strict=True)))
    return scales


def _sample_pixels(prediction: Prediction, labels: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return probabilities (N, C) and labels (N,) on the CPU, for the labelled ones among `count` random pixels."""
    labels, generator = labels.flatten(), torch.Generator().manual_seed(seed)
    pixels = (
        torch.randint(len(labels), (count,), generator=generator) if count < len(labels) else torch.arange(len(labels))
    )
    pixels = pixels[labels[pixels] != VOID]
    pixels, picked, first = pixels.sort().values, [], 0
    for chunk in prediction.prob_chunks():
        probs = chunk.flatten(1)
        inside = pixels[(pixels >= first) & (pixels < first + probs.shape[1])] - first
        picked.append(probs[:, inside.to(probs.device)].T.cpu())
        first += probs.shape[1]
    return torch.cat(picked), labels[pixels].long()


def _bounded_scale(scale: float) -> float:
    bounded = min(max(scale, SCALE_BOUNDS[0]), SCALE_BOUNDS[1])
    if bounded != scale:
        log.warning("The scale of the depth variance stops at its bound of %g; the best fit is %.3g.", bounded, scale)
    return bounded
