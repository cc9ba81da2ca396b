"""Lowering the precision of an exported model's layers. Resizing, fusion and calibration stay in float32."""

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

# Without VNNI, an x86 processor adds pairs of products in 16 bits, which weights of eight bits would overflow.
_MAX_INT7 = 63
_MAX_INT8 = 127
_MIN_INT8_SIDE = 256  # a smaller product gains less than it costs to round its input


def lower_precision(model: onnx.ModelProto, precision: str) -> None:
    """Rewrite the model's layers with weights in float16 or int8, in place."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    rewrite = _Rewrite(weights)
    for node in graph.node:
        weight = weights.get(node.input[1]) if node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose") else None
        if weight is None:
            rewrite.nodes.append(node)
        elif precision == "float16":
            rewrite.in_float16(node)
        elif node.op_type == "MatMul" and len(weight.dims) == 2 and min(weight.dims) >= _MIN_INT8_SIDE:
            rewrite.in_int8(node)
        else:
            rewrite.with_int8_weights(node)
    used = {name for node in rewrite.nodes for name in node.input}
    tensors = [tensor for tensor in (*graph.initializer, *rewrite.constants.values()) if tensor.name in used]
    graph.CopyFrom(helper.make_graph(rewrite.nodes, graph.name, graph.input, graph.output, tensors))


class _Rewrite:
    """The nodes of a new graph, and the constants that it adds. Equal nodes are made once."""

    def __init__(self, weights: dict[str, TensorProto]) -> None:
        self.weights = weights
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self._outputs: dict[str, str] = {}

    def in_float16(self, node: NodeProto) -> None:
        """Add a layer that computes in float16, between float32 maps."""
        inputs = [
            self._constant(f"{name}.float16", numpy_helper.to_array(self.weights[name]).astype(np.float16))
            if name in self.weights
            else self._node("Cast", name, to=TensorProto.FLOAT16)
            for name in filter(None, node.input)
        ]
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        result = self._node(node.op_type, *inputs, **attributes)
        self.nodes.append(helper.make_node("Cast", [result], node.output, to=TensorProto.FLOAT))

    def in_int8(self, node: NodeProto) -> None:
        """Add a matrix product of integers, with a scale for each column of the weights and each row of the input.

        A row's scale is taken from its own values. So no range has to be fitted, a transformer's few very large tokens
        cost the others nothing, and an image's answer does not depend on its batch.
        """
        rows, name = node.input
        integers, [scales] = _quantise(numpy_helper.to_array(self.weights[name]), -1, _MAX_INT7)
        columns = self._node(
            "DequantizeLinear",
            self._constant(f"{name}.int8", integers),
            self._constant(f"{name}.scales", scales),
            self._constant(f"{name}.zeros", np.zeros(len(scales), np.int8)),
            axis=1,
        )
        largest = self._node(
            "ReduceMax", self._node("Abs", rows), self._constant("int8.axis", np.array([-1], np.int64))
        )
        largest = self._node("Max", largest, self._constant("int8.least", np.array(1e-12, np.float32)))
        step = self._constant("int8.step", np.array(1 / _MAX_INT8, np.float32))
        zero = self._constant("int8.zero", np.array(128, np.uint8))  # processors multiply unsigned by signed
        rounded = self._node("QuantizeLinear", self._node("Div", rows, largest), step, zero)
        product = self._node("MatMul", self._node("DequantizeLinear", rounded, step, zero), columns)
        self.nodes.append(helper.make_node("Mul", [product, largest], node.output))

    def with_int8_weights(self, node: NodeProto) -> None:
        """Add a layer whose weights are stored as integers. A runtime turns them back into float32 as it loads them."""
        name = node.input[1]
        axis = -1 if node.op_type == "MatMul" else 0
        integers, scales = _quantise(numpy_helper.to_array(self.weights[name]), axis, _MAX_INT8)
        floats = self._node("Cast", self._constant(f"{name}.stored", integers), to=TensorProto.FLOAT)
        node.input[1] = self._node("Mul", floats, self._constant(f"{name}.steps", scales))
        self.nodes.append(node)

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        key = repr((kind, inputs, attributes))
        if key not in self._outputs:
            self._outputs[key] = f"lowered.{len(self._outputs)}"
            self.nodes.append(helper.make_node(kind, inputs, [self._outputs[key]], **attributes))
        return self._outputs[key]

    def _constant(self, name: str, values: np.ndarray) -> str:
        self.constants[name] = numpy_helper.from_array(values, name)
        return name


def _quantise(weight: np.ndarray, axis: int, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values within ±`largest`, and float32 scales that vary along `axis`. Their product is the weight."""
    others = tuple(other for other in range(weight.ndim) if other != axis % weight.ndim)
    scales = np.abs(weight).max(others, keepdims=True).clip(min=1e-12) / np.float32(largest)
    return (weight / scales).round().astype(np.int8), scales
