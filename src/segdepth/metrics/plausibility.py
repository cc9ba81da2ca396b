"""Recognising input that is well formed but would give nonsense, such as depth in millimetres.

One odd image proves nothing, so evidence is summed like any other count, and judged for the run as a whole.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch

from segdepth.core.errors import SegdepthError, argument, on_command_line
from segdepth.metrics.rows import Array, Rows
from segdepth.metrics.state import MetricState

log = logging.getLogger(__name__)

_TABLE = "plausibility"
_LEAST_SAMPLES = 16
_LEAST_TO_CORRELATE = 32
_STRONG_CORRELATION = 0.7
_LEAST_SLOPE = 0.4  # of log prediction over log truth; an untrained model hardly varies
# A model that follows the scene is hardly wrong by the first factor, and even an untrained one not by the second.
_ODD_FACTOR, _ABSURD_FACTOR = 20, 60
_FARTHEST_USUAL = 500  # metres
_CLOSE_UP = 2  # metres; a depth range that ends here says that depths below 1 are meant
# The top value of a 16-bit file, under the usual numbers of steps per metre.
_MARKERS = 65535 / np.array([1, 10, 100, 256, 512, 1000, 4000, 5000, 10_000])
_MARKER_SHARE = 1e-4


class _DepthEvidence(NamedTuple):
    """Numbers of sampled pixels, and two sums of logarithms."""

    # Among the pixels whose truth is finite and positive:
    known: float = 0
    log_truth: float = 0
    very_far: float = 0
    below_one: float = 0
    above_one: float = 0
    # Among those whose truth is also in the depth range:
    valid: float = 0
    markers: float = 0
    log_ratio: float = 0  # of the prediction ÷ the truth
    absurdly_far: float = 0
    # Among the valid pixels of images whose prediction is strongly correlated with the truth:
    inverse: float = 0
    normalised: float = 0
    other_scale: float = 0


def count_void(state: MetricState, pixels: int) -> None:
    """Add an image's void pixels to the state of segmentation."""
    _add(state, [pixels])


def count_depth_evidence(state: MetricState, predicted: Array, actual: Array, depth_range: Array) -> None:
    """Add one image's evidence to the state of depth, from a sample of its pixels and the range, all float metres."""
    is_known = np.isfinite(actual) & (actual > 0) & np.isfinite(predicted)
    predicted, actual = predicted[is_known], actual[is_known]
    evidence = _DepthEvidence(
        known=len(actual),
        log_truth=np.log(actual).sum(),
        very_far=(actual > _FARTHEST_USUAL).sum(),
        below_one=(actual < 1).sum(),
        above_one=(actual > 1).sum(),
    )
    near, far = depth_range
    is_valid = (actual >= near) & (actual <= far)
    if is_valid.any():
        evidence = evidence._replace(**_image_evidence(predicted[is_valid], actual[is_valid]))
    _add(state, list(evidence))


def _image_evidence(predicted: Array, actual: Array) -> dict[str, float]:
    """Return the evidence among the valid pixels of one image."""
    # Inverse and normalised depth reach 0, whose logarithm would outweigh all other pixels.
    log_predicted = np.log(predicted.clip(min=np.abs(predicted).mean() / 20 + 1e-12))
    log_actual = np.log(actual)
    log_ratio, count, farthest = log_predicted - log_actual, len(actual), actual.max()
    typical = log_ratio.mean()
    evidence = {"valid": count, "log_ratio": log_ratio.sum()}
    if np.abs(farthest / _MARKERS - 1).min() < 1e-6:
        evidence["markers"] = np.count_nonzero(actual == farthest)
    if typical > math.log(_ABSURD_FACTOR):
        evidence["absurdly_far"] = count
    trend = _trend(log_actual, log_predicted)
    if trend < 0:
        evidence["inverse"] = count
    elif trend > 0 and predicted.max() <= 1.001 and farthest > _CLOSE_UP:
        evidence["normalised"] = count
    elif trend > 0 and abs(typical) > math.log(_ODD_FACTOR):
        evidence["other_scale"] = count
    return evidence


def _trend(x: Array, y: Array) -> int:
    """Return 1 if y clearly rises with x, −1 if it clearly falls, and else 0."""
    x, y = x - x.mean(), y - y.mean()
    xx, xy, yy = x @ x, x @ y, y @ y
    if len(x) < _LEAST_TO_CORRELATE or xx < 1e-9 or abs(xy) < _LEAST_SLOPE * xx:
        return 0
    return int(np.sign(xy)) if abs(xy) > _STRONG_CORRELATION * math.sqrt(xx * yy) else 0


def _add(state: MetricState, values: list[float]) -> None:
    state.tables[_TABLE] = state.tables.get(_TABLE, 0) + torch.tensor(values, dtype=torch.float64, device="cpu")


def _evidence(state: MetricState) -> _DepthEvidence:
    return _DepthEvidence(*state.tables[_TABLE].tolist()) if _TABLE in state.tables else _DepthEvidence()


def check_predicted_depth(state: MetricState, align: str | None) -> None:
    """Refuse depth that is not in metres, unless `align` makes it so. That of a poor or untrained model passes."""
    found = _evidence(state)
    if found.valid < _LEAST_SAMPLES or align == "inverse-affine":
        return
    factor, half = math.exp(found.log_ratio / found.valid), found.valid / 2
    suitable = "inverse-affine" if found.inverse > half else "affine" if found.normalised > half else "scale"
    if found.inverse > half:
        cause = "falls where the true depth rises, so it is probably inverse depth (disparity)"
    elif align:
        return
    elif found.normalised > half:
        cause = "follows the truth but never exceeds 1, so it is probably normalised depth"
    elif max(found.absurdly_far, found.other_scale) > half and factor > 1:
        cause = f"is about {factor:.0f} times the truth, so it is probably in {_likely_unit(factor)}"
    elif found.other_scale > half:
        cause = (
            f"is about 1/{1 / factor:.0f} of the truth, so it is probably relative depth, or the truth is in "
            f"{_likely_unit(1 / factor)}"
        )
    else:
        return
    raise SegdepthError(
        f"The predicted depth {cause}. Convert it to metres, or pass {argument('align', suitable)} to fit each image "
        f"to its truth. {_to_score_anyway()}"
    )


def check_true_depth(state: MetricState, depth_range: tuple[float, float]) -> None:
    """Refuse true depth that is not in metres. This is for a `Scorer`: a dataset is checked when it is opened."""
    found, (near, far) = _evidence(state), depth_range
    if found.known < _LEAST_SAMPLES:
        return
    typical = math.exp(found.log_truth / found.known)
    if found.very_far > found.known / 2 and (math.isinf(far) or found.valid < found.known / 2):
        raise SegdepthError(
            f"true_depth is typically {typical:.0f}, so it is probably in millimetres. Convert it to metres. If the "
            "scenes are really that far, say so with depth_range."
        )
    if found.below_one and not found.above_one and far > _CLOSE_UP:
        raise SegdepthError(
            "true_depth never exceeds 1, so it is probably inverse or normalised depth. Convert it to metres. If the "
            "scenes are really that close, pass depth_range=(0, 1)."
        )
    if found.valid < found.known / 2:
        raise SegdepthError(
            f"{1 - found.valid / found.known:.0%} of true_depth, which is typically {typical:.3g}, lies outside "
            f"depth_range=({near:g}, {far:g}) and would not be scored, so it is probably in another unit. Convert it "
            f"to metres, or correct the range. {_to_score_anyway()}"
        )
    if found.markers > _MARKER_SHARE * found.valid:
        raise SegdepthError(
            f"{found.markers / found.valid:.2%} of true_depth is the top value of a 16-bit file (65535, or 65.535 from "
            f"millimetres), which marks unknown depth. Set those pixels to 0. {_to_score_anyway()}"
        )


def check_labels(state: MetricState, rows: Rows) -> None:
    """Refuse black and white masks whose white was read as void, and warn of labels that seem to count from 1.

    This is for a `Scorer` that was not told which label is void.
    """
    pixels = rows["truth"].sum(0, dtype=np.int64)
    if len(pixels) == 2 and pixels[0] and not pixels[1] and state.tables[_TABLE].item():
        raise SegdepthError(
            "The labels hold only 0 and 255, and 255 means void by default, so no pixel of class 1 would be scored. If "
            "the masks are black and white, change the mapping of 255 to class 1: pass labels=(mask == 255).long(). "
            "If 255 does mean void, pass void=255."
        )
    if len(pixels) > 2 and not pixels[0] and pixels[1:].all():
        log.warning("Every class but the first occurs in the labels. If they count from 1, subtract 1 from them.")


def _likely_unit(factor: float) -> str:
    return "millimetres" if factor > 400 else "centimetres or another raw unit"


def _to_score_anyway() -> str:
    return f"To score it as it is, pass {'--no-check' if on_command_line() else 'check=False'}."
