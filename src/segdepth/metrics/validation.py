"""Validation of predictions and ground truth before they are scored."""

import math
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.devices import row_chunks
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.metrics.estimate import PLAIN_MAPS, Size
from segdepth.metrics.pixels import holds, pixel_chunks, select, working_device
from segdepth.metrics.rows import is_named, new_id
from segdepth.storage.arrays import CLASS_KEYS, DEPTH_KEYS, to_tensor

_SUM_TOLERANCE, _HALF_SUM_TOLERANCE = 1e-3, 1e-2
_ENTROPY_ROUNDING = 1e-4  # an epistemic part is a difference of two entropies
_NEEDS = {
    "entropy_epistemic": ("probs", "logits"),
    "class_uncertainty": ("probs", "logits"),
    "depth_var": ("depth",),
    "depth_var_epistemic": ("depth",),
    "depth_uncertainty": ("depth",),
}


def check_keys(keys: Collection[str], source: object) -> None:
    """Refuses maps that contradict each other or lack what they belong to."""
    if "probs" in keys and "logits" in keys:
        raise SegdepthError(f"{source} has both probs and logits. Give only one of them.")
    for key, owners in _NEEDS.items():
        if key in keys and not any(owner in keys for owner in owners):
            raise SegdepthError(f"{source} has {key} but no {' or '.join(owners)}. Give both, or neither.")


def check_shapes(maps: Mapping[str, Tensor], classes: int, size: Size, source: str) -> None:
    """For the maps of one image, by their keys in a saved prediction. `size` is the truth's."""
    for key, values in maps.items():
        name, shape = f"{source}: {key}", tuple(values.shape)
        axes = "C, H, W" if key in ("probs", "logits") else "H, W"
        least = axes.count(",") + 1
        if not least <= len(shape) <= least + (key not in PLAIN_MAPS) or 0 in shape:
            expected = f"({axes})" + ("" if key in PLAIN_MAPS else f", or (S, {axes}) for S samples")
            raise SegdepthError(f"{name} has the shape {shape} for one image. Expected {expected}.")
        if key in ("probs", "logits"):
            _check_channels_first(shape, classes, size, name)
            check_class_count(shape, classes, name)
        _check_size(shape, size, name)
        _check_type(key, values, name)
    if "depth_var" in maps and maps["depth_var"].shape != maps["depth"].shape:
        raise SegdepthError(
            f"{source}: depth_var has the shape {tuple(maps['depth_var'].shape)} and depth has "
            f"{tuple(maps['depth'].shape)}. Give one variance for each depth."
        )
    _check_epistemic(maps, source)


def check_metres(depth: Tensor, name: str) -> None:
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
    if shape[-3] != classes:
        raise SegdepthError(
            f"{name} has {shape[-3]} classes (the shape is {shape}), and the labels have {classes} classes. "
            "Score a model against labels with its own classes."
        )


def _check_size(shape: tuple[int, ...], size: Size, name: str) -> None:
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


def check_values(maps: Mapping[str, Tensor], size: Size, source: str) -> None:
    """For maps that passed `check_shapes`."""
    for key, values in maps.items():
        name = f"{source}: {key}"
        if key == "logits" and values.shape[-2:] == size:
            values = values.amax(-3)  # −inf may rule out some classes, as long as nothing interpolates it
        low, high = torch.stack((values if values.is_floating_point() else values.float()).aminmax()).float().tolist()
        if not math.isfinite(low + high):
            cause = "NaN" if math.isnan(low) or math.isnan(high) else "an infinite value"
            raise SegdepthError(f"{name} contains {cause}. Every pixel needs a finite prediction, with truth or not.")
        if key == "probs":
            _check_probabilities(values, low, name)
        if key in ("depth_var", "depth_var_epistemic") and low < 0:
            raise SegdepthError(
                f"{name} has a negative variance, {low:.6g}. Give square metres, not a logarithm or a raw output."
            )
        if key == "entropy_epistemic" and low < -_ENTROPY_ROUNDING:
            raise SegdepthError(f"{name} has a negative value, {low:.6g}. Give total minus mean entropy, in nats.")


def _check_probabilities(probs: Tensor, least: float, name: str) -> None:
    remedy = "If these are logits, give them as logits."
    if least < 0:
        raise SegdepthError(f"{name} has a negative value, {least:.6g}; probabilities are ≥ 0 and sum to 1. {remedy}")
    height = probs.shape[-2]
    parts = (probs[..., rows, :] for rows in row_chunks(height, probs.numel() // height, probs.device))
    extremes = torch.cat([torch.stack(part.sum(-3, dtype=torch.float32).aminmax()) for part in parts])
    furthest = float(extremes[(extremes - 1).abs().argmax()])
    if abs(furthest - 1) > (_HALF_SUM_TOLERANCE if probs.element_size() == 2 else _SUM_TOLERANCE):
        raise SegdepthError(
            f"{name} must sum to 1 over the classes, but at one pixel the sum is {furthest:.6g}. {remedy}"
        )


def class_indices(labels: Tensor, classes: int, void: Collection[int], name: str, check: bool) -> Tensor:
    """int16 (H, W) with `VOID` for void, from integer (H, W) labels. Unchecked, any other stray value is void too."""
    if labels.is_floating_point() or labels.is_complex():
        raise SegdepthError(f"{name} has the type {labels.dtype}. Give class indices as integers.")
    # By the label, with one more entry at each end for all those below and above the classes.
    known = torch.arange(-1, classes + 1, dtype=torch.int16, device=labels.device)
    known[[0, -1, *(value + 1 for value in void if 0 <= value < classes)]] = VOID
    indices = torch.empty(labels.shape, dtype=torch.int16, device=labels.device)
    for given, part in pixel_chunks(labels, indices):
        values = given.long().flatten()
        torch.index_select(known, 0, values.clamp(-1, classes).int().add_(1), out=part.view(-1))
        if check:
            _check_void(select(values, holds(part.view(-1), operator.eq, VOID)), classes, void, name)
    return indices


def _check_void(unlabelled: Tensor, classes: int, void: Collection[int], name: str) -> None:
    for value in void:
        unlabelled = select(unlabelled, holds(unlabelled, operator.ne, value))
    if len(unlabelled):
        raise SegdepthError(
            f"{name} contains {int(unlabelled[0])}, which is neither a class from 0 to {classes - 1} nor void "
            f"({list(void)}). Map the labels to class indices, or set void."
        )


TRUTHS = ("labels", "true_depth")
_CALL = "Scorer.update"


def scorable(given: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments of each task that has both a prediction and a truth, as tensors on the device of a prediction."""
    present = [key for key, value in given.items() if value is not None]
    check_keys(present, _CALL)
    keys: list[str] = []
    if "labels" in present and ("probs" in present or "logits" in present):
        keys += [*CLASS_KEYS, "labels"]
    if "true_depth" in present and "depth" in present:
        keys += [*DEPTH_KEYS, "true_depth"]
    if not keys:
        raise SegdepthError(
            f"{_CALL} got {', '.join(present) or 'no maps'}, which leaves nothing to score. "
            "Give probs or logits with labels, or depth with true_depth."
        )
    tensors = {key: _tensor(given[key], key) for key in keys if key in present}
    _check_batch(tensors)
    device = working_device(next(iter(tensors.values())).device)
    return {key: tensor.to(device) for key, tensor in tensors.items()}


def _tensor(value: Any, key: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SegdepthError(f"{_CALL}: {key} is no tensor or array ({error}). Stack the batch into one.") from error
    return to_tensor(array, f"{_CALL}: {key}")


def _check_batch(tensors: Mapping[str, Tensor]) -> None:
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    truths = [key for key in TRUTHS if key in shapes]
    for key in truths:
        if len(shapes[key]) != 3 or 0 in shapes[key][1:]:
            raise SegdepthError(f"{_CALL}: {key} has the shape {shapes[key]}. Expected (B, H, W), batch axis first.")
    for key, shape in shapes.items():
        axes = 3 if key in truths else 1
        if shape[:axes] != shapes[truths[0]][:axes]:
            remedy = "Give both truths at one size." if key in truths else "Put the same batch axis first in both."
            raise SegdepthError(f"{_CALL}: {key} has the shape {shape} and {truths[0]} {shapes[truths[0]]}. {remedy}")


def image_ids(ids: Any, count: int) -> list[str]:
    """One text for each image of the batch."""
    if ids is None:
        return [new_id() for _ in range(count)]
    items = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        items = [items]
    names = [str(item.tolist() if isinstance(item, Tensor) else item) for item in items]
    if len(names) != count:
        raise SegdepthError(f"{_CALL}: ids has {len(names)} entries, and the batch {count} images. Give one each.")
    return names


def describe(image: str, index: int) -> str:
    return f"Image {image!r}" if is_named(image) else f"Image {index} of the batch"


def metres(true_depth: Tensor) -> Tensor:
    """At least float32. A float64 truth stays so, since rounding could carry a ratio across 1.25."""
    return true_depth.to(torch.promote_types(true_depth.dtype, torch.float32))
