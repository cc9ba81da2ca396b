"""A fitted calibration, and the sets, intervals and masks that follow from it."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.config import Settings
from segdepth.core.devices import row_chunks, suits_fast_paths

Share = Annotated[float, Field(gt=0, lt=1)]
FeatureLevel = Literal["first", "last"]

# Depths are trusted only through a lens whose focal length is within this factor of one that was calibrated.
_LENS_TOLERANCE = 1.3


class CalibrationTargets(Settings):
    """What a calibration is asked for.

    Attributes:
        level: The share of an image's pixels whose truth should lie in their class set, or depth interval.
        class_risk: The share of the trusted labels that may be wrong.
        depth_risk: The share of the trusted depths that may fail δ1.
        zoom_risk: A higher `depth_risk` for a longer lens through which few depths would be trusted otherwise.
        false_alarms: The share of ordinary frames that may be called unfamiliar.
        per_class: Whether the class sets reach `level` for each true class, and not only over all pixels.
    """

    level: Share = 0.9
    class_risk: Share = 0.1
    depth_risk: Share = 0.1
    zoom_risk: float = Field(0.0, ge=0, lt=1)
    false_alarms: Share = 0.05
    per_class: bool = False


class ConformalThreshold(Settings):
    """The threshold of class sets or depth intervals. `level` holds on average over images like the `frames`.

    Attributes:
        reach: A set holds the classes whose log-probability is within this of the best one's. An interval spans this
            many relative deviations each way from the depth's logarithm.
        by_class: In place of `reach`, one for each true class, if the sets cover every class by itself.
    """

    level: Share
    frames: PositiveInt
    reach: NonNegativeFloat
    by_class: tuple[NonNegativeFloat, ...] = ()


class TrustThreshold(Settings):
    """The threshold of a trusted-pixel mask (selective prediction).

    Attributes:
        risk: The share of the kept pixels that may be wrong. As `basis` says, it is not guaranteed.
        threshold: The highest entropy (nats), or deviation ÷ depth, that is kept. None keeps nothing: the risk could
            not be met, or there were too few frames to tell.
        kept: The share of the calibration pixels that it kept.
        by_class: In place of `threshold`, one for each predicted class, so that the risk holds for each.
    """

    risk: Share
    basis: Literal["estimated"] = "estimated"
    frames: PositiveInt
    threshold: NonNegativeFloat | None
    kept: float = Field(ge=0, le=1)
    by_class: tuple[NonNegativeFloat | None, ...] = ()

    def keeping_nothing(self) -> "TrustThreshold":
        return self.model_copy(update={"threshold": None, "kept": 0.0, "by_class": ()})


class OodThreshold(Settings):
    """The threshold above which a frame is out of distribution, or "unfamiliar".

    Attributes:
        false_alarms: The guaranteed rate. It is above the one asked for if there were too few `frames` for that.
        threshold: The highest unfamiliarity of a familiar frame.
        reference: Which frames count as familiar: the model's training frames or, without them, calibration frames.
        sha256: Of the reference's tensors, which are stored apart.
        features: Which of the encoder's maps is pooled.
        clears_masks: Whether an unfamiliar frame has no trusted pixels.
    """

    false_alarms: Share
    frames: PositiveInt
    threshold: NonNegativeFloat
    reference: Literal["training", "calibration"]
    reference_frames: PositiveInt
    sha256: str
    features: FeatureLevel = "first"
    clears_masks: bool = False


class DepthCalibration(Settings):
    """The parts of a calibration that concern depth.

    Attributes:
        depth_scale: Multiplies the fused depth.
        variance_scale: Multiplies the fused variance, both its parts alike, after the depth has been scaled.
        variance_floor: Times the squared depth, it is added to the variance of a model that predicts none.
    """

    depth_scale: PositiveFloat = 1.0
    variance_scale: PositiveFloat = 1.0
    variance_floor: NonNegativeFloat = 0.0
    depth_interval: ConformalThreshold | None = None
    depth_trust: TrustThreshold | None = None


class LensCalibration(DepthCalibration):
    """The calibration of depth for a known camera whose `relative_focal` is near this one."""

    relative_focal: PositiveFloat


class Calibration(DepthCalibration):
    """What is fitted on held-out frames. A part is None if its task, its ground truth or enough frames were missing.

    Attributes:
        temperature: Divides the logarithms of the fused class probabilities.
        lenses: For a model that uses the camera. The other parts for depth then serve images whose camera is unknown.
    """

    temperature: PositiveFloat = 1.0
    class_sets: ConformalThreshold | None = None
    class_trust: TrustThreshold | None = None
    familiarity: OodThreshold | None = None
    lenses: tuple[LensCalibration, ...] = ()

    @property
    def ignores_camera(self) -> bool:
        """Whether depth was calibrated only for images without a camera, so that the network must not be given one."""
        return self.depth_trust is not None and not self.lenses

    def covers(self, camera: Camera) -> bool:
        """Return whether the camera's lens is near one that was calibrated, or no lens was."""
        return not self.lenses or min(self._distances(camera)) <= math.log(_LENS_TOLERANCE)

    def for_camera(self, camera: Camera | None) -> "Calibration":
        """Return the calibration that applies to a camera's images: with the nearest lens's parts for depth."""
        if camera is None or not self.lenses:
            return self
        distances = self._distances(camera)
        nearest = self.lenses[distances.index(min(distances))]
        parts = {name: getattr(nearest, name) for name in DepthCalibration.model_fields}
        if nearest.depth_trust and not self.covers(camera):
            parts["depth_trust"] = nearest.depth_trust.keeping_nothing()
        return self.model_copy(update=parts)

    def without_trust(self) -> "Calibration":
        """Return this calibration with masks that keep no pixel."""

        def cleared(part: DepthCalibration) -> dict[str, TrustThreshold]:
            return {name: each.keeping_nothing() for name, each in part if isinstance(each, TrustThreshold)}

        lenses = tuple(lens.model_copy(update=cleared(lens)) for lens in self.lenses)
        return self.model_copy(update={**cleared(self), "lenses": lenses})

    def _distances(self, camera: Camera) -> list[float]:
        return [abs(math.log(lens.relative_focal / camera.relative_focal)) for lens in self.lenses]


LEAST_DEPTH = 1e-3  # metres: the floor under a logarithm or a division
_WIDEST = 30  # the largest logarithm of an interval's factor: finite in float32, and beyond any depth


def relative_deviation(depth: Tensor, depth_var: Tensor) -> Tensor:
    """Return the standard deviation ÷ depth, from metres and square metres of one shape."""
    return depth_var.sqrt() / depth.clamp(min=LEAST_DEPTH)


def class_sets(probs: Tensor, threshold: ConformalThreshold) -> Tensor:
    """Return the conformal sets, bool (..., C, H, W), for probabilities of that shape. The top class is always in."""
    return probs >= _least_in_set(probs, threshold, -3)


def set_size(probs: Tensor, threshold: ConformalThreshold) -> Tensor:
    """Return the size of each conformal set, int32 (..., H, W), for probabilities (..., C, H, W)."""
    # It counts in floats: a CPU compares into bools, and sums them, one at a time.
    if not suits_fast_paths(probs):
        probs = probs.movedim(-3, -1)  # as `ClassAccumulator` has them
        return (probs >= _least_in_set(probs, threshold, -1)).float().sum(-1).int()
    sizes = []
    for rows in row_chunks(probs.shape[-2], probs[..., 0, :].numel(), probs.device):
        chunk = probs[..., rows, :]
        sizes.append(torch.ge(chunk, _least_in_set(chunk, threshold, -3), out=chunk.new_empty(chunk.shape)).sum(-3))
    return torch.cat(sizes, -2).int()


def _least_in_set(probs: Tensor, threshold: ConformalThreshold, class_axis: int) -> Tensor:
    ratios = probs.new_tensor([math.exp(-reach) for reach in threshold.by_class or (threshold.reach,)])
    return probs.amax(class_axis, keepdim=True) * ratios[:, None, None].movedim(0, class_axis)


def depth_interval(depth: Tensor, depth_var: Tensor, threshold: ConformalThreshold) -> tuple[Tensor, Tensor]:
    """Return the conformal interval's ends in metres, shaped as `depth`: the same factor below and above it."""
    factor = (relative_deviation(depth, depth_var) * threshold.reach).clamp(max=_WIDEST).exp()
    depth = depth.clamp(min=LEAST_DEPTH)
    return depth / factor, depth * factor


def labels_trusted(labels: Tensor, entropy: Tensor, trust: TrustThreshold) -> Tensor:
    """Return the mask of trusted labels, shaped as the int64 `labels` and their `entropy` (nats)."""
    if trust.by_class:
        return entropy <= entropy.new_tensor([_limit(threshold) for threshold in trust.by_class])[labels]
    return entropy <= _limit(trust.threshold)


def depth_trusted(depth: Tensor, depth_var: Tensor, trust: TrustThreshold) -> Tensor:
    """Return the mask of trusted depths, shaped as `depth` (metres) and `depth_var` (square metres)."""
    return relative_deviation(depth, depth_var) <= _limit(trust.threshold)


def _limit(threshold: float | None) -> float:
    return -1.0 if threshold is None else threshold


def describe_calibration(calibration: Calibration) -> dict[str, str]:
    """Return what each fitted part guarantees or estimates, in words, under that part's name."""
    texts = {}
    if calibration.class_sets:
        texts["class_sets"] = _describe_coverage(calibration.class_sets, "class in their set")
        if calibration.class_sets.by_class:
            texts["class_sets"] += " That holds for each true class; rare classes count together."
    if calibration.depth_interval:
        texts["depth_interval"] = _describe_coverage(calibration.depth_interval, "depth in their interval")
    if calibration.class_trust:
        texts["class_trust"] = _describe_trust(calibration.class_trust, "labels", "wrong")
    if calibration.depth_trust:
        texts["depth_trust"] = _describe_trust(calibration.depth_trust, "depths", "off by a factor of 1.25 or more")
    if ood := calibration.familiarity:
        rate = _percent(ood.false_alarms)
        texts["familiarity"] = f"Guaranteed on average {_scope(ood.frames)}: at most {rate} are called unfamiliar."
    return texts


def _describe_coverage(threshold: ConformalThreshold, truth: str) -> str:
    scope, level = _scope(threshold.frames), _percent(threshold.level)
    return f"Guaranteed on average {scope}: at least {level} of an image's pixels have the true {truth}."


def _describe_trust(trust: TrustThreshold, what: str, wrong: str) -> str:
    risk = _percent(trust.risk)
    if trust.threshold is None:
        return f"No {what} are trusted: a risk of {risk} could not be shown on {trust.frames} frames."
    return (
        f"Estimated, not guaranteed, {_scope(trust.frames)}: {100 * trust.kept:.1f} % of the {what} are trusted, "
        f"and at most {risk} of those are {wrong}{', in each predicted class' if trust.by_class else ''}."
    )


def _scope(frames: int) -> str:
    return f"for images like the {frames} calibration frames"


def _percent(share: float) -> str:
    return f"{100 * share:.4g} %"
