"""SAM 2.1's image encoder, Hiera tiny, as an ONNX graph built directly from its weights.

Feature maps are square, and stored as (side², channels) with the cells in Z-order (Morton order).
"""

from collections.abc import Mapping

import numpy as np

from coseg.features.backbones.graph import GraphBuilder
from coseg.features.backbones.mask_decoder import (
    EMBEDDING_WIDTH,
    IMAGE_EMBEDDING_SHAPES,
    add_prompt_independent_layers,
)
from coseg.features.backbones.sam import GRID_SIDE, INPUT_SIDE, MASK_SIDE, compute_z_order

BACKBONE_PREFIX = "vision_encoder.backbone"
HEAD_WIDTH = 96
# The window side of each block, by stage. A window that spans the whole grid is global attention.
WINDOW_SIDES = ((8,), (8, 4), (4, 14, GRID_SIDE, 14, GRID_SIDE, 14, GRID_SIDE), (14, 7))
# Quantising these blocks' layers would cause about half of the total error, for little gain in speed.
FLOAT_SHORTCUT_BLOCKS = (1, 3)
FLOAT_MLP_BLOCKS = (0,)


class _HieraBuilder(GraphBuilder):
    """Adds the layers of the Hiera backbone and of its feature pyramid neck."""

    def add_embeddings(self) -> str:
        """Return the (cells, 96) patch embeddings of the input `pixels`, with their position embeddings."""
        parameters = self.get_parameters(f"{BACKBONE_PREFIX}.patch_embed.projection")
        patches = self.add_node("Conv", "pixels", *parameters, strides=[4, 4], pads=[3] * 4)
        global_embedding = self.weights[f"{BACKBONE_PREFIX}.pos_embed"]
        window_embedding = self.weights[f"{BACKBONE_PREFIX}.pos_embed_window"]
        shape = np.array([*global_embedding.shape[:2], MASK_SIDE, MASK_SIDE])
        window_positions = self.add_node("Tile", window_embedding, shape // window_embedding.shape)
        global_positions = self.add_node("Resize", global_embedding, "", "", shape, mode="cubic")
        x = self.add_node("Add", patches, self.add_node("Add", global_positions, window_positions))
        x = self.add_node("Transpose", self.add_reshape(x, -1, MASK_SIDE**2))
        return self.add_node("Gather", x, np.argsort(compute_z_order(MASK_SIDE), axis=None))

    def add_block(
        self, x: str, block_index: int, map_side: int, window_side: int, stride: int, quantise: bool
    ) -> str:
        """Add block `block_index` on the feature map `x`, whose `map_side` it divides by `stride`."""
        prefix = f"{BACKBONE_PREFIX}.blocks.{block_index}"
        normalised = self.add_layer_norm(x, f"{prefix}.layer_norm1")
        if stride > 1:
            weight, bias = self.get_parameters(f"{prefix}.proj")
            quantise_shortcut = quantise and block_index not in FLOAT_SHORTCUT_BLOCKS
            x = self._add_max_pool(self.add_linear(normalised, weight, bias, quantise_shortcut), len(bias))
        attended = self._add_window_attention(
            normalised, f"{prefix}.attn", map_side, window_side, stride, quantise
        )
        x = self.add_node("Add", x, attended)
        normalised = self.add_layer_norm(x, f"{prefix}.layer_norm2")
        quantise_mlp = quantise and block_index not in FLOAT_MLP_BLOCKS
        hidden = self.add_linear(normalised, *self.get_parameters(f"{prefix}.mlp.proj_in"), quantise_mlp)
        hidden = self.add_gelu(hidden)
        residual = self.add_linear(hidden, *self.get_parameters(f"{prefix}.mlp.proj_out"), quantise_mlp)
        return self.add_node("Add", x, residual)

    def add_neck(self, stage_outputs: list[str]) -> str:
        """Return the (cells, EMBEDDING_WIDTH) image embedding, from the last two of the `stage_outputs`.

        The first two become the decoder's high-resolution features, `fine_detail` and `coarse_detail`.
        """
        laterals = [self.get_parameters(f"vision_encoder.neck.convs.{index}") for index in (3, 2, 1, 0)]
        laterals = [(weight[:, :, 0, 0], bias) for weight, bias in laterals]
        for stage_index, name in enumerate(("fine_detail", "coarse_detail")):
            # The neck's and the decoder's 1 × 1 convolutions are fused into one.
            weight, bias = laterals[stage_index]
            decoder_weight, decoder_bias = self.get_parameters(f"mask_decoder.conv_s{stage_index}")
            decoder_weight = decoder_weight[:, :, 0, 0]
            fused_weight = _multiply_matrices(decoder_weight, weight)
            fused_bias = _multiply_matrices(decoder_weight, bias) + decoder_bias
            self.add_linear(stage_outputs[stage_index], fused_weight, fused_bias, quantise=False, name=name)
        fine_map, coarse_map = (
            self.add_linear(stage_outputs[stage_index], *laterals[stage_index], quantise=False)
            for stage_index in (2, 3)
        )
        # In Z-order, nearest-neighbour upsampling is a broadcast over four consecutive cells.
        fine_map = self.add_reshape(fine_map, -1, 4, EMBEDDING_WIDTH)
        coarse_map = self.add_reshape(coarse_map, -1, 1, EMBEDDING_WIDTH)
        return self.add_reshape(self.add_node("Add", fine_map, coarse_map), -1, EMBEDDING_WIDTH)

    def _add_window_attention(
        self, x: str, prefix: str, map_side: int, window_side: int, stride: int, quantise: bool
    ) -> str:
        """Add self-attention within the windows of `x`. A `stride` of 2 pools the queries."""
        weights, biases = (np.split(parameter, 3) for parameter in self.get_parameters(f"{prefix}.qkv"))
        width = len(biases[0])
        query = self.add_linear(x, weights[0], biases[0], quantise)
        query = self._add_max_pool(query, width) if stride > 1 else query
        # Softmax is invariant to the key bias, and the value bias is folded into the output projection.
        # Without them the padding stays zero, so it can be added after the projections.
        key, value = (
            self.add_linear(x, weight, np.zeros_like(biases[0]), quantise) for weight in weights[1:]
        )
        attended = self.add_attention(
            self._partition_windows(query, map_side // stride, window_side // stride, width),
            self._partition_windows(key, map_side, window_side, width),
            self._partition_windows(value, map_side, window_side, width),
            head_count=width // HEAD_WIDTH,
        )
        attended = self._merge_windows(attended, map_side // stride, window_side // stride, width)
        weight, bias = self.get_parameters(f"{prefix}.proj")
        return self.add_linear(attended, weight, bias + _multiply_matrices(weight, biases[2]), quantise)

    def _add_max_pool(self, x: str, width: int) -> str:
        """Add 2 × 2 max pooling of the (cells, width) map `x`."""
        return self.add_node("ReduceMax", self.add_reshape(x, -1, 4, width), axes=[1], keepdims=0)

    def _partition_windows(self, x: str, map_side: int, window_side: int, width: int) -> str:
        """Rearrange `x` as (windows, window_side², width), with zeros where a window exceeds the map."""
        if map_side % window_side == 0:
            return self.add_reshape(x, -1, window_side**2, width)
        padded = self.add_node("Concat", x, np.zeros((1, width), np.float32), axis=0)
        return self.add_node("Gather", padded, _compute_window_indices(map_side, window_side))

    def _merge_windows(self, x: str, map_side: int, window_side: int, width: int) -> str:
        """Invert `_partition_windows`, giving (map_side², width)."""
        x = self.add_reshape(x, -1, width)
        if map_side % window_side == 0:
            return x
        inverse_indices = np.argsort(_compute_window_indices(map_side, window_side), axis=None)
        return self.add_node("Gather", x, inverse_indices[: map_side**2])


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` as float32, computed in float64 to be independent of the summation order."""
    return (left.astype(np.float64) @ right).astype(np.float32)


def _compute_window_indices(map_side: int, window_side: int) -> np.ndarray:
    """Return the (windows, window_side²) cell indices of each window, with `map_side`² for padding."""
    indices = np.pad(compute_z_order(map_side), (0, -map_side % window_side), constant_values=map_side**2)
    windows_per_side = len(indices) // window_side
    windows = indices.reshape(windows_per_side, window_side, windows_per_side, window_side).swapaxes(1, 2)
    return windows.reshape(windows_per_side**2, -1)


def build_graph(weights: Mapping[str, np.ndarray], quantise: bool = True) -> bytes:
    """Build the serialised image encoder from SAM's `weights`. `quantise` selects 8-bit matrix products.

    Its input is the normalised square image `pixels`, (1, 3, side, side), and its outputs are the fields of
    an `ImageEmbedding`.
    """
    builder = _HieraBuilder(weights)
    x, map_side, block_index, stage_outputs = builder.add_embeddings(), MASK_SIDE, 0, []
    for stage_index, window_sides in enumerate(WINDOW_SIDES):
        for index_in_stage, window_side in enumerate(window_sides):
            stride = 2 if stage_index > 0 and index_in_stage == 0 else 1
            x = builder.add_block(x, block_index, map_side, window_side, stride, quantise)
            map_side, block_index = map_side // stride, block_index + 1
        stage_outputs.append(x)
    add_prompt_independent_layers(builder, builder.add_neck(stage_outputs))
    return builder.serialise_model(
        "hiera", {"pixels": [1, 3, INPUT_SIDE, INPUT_SIDE]}, IMAGE_EMBEDDING_SHAPES
    )
