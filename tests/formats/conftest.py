import pytest
from formats.label_factories import LabelWorkspace


@pytest.fixture
def workspace(tmp_path):
    return LabelWorkspace(tmp_path)
