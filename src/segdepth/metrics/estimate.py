"""A model's answer for one image, at the size of the truth, however it was given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from segdepth.core.chunked_fusion import fuse
from segdepth.core.fusion import Sample
from segdepth.core.prediction import Prediction
from segdepth.core.transforms import upsample
from segdepth.metrics.pixels import class_chunks

Size = tuple[int, int]
PLAIN_MAPS = ("entropy_epistemic", "depth_var_epistemic", "class_uncertainty", "depth_uncertainty")


@dataclass(frozen=True)
class Estimate:
    """Maps as in `Prediction`, float (H, W), and None where there is none.

    Attributes:
        source: Names the image in messages.
        probs: Yields the float32 (C, rows, W) probabilities from top to bottom, so that they need never exist whole.
        class_uncertainty: A measure of the user's own, higher where less certain.
        depth_uncertainty: The same for depth.
        calibrated: The prediction of a calibrated model, for its sets, intervals and masks.
    """

    source: str
    probs: Callable[[], Iterable[Tensor]] | None = None
    entropy_epistemic: Tensor | None = None
    class_uncertainty: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None
    depth_var_epistemic: Tensor | None = None
    depth_uncertainty: Tensor | None = None
    calibrated: Prediction | None = None

    @classmethod
    def of_prediction(cls, prediction: Prediction, source: str) -> "Estimate":
        """From a prediction without a batch axis."""
        return cls(
            source,
            probs=None if prediction.labels is None else prediction.prob_chunks,
            entropy_epistemic=prediction.entropy_epistemic,
            depth=prediction.depth,
            depth_var=prediction.depth_var,
            depth_var_epistemic=prediction.depth_var_epistemic,
            calibrated=prediction if prediction.calibration else None,
        )

    @classmethod
    def of_maps(cls, maps: Mapping[str, Tensor], size: Size, source: str) -> "Estimate":
        """From the arrays of a saved prediction, by their keys. Samples are fused, and small maps are upsampled."""
        estimate = replace(cls(source), **_classes(maps, size), **_depth(maps, size))  # type: ignore[arg-type]
        plain = {key: _resize(maps[key].float(), size) for key in PLAIN_MAPS if key in maps}
        return replace(estimate, **plain)  # type: ignore[arg-type]


def _classes(maps: Mapping[str, Tensor], size: Size) -> dict[str, object]:
    key = "logits" if "logits" in maps else "probs"
    if key not in maps:
        return {}
    samples = maps[key] if maps[key].ndim == 4 else maps[key][None]
    if len(samples) == 1:
        return {"probs": partial(_chunks, key, samples, size)}
    fused = fuse((_sample(key, sample[None]) for sample in samples), size)[0]
    return {"probs": fused.prob_chunks, "entropy_epistemic": fused.entropy_epistemic}


def _sample(key: str, scores: Tensor) -> Sample:
    return Sample(logits=scores.float()) if key == "logits" else Sample(probs=scores.float())


def _chunks(key: str, scores: Tensor, size: Size) -> Iterator[Tensor]:
    small = None if scores.shape[-2:] == size else _sample(key, scores)
    for rows in class_chunks(scores.shape[1], size, scores.device):
        if small is None:
            yield _sample(key, scores[:, :, rows]).probs_at((rows.stop - rows.start, size[1]))[0]
        else:
            yield small.probs_at(size, rows)[0]


def _depth(maps: Mapping[str, Tensor], size: Size) -> dict[str, object]:
    if "depth" not in maps:
        return {}
    samples = {key: maps[key].reshape(-1, *maps[key].shape[-2:]) for key in ("depth", "depth_var") if key in maps}
    if len(samples["depth"]) == 1:
        return {key: _resize(sample[0], size) for key, sample in samples.items()}
    variances = samples["depth_var"].split(1) if "depth_var" in samples else [None] * len(samples["depth"])
    pairs = zip(samples["depth"].split(1), variances, strict=True)
    fused = fuse((Sample(depth=depth, depth_var=variance) for depth, variance in pairs), size)[0]
    return {"depth": fused.depth, "depth_var": fused.depth_var, "depth_var_epistemic": fused.depth_var_epistemic}


def _resize(values: Tensor, size: Size) -> Tensor:
    return upsample(values.to(torch.promote_types(values.dtype, torch.float32))[None, None], size)[0, 0]
