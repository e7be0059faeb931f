"""Tests of the review's actions after runs whose scenes have no patch features."""

from contextlib import closing

import pytest
from runs.demo_project import SOURCE_STEMS, DemoProject

import coseg
from coseg.evaluation.demo import make_demo


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("mfc", {"auction": {"rounds": 1}}), ("multigroup", {"outlines": {"rounds": 1}, "detail": "fast"})],
    ids=["mfc-with-sam", "multigroup-without-sam"],
)
def test_add_segments_point_and_box_after_paper_preset(tmp_path, preset, settings):
    make_demo(tmp_path / "demo")
    project = DemoProject(tmp_path / "project", tmp_path / "demo")
    for stem in ("cat1", "cat2", "cat3"):
        project.add_image(stem, SOURCE_STEMS[stem])
    settings = settings | {"working_side": 96}
    result = coseg.run(
        project.image_directory, project.output_directory, k=1, preset=preset, cores=1, settings=settings
    )
    rows, columns = project.read_truth("cat1").nonzero()
    x, y = int(columns.mean()), int(rows.mean())
    box_xywh = columns.min(), rows.min(), columns.max() - columns.min() + 1, rows.max() - rows.min() + 1

    with closing(result.review()) as review:
        for prompt in ({"point": (x, y)}, {"box": box_xywh}):
            review.clear("cat1.jpg")
            instance = review.add("cat1.jpg", "cat", **prompt)
            assert instance.name == "cat"
            assert instance.mask[y, x]
