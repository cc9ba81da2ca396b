"""Tracing an engine's graph to ONNX, with the exporter that is built on torch.export.

A branch on a size is traced as the example takes it, so a trace proves nothing about other sizes. `check` runs them.
"""

import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr

import onnx
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from segdepth.core.camera import Camera
from segdepth.core.prediction import Prediction
from segdepth.export.operators import translation_table
from segdepth.inference.engine import Engine

INPUT = "image"
OPSET = 18
_PIXELS = "pixels"  # the image as int32, which is what the traced graph takes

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
_NOISY_LOGGERS = ("torch.onnx", "torch.fx", "torch._export", "torch._subclasses", "onnxscript", "onnx_ir")


class ExportedGraph(nn.Module):
    """An engine's graph for one camera, with a flat tuple of outputs.

    Args:
        probs: Whether the outputs with a class axis are wanted.
    """

    def __init__(self, engine: Engine, camera: Camera | None, probs: bool) -> None:
        super().__init__()
        self.predict, self.camera, self.probs = engine.graph, camera, probs

    def outputs(self, prediction: Prediction) -> dict[str, Tensor]:
        """Return the maps of a prediction that go into the file, in its order."""
        maps = {name: getattr(prediction, name) for name in UNITS if self.probs or name not in _PER_CLASS}
        return {name: value for name, value in maps.items() if value is not None}

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the values of `outputs` for integer (B, H, W, 3), from 0 to 255."""
        return tuple(self.outputs(self.predict(image, self.camera)).values())


def trace(
    module: nn.Module, images: Tensor, outputs: Mapping[str, Tensor], dynamic: bool, camera: Camera | None = None
) -> onnx.ModelProto:
    """Trace `module` on uint8 (B, H, W, 3). `outputs` has the names and shapes of what it returns for those images.

    Args:
        dynamic: Whether the batch and the size may vary. B must then be 2 or more, or torch takes it for a constant.
        camera: If given, a dynamic graph fails on an image that is no scaled copy of that camera's.
    """
    free = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    with torch.no_grad(), _quiet():
        captured = torch.export.export(
            module, (images.int(),), dynamic_shapes=(free,) if dynamic else None, strict=False
        )
        _make_clamp_bounds_float(captured)
        program = torch.onnx.export(
            captured,
            input_names=[_PIXELS],
            output_names=list(outputs),
            opset_version=OPSET,
            custom_translation_table=translation_table(),
            dynamo=True,
            optimize=False,  # its rewriting of patterns takes long, and each runtime does its own
            verbose=False,
        )
        assert program is not None
        optimizer.inline(program.model)
        # First, since the transpose of a weight is folded only if nothing else uses the weight.
        passes.CommonSubexpressionEliminationPass()(program.model)
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        passes.RemoveUnusedNodesPass()(program.model)
        passes.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of this machine
    model = program.model_proto
    del model.graph.value_info[:]  # their sides are formulas in torch's symbols
    for output, maps in zip(model.graph.output, outputs.values(), strict=True):
        shape = [_dynamic_axes(maps).get(axis, side) if dynamic else side for axis, side in enumerate(maps.shape)]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    _add_input(
        model.graph, ["batch", "height", "width", 3] if dynamic else list(images.shape), camera if dynamic else None
    )
    return model


def drop_class_outputs(model: onnx.ModelProto) -> None:
    """Remove the outputs with a class axis, and the nodes that only they need: onnxruntime would still run those."""
    for output in [output for output in model.graph.output if output.name in _PER_CLASS]:
        model.graph.output.remove(output)
    model.CopyFrom(onnx_ir.to_proto(passes.RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model))


def _make_clamp_bounds_float(program: torch.export.ExportedProgram) -> None:
    """Turn the bounds of a call like `clamp(0, 1.5)` into floats. The exporter fails if their types differ."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default):
        if any(isinstance(bound, float) for bound in node.args):
            node.args = tuple(float(bound) if isinstance(bound, int) else bound for bound in node.args)
    program.graph_module.recompile()


def _dynamic_axes(maps: Tensor) -> dict[int, str]:
    if maps.ndim == 1:
        return {0: "batch"}
    return {0: "batch", maps.ndim - 2: "height", maps.ndim - 1: "width"}


def _add_input(graph: onnx.GraphProto, shape: list[int | str], camera: Camera | None) -> None:
    """Put the uint8 input before the traced graph. TensorRT takes uint8 only straight into a cast to float."""
    nodes = [onnx.helper.make_node("Cast", [INPUT], ["image.float"], to=onnx.TensorProto.FLOAT)]
    if camera:
        nodes += _require_shape(camera)
    nodes.append(onnx.helper.make_node("Cast", nodes[-1].output, [_PIXELS], to=onnx.TensorProto.INT32))
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
    graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, shape))


def _require_shape(camera: Camera) -> list[onnx.NodeProto]:
    """Return nodes that pass `image.float` on if it has the `same_shape` as the camera, and otherwise fail.

    ONNX has no assertion, so the last node reshapes a wrong image to another number of pixels. Runtimes quote its name.
    """
    text = f"""require_shape (float[B, H, W, 3] floats) => (float[B, H, W, 3] checked) {{
        sides = Shape <end = 3> (floats)
        factors = Constant <value_ints = [0, {camera.width}, {-camera.height}]> ()
        products = Mul (sides, factors)
        difference = ReduceSum (products)
        distance = Abs (difference)
        longest = ReduceMax (sides)
        cameras_longest = Constant <value_int = {max(camera.width, camera.height)}> ()
        tolerance = Max (longest, cameras_longest)
        is_wrong = Greater (distance, tolerance)
        extra = Cast <to = {onnx.TensorProto.INT64}> (is_wrong)
        wanted = Add (sides, extra)
        channels = Constant <value_ints = [3]> ()
        shape = Concat <axis = 0> (wanted, channels)
        checked = Reshape (floats, shape)
    }}"""
    nodes = list(onnx.compose.add_prefix_graph(onnx.parser.parse_graph(text), "camera.").node)
    nodes[0].input[0] = nodes[-1].input[0] = "image.float"
    nodes[-1].name = f"The image must have the shape of the camera, {camera.width} wide to {camera.height} high"
    return nodes


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the exporter's log, and the partial graph that it prints when it fails. Warnings are shown."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with redirect_stderr(io.StringIO()) as printed, warnings.catch_warnings():
            # torch 2.13 warns whenever it copies one of its own classes.
            warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning)
            yield
        sys.stderr.write(printed.getvalue())
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
