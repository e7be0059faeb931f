"""Find the objects that recur in a folder of photos, and mask each with a consistent label."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coseg.api import Result, apply, load, run
    from coseg.core.scene import Example, Scene
    from coseg.errors import CosegError
    from coseg.model import Model, Prediction, fit, load_model

__version__ = "0.3.0"
__all__ = [
    "CosegError",
    "Example",
    "Model",
    "Prediction",
    "Result",
    "Scene",
    "apply",
    "fit",
    "load",
    "load_model",
    "run",
]

# ONNX Runtime reads this once, on import. Every job imports this package first, on any host.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> object:
    # Imported on demand, since every job of the workflow imports this package.
    if name == "CosegError":
        from coseg import errors

        return errors.CosegError
    if name in ("Example", "Scene"):
        from coseg.core import scene

        return getattr(scene, name)
    if name in ("Model", "Prediction", "fit", "load_model"):
        from coseg import model

        return getattr(model, name)
    if name in __all__:
        from coseg import api

        return getattr(api, name)
    raise AttributeError(f"module 'coseg' has no attribute '{name}'")
