"""Running an ONNX file, and comparing its outputs with PyTorch's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from segdepth.core import calibration as bounds
from segdepth.core.calibration import ConformalThreshold
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.export.tracing import INPUT

TOLERANCE = 1e-3
_ROUNDING = 1e-6  # relative: two libraries may round a root differently
# The outputs from which the masks, sets and intervals are derived.
PRIMARY = ("probs", "entropy", "entropy_epistemic", "depth", "depth_var", "depth_var_epistemic", "unfamiliarity")


class OnnxRunner:
    """Runs the content of an ONNX file on the CPU."""

    def __init__(self, content: bytes) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # what matters is raised
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Return every output for uint8 (B, H, W, 3), by name."""
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, self._session.run(names, {INPUT: images.numpy()})), strict=True))


def find_mismatch(outputs: Mapping[str, Tensor], prediction: Prediction) -> str | None:
    """Describe the first output that differs from a batched prediction, or return None if all agree."""
    for name, found in outputs.items():
        expected = getattr(prediction, name)
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return f"`{name}` is {_dtype_and_shape(found)} where PyTorch gives {_dtype_and_shape(expected)}"
        if name in PRIMARY and not expected.isfinite().all():
            raise SegdepthError(f"The model's `{name}` is not finite even in PyTorch. Restore it or train it again.")
    # Masks and intervals magnify the rounding of the maps that they follow from, so they are held to the file's own.
    primary: dict[str, Any] = {name: outputs[name] for name in PRIMARY if name in outputs}
    derived = replace(prediction, **{name: maps for name, maps in primary.items() if name != "probs"})
    if "labels_trusted" in outputs and "labels" in outputs and _agrees("labels", outputs["labels"], prediction).all():
        derived = replace(derived, labels=outputs["labels"])  # the threshold may be that of the predicted class
    for name, found in (primary | dict(outputs)).items():
        reference = prediction if name in primary else derived
        if (wrong := ~_agrees(name, found, reference)).any():
            worst = (found.double() - getattr(reference, name).double())[wrong].abs().max()
            amount = f", by up to {worst:.3g}" if found.is_floating_point() else ""
            return f"`{name}` differs from PyTorch's in {int(wrong.sum()):,} of {wrong.numel():,} values{amount}"
    return None


def _agrees(name: str, found: Tensor, prediction: Prediction) -> Tensor:
    """Return a mask of the values of one output that are within tolerance."""
    expected, probs = getattr(prediction, name), prediction.probs
    if name == "labels":
        assert probs is not None
        chosen = probs.gather(1, found.clamp(0, probs.shape[1] - 1)[:, None])[:, 0]
        return (found >= 0) & (found < probs.shape[1]) & (chosen >= (1 - TOLERANCE) * probs.amax(1))
    if name in ("set_size", "class_sets"):
        conformal = prediction.calibration.class_sets if prediction.calibration else None
        assert conformal is not None
        least, most = (getattr(bounds, name)(probs, _widened(conformal, margin)) for margin in (-TOLERANCE, TOLERANCE))
        return (found >= least) & (found <= most)
    if name == "depth_trusted":
        assert prediction.depth_var is not None
        least, most = (
            replace(prediction, depth_var=prediction.depth_var * (1 + margin)).depth_trusted
            for margin in (_ROUNDING, -_ROUNDING)
        )
        assert least is not None and most is not None
        return (found >= least) & (found <= most)
    if not found.is_floating_point():
        return found == expected
    return (found - expected).abs() <= TOLERANCE * (expected.abs() + _typical_value(name, prediction))


def _widened(threshold: ConformalThreshold, margin: float) -> ConformalThreshold:
    by_class = tuple(max(0, reach + margin) for reach in threshold.by_class)
    return threshold.model_copy(update={"reach": max(0, threshold.reach + margin), "by_class": by_class})


def _typical_value(name: str, prediction: Prediction) -> Tensor | float:
    """Return the scale against which a value near 0 is judged. Depths may be millimetres or kilometres."""
    if not name.startswith("depth"):
        return 1.0
    assert prediction.depth is not None
    depth = prediction.depth.abs().mean()
    if prediction.depth_var is None:
        return depth
    # A variance that is only the samples' disagreement may be nothing but rounding.
    variance = prediction.depth_var.mean() + (TOLERANCE * depth).square()
    return variance if name.startswith("depth_var") else depth + variance.sqrt()


def _dtype_and_shape(maps: Tensor) -> str:
    return f"{str(maps.dtype).removeprefix('torch.')} {tuple(maps.shape)}"
