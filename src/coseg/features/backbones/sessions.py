"""ONNX Runtime sessions, and the input normalisation that all the networks were trained with.

This module is separate from the graph builders, so that inference does not import `onnx`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# ImageNet's RGB statistics, in 8-bit levels.
PIXEL_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
PIXEL_STD = np.array([58.395, 57.12, 57.375], np.float32)


def open_session(serialised_model: bytes) -> InferenceSession:
    """Load `serialised_model` for single-threaded inference, so that no result depends on the core count."""
    import onnxruntime  # slow to import, and the paper presets do not need it

    # ORT_DISABLE_TELEMETRY has no effect if the caller imported onnxruntime before coseg.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(serialised_model, options, providers=["CPUExecutionProvider"])
