"""The result for an image annotated with boxes does not depend on the other images of the run."""

import json

import numpy as np
import pytest
from runs.demo_project import DemoProject, mask_iou

from coseg import load

# Small enough to change the set's typical object size, and with it the patch grid.
SMALL_BOXES_XYXY = [(x, y, x + 30, y + 30) for x in range(10, 200, 40) for y in (30, 70, 110)]


def get_truth_box_xyxy(demo_project, stem):
    rows, columns = np.nonzero(demo_project.read_truth(stem))
    return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


def write_box_table(demo_project, rows):
    lines = [",".join(map(str, (f"{stem}.jpg", label, *box_xyxy))) for stem, label, box_xyxy in rows]
    (demo_project.directory / "boxes.csv").write_text(
        "\n".join(["filename,class,xmin,ymin,xmax,ymax", *lines])
    )


def read_published_result(demo_project, stem):
    """Return the mask file's bytes for image `stem`, and each instance's class id, box and RLE."""
    coco = json.loads((demo_project.output_directory / "annotations.json").read_bytes())
    (image_id,) = (image["id"] for image in coco["images"] if image["file_name"] == f"{stem}.jpg")
    instances = [
        (row["category_id"], row["bbox"], row["segmentation"])
        for row in coco["annotations"]
        if row["image_id"] == image_id
    ]
    assert instances
    return (demo_project.output_directory / f"masks/{stem}.png").read_bytes(), instances


@pytest.mark.parametrize("detail", ["fast", "fine"])
def test_box_annotation_unchanged_by_other_images(demo_directory, tmp_path, detail):
    demo_project = DemoProject(tmp_path, demo_directory)
    for stem, source_stem in {"cat1": "00", "cat2": "07"}.items():
        demo_project.add_image(stem, source_stem)
    cat_row = ("cat1", "cat", get_truth_box_xyxy(demo_project, "cat1"))
    # Below the images' size, so that a finer patch grid also changes the resolution of SAM's masks.
    options = ["--labels", "boxes.csv", "--detail", detail, "--set", "working_side=160"]
    write_box_table(demo_project, [cat_row])
    demo_project.run_pipeline(*options)
    expected = read_published_result(demo_project, "cat1")
    assert mask_iou(demo_project.load_masks()["cat1"] > 0, demo_project.read_truth("cat1") > 0) > 0.85

    (demo_project.image_directory / "cat2.jpg").unlink()
    for stem, source_stem in {"cat3": "12", "cup1": "01"}.items():
        demo_project.add_image(stem, source_stem)
    write_box_table(demo_project, [*(("cup1", "bowl", box_xyxy) for box_xyxy in SMALL_BOXES_XYXY), cat_row])
    demo_project.run_pipeline(*options, "--allow-missing")
    assert read_published_result(demo_project, "cat1") == expected


def test_rectangle_and_point_corrections_unchanged_by_other_labels(demo_project):
    cat_name, cup_name = (
        demo_project.load_class_names()[min(demo_project.find_class_ids()[category])]
        for category in ("cat", "cup")
    )
    corners = np.reshape(get_truth_box_xyxy(demo_project, "cat3"), (2, 2)).tolist()
    corrections = {
        "cat3": {"label": cat_name, "shape_type": "rectangle", "points": corners},
        "cup1": demo_project.make_point_shape("cup1", cup_name),
    }
    for stem, shape in corrections.items():
        demo_project.edit_export(stem, lambda shapes, shape=shape: shapes.__setitem__(slice(None), [shape]))
    demo_project.run_pipeline()
    expected = {stem: read_published_result(demo_project, stem) for stem in corrections}

    # The first labels switch the run to instance detection with SAM.
    write_box_table(
        demo_project,
        [
            ("cat1", cat_name, get_truth_box_xyxy(demo_project, "cat1")),
            ("cup2", cup_name, get_truth_box_xyxy(demo_project, "cup2")),
        ],
    )
    demo_project.run_pipeline("--labels", "boxes.csv")
    assert load(demo_project.output_directory).provenance["networks"].keys() == {"dino", "sam"}
    assert {stem: read_published_result(demo_project, stem) for stem in corrections} == expected
