"""Fixtures that serve a review of a small run."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import closing

import pytest
from runs.demo_project import SOURCE_STEMS, DemoProject

from coseg.evaluation.demo import make_demo
from coseg.review.actions import Review
from coseg.review.server import PageServer, open_listener


@pytest.fixture(scope="session")
def baseline_run(tmp_path_factory):
    """The original and the backup path of a run on three cats and three cups.

    One file name contains HTML markup and is not valid UTF-8.
    """
    demo_directory = tmp_path_factory.mktemp("served") / "demo"
    make_demo(demo_directory)
    demo_project = DemoProject(demo_directory.with_name("project"), demo_directory)
    for name, source in SOURCE_STEMS.items():
        demo_project.add_image(name.replace("cup3", "cup<img src=x>\udce9"), source)
    demo_project.run_pipeline("-k", "2", "--detail", "fast")
    original_path = demo_project.output_directory
    return original_path, original_path.rename(demo_project.directory / "backup")


@pytest.fixture
def output_directory(baseline_run):
    """A fresh copy of the run at its original path, because reviewing a moved directory triggers a rerun."""
    original_path, backup_path = baseline_run
    yield shutil.copytree(backup_path, original_path)
    shutil.rmtree(original_path)


@pytest.fixture
def review(output_directory) -> Iterator[Review]:
    with closing(Review(output_directory)) as review:
        yield review


@pytest.fixture
def server_url(review: Review):
    """The base URL, including the token, of a server for `review`."""
    with open_listener(0) as listener:
        server = PageServer(review, listener)
        thread = threading.Thread(target=server.run_until_stopped)
        thread.start()
        yield server.url
        server.should_exit = True
        thread.join()
