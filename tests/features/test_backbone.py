"""The ONNX graph against the transformer written out in numpy, on the real weights."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import erf, softmax
from skimage import data

from coseg.core.image_ops import l2_normalise
from coseg.features.backbones.dino import DinoBackbone
from coseg.features.backbones.specs import DINO
from coseg.features.backbones.vit import build_graph

ROWS, COLUMNS = 6, 8


def run_reference_transformer(weights, image):
    def apply_linear(x, name):
        return (
            x @ weights[f"{name}.weight"].reshape(len(weights[f"{name}.bias"]), -1).T
            + weights[f"{name}.bias"]
        )

    def apply_layer_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    patches = pixels.reshape(ROWS, 14, COLUMNS, 14, 3).transpose(0, 2, 4, 1, 3).reshape(ROWS * COLUMNS, -1)
    positions = weights["embeddings.position_embeddings"][0]
    planes = [Image.fromarray(plane.reshape(37, 37).copy()) for plane in positions[1:].T]
    position_embeddings = np.stack(
        [np.ravel(plane.resize((COLUMNS, ROWS), Image.Resampling.BICUBIC)) for plane in planes], 1
    )
    prefix_tokens = (
        weights["embeddings.cls_token"][0] + positions[0],
        weights["embeddings.register_tokens"][0],
    )
    x = np.concatenate(
        [
            *prefix_tokens,
            apply_linear(patches, "embeddings.patch_embeddings.projection") + position_embeddings,
        ]
    )
    for block in (f"encoder.layer.{index}" for index in range(12)):
        query, key, value = (
            apply_linear(
                apply_layer_norm(x, f"{block}.norm1"), f"{block}.attention.attention.{part}"
            ).reshape(-1, 6, 64)
            for part in ("query", "key", "value")
        )
        attention = softmax(np.einsum("nhd,mhd->hnm", query, key) / 8, -1)
        attended = np.einsum("hnm,mhd->nhd", attention, value).reshape(len(x), -1)
        x = (
            x
            + apply_linear(attended, f"{block}.attention.output.dense")
            * weights[f"{block}.layer_scale1.lambda1"]
        )
        hidden = apply_linear(apply_layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        hidden = apply_linear(hidden * (1 + erf(hidden / 2**0.5)) / 2, f"{block}.mlp.fc2")
        x = x + hidden * weights[f"{block}.layer_scale2.lambda1"]
    return apply_layer_norm(x, "layernorm")[5:], attention[:, 0, 5:].T


def test_backbone_matches_reference_and_survives_quantisation():
    weights = load_file(hf_hub_download(DINO.repository, DINO.file_name, revision=DINO.revision))
    image = np.array(Image.fromarray(data.coffee()).resize((COLUMNS * 14, ROWS * 14)))
    tokens, attention = run_reference_transformer(weights, image)

    def run_backbone(quantise):
        return DinoBackbone(build_graph(weights, quantise)).embed_patches(image, ROWS * COLUMNS)

    exact = run_backbone(quantise=False)
    assert exact.tokens.reshape(tokens.shape) == pytest.approx(tokens, abs=5e-3)
    assert exact.attention.reshape(attention.shape) == pytest.approx(attention, abs=1e-4)
    cosines = (l2_normalise(run_backbone(quantise=True).tokens) * l2_normalise(exact.tokens)).sum(-1)
    assert cosines.mean() > 0.98
