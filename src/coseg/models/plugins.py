"""Locate and import plug-in models by their name in the config. Standard library only, for the Snakefile."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from coseg.core import settings
from coseg.errors import CosegError

BUILT_IN_MODELS = ("linear", "gmm", "spm", "backdrop")


def locate_plugins(choices: Sequence[settings.ModelChoice], working_directory: str) -> list[dict[str, str]]:
    """Find the module of each plug-in among `choices`, on `sys.path` or in `working_directory`.

    Returns, for each, the directory to import it from ("folder") and the hash of its source ("sha256").
    """
    model_names = [choice["use"] for choice in choices]
    return [_locate_plugin(name, working_directory) for name in model_names if name not in BUILT_IN_MODELS]


def import_plugin_class(model_name: str) -> type:
    """Import the class that `model_name` gives as `module:Class` or `module.Class`."""
    module_name, class_name = _parse_model_name(model_name)
    model_class = getattr(importlib.import_module(module_name), class_name, None)
    if not isinstance(model_class, type):
        raise CosegError(f"model '{model_name}': {module_name} has no class {class_name}")
    return model_class


def _locate_plugin(model_name: str, working_directory: str) -> dict[str, str]:
    module_name = _parse_model_name(model_name)[0]
    sys.path.append(working_directory)
    try:
        spec = importlib.util.find_spec(module_name)
    except ImportError, ValueError:
        spec = None
    finally:
        sys.path.pop()
    if spec is None or spec.origin is None:
        raise CosegError(
            f"model '{model_name}': no module {module_name} is installed, on PYTHONPATH or in this folder"
        )
    source_path = Path(spec.origin).absolute()
    package_depth = module_name.count(".") + (source_path.stem == "__init__")
    return {
        "folder": str(source_path.parents[package_depth]),
        "sha256": hashlib.sha256(source_path.read_bytes()).hexdigest(),
    }


def _parse_model_name(model_name: str) -> tuple[str, str]:
    module_name, _, class_name = model_name.rpartition(":" if ":" in model_name else ".")
    if not module_name:
        built_in_names = ", ".join(BUILT_IN_MODELS)
        raise CosegError(f"unknown model '{model_name}'; choose from {built_in_names}, or give module:Class")
    return module_name, class_name
