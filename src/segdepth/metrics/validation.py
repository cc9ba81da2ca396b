"""Checking the arrays that users give as predictions and labels, and turning them into a `Prediction`."""

import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from segdepth.core.devices import row_chunks
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.core.fusion import fuse
from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample
from segdepth.core.transforms import upsample
from segdepth.metrics.pixels import class_chunks, compare, constant, extract, pixel_chunks

Size = tuple[int, int]

TWO_CLASSES = "For p = sigmoid(x), give probs with the two channels 1 − p and p, or logits with the channels 0 and x."
_CLASS_SCORES = ("probs", "logits")
_WITHOUT_SAMPLES = ("entropy_epistemic", "depth_var_epistemic", "class_uncertainty", "depth_uncertainty")
# A softmax in bfloat16 sums to 1 only within 2⁻⁸, and casting it to float32 does not mend that.
_SUM_TOLERANCE, _HALF_SUM_TOLERANCE = 2**-7, 1e-2
_ENTROPY_ROUNDING = 1e-4  # an epistemic part is a difference of two entropies
_NEEDS = {
    "entropy_epistemic": ("probs", "logits"),
    "class_uncertainty": ("probs", "logits"),
    "depth_var": ("depth",),
    "depth_var_epistemic": ("depth",),
    "depth_uncertainty": ("depth",),
}


def prediction_from_arrays(
    arrays: Mapping[str, Tensor], classes: int, size: Size, source: str, *, check: bool = True
) -> Prediction:
    """Do `batch_from_arrays` for the arrays of one image. The result is a batch of one."""
    return batch_from_arrays({key: each[None] for key, each in arrays.items()}, classes, size, source, check=check)


def batch_from_arrays(
    arrays: Mapping[str, Tensor], classes: int, size: Size, source: str, *, check: bool = True
) -> Prediction:
    """Check the arrays of a batch, fuse their samples, and upsample them to the truth's (height, width).

    The keys are those of a saved prediction, and `source` names the images in messages. `check=False` skips the checks
    of values. The result is batched, and has only what scoring needs: its probabilities come from `prob_chunks`.
    """
    maps = {key: values if key in _CLASS_SCORES else _without_channel(values) for key, values in arrays.items()}
    _check_shapes({key: values[0] for key, values in maps.items()}, classes, size, source)
    if check:
        for key, values in maps.items():
            _check_values(key, values, size, f"{source}: {key}")
    given: dict[str, Any] = {key: _resize(maps[key].float(), size) for key in _WITHOUT_SAMPLES if key in maps}
    return Prediction(**_class_fields(maps, size) | _depth_fields(maps, size) | given)


def _without_channel(values: Tensor) -> Tensor:
    """Turn (B, 1, H, W), (B, 1, 1, H, W) and (B, S, 1, H, W) into (B, H, W) or (B, S, H, W)."""
    while values.ndim >= 4 and values.shape[-3] == 1:
        values = values.squeeze(-3)
    return values


def _class_fields(maps: Mapping[str, Tensor], size: Size) -> dict[str, Any]:
    key = "logits" if "logits" in maps else "probs"
    if key not in maps:
        return {}
    samples = maps[key].unbind(1) if maps[key].ndim == 5 else [maps[key]]
    if len(samples) == 1:
        return {"_chunks": partial(_prob_chunks, key, samples[0], size)}
    floats = (sample.float() for sample in samples)
    fused = fuse((Sample(logits=each) if key == "logits" else Sample(probs=each) for each in floats), size)
    return {"_chunks": fused.prob_chunks, "entropy_epistemic": fused.entropy_epistemic}


def _prob_chunks(key: str, scores: Tensor, size: Size) -> Iterator[Tensor]:
    """Yield the float32 (B, C, rows, W) probabilities of one sample (B, C, h, w), so that they never exist whole."""
    if scores.shape[-2:] != size:
        scores = scores.float()  # a full-size map is converted chunk by chunk instead
    for rows in class_chunks((*scores.shape[:2], *size), scores.device):
        chunk = upsample(scores, size, rows).float()
        yield chunk.softmax(1) if key == "logits" else chunk


def _depth_fields(maps: Mapping[str, Tensor], size: Size) -> dict[str, Any]:
    if "depth" not in maps:
        return {}
    if maps["depth"].ndim == 3:
        return {key: _resize(maps[key], size) for key in ("depth", "depth_var") if key in maps}
    variances = maps["depth_var"].unbind(1) if "depth_var" in maps else [None] * maps["depth"].shape[1]
    pairs = zip(maps["depth"].unbind(1), variances, strict=True)
    fused = fuse((Sample(depth=depth, depth_var=variance) for depth, variance in pairs), size)
    return {"depth": fused.depth, "depth_var": fused.depth_var, "depth_var_epistemic": fused.depth_var_epistemic}


def _resize(values: Tensor, size: Size) -> Tensor:
    return upsample(values.to(torch.promote_types(values.dtype, torch.float32))[:, None], size)[:, 0]


def check_keys(keys: Collection[str], source: object) -> None:
    """Refuse maps that contradict each other or lack what they belong to."""
    if "probs" in keys and "logits" in keys:
        raise SegdepthError(f"{source} has both probs and logits. Give only one of them.")
    for key, owners in _NEEDS.items():
        if key in keys and not any(owner in keys for owner in owners):
            raise SegdepthError(f"{source} has {key} but no {' or '.join(owners)}. Give both, or neither.")


def _check_shapes(maps: Mapping[str, Tensor], classes: int, size: Size, source: str) -> None:
    for key, values in maps.items():
        name, shape = f"{source}: {key}", tuple(values.shape)
        axes = "C, H, W" if key in _CLASS_SCORES else "H, W"
        allowed = [axes] if key in _WITHOUT_SAMPLES else [axes, f"S, {axes}"]
        if 0 in shape or len(shape) not in [len(each.split()) for each in allowed]:
            expected = " or, for S samples, ".join(f"({each})" for each in allowed)
            raise SegdepthError(f"{name} has the shape {shape} for one image. Expected {expected}.")
        if key in _CLASS_SCORES:
            _check_channels_first(shape, classes, size, name)
            check_class_count(shape, classes, name)
        check_size(shape, size, name)
        _check_type(key, values, name)
    if "depth_var" in maps and maps["depth_var"].shape != maps["depth"].shape:
        raise SegdepthError(
            f"{source}: depth_var has the shape {tuple(maps['depth_var'].shape)} and depth has "
            f"{tuple(maps['depth'].shape)}. Give one variance for each depth."
        )
    _check_epistemic(maps, source)


def check_metres(depth: Tensor, name: str) -> None:
    """Refuse a dtype that cannot hold metres."""
    if depth.dtype in (torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16):
        raise SegdepthError(f"{name} has the type {depth.dtype}, as the raw values of a file do. Give float metres.")


def _check_type(key: str, values: Tensor, name: str) -> None:
    if key == "depth":
        check_metres(values, name)
    if values.is_complex():
        raise SegdepthError(f"{name} has the type {values.dtype}. Give real numbers.")


def _check_channels_first(shape: tuple[int, ...], classes: int, size: Size, name: str) -> None:
    if shape[-1] == classes and shape[-2:] != size and (shape[-3] != classes or shape[-3:-1] == size):
        raise SegdepthError(
            f"{name} has the shape {shape}, so it seems to be channels last. Move the axis of the {classes} classes "
            "before the height and the width."
        )


def check_class_count(shape: tuple[int, ...], classes: int, name: str) -> None:
    """Refuse class scores (..., C, H, W) for another number of classes."""
    if shape[-3] != classes:
        remedy = TWO_CLASSES if shape[-3] == 1 else "Score a model against labels with its own classes."
        raise SegdepthError(
            f"{name} has {shape[-3]} classes (the shape is {shape}), and the labels have {classes} classes. {remedy}"
        )


def check_size(shape: tuple[int, ...], size: Size, name: str) -> None:
    """Refuse a map (..., h, w) that is not the truth's `size`, or that size scaled down."""
    (height, width), (full_height, full_width) = shape[-2:], size
    found = f"{name} has the shape {shape}, and its truth has {size}"
    # Both sides may have been rounded, in the same way.
    is_scaled = abs(height * full_width - width * full_height) < max(size)
    is_cut = (height == full_height) != (width == full_width) and min(size) > 1  # only one side shrank, of two that can
    if is_cut or not is_scaled:
        raise SegdepthError(
            f"{found}: another aspect ratio. If the model stretched the image, resize the map to the image's shape "
            "first. Undo any crop, padding or swap of axes."
        )
    if height > full_height or width > full_width:
        raise SegdepthError(f"{found}. A larger map is not scaled down: resize it to the truth's size.")


def _check_epistemic(maps: Mapping[str, Tensor], source: str) -> None:
    for key, owner, axes in (
        ("entropy_epistemic", "probs", 3),
        ("entropy_epistemic", "logits", 3),
        ("depth_var_epistemic", "depth", 2),
    ):
        if key in maps and owner in maps and maps[owner].shape[:-axes].numel() > 1:
            raise SegdepthError(f"{source} has several samples of {owner}, which determine {key}. Leave that map out.")
    if "depth_var_epistemic" in maps and "depth_var" not in maps:
        raise SegdepthError(f"{source} has depth_var_epistemic but no depth_var, of which it is a part. Give both.")


def check_finite(prediction: Prediction, sources: Sequence[str]) -> None:
    """Refuse a model's batched prediction that has NaN or an infinite value. `sources` names its images."""
    maps = {key: each for key in ("entropy", "depth", "depth_var") if (each := getattr(prediction, key)) is not None}
    extremes = [end for values in maps.values() for end in values.aminmax()]
    if extremes and not torch.stack(extremes).isfinite().all():
        for index, source in enumerate(sources):
            for key, values in maps.items():
                _finite_minimum(values[index], f"{source}: {key}")


def _finite_minimum(values: Tensor, name: str) -> float:
    """Return the least value, and refuse NaN and infinity."""
    low, high = torch.stack((values if values.is_floating_point() else values.float()).aminmax()).float().tolist()
    if not math.isfinite(low + high):
        cause = "NaN" if math.isnan(low) or math.isnan(high) else "an infinite value"
        raise SegdepthError(f"{name} contains {cause}. Every pixel needs a finite prediction, with truth or not.")
    return low


def _check_values(key: str, values: Tensor, size: Size, name: str) -> None:
    # A logit of −inf may rule out a class, as long as nothing interpolates it.
    low = _finite_minimum(values.amax(-3) if key == "logits" and values.shape[-2:] == size else values, name)
    if key == "probs":
        _check_probabilities(values, low, name)
    if key == "logits" and are_probabilities(values):
        raise SegdepthError(
            f"{name} are all ≥ 0 and sum to 1 over the classes, so they are probabilities, and a second softmax would "
            "flatten them. Give them as probs. If they really are logits, subtract 1, which does not change a softmax."
        )
    if key in ("depth_var", "depth_var_epistemic") and low < 0:
        raise SegdepthError(
            f"{name} has a negative variance, {low:.6g}. Give square metres, not a logarithm or a raw output."
        )
    if key == "entropy_epistemic" and low < -_ENTROPY_ROUNDING:
        raise SegdepthError(f"{name} has a negative value, {low:.6g}. Give total minus mean entropy, in nats.")


def _check_probabilities(probs: Tensor, least: float, name: str) -> None:
    remedy = "If these are logits or log-probabilities, give them as logits."
    if least < 0:
        raise SegdepthError(f"{name} has a negative value, {least:.6g}; probabilities are ≥ 0 and sum to 1. {remedy}")
    worst = _worst_sum(probs)
    if abs(worst - 1) > (_HALF_SUM_TOLERANCE if probs.element_size() == 2 else _SUM_TOLERANCE):
        raise SegdepthError(f"{name} must sum to 1 over the classes, but at one pixel the sum is {worst:.6g}. {remedy}")


def are_probabilities(scores: Tensor) -> bool:
    """Return whether class scores are probabilities that a softmax would change, as it does all but uniform ones."""
    # The first row spares real logits a pass over the whole map.
    if any(abs(_worst_sum(part) - 1) > _HALF_SUM_TOLERANCE for part in (scores[..., :1, :], scores)):
        return False
    return bool(0 <= scores.amin() < scores.amax())


def _worst_sum(probs: Tensor) -> float:
    """Return the sum over the classes of (..., C, H, W) that is furthest from 1."""
    height = probs.shape[-2]
    chunks = (probs[..., rows, :] for rows in row_chunks(height, probs.numel() // height, probs.device))
    extremes = torch.cat([torch.stack(chunk.sum(-3, dtype=torch.float32).aminmax()) for chunk in chunks])
    return float(extremes[(extremes - 1).abs().argmax()])


def class_indices(labels: Tensor, classes: int, void: Collection[int], name: str, check: bool) -> Tensor:
    """Convert integer (B, H, W) labels to int16 with `VOID` for void. Without `check`, a stray value is void too."""
    if labels.is_floating_point() or labels.is_complex():
        raise SegdepthError(f"{name} has the type {labels.dtype}. Give class indices as integers.")
    # A lookup table, with one more entry at each end for all labels below and above the classes.
    table = [VOID, *(VOID if index in void else index for index in range(classes)), VOID]
    known, parts = constant(table, torch.int16, labels.device), []
    for (given,) in pixel_chunks(labels):
        values = given.long().flatten()
        parts.append(known.index_select(0, values.clamp(-1, classes).int().add_(1)).view(given.shape))
        if check:
            _check_void(extract(values, compare(parts[-1].flatten(), operator.eq, VOID)), classes, void, name)
    return torch.cat(parts, 1).view(labels.shape)


def _check_void(unlabelled: Tensor, classes: int, void: Collection[int], name: str) -> None:
    for value in void:
        unlabelled = extract(unlabelled, compare(unlabelled, operator.ne, value))
    if len(unlabelled):
        raise SegdepthError(
            f"{name} contains {int(unlabelled[0])}, which is neither a class from 0 to {classes - 1} nor void "
            f"({list(void)}). Map the labels to class indices, or set void."
        )
