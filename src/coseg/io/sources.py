"""Find the source files that a cached result depends on, by following imports without running them."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from coseg.core.install_paths import PACKAGE_DIRECTORY

# Matched as text, since parsing the modules would slow the start of every run. Relative imports are
# forbidden by tests/test_layout.py.
_IMPORT_STATEMENT = re.compile(
    r"^ *(?:import (coseg[\w.]*)|from (coseg[\w.]*) import (\([^)]*\)|.*))", re.MULTILINE
)


def find_imported_sources(
    entry_files: Iterable[Path],
    ignored_packages: Collection[str] = (),
    package_directory: Path = PACKAGE_DIRECTORY,
) -> list[Path]:
    """Return `entry_files` and the files of coseg that they import, transitively and in a stable order.

    Imports inside functions count. Modules in `ignored_packages` (dotted names) are neither listed nor
    followed. Raises FileNotFoundError for a missing entry file, and ModuleNotFoundError for a missing module.
    """
    ignored_prefixes = tuple(f"{package}." for package in ignored_packages)
    sources = list(entry_files)
    for source in sources:  # grows during the loop
        for module in _find_imported_modules(source, package_directory):
            # The top-level package imports the whole API on demand, and defines nothing but the version.
            if module == "coseg" or f"{module}.".startswith(ignored_prefixes):
                continue
            if not (file := _find_module_file(module, package_directory)):
                raise ModuleNotFoundError(f"{source} imports {module}, which does not exist", name=module)
            if file not in sources:
                sources.append(file)
    return sources


def _find_imported_modules(source: Path, package_directory: Path) -> Iterator[str]:
    for module, parent, names in _IMPORT_STATEMENT.findall(source.read_text(encoding="utf-8")):
        yield module or parent
        for name in re.findall(r"\w+", re.sub(r"#.*|\bas \w+", "", names)):
            if _find_module_file(f"{parent}.{name}", package_directory):
                yield f"{parent}.{name}"


def _find_module_file(module: str, package_directory: Path) -> Path | None:
    if not module.islower():  # a class such as `Graph` would match graph.py on a case-insensitive disk
        return None
    path = package_directory.joinpath(*module.split(".")[1:])
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)
