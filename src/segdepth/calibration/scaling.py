"""Temperature scaling, and scaling of the depth variance."""

import logging
import math

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from segdepth.core.calibration import Calibration
from segdepth.core.devices import derive_seed
from segdepth.core.domain import ANY_DEPTH
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, valid_depth
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.predictor import Predictor, predict_batch

log = logging.getLogger(__name__)

BOUNDS = (0.2, 5.0)


def best_temperature(probs: Tensor, labels: Tensor) -> float:
    """The one within `BOUNDS` with the least NLL, for float32 probabilities (N, C) and int64 labels (N,)."""
    logits = probs.clamp(min=torch.finfo(torch.float32).tiny).log().double()

    def nll(log_temperature: float) -> float:
        return float(F.cross_entropy(logits / math.exp(log_temperature), labels))

    ends = [math.log(bound) for bound in BOUNDS]
    found = minimize_scalar(nll, bounds=ends, method="bounded", options={"xatol": 1e-4})
    for bound, end in zip(BOUNDS, ends, strict=True):
        if nll(end) <= found.fun:
            log.warning(
                "The temperature stops at its bound of %g: the calibration pixels are nearly all right, or nearly "
                "all wrong. Calibrate on more frames, like the ones that the model will see.",
                bound,
            )
            return bound
    return math.exp(found.x)


SCALE_BOUNDS = (0.01, 100.0)
_KEPT_VALUES = 2**24  # classes × pixels: one temperature needs no more, and memory does not grow with the frames


def fit_scales(predictor: Predictor, frames: Split, cache: FeatureCache | None = None) -> Calibration | None:
    """For an uncalibrated predictor. None, with a warning, if the frames have no truth for its tasks."""
    domain = predictor.domain
    per_frame = max(1, _KEPT_VALUES // max(1, len(domain.classes) * len(frames)))
    kept: list[tuple[Tensor, Tensor]] = []
    squares, measured = 0.0, 0
    for scene in track(frames, "Fitting the temperature and the scale"):
        prediction = predict_batch(predictor, scene.image[None], cache)[0]
        if domain.classes and scene.labels is not None:
            kept.append(_some_pixels(prediction, scene.labels, per_frame, derive_seed(scene.id)))
        if domain.depth_range and scene.depth is not None:
            assert prediction.depth is not None and prediction.depth_var is not None
            valid = valid_depth(scene.depth, frames.domain.depth_range or ANY_DEPTH)
            error, variance = (prediction.depth.cpu() - scene.depth)[valid], prediction.depth_var.cpu()[valid]
            squares += float((error.square() / variance.clamp(min=1e-12)).sum(dtype=torch.float64))
            measured += len(error)
        if math.isnan(squares) or (kept and kept[-1][0].isnan().any()):
            raise SegdepthError(f"The prediction for frame {scene.id!r} is not finite: the weights may be damaged.")

    fitted = {"variance_scale": _bounded_scale(squares / measured)} if measured else {}
    if any(len(labels) for _, labels in kept):
        fitted["temperature"] = best_temperature(*map(torch.cat, zip(*kept, strict=True)))
    if not fitted:
        log.warning("No calibration frame has any truth, so the model stays uncalibrated.")
    return Calibration(**fitted) if fitted else None


def _some_pixels(prediction: Prediction, labels: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Probabilities (N, C) and labels (N,) on the host, for the labelled ones among `count` random pixels."""
    labels, chance = labels.flatten(), torch.Generator().manual_seed(seed)
    pixels = (
        torch.randint(len(labels), (count,), generator=chance) if count < len(labels) else torch.arange(len(labels))
    )
    pixels = pixels[labels[pixels] != VOID]
    pixels, picked, first = pixels.sort().values, [], 0
    for strip in prediction.prob_chunks():
        probs = strip.flatten(1)
        inside = pixels[(pixels >= first) & (pixels < first + probs.shape[1])] - first
        picked.append(probs[:, inside.to(probs.device)].T.cpu())
        first += probs.shape[1]
    return torch.cat(picked), labels[pixels].long()


def _bounded_scale(scale: float) -> float:
    bounded = min(max(scale, SCALE_BOUNDS[0]), SCALE_BOUNDS[1])
    if bounded != scale:
        log.warning(
            "The scale of the depth variance stops at its bound of %g; the frames ask for %.3g.", bounded, scale
        )
    return bounded
