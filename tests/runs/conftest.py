"""Fixtures that run the pipeline once per session, and copies of them that a test may modify."""

import copy
import shutil

import pytest
from runs.commands import QUICK_OPTIONS, run_coseg
from runs.demo_project import SOURCE_STEMS, DemoProject
from runs.project_model import Project

from coseg.evaluation.demo import make_demo


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared") / "demo"
    make_demo(directory)
    return directory


@pytest.fixture(scope="session")
def baseline_run(demo_directory, tmp_path_factory):
    """The output directory of an uninterrupted run on the demo images with `QUICK_OPTIONS`."""
    output_directory = tmp_path_factory.mktemp("baseline")
    run_coseg("run", demo_directory / "photos", "-o", output_directory, *QUICK_OPTIONS)
    return output_directory


@pytest.fixture
def image_directory(demo_directory, tmp_path):
    """A copy of the demo images that a test may modify."""
    return shutil.copytree(demo_directory / "photos", tmp_path / "photos")


@pytest.fixture(scope="session")
def baseline_demo_project(demo_directory, tmp_path_factory):
    """A finished run on three cats and three cups, with the LabelMe export. Read-only."""
    demo_project = DemoProject(tmp_path_factory.mktemp("demo-project"), demo_directory)
    for stem, source_stem in SOURCE_STEMS.items():
        demo_project.add_image(stem, source_stem)
    demo_project.run_pipeline("--export", "labelme")
    assert sorted(map(tuple, demo_project.find_class_ids().values())) == [(1,), (2,)]
    return demo_project


@pytest.fixture
def demo_project(baseline_demo_project, tmp_path):
    """A copy of `baseline_demo_project` that a test may modify."""
    return DemoProject(
        shutil.copytree(baseline_demo_project.directory, tmp_path / "demo-project"),
        baseline_demo_project.demo_directory,
    )


@pytest.fixture(scope="session")
def baseline_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("squares") / "project", seed=0)


@pytest.fixture
def project(baseline_project, tmp_path):
    """A copy of a run on four tiny images, the first of which is labelled: 1 is green and 2 is red."""
    project = copy.deepcopy(baseline_project)
    project.directory = shutil.copytree(project.directory, tmp_path / "project")
    return project
