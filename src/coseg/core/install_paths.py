"""The directories of the installation and of the user's cache. Standard library only, for the Snakefile."""

import os
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# Holds the Snakefile, config.yaml and workflow/: inside the package in a wheel, the root in a checkout.
PIPELINE_DIRECTORY = (
    PACKAGE_DIRECTORY / "pipeline"
    if (PACKAGE_DIRECTORY / "pipeline").is_dir()
    else PACKAGE_DIRECTORY.parents[1]
)


def get_user_cache_directory() -> Path:
    """Return coseg's directory under XDG_CACHE_HOME, or under ~/.cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coseg"


def is_writable(directory: Path) -> bool:
    """Return whether `directory` is writable or, if it does not exist, can be created."""
    existing_ancestor = next(filter(os.path.exists, (directory, *directory.absolute().parents)))
    return existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)
