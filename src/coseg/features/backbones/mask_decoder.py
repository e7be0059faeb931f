"""SAM 2.1's prompt encoder and mask decoder as an ONNX graph, built directly from their weights.

In the two-way transformer, a few tokens, (tokens, EMBEDDING_WIDTH), and the cells of the image embedding,
(CELL_COUNT, EMBEDDING_WIDTH) in Z-order, attend to each other.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from coseg.features.backbones.graph import GraphBuilder, TensorShapes
from coseg.features.backbones.sam import GRID_SIDE, MASK_COUNT, MASK_SIDE, PointLabel, compute_z_order

EMBEDDING_WIDTH = 256
HEAD_COUNT = 8
CROSS_HEAD_WIDTH = 16  # of one head of the attention between tokens and cells
BLOCK_COUNT = 2
CELL_COUNT = GRID_SIDE**2
LAYER_NORM_EPSILON = 1e-5
TRANSFORMER_PREFIX = "mask_decoder.transformer"
IOU_TOKEN_INDEX = 1
FIRST_MASK_TOKEN_INDEX = 2
# The encoder's outputs, which are inputs of the decoder.
IMAGE_EMBEDDING_SHAPES: TensorShapes = {
    "cells": [CELL_COUNT, EMBEDDING_WIDTH],
    **{name: [CELL_COUNT, HEAD_COUNT, CROSS_HEAD_WIDTH] for name in ("queries", "keys", "values")},
    "coarse_detail": [4 * CELL_COUNT, EMBEDDING_WIDTH // 4],
    "fine_detail": [16 * CELL_COUNT, EMBEDDING_WIDTH // 8],
}


def _add_position_encoding(builder: GraphBuilder, points_xy: str | np.ndarray, layer: str) -> str:
    """Encode (n, 2) `points_xy` in 0..1 as (n, EMBEDDING_WIDTH) Fourier features, with `layer`'s matrix."""
    centred = builder.add_node("Sub", points_xy, np.array(0.5, np.float32))
    frequencies = builder.weights[f"{layer}.positional_embedding"] * np.float32(4 * np.pi)
    angles = builder.add_node("MatMul", centred, frequencies)
    return builder.add_node(
        "Concat", builder.add_node("Sin", angles), builder.add_node("Cos", angles), axis=1
    )


def _add_cell_position_encoding(builder: GraphBuilder) -> str:
    """Encode the cell centres as (CELL_COUNT, EMBEDDING_WIDTH).

    ONNX Runtime constant-folds these nodes, and all that depend only on them, when it loads the graph.
    """
    rows, columns = np.divmod(np.argsort(compute_z_order(GRID_SIDE), axis=None), GRID_SIDE)
    centres_xy = (np.column_stack([columns, rows]) + 0.5) / GRID_SIDE
    return _add_position_encoding(builder, centres_xy.astype(np.float32), "shared_image_embedding")


def add_prompt_independent_layers(builder: GraphBuilder, image_embedding: str) -> None:
    """Add to the encoder's `builder` the decoder layers that depend only on `image_embedding`.

    Their outputs are `cells`, and its `queries`, `keys` and `values` for the first block's cross-attention.
    """
    no_memory_embedding = builder.weights["no_memory_embedding"][0]
    no_mask_embedding = builder.weights["prompt_encoder.no_mask_embed.weight"]
    cells = builder.add_node("Add", image_embedding, no_memory_embedding + no_mask_embedding, name="cells")
    positioned_cells = builder.add_node("Add", cells, _add_cell_position_encoding(builder))
    for name, x, layer in (
        ("queries", positioned_cells, "image_to_token.q_proj"),
        ("keys", positioned_cells, "token_to_image.k_proj"),
        ("values", cells, "token_to_image.v_proj"),
    ):
        weight, bias = builder.get_parameters(f"{TRANSFORMER_PREFIX}.layers.0.cross_attn_{layer}")
        projected = builder.add_linear(x, weight, bias, quantise=False)
        builder.add_reshape(projected, CELL_COUNT, HEAD_COUNT, CROSS_HEAD_WIDTH, name=name)


class _DecoderBuilder(GraphBuilder):
    """Adds the layers of the prompt encoder, the two-way transformer and the output heads."""

    def __init__(self, weights: Mapping[str, np.ndarray], quantise: bool) -> None:
        super().__init__(weights)
        self._quantise = quantise
        self._cell_positions = _add_cell_position_encoding(self)
        self._prompt_tokens = self._add_prompt_encoder()  # also the position encoding of the tokens

    def add_transformer(self) -> tuple[str, str]:
        """Add the two-way transformer, and return its output tokens and cells."""
        tokens, cells = self._prompt_tokens, "cells"
        for block_index in range(BLOCK_COUNT):
            tokens, cells = self._add_block(tokens, cells, block_index)
        prefix = f"{TRANSFORMER_PREFIX}.final_attn_token_to_image"
        tokens = self._add_token_to_image_attention(
            tokens, *self._project_keys_and_values(cells, prefix), prefix
        )
        return self._add_transformer_norm(tokens, f"{TRANSFORMER_PREFIX}.layer_norm_final_attn"), cells

    def add_upscaling(self, cells: str) -> str:
        """Upscale `cells` to the resolution of the mask logits, giving (16 CELL_COUNT, 32)."""
        x = self._add_transposed_convolution(cells, "upscale_conv1", "coarse_detail")
        x = self.add_gelu(self.add_layer_norm(x, "mask_decoder.upscale_layer_norm"))
        return self.add_gelu(self._add_transposed_convolution(x, "upscale_conv2", "fine_detail"))

    def add_mlp_head(self, tokens: str, token_index: int, head_name: str) -> str:
        """Apply the three-layer MLP `head_name` to `tokens[token_index]`, giving (1, outputs)."""
        x = self.add_node("Gather", tokens, np.array([token_index]))
        for layer in ("proj_in", "layers.0"):
            x = self.add_node("Relu", self._add_float_linear(x, f"mask_decoder.{head_name}.{layer}"))
        return self._add_float_linear(x, f"mask_decoder.{head_name}.proj_out")

    def _add_prompt_encoder(self) -> str:
        """Return the input tokens: the output tokens, one for each point, and the padding point."""
        names = ("obj_score_token", "iou_token", "mask_tokens")
        output_tokens = np.concatenate([self.weights[f"mask_decoder.{name}.weight"] for name in names])
        label_embeddings = self.add_node(
            "MatMul", "labels", self.weights["prompt_encoder.point_embed.weight"]
        )
        positions = _add_position_encoding(self, "points", "prompt_encoder.shared_embedding")
        point_tokens = self.add_node("Add", positions, label_embeddings)
        padding_token = self.weights["prompt_encoder.not_a_point_embed.weight"]
        return self.add_node("Concat", output_tokens, point_tokens, padding_token, axis=0)

    def _add_block(self, tokens: str, cells: str, block_index: int) -> tuple[str, str]:
        """Add block `block_index` of the transformer, and return the updated `tokens` and `cells`."""
        prefix = f"{TRANSFORMER_PREFIX}.layers.{block_index}"
        token_to_image = f"{prefix}.cross_attn_token_to_image"
        image_to_token = f"{prefix}.cross_attn_image_to_token"
        if block_index == 0:
            queries, keys, values = "queries", "keys", "values"  # computed once per image, by the encoder
            tokens = self._add_self_attention(tokens, tokens, f"{prefix}.self_attn")
        else:
            queries = self._project_cell_heads(cells, f"{image_to_token}.q_proj", with_positions=True)
            keys, values = self._project_keys_and_values(cells, token_to_image)
            positioned_tokens = self.add_node("Add", tokens, self._prompt_tokens)
            attended = self._add_self_attention(tokens, positioned_tokens, f"{prefix}.self_attn")
            tokens = self.add_node("Add", tokens, attended)
        tokens = self._add_transformer_norm(tokens, f"{prefix}.layer_norm1")
        tokens = self._add_token_to_image_attention(tokens, keys, values, token_to_image)
        tokens = self._add_transformer_norm(tokens, f"{prefix}.layer_norm2")
        hidden = self.add_linear(tokens, *self.get_parameters(f"{prefix}.mlp.proj_in"), self._quantise)
        hidden = self.add_node("Relu", hidden)
        residual = self.add_linear(hidden, *self.get_parameters(f"{prefix}.mlp.proj_out"), self._quantise)
        tokens = self._add_transformer_norm(self.add_node("Add", tokens, residual), f"{prefix}.layer_norm3")
        cells = self._add_image_to_token_attention(cells, queries, tokens, image_to_token)
        return tokens, self._add_transformer_norm(cells, f"{prefix}.layer_norm4")

    def _add_self_attention(self, tokens: str, positioned_tokens: str, prefix: str) -> str:
        """Add attention with queries and keys from `positioned_tokens`, and values from `tokens`."""
        query, key, value = (
            self.add_reshape(self._add_float_linear(x, f"{prefix}.{projection}_proj"), 1, -1, EMBEDDING_WIDTH)
            for x, projection in zip((positioned_tokens, positioned_tokens, tokens), "qkv", strict=True)
        )
        attended = self.add_attention(query, key, value, HEAD_COUNT)
        return self._add_float_linear(self.add_reshape(attended, -1, EMBEDDING_WIDTH), f"{prefix}.o_proj")

    def _add_token_to_image_attention(self, tokens: str, keys: str, values: str, prefix: str) -> str:
        """Update `tokens` by residual attention to the cells' `keys` and `values`."""
        attention = self.add_node("Softmax", self._add_attention_logits(tokens, f"{prefix}.q_proj", keys))
        attended = self.add_node("Transpose", self._multiply_heads(attention, values), perm=[1, 0, 2])
        attended = self.add_reshape(attended, -1, HEAD_COUNT * CROSS_HEAD_WIDTH)
        return self.add_node("Add", tokens, self._add_float_linear(attended, f"{prefix}.o_proj"))

    def _add_image_to_token_attention(self, cells: str, queries: str, tokens: str, prefix: str) -> str:
        """Update `cells` by residual attention from their `queries` to `tokens`."""
        logits = self._add_attention_logits(tokens, f"{prefix}.k_proj", queries)
        # The Softmax operator is slow on thousands of rows of about eight elements.
        max_logits = self.add_node("ReduceMax", logits, axes=[1])
        exponentials = self.add_node("Exp", self.add_node("Sub", logits, max_logits))
        attention = self.add_node(
            "Div", exponentials, self.add_node("ReduceSum", exponentials, np.array([1]))
        )
        # There are fewer values than cells, so the output projection is applied before the weighted sum.
        weight, bias = self.get_parameters(f"{prefix}.o_proj")
        values = self._project_token_heads(tokens, f"{prefix}.v_proj")
        values = self.add_node(
            "MatMul", values, weight.T.reshape(HEAD_COUNT, CROSS_HEAD_WIDTH, EMBEDDING_WIDTH)
        )
        values = self.add_node("Add", values, bias / HEAD_COUNT)
        attention = self.add_reshape(attention, -1, CELL_COUNT)
        return self.add_node(
            "Gemm", attention, self.add_reshape(values, -1, EMBEDDING_WIDTH), cells, transA=1
        )

    def _add_attention_logits(self, tokens: str, layer: str, cell_heads: str) -> str:
        """Return the (heads, tokens, cells) logits between `cell_heads` and `tokens` projected by `layer`."""
        token_heads = self._project_token_heads(self.add_node("Add", tokens, self._prompt_tokens), layer)
        return self._multiply_heads(token_heads, cell_heads, transB=1, alpha=CROSS_HEAD_WIDTH**-0.5)

    def _multiply_heads(self, x: str, cell_heads: str, **attributes: Any) -> str:
        """Multiply `x` by `cell_heads` per head, reading the latter as (heads, cells, width) with no copy."""
        return self.add_node(
            "FusedMatMul", x, cell_heads, transBatchB=1, domain="com.microsoft", **attributes
        )

    def _project_token_heads(self, tokens: str, layer: str) -> str:
        """Project `tokens` by `layer`, giving (HEAD_COUNT, tokens, CROSS_HEAD_WIDTH)."""
        heads = self.add_reshape(self._add_float_linear(tokens, layer), -1, HEAD_COUNT, CROSS_HEAD_WIDTH)
        return self.add_node("Transpose", heads, perm=[1, 0, 2])

    def _project_cell_heads(self, cells: str, layer: str, with_positions: bool) -> str:
        """Project `cells` by `layer`, giving (CELL_COUNT, HEAD_COUNT, CROSS_HEAD_WIDTH)."""
        weight, bias = self.get_parameters(layer)
        x = self.add_linear(cells, weight, bias, self._quantise)
        if with_positions:
            x = self.add_node("Add", x, self.add_node("MatMul", self._cell_positions, weight.T))
        return self.add_reshape(x, CELL_COUNT, HEAD_COUNT, CROSS_HEAD_WIDTH)

    def _project_keys_and_values(self, cells: str, prefix: str) -> tuple[str, str]:
        keys = self._project_cell_heads(cells, f"{prefix}.k_proj", with_positions=True)
        return keys, self._project_cell_heads(cells, f"{prefix}.v_proj", with_positions=False)

    def _add_transposed_convolution(self, x: str, layer: str, skip_features: str) -> str:
        """Apply the 2 × 2 `layer`, which in Z-order maps each row of `x` to four, and add `skip_features`."""
        weight, bias = self.get_parameters(f"mask_decoder.{layer}")
        flat_weight = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
        x = self.add_linear(x, flat_weight, np.tile(bias, 4), self._quantise)
        return self.add_node("Add", self.add_reshape(x, -1, len(bias)), skip_features)

    def _add_float_linear(self, x: str, layer: str) -> str:
        return self.add_linear(x, *self.get_parameters(layer), quantise=False)

    def _add_transformer_norm(self, x: str, layer: str) -> str:
        return self.add_layer_norm(x, layer, epsilon=LAYER_NORM_EPSILON)


def build_graph(weights: Mapping[str, np.ndarray], quantise: bool = True) -> bytes:
    """Build the serialised decoder of one prompt from SAM's `weights`.

    Its inputs are the arrays of an `ImageEmbedding`, `points` (k, 2) as x, y in 0..1, and their one-hot
    `labels` (k, 4). Its outputs are the mask `logits`, (masks, pixels) in Z-order, and their
    `predicted_ious` (1, masks). `quantise` selects 8-bit matrix products.
    """
    builder = _DecoderBuilder(weights, quantise)
    tokens, cells = builder.add_transformer()
    mask_filters = [
        builder.add_mlp_head(
            tokens, FIRST_MASK_TOKEN_INDEX + mask_index, f"output_hypernetworks_mlps.{mask_index}"
        )
        for mask_index in range(MASK_COUNT)
    ]
    filter_matrix = builder.add_node("Concat", *mask_filters, axis=0)
    builder.add_node("Gemm", filter_matrix, builder.add_upscaling(cells), transB=1, name="logits")
    iou_logits = builder.add_mlp_head(tokens, IOU_TOKEN_INDEX, "iou_prediction_head")
    builder.add_node("Sigmoid", iou_logits, name="predicted_ious")
    input_shapes: TensorShapes = {
        **IMAGE_EMBEDDING_SHAPES,
        "points": ["points", 2],
        "labels": ["points", len(PointLabel)],
    }
    output_shapes: TensorShapes = {"logits": [MASK_COUNT, MASK_SIDE**2], "predicted_ious": [1, MASK_COUNT]}
    return builder.serialise_model("mask_decoder", input_shapes, output_shapes)
