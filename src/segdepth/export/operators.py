"""ONNX forms of the operations that torch's exporter lacks, or writes in a way that suits only some runtimes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

Value = Any  # a value in the graph that is being built
op: Any = opset18  # its annotations refuse the Python numbers that it takes


def translation_table() -> dict[Any, Callable[..., Value]]:
    """Return the `custom_translation_table` of `torch.onnx.export`."""

    def bilinear(maps: Value, size: Value, _corners: Value, _h: Value = None, _w: Value = None) -> Value:
        return _resize_antialiased(maps, size, _triangle, support=1.0)

    def bicubic(maps: Value, size: Value, _corners: Value, _h: Value = None, _w: Value = None) -> Value:
        return _resize_antialiased(maps, size, _cubic, support=2.0)

    def softmax(scores: Value, dim: int, dtype: Value = None) -> Value:
        if dtype not in (None, -1):
            scores = op.Cast(scores, to=dtype)
        if dim in (-1, len(scores.shape) - 1):
            return op.Softmax(scores, axis=-1)
        # Along another axis, onnxruntime's Softmax takes several times as long as its parts.
        powers = op.Exp(op.Sub(scores, op.ReduceMax(scores, [dim])))
        return op.Div(powers, op.ReduceSum(powers, [dim]))

    def gelu(maps: Value, approximate: str = "none") -> Value:
        if approximate == "tanh":
            inner = op.Add(maps, op.Mul(op.Pow(maps, 3.0), 0.044715))
            gate = op.Tanh(op.Mul(inner, math.sqrt(2 / math.pi)))
        else:
            gate = op.Erf(op.Div(maps, math.sqrt(2)))
        return op.Mul(op.Mul(maps, op.Add(gate, 1.0)), 0.5)  # in the order that onnxruntime fuses into one kernel

    def root(number: Value) -> Value:
        return op.Sqrt(_float(number))

    def nearest_integer(number: Value, digits: None = None) -> Value:
        return op.Cast(op.Round(number), to=TensorProto.INT64)

    return {
        torch.ops.aten._upsample_bilinear2d_aa.default: bilinear,
        torch.ops.aten._upsample_bicubic2d_aa.default: bicubic,
        torch.ops.aten.softmax.int: softmax,
        torch.ops.aten.gelu.default: gelu,
        # The arithmetic of a working size.
        torch.sym_sqrt: root,
        round: nearest_integer,
    }


def _resize_antialiased(maps: Value, size: Sequence[Value], kernel: Callable[[Value], Value], support: float) -> Value:
    """Resize (B, C, H, W) by weighted sums. OpenVINO ignores the `antialias` of `Resize`; TensorRT refuses it."""
    for length in size:
        # Each pass resizes the rows and swaps the axes: gathering whole rows is much faster than gathering pixels.
        maps = op.Transpose(_resize_rows(maps, length, kernel, support), perm=[0, 1, 3, 2])
    return maps


def _resize_rows(maps: Value, length: Value, kernel: Callable[[Value], Value], support: float) -> Value:
    source, target = _float(op.Shape(maps, start=2, end=3)), _float(length)
    step = op.Div(source, target)
    spread = op.Max(step, 1.0)
    reach = op.Mul(spread, support)
    centres = op.Unsqueeze(op.Mul(op.Add(_range(target), 0.5), step), [1])
    first = op.Max(op.Floor(op.Add(op.Sub(centres, reach), 0.5)), 0.0)
    rows = op.Add(first, _range(op.Add(op.Floor(op.Mul(reach, 2.0)), 1.0)))  # (length, taps)
    distances = op.Div(op.Abs(op.Sub(op.Add(rows, 0.5), centres)), spread)
    # As in torch, rows beyond the border are left out, and the other weights scaled up.
    weights = op.Mul(kernel(distances), _float(op.Less(rows, source)))
    weights = op.Div(weights, op.ReduceSum(weights, [1]))
    taken = op.Gather(maps, op.Cast(op.Min(rows, op.Sub(source, 1.0)), to=TensorProto.INT64), axis=2)
    return op.ReduceSum(op.Mul(taken, op.Unsqueeze(weights, [2])), [3], keepdims=0)


def _triangle(distances: Value) -> Value:
    return op.Relu(op.Sub(1.0, distances))


def _cubic(distances: Value) -> Value:
    """Return Keys' kernel for a = −0.5."""
    x = op.Min(distances, 2.0)
    near = op.Add(op.Mul(op.Sub(op.Mul(x, 1.5), 2.5), op.Mul(x, x)), 1.0)
    far = op.Mul(op.Mul(op.Sub(1.0, x), 0.5), op.Mul(op.Sub(x, 2.0), op.Sub(x, 2.0)))
    return op.Where(op.Less(x, 1.0), near, far)


def _range(stop: Value) -> Value:
    return op.Range(0.0, op.Squeeze(stop), 1.0)


def _float(number: Value) -> Value:
    if isinstance(number, int):
        return op.Constant(value_float=float(number))
    return op.Cast(number, to=TensorProto.FLOAT)
