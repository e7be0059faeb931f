"""Code signatures follow imports, so a module that moves stays in them."""

import inspect
from pathlib import Path

import pytest

from coseg.features import superpixels
from coseg.features.backbones import hiera, mask_decoder, vit
from coseg.features.border import compute_image_complexity
from coseg.formats.images import load_image
from coseg.io.sources import find_imported_sources
from coseg.runner import launcher, signatures
from coseg.store import weights

SOURCES = {
    "__init__.py": "from coseg.unused import name",
    "script.py": "from coseg import __version__\nfrom coseg.outer import (\n    first as alias,  # unused\n)",
    "outer/__init__.py": "",
    "outer/first.py": "def load_lazily():\n    import coseg.second\n    from coseg.store.reader import name",
    "outer/unused.py": "",
    "second.py": "from coseg.outer.first import load_lazily",
    "store/reader.py": "from coseg import unused",
    "unused.py": "",
}


@pytest.fixture
def package(tmp_path):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    return tmp_path


def list_source_files(*definitions):
    return {Path(inspect.getfile(inspect.unwrap(definition))).resolve() for definition in definitions}


def test_find_imported_sources_follows_lazy_and_cyclic_imports(package):
    sources = find_imported_sources([package / "script.py"], ["coseg.store"], package)
    expected = ["script.py", "outer/__init__.py", "outer/first.py", "second.py"]
    assert sources == [package / name for name in expected]


def test_find_imported_sources_missing_module_raises(package):
    (package / "second.py").unlink()
    with pytest.raises(ModuleNotFoundError, match=r"first\.py imports coseg\.second"):
        find_imported_sources([package / "script.py"], (), package)


def test_find_imported_sources_missing_entry_file_raises(package):
    with pytest.raises(FileNotFoundError):
        find_imported_sources([package / "renamed.py"], (), package)


def test_list_builder_sources_includes_graph_builders():
    assert list_source_files(vit, hiera, mask_decoder) <= set(weights.list_builder_sources())


def test_list_extraction_sources_includes_decoder_and_extractors_but_not_launcher():
    sources = set(signatures.list_extraction_sources())
    assert list_source_files(load_image, superpixels, compute_image_complexity, vit) <= sources
    assert sources.isdisjoint(list_source_files(launcher))
