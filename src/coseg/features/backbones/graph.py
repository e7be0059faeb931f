"""Build an ONNX graph directly from a network's weights."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MAX_QUANTISED_WEIGHT = 63  # 7-bit weights cannot saturate the 16-bit sums of x86 processors without VNNI

TensorShapes = Mapping[str, Sequence[int | str]]  # by tensor name; a string is a dynamic dimension


class GraphBuilder:
    """Accumulates the nodes and initialisers of a graph.

    Tensors are referred to by name. Each `add_` method returns the name of its output, which is generated
    unless `name` is given.
    """

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._initialisers: list[TensorProto] = []

    def get_parameters(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias of `layer`."""
        return self.weights[f"{layer}.weight"], self.weights[f"{layer}.bias"]

    def add_node(self, operator: str, *inputs: str | np.ndarray, name: str = "", **attributes: object) -> str:
        """Add a node of `operator` with one output. Arrays among `inputs` become initialisers."""
        input_names = []
        for tensor in inputs:
            if isinstance(tensor, np.ndarray):
                self._initialisers.append(
                    numpy_helper.from_array(tensor, f"constant{len(self._initialisers)}")
                )
                tensor = self._initialisers[-1].name
            input_names.append(tensor)
        name = name or f"value{len(self._nodes)}"
        node = helper.make_node(operator, input_names, [name], **attributes)  # type: ignore[arg-type]
        self._nodes.append(node)
        return name

    def add_reshape(self, x: str, *shape: int, name: str = "") -> str:
        return self.add_node("Reshape", x, np.array(shape, np.int64), name=name)

    def add_gelu(self, x: str) -> str:
        return self.add_node("Gelu", x, domain="com.microsoft")

    def add_attention(self, query: str, key: str, value: str, head_count: int) -> str:
        """Add multi-head attention on the projected (batch, tokens, width) `query`, `key` and `value`."""
        return self.add_node(
            "MultiHeadAttention", query, key, value, num_heads=head_count, domain="com.microsoft"
        )

    def add_layer_norm(self, x: str, layer: str, name: str = "", epsilon: float = 1e-6) -> str:
        return self.add_node("LayerNormalization", x, *self.get_parameters(layer), epsilon=epsilon, name=name)

    def add_linear(self, x: str, weight: np.ndarray, bias: np.ndarray, quantise: bool, name: str = "") -> str:
        """Project `x` from (..., inputs) to (..., outputs) with the (outputs, inputs) `weight` and `bias`.

        With `quantise`, `weight` has one scale per output, and all of `x` has one dynamic 8-bit scale.
        """
        if not quantise:
            return self.add_node("Add", self.add_node("MatMul", x, weight.T), bias, name=name)
        scales = np.maximum(np.abs(weight).max(1), 1e-12) / np.float32(MAX_QUANTISED_WEIGHT)
        quantised_weight = np.rint(weight.T / scales).astype(np.int8)
        zero_points = np.zeros(len(scales), np.int8)
        inputs = x, quantised_weight, scales, zero_points, bias
        return self.add_node("DynamicQuantizeMatMul", *inputs, domain="com.microsoft", name=name)

    def serialise_model(
        self, graph_name: str, input_shapes: TensorShapes, output_shapes: TensorShapes
    ) -> bytes:
        """Serialise the graph as a model with the float32 tensors in `input_shapes` and `output_shapes`."""
        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
            for shapes in (input_shapes, output_shapes)
        )
        model = helper.make_model(
            helper.make_graph(self._nodes, graph_name, inputs, outputs, self._initialisers),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
            ir_version=8,
        )
        return model.SerializeToString()
