"""Tracing a module to ONNX.

The original works its size out in Python and may call Pillow, and a trace would record neither.

This uses torch's tracing exporter. The one built on torch.export reasons about sizes symbolically, which takes minutes
for an ensemble. A trace proves nothing about other sizes, so `check` runs them.
"""

import io
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
import PIL
import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor, nn

from segdepth.models.network import predicting
from segdepth.models.preprocess import Preprocess, round_side, to_pixels

_ONE = 2**22  # in Pillow's fixed-point weights
_REACH = {
    Resampling.BOX: 0.5,
    Resampling.BILINEAR: 1,
    Resampling.HAMMING: 1,
    Resampling.BICUBIC: 2,
    Resampling.LANCZOS: 3,
}


def prepare(images: Tensor, intake: Preprocess, multiple: int, fixed: tuple[int, int] | None) -> Tensor:
    """uint8 (B, H, W, 3) to float32 (B, 3, h, w) from 0 to 1. `fixed` is (H, W) if no other size will come."""
    if fixed and intake.working_size(*fixed, multiple) == fixed:
        return to_pixels(images)
    if intake.mode == "stretch":
        return to_pixels(_stretch(images.int(), *intake.working_size(1, 1, multiple), Resampling(intake.resample)))
    size: Any = intake.working_size(*fixed, multiple) if fixed else _working_size(images, intake, multiple)
    return F.interpolate(to_pixels(images), size, mode="bilinear", align_corners=False, antialias=True)


def _working_size(images: Tensor, intake: Preprocess, multiple: int) -> tuple[Tensor, ...]:
    # In float64 and in the original's order, so that a side half way between two multiples goes the same way.
    sides = torch.cat([_double(images.shape[1]), _double(images.shape[2])])
    if intake.size and intake.mode == "resize":
        sides = sides * (_double(math.prod(intake.size)) / (sides[:1] * sides[1:])).sqrt()
    return ((sides / multiple).round() * multiple).clamp(min=round_side(0, multiple)).long().unbind()


def _stretch(images: Tensor, height: int, width: int, resample: Resampling) -> Tensor:
    """int32 (B, H, W, 3) to that size, with the very values that Pillow gives."""
    rows, columns = _double(images.shape[1]), _double(images.shape[2])
    # Pillow rounds after each axis, so their order counts. From release 13, a tall image has its rows scaled first.
    if int(PIL.__version__.split(".")[0]) >= 13:
        tall = rows - height > (2 * (columns - width)).clamp(min=0)
        images = _scale(images, 1, torch.where(tall, _double(height), rows), resample)
    return _scale(_scale(images, 2, _double(width), resample), 1, _double(height), resample)


def _scale(images: Tensor, axis: int, length: Tensor, resample: Resampling) -> Tensor:
    source, targets = _double(images.shape[axis]), _count(length)
    step = source / length
    if resample == Resampling.NEAREST:
        # A running sum, because its rounding decides the pixels on a border between two.
        return images.index_select(axis, torch.where(targets > 0, step, step / 2).cumsum(0).long())
    centres, spread = (targets[:, None] + 0.5) * step, step.clamp(min=1)
    first = (centres - spread * _REACH[resample] + 0.5).floor().clamp(min=0)
    stop = (centres + spread * _REACH[resample] + 0.5).floor().minimum(source)
    places = first + _count((stop - first).amax(0))
    weights = _filter((places - centres + 0.5) * spread.reciprocal(), resample) * (places < stop).double()
    weights = (weights / weights.sum(1, keepdim=True) * _ONE + 0.5).floor().int()
    lines = images.transpose(0, axis)
    total = weights[:, None] @ lines.flatten(1)[places.minimum(source - 1).long()] + _ONE // 2
    scaled = total.clamp(0, 255 * _ONE).div(_ONE, rounding_mode="floor")
    return scaled.reshape(-1, lines.shape[1], lines.shape[2], 3).transpose(0, axis)


def _filter(offsets: Tensor, resample: Resampling) -> Tensor:
    x = offsets.abs()
    if resample == Resampling.BOX:
        return ((offsets > -0.5) & (offsets <= 0.5)).double()
    if resample == Resampling.BILINEAR:
        weights = 1 - x
    elif resample == Resampling.BICUBIC:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    elif resample == Resampling.HAMMING:
        cosine = ((x + 0.5) * _double(math.pi)).sin()  # older runtimes have no Cos in float64
        weights = _sinc(x) * (torch.tensor([0.54]).double() + torch.tensor([0.46]).double() * cosine)
    else:
        weights = _sinc(x) * _sinc(x / 3)
    return weights * (x < _REACH[resample]).double()


def _sinc(x: Tensor) -> Tensor:
    angle = x * _double(math.pi)
    return torch.where(x > 0, angle.sin() / angle, _double(1))


def _count(length: Tensor) -> Tensor:
    return torch.arange(length.long()[0]).double()  # type: ignore[call-overload]


def _double(value: float | Tensor) -> Tensor:
    """float64 (1,), also from a side under a trace, which is a tensor. Without the axis, it would become float32."""
    return value.double()[None] if isinstance(value, Tensor) else torch.tensor([value], dtype=torch.float64)


INPUT = "image"
OPSET = 18  # the first whose Resize can antialias
_ANTIALIASED = "aten::_upsample_bilinear2d_aa"


def trace(module: nn.Module, image: Tensor, outputs: Mapping[str, Tensor], dynamic: bool) -> onnx.ModelProto:
    """Records `module` on uint8 (B, H, W, 3). `outputs` has the names and shapes of what it returns for that image."""
    axes = {INPUT: {0: "batch", 1: "height", 2: "width"}} | {name: _axes(maps) for name, maps in outputs.items()}
    file = io.BytesIO()
    with predicting(module), torch.no_grad(), _antialiasing(), _quiet():
        torch.onnx.export(
            module,
            (image,),
            file,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=list(outputs),
            dynamic_axes=axes if dynamic else None,
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_model_from_string(file.getvalue())
    # The exporter makes up a name for each side that it cannot work out, such as the number of classes.
    for output, maps in zip(model.graph.output, outputs.values(), strict=True):
        shape = [_axes(maps).get(axis, side) if dynamic else side for axis, side in enumerate(maps.shape)]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    return model


def _axes(maps: Tensor) -> dict[int, str]:
    return {0: "batch"} | ({maps.ndim - 2: "height", maps.ndim - 1: "width"} if maps.ndim > 1 else {})


@contextmanager
def _antialiasing() -> Iterator[None]:
    """Teaches the exporter the one operation that it lacks."""

    def resize(graph: Any, maps: Any, size: Any, *_: Any) -> Any:
        sizes = graph.op("Concat", graph.op("Shape", maps, end_i=2), size, axis_i=0)
        absent = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        # Like torch, it leaves out what lies beyond the border and scales up the other weights.
        return graph.op("Resize", maps, absent, absent, sizes, mode_s="linear", antialias_i=1, exclude_outside_i=1)

    torch.onnx.register_custom_op_symbolic(_ANTIALIASED, resize, OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(_ANTIALIASED, OPSET)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of every branch on a size. When it fails, its C++ part prints the whole graph."""
    sys.stdout.flush()
    terminal = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"):  # noqa: PTH123
            os.dup2(nowhere.fileno(), 1)
            yield
    finally:
        os.dup2(terminal, 1)
        os.close(terminal)
