"""Imports point down the layers, and nothing below `io` accesses files."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/coseg"
# From top to bottom. The parts of one layer may import each other.
LAYERS = [
    {"__main__", "cli"},
    {"__init__", "api", "model", "dataset_export"},
    {"review"},
    {"runner"},
    {"ingest"},
    {"evaluation", "report"},
    {"config"},
    {"store"},
    {"formats"},
    {"io"},
    {"method"},
    {"features", "seeding", "models", "auction", "refinement", "groups", "objects"},
    {"core", "errors"},
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PARTS = sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")})

FILE_MODULES = {"glob", "mmap", "shutil", "tarfile", "tempfile", "zipfile"}
FILE_FUNCTIONS = {
    *("open", "read_bytes", "read_text", "write_bytes", "write_text", "touch", "mkdir", "unlink", "rmdir"),
    *("exists", "is_file", "is_dir", "stat", "glob", "rglob", "iterdir", "listdir", "scandir"),
    *("imread", "imwrite", "fromfile", "tofile", "memmap", "load_file", "save_file"),
    *("np.load", "np.save", "np.savez", "np.savez_compressed", "np.loadtxt", "np.savetxt"),
}
# These inspect the installation, and no data: the package's own paths, a weights file, a plug-in's source.
ALLOWED_FILE_ACCESS = {"core": {"is_dir"}, "features": {"is_file"}, "models": {"read_bytes"}}


def parse_sources(part):
    files = (PACKAGE / part).rglob("*.py") if (PACKAGE / part).is_dir() else [PACKAGE / f"{part}.py"]
    return {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_bytes()) for file in files}


def list_imports(tree):
    """Yield the dotted name of all that `tree` imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "code signatures follow only absolute imports"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_imported_parts(tree):
    for name in list_imports(tree):
        package, part, *_ = *name.split("."), "__init__"
        if package == "coseg" and part != "__version__":
            yield part if part in DEPTHS else "__init__"  # a public name, as in `from coseg import run`


def list_file_accesses(tree):
    yield from FILE_MODULES & {name.partition(".")[0] for name in list_imports(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            yield from FILE_FUNCTIONS & {function, function.rpartition(".")[2]}


def test_layers_list_exactly_the_existing_parts():
    assert set(PARTS) == DEPTHS.keys()


@pytest.mark.parametrize("part", PARTS)
def test_imports_never_point_to_higher_layer(part):
    upward_imports = {
        f"{path} -> {imported_part}"
        for path, tree in parse_sources(part).items()
        for imported_part in list_imported_parts(tree)
        if DEPTHS[imported_part] < DEPTHS[part]
    }
    assert not upward_imports, sorted(upward_imports)


@pytest.mark.parametrize("part", [part for part in PARTS if DEPTHS.get(part, 0) > DEPTHS["io"]])
def test_layers_below_io_access_no_files(part):
    accesses = [
        (path, name) for path, tree in parse_sources(part).items() for name in list_file_accesses(tree)
    ]
    allowed = [access for access in accesses if access[1] in ALLOWED_FILE_ACCESS.get(part, ())]
    assert accesses == allowed
    assert len({path for path, _ in allowed}) <= 1, "the exception covers one module of each package"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import coseg.store.weights", ["store"]),
        ("import coseg", ["__init__"]),
        ("from coseg import __version__, api, run", ["api", "__init__"]),
        ("def load_lazily():\n    from coseg.runner import job", ["runner"]),
    ],
)
def test_list_imported_parts_finds_every_form(source, expected):
    assert list(list_imported_parts(ast.parse(source))) == expected


def test_list_file_accesses_finds_calls_and_modules():
    tree = ast.parse("import shutil\nnp.load(path)\nImage.open(path)\nmodel.load(arrays)")
    assert sorted(list_file_accesses(tree)) == ["np.load", "open", "shutil"]
