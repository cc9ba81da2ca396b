"""Tracing a module to ONNX.

The original works its size out in Python and may call Pillow, and a trace would record neither.

This uses torch's tracing exporter. The one built on torch.export reasons about sizes symbolically, which takes minutes
for an ensemble. A trace proves nothing about other sizes, so `check` runs them.
"""

import io
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from segdepth.models.network import predicting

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
