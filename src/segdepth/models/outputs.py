"""Reading the output of a model that segdepth did not build: a tensor, an array, a dict or one of transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.sample import TINY, Sample
from segdepth.core.transforms import upsample

CLASS_KEYS = ("logits", "probs")
DEPTH_KEYS = ("depth", "depth_var")
_RETURN_A_DICT = "Return a dict with any of logits, probs, depth and depth_var."


def read_maps(output: Any, pixels: Tensor, *, classes: bool, depth: bool, name: str) -> dict[str, Tensor]:
    """Return the maps in the output for `pixels` (B, 3, H, W), under the names that a `Sample` has for them.

    Args:
        classes, depth: The tasks that the model was said to have. They decide what a bare tensor is.
    """
    if isinstance(output, list | tuple) and len(output) == 1:  # as an ONNX Runtime session returns one output
        output = output[0]
    if isinstance(output, Sample):  # from a network of segdepth.build
        depths = () if output.depth is None else output.depth_at((pixels.shape[2], pixels.shape[3]))
        output = output.maps | dict(zip(DEPTH_KEYS, depths, strict=False))
    if isinstance(output, Tensor | np.ndarray):
        if classes and depth:
            raise SegdepthError(
                f"{name} returns one tensor, of shape {tuple(output.shape)}, but was wrapped with both classes= and "
                f"depth=. Leave one of them out. Or, for both tasks: {_RETURN_A_DICT}"
            )
        output = {"logits" if classes else "depth": output}
    if not isinstance(output, Mapping):
        raise SegdepthError(f"{name} returns a {type(output).__name__}, which does not name its maps. {_RETURN_A_DICT}")
    found = {key: output.get(key) for key in (*CLASS_KEYS, *DEPTH_KEYS)}
    if "predicted_depth" in output:
        found["depth"] = output["predicted_depth"]
    if "masks_queries_logits" in output:
        found["probs"] = normalise(mask_scores(output, (pixels.shape[2], pixels.shape[3])))
    maps = {key: _as_map(key, values, len(pixels), name) for key, values in found.items() if values is not None}
    for wanted, keys, flag in ((classes, CLASS_KEYS, "classes="), (depth, ("depth",), "depth=")):
        if wanted and maps.keys().isdisjoint(keys):
            raise SegdepthError(
                f"{name} was wrapped with {flag}, but returns no {' or '.join(keys)}: its keys are {list(output)}. "
                f"{_RETURN_A_DICT}"
            )
    return maps


def mask_scores(output: Mapping[str, Tensor], size: tuple[int, int] | None) -> Tensor:
    """Return class scores (B, C, h, w) from a universal segmentation model, whose masks are first resized to `size`.

    Each query's mask is weighted by its class probabilities, without that of "no object". They do not sum to 1.
    """
    masks = output["masks_queries_logits"].float()
    masks = masks if size is None else upsample(masks, size)
    return torch.einsum("bqc,bqhw->bchw", output["class_queries_logits"].float().softmax(-1)[..., :-1], masks.sigmoid())


def normalise(scores: Tensor) -> Tensor:
    """Return probabilities in proportion to scores (B, C, h, w) from 0 up."""
    scores = scores + TINY
    return scores / scores.sum(1, keepdim=True)


def read_features(output: Any) -> Any:
    """Return the features that an output offers for out-of-distribution detection, or None."""
    if not isinstance(output, Mapping):
        return None
    for key in ("features", "encoder_last_hidden_state", "last_hidden_state", "hidden_states"):
        if output.get(key) is not None:
            return output[key]
    return None


def pool_features(features: Any, batch: int, name: str) -> Tensor:
    """Return float32 (B, C) from vectors (B, C), tokens (B, N, C) or maps (B, C, h, w), or from the last of a list."""
    if isinstance(features, list | tuple) and features:
        features = features[-1]
    features = _as_tensor("features", features, name).float()
    if features.ndim not in (2, 3, 4) or len(features) != batch:
        raise SegdepthError(
            f"{name} gives features of shape {tuple(features.shape)} for {batch} images. "
            "Give vectors (B, C), tokens (B, N, C) or maps (B, C, h, w)."
        )
    if features.ndim == 2:
        return features.clone()
    return features.mean(1) if features.ndim == 3 else features.mean((2, 3))


def _as_map(key: str, values: Any, batch: int, name: str) -> Tensor:
    """Return class scores as (B, C, h, w) and depth maps as (B, h, w), in their own floating type."""
    values = _as_tensor(key, values, name)
    given, expected = tuple(values.shape), "(B, C, h, w)"
    if key in DEPTH_KEYS:
        expected = "(B, h, w) or (B, 1, h, w)"
        if values.ndim == 2:  # a batch of one, squeezed
            values = values[None]
        elif values.ndim == 4 and values.shape[1] == 1:
            values = values[:, 0]
    if not values.is_floating_point():
        meant = "float metres" if key in DEPTH_KEYS else "a float score for each class, from before any argmax"
        raise SegdepthError(f"{name} returns {key} of type {values.dtype}. Return {meant}.")
    if values.ndim != (3 if key in DEPTH_KEYS else 4) or values.shape[0] != batch or 0 in given:
        raise SegdepthError(f"{name} returns {key} of shape {given} for a batch of {batch}. Return {expected}.")
    return values


def _as_tensor(key: str, values: Any, name: str) -> Tensor:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return torch.from_numpy(values.copy())  # torch takes no array that is read-only or has negative strides
    if not isinstance(values, Tensor):
        raise SegdepthError(f"{name} returns {key} as a {type(values).__name__}. Return a tensor or a NumPy array.")
    return values
