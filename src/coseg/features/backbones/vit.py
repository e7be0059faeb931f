"""DINOv2's vision transformer as an ONNX graph, built directly from its weights."""

from collections.abc import Mapping

import numpy as np

from coseg.features.backbones.graph import GraphBuilder, TensorShapes
from coseg.features.backbones.specs import DINO, TransformerSpec


class _VitBuilder(GraphBuilder):
    """Adds the layers of the transformer in `spec`. Token tensors are (1, tokens, width)."""

    def __init__(self, weights: Mapping[str, np.ndarray], spec: TransformerSpec) -> None:
        super().__init__(weights)
        self._spec = spec

    def add_embeddings(self) -> str:
        """Return the input tokens: the class token, the registers, then the patches with their positions."""
        width, grid_side = self._spec.embedding_width, self._spec.position_grid_side
        weight, bias = self.get_parameters("embeddings.patch_embeddings.projection")
        patches = self.add_linear(
            "patches", weight.transpose(0, 2, 3, 1).reshape(width, -1), bias, quantise=False
        )
        class_position, position_grid = np.split(self.weights["embeddings.position_embeddings"][0], [1])
        # The trained position grid is resampled to the image's grid, first its rows and then its columns.
        positions = self.add_node("MatMul", "row_weights", position_grid.reshape(grid_side, -1))
        positions = self.add_node(
            "MatMul", "column_weights", self.add_reshape(positions, -1, grid_side, width)
        )
        patches = self.add_node("Add", patches, self.add_reshape(positions, 1, -1, width))
        class_token = self.weights["embeddings.cls_token"] + class_position
        return self.add_node(
            "Concat", class_token, self.weights["embeddings.register_tokens"], patches, axis=1
        )

    def add_block(self, x: str, block_index: int, quantise: bool) -> str:
        """Add the attention and the MLP of block `block_index`. The last block names its projections."""
        prefix, is_last = f"encoder.layer.{block_index}", block_index == self._spec.block_count - 1
        normalised = self.add_layer_norm(x, f"{prefix}.norm1")
        query, key, value = (
            self.add_linear(
                normalised,
                *self.get_parameters(f"{prefix}.attention.attention.{projection}"),
                quantise,
                name=projection if is_last else "",
            )
            for projection in ("query", "key", "value")
        )
        attended = self.add_attention(query, key, value, self._spec.head_count)
        weight, bias = self._fold_layer_scale(f"{prefix}.attention.output.dense", f"{prefix}.layer_scale1")
        x = self.add_node("Add", x, self.add_linear(attended, weight, bias, quantise))
        normalised = self.add_layer_norm(x, f"{prefix}.norm2")
        hidden = self.add_gelu(
            self.add_linear(normalised, *self.get_parameters(f"{prefix}.mlp.fc1"), quantise)
        )
        weight, bias = self._fold_layer_scale(f"{prefix}.mlp.fc2", f"{prefix}.layer_scale2")
        quantise_output = quantise and block_index != self._spec.outlier_block
        return self.add_node("Add", x, self.add_linear(hidden, weight, bias, quantise_output))

    def _fold_layer_scale(self, layer: str, scale_layer: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias of `layer`, multiplied by the LayerScale in `scale_layer`."""
        weight, bias = self.get_parameters(layer)
        scale = self.weights[f"{scale_layer}.lambda1"]
        return weight * scale[:, None], bias * scale


def build_graph(
    weights: Mapping[str, np.ndarray], quantise: bool = True, spec: TransformerSpec = DINO
) -> bytes:
    """Build the serialised backbone from the `weights` of the transformer in `spec`.

    Its inputs are the normalised `patches`, and the matrices `row_weights` and `column_weights` that resample
    the position grid. Its outputs are the final `token` and the last block's `query` and `key`. Each is
    (1, tokens, width), with the class token and the registers before the patches.
    `quantise` selects 8-bit matrix products.
    """
    builder = _VitBuilder(weights, spec)
    x = builder.add_embeddings()
    for block_index in range(spec.block_count):
        x = builder.add_block(x, block_index, quantise)
    builder.add_layer_norm(x, "layernorm", name="token")
    input_shapes: TensorShapes = {
        "patches": [1, "patches", 3 * spec.patch_stride**2],
        "row_weights": ["rows", spec.position_grid_side],
        "column_weights": ["columns", spec.position_grid_side],
    }
    output_shapes: TensorShapes = {
        name: [1, "tokens", spec.embedding_width] for name in ("token", "query", "key")
    }
    return builder.serialise_model("dinov2", input_shapes, output_shapes)
