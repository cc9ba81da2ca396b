"""Tracing an engine's graph to ONNX.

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

from segdepth.core.prediction import Prediction
from segdepth.inference.engine import Engine

INPUT = "image"
OPSET = 18  # the first whose Resize can antialias
_ANTIALIASED = "aten::_upsample_bilinear2d_aa"

# Each is the attribute of that name of a Prediction. Their order in a file is part of its format.
UNITS = {
    "labels": "class index",
    "entropy": "nats",
    "depth": "metres",
    "depth_var": "square metres",
    "entropy_epistemic": "nats",
    "depth_var_epistemic": "square metres",
    "labels_trusted": "true or false",
    "depth_trusted": "true or false",
    "set_size": "classes",
    "depth_low": "metres",
    "depth_high": "metres",
    "unfamiliarity": "standard deviations",
    "unfamiliar": "true or false",
    "probs": "probability",
    "class_sets": "true or false",
}
_PER_CLASS = ("probs", "class_sets")


class ExportedGraph(nn.Module):
    """An engine's graph with a flat tuple of outputs, as a tracer needs it.

    Args:
        size: The height and width of every image, if only one size will come.
        probs: Whether the outputs with a class axis are wanted.
    """

    def __init__(self, engine: Engine, size: tuple[int, int] | None, probs: bool) -> None:
        super().__init__()
        self.graph, self.size, self.probs = engine.graph, size, probs

    def outputs(self, prediction: Prediction) -> dict[str, Tensor]:
        """Return the maps of a prediction that go into the file, in its order."""
        maps = {name: getattr(prediction, name) for name in UNITS if self.probs or name not in _PER_CLASS}
        return {name: value for name, value in maps.items() if value is not None}

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the values of `outputs` for uint8 (B, H, W, 3)."""
        return tuple(self.outputs(self.graph(image, fixed_size=self.size)).values())


def trace(module: nn.Module, image: Tensor, outputs: Mapping[str, Tensor], dynamic: bool) -> onnx.ModelProto:
    """Trace `module` on uint8 (B, H, W, 3). `outputs` has the names and shapes of what it returns for that image."""
    axes = {name: _dynamic_axes(maps) for name, maps in outputs.items()}
    axes[INPUT] = {0: "batch", 1: "height", 2: "width"}
    file = io.BytesIO()
    with torch.no_grad(), _antialiasing(), _quiet():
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
        shape = [_dynamic_axes(maps).get(axis, side) if dynamic else side for axis, side in enumerate(maps.shape)]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    return model


def _dynamic_axes(maps: Tensor) -> dict[int, str]:
    if maps.ndim == 1:
        return {0: "batch"}
    return {0: "batch", maps.ndim - 2: "height", maps.ndim - 1: "width"}


@contextmanager
def _antialiasing() -> Iterator[None]:
    """Register antialiased resizing, the one operation that the exporter lacks."""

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
    """Silence the exporter, which warns of every branch on a size and prints the whole graph when it fails."""
    sys.stdout.flush()
    terminal = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"):  # noqa: PTH123
            os.dup2(nowhere.fileno(), 1)
            yield
    finally:
        os.dup2(terminal, 1)
        os.close(terminal)
