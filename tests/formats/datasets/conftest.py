import pytest
from formats.datasets.finished_run import FinishedRun, make_run


@pytest.fixture
def run(tmp_path):
    return FinishedRun(tmp_path)


@pytest.fixture
def first_run(tmp_path):
    return make_run(tmp_path, "first-", 100, "abcd")


@pytest.fixture
def second_run(tmp_path):
    return make_run(tmp_path, "second-", 200, "wxyz")


@pytest.fixture
def dataset_directory(tmp_path):
    return tmp_path / "set"
