"""Readers for the exports of Roboflow, Label Studio, CVAT, VIA and coco-annotator."""

import csv
import io
import json
from itertools import groupby

import numpy as np
import pytest
from formats.label_factories import (
    CAT_POLYGON,
    CSV_HEADER,
    DOG_POLYGON,
    LABEL_MAP,
    NOISE_IMAGE,
    PALETTE,
    get_label_map,
    list_instances,
    make_coco,
    make_coco_polygon,
    make_coco_rle,
    make_yolo_row,
)

from coseg.errors import CosegError

EXPECTED_INSTANCES = [("cat", (20, 10, 120, 60), 4800), ("dog", (100, 50, 180, 90), 3200)]
ROBOFLOW_STEM = "a_jpg.rf." + "0123456789abcdef" * 2
CVAT_LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:0,0,200::\ndog:200,0,0::\n"
COCO_ANNOTATIONS = [(1, make_coco_polygon(CAT_POLYGON)), (2, make_coco_polygon(DOG_POLYGON))]
YOLO_ROWS = make_yolo_row(0, CAT_POLYGON) + make_yolo_row(1, DOG_POLYGON)
ROBOFLOW_STRETCH_README = (
    "* Auto-orientation of pixel data (with EXIF-orientation stripping)\n* Resize to 400x400 (Stretch)\n"
)


def make_result(tool, class_name, **value):
    """Return a Label Studio result on the 200 × 100 image."""
    return {"original_width": 200, "original_height": 100, "value": value | {f"{tool}labels": [class_name]}}


def make_polygon_result(class_name, points):
    return make_result("polygon", class_name, points=(np.divide(points, (2, 1))).tolist())


def make_brush_result(class_name, mask):
    """Encode `mask` as 8-bit RGBA values, in repeat blocks with 16-bit lengths."""
    values = np.repeat(mask.ravel() * 255, 4)
    bits = f"{values.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, run in groupby(values.tolist()):
        bits += f"111{len(list(run)) - 1:016b}{value:08b}"
    return make_result(
        "brush",
        class_name,
        rle=[int(bits[offset : offset + 8].ljust(8, "0"), 2) for offset in range(0, len(bits), 8)],
    )


def make_task(*results, image_path="/data/upload/1/5d1e07ab-a.jpg", key="annotations"):
    return {"data": {"image": image_path}, key: [{"result": list(results)}]}


def make_cvat(*elements, extra_xml=""):
    labels_xml = "<label><name>cat</name></label><label><name>dog</name></label>"
    image_xml = f'<image name="a.jpg" width="200" height="100">{"".join(elements)}</image>'
    meta_xml = f"<meta><task><labels>{labels_xml}</labels></task></meta>"
    return f"<annotations>{meta_xml}{image_xml}{extra_xml}</annotations>"


def make_cvat_polygon(class_name, points, extra_xml=""):
    return f'<polygon label="{class_name}" points="{";".join(f"{x},{y}" for x, y in points)}" {extra_xml}/>'


def make_cvat_voc(*boxes):
    template = "<name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects_xml = "".join(f"<object>{template.format(*box)}</object>" for box in boxes)
    source = "<source><annotation>Unknown</annotation></source>"
    return f"<annotation>{source}<segmented>1</segmented>{objects_xml}</annotation>"


def make_via_region(points, **attributes):
    xs, ys = np.transpose(points).tolist()
    geometry = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
    return {"shape_attributes": geometry, "region_attributes": attributes}


def make_via(*regions):
    return {"a.jpg1234": {"filename": "a.jpg", "size": 1234, "regions": list(regions)}}


def make_via_csv(*regions):
    buffer = io.StringIO()
    rows = [("a.jpg", *map(json.dumps, fields.values())) for fields in regions]
    csv.writer(buffer).writerows([("#filename", "region_shape_attributes", "region_attributes"), *rows])
    return buffer.getvalue()


TASK_RESULTS = make_polygon_result("cat", CAT_POLYGON), make_polygon_result("dog", DOG_POLYGON)
VIA_REGIONS = (
    make_via_region(CAT_POLYGON, pet="cat"),
    make_via_region(DOG_POLYGON, pet={"dog": True, "cat": False}),
)
EXPORTS = {
    "Roboflow COCO": {
        "train/_annotations.coco.json": make_coco(COCO_ANNOTATIONS, file_name=f"{ROBOFLOW_STEM}.jpg"),
        f"train/{ROBOFLOW_STEM}.jpg": NOISE_IMAGE,
    },
    "Roboflow stretched": {
        "README.roboflow.txt": ROBOFLOW_STRETCH_README,
        "train/_annotations.coco.json": make_coco(
            [
                (1, make_coco_polygon(np.multiply(CAT_POLYGON, (2, 4)))),
                (2, make_coco_polygon(np.multiply(DOG_POLYGON, (2, 4)))),
            ],
            file_name=f"{ROBOFLOW_STEM}.jpg",
            width=400,
            height=400,
        ),
    },
    "Roboflow YOLO": {
        f"valid/labels/{ROBOFLOW_STEM}.txt": YOLO_ROWS,
        f"valid/images/{ROBOFLOW_STEM}.jpg": NOISE_IMAGE,
        "data.yaml": "names: [cat, dog]",
    },
    "Roboflow masks": {
        "README.roboflow.txt": ROBOFLOW_STRETCH_README,
        f"train/{ROBOFLOW_STEM}_mask.png": LABEL_MAP.repeat(4, 0).repeat(2, 1),
        f"train/{ROBOFLOW_STEM}.jpg": NOISE_IMAGE,
        "train/_classes.csv": "Pixel Value, Class\n0, background\n1, cat\n2, dog",
    },
    "Label Studio": {
        "t.json": [
            make_task(*TASK_RESULTS),
            {"data": {"image": "z.jpg"}, "annotations": [], "predictions": [7]},
        ]
    },
    "Label Studio brush": {
        "t.json": [
            make_task(make_brush_result("cat", LABEL_MAP == 1), make_brush_result("dog", LABEL_MAP == 2))
        ]
    },
    "Label Studio predictions": {"t.json": [make_task(*TASK_RESULTS, key="predictions")]},
    "Label Studio corrected": {
        "t.json": make_task(*TASK_RESULTS) | make_task(TASK_RESULTS[0], key="predictions")
    },
    "Label Studio two controls": {
        "t.json": [
            make_task(
                {"id": "x", "value": {"points": TASK_RESULTS[0]["value"]["points"]}},
                TASK_RESULTS[0] | {"id": "x"},
                TASK_RESULTS[1],
            )
        ]
    },
    "Label Studio JSON-MIN": {
        "t.json": [
            {"img": "a.jpg", "label": [result["value"] | {"original_width": 200} for result in TASK_RESULTS]}
        ]
    },
    "Label Studio YOLO": {
        "labels/0a1b2c3d__5d1e07ab-a.txt": YOLO_ROWS,
        "classes.txt": "cat\ndog",
        "notes.json": {"categories": []},
    },
    "CVAT": {
        "annotations.xml": make_cvat(
            make_cvat_polygon("cat", CAT_POLYGON), make_cvat_polygon("dog", DOG_POLYGON), '<tag label="cat"/>'
        ),
        "images/a.png": NOISE_IMAGE,
    },
    "CVAT layers": {
        "annotations.xml": make_cvat(
            f'<mask label="dog" z_order="1" rle="81{", 80, 1" * 40}" '
            'left="100" top="49" width="81" height="41"/>',
            make_cvat_polygon("cat", CAT_POLYGON),
        )
    },
    "CVAT masks": {
        "labelmap.txt": CVAT_LABELMAP,
        "SegmentationClass/a.png": PALETTE[LABEL_MAP],
        "SegmentationObject/a.png": PALETTE[LABEL_MAP] // 2,
        "JPEGImages/a.jpg": NOISE_IMAGE,
    },
    "CVAT default colours": {
        "labelmap.txt": "background:::\ncat:::\ndog:::",
        "SegmentationClass/a.png": np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])[LABEL_MAP],
    },
    "CVAT grey masks": {"labelmap.txt": CVAT_LABELMAP, "SegmentationClass/a.png": LABEL_MAP},
    "CVAT VOC": {
        "labelmap.txt": CVAT_LABELMAP,
        "Annotations/a.xml": make_cvat_voc(),
        "SegmentationClass/a.png": PALETTE[LABEL_MAP],
    },
    "CVAT COCO": {
        "c.json": make_coco(
            [
                (class_id, make_coco_rle(class_id == LABEL_MAP, False) | {"attributes": {"occluded": False}})
                for class_id in (1, 2)
            ]
        )
    },
    "VIA": {"via.json": make_via(*VIA_REGIONS)},
    "VIA 1": {"via.json": {"a": {"filename": "a.jpg", "regions": dict(enumerate(VIA_REGIONS))}}},
    "VIA project": {"via.json": {"_via_settings": {}, "_via_img_metadata": make_via(*VIA_REGIONS)}},
    "VIA CSV": {"via.csv": "Pets\n" + make_via_csv(*VIA_REGIONS)},
}


@pytest.mark.parametrize("source", ["labels", "export.zip"])
@pytest.mark.parametrize("export_name", EXPORTS)
def test_read_run_labels_gives_same_instances_for_every_export(workspace, export_name, source):
    labels, _ = workspace.read_run_labels(EXPORTS[export_name], source=source)
    assert (labels.paths, labels.classes, list_instances(labels)) == (
        ["a.jpg"],
        ["cat", "dog"],
        EXPECTED_INSTANCES,
    )
    assert np.array_equal(get_label_map(labels), LABEL_MAP)


@pytest.mark.parametrize(
    ("file_name", "expected_path"),
    [
        ("images/5d1e07ab-my_caf%C3%A9_1.jpg", "my café (1).jpg"),
        ("/data/local-files/?d=pets%5Cy%5C1.jpg", "y/1.jpg"),
        ("https://example.com/x/1.jpg?signature=a%2Fb", "x/1.jpg"),
        ("IMG-1-23-_JPG.rf.0a1b.jpg", "IMG 1 (23).JPG"),
        ("deadbeef-a.jpg", "deadbeef-a.jpg"),
        ("a_png.rf.0a1b.jpg", "a.png"),
    ],
)
def test_read_labels_matches_renamed_images(workspace, file_name, expected_path):
    image_paths = ["my café (1).jpg", "x/1.jpg", "y/1.jpg", "IMG 1 (23).JPG", "IMG 12 (3).JPG"]
    labels = workspace.read_labels(
        {"c.json": make_coco(COCO_ANNOTATIONS, file_name=file_name)},
        [*image_paths, "a.jpg", "a.png", "deadbeef-a.jpg"],
    )
    assert labels.paths == [expected_path]


@pytest.mark.parametrize(
    "files",
    [
        {"c.json": make_coco([(1, make_coco_polygon(CAT_POLYGON) | {"isbbox": True})])},
        {"t.json": [make_task(make_result("rectangle", "cat", x=10, y=10, width=50, height=50))]},
        {
            "t.json": [
                make_task(make_result("rectangle", "cat", x=60, y=10, width=25, height=100, rotation=90))
            ]
        },
        {"a.xml": make_cvat('<box label="cat" xtl="45" ytl="-15" xbr="95" ybr="85" rotation="90"/>')},
        {
            "README.roboflow.txt": ROBOFLOW_STRETCH_README,
            "_annotations.csv": (
                f"{CSV_HEADER[:-1]},width,height\n{ROBOFLOW_STEM}.jpg,cat,40,40,240,240,400,400"
            ),
        },
    ],
)
def test_read_labels_keeps_boxes_without_masks(workspace, files):
    assert list_instances(workspace.read_labels(files)) == [("cat", (20, 10, 120, 60), None)]


@pytest.mark.parametrize(
    "files",
    [
        {
            "t.json": [
                make_task(make_result("ellipse", "cat", x=50, y=50, radiusX=20, radiusY=10, rotation=45))
            ]
        },
        {"a.xml": make_cvat('<ellipse label="cat" cx="100" cy="50" rx="40" ry="10" rotation="45"/>')},
        {
            "v.json": make_via(
                {
                    "shape_attributes": {
                        "name": "ellipse",
                        "cx": 100,
                        "cy": 50,
                        "rx": 40,
                        "ry": 10,
                        "theta": 0.785,
                    }
                }
            )
        },
    ],
)
def test_read_labels_rotates_ellipses_clockwise(workspace, files):
    label_map = get_label_map(workspace.read_labels(files))
    assert (label_map[70, 120], label_map[30, 120]) == (1, 0)
    assert label_map.sum() == pytest.approx(np.pi * 400, rel=0.02)


@pytest.mark.parametrize(
    "files",
    [
        {
            "a.xml": make_cvat(
                *(make_cvat_polygon("cat", points, 'group_id="3"') for points in (CAT_POLYGON, DOG_POLYGON))
            )
        },
        {
            "t.json": [
                make_task(
                    make_polygon_result("cat", CAT_POLYGON) | {"id": "x"},
                    make_polygon_result("cat", DOG_POLYGON) | {"id": "y", "parentID": "x"},
                )
            ]
        },
    ],
)
def test_read_labels_merges_grouped_shapes(workspace, files):
    assert list_instances(workspace.read_labels(files)) == [("cat", (20, 10, 180, 90), 8000)]


def test_read_voc_merges_boxes_and_masks_without_duplicates(workspace):
    xml = make_cvat_voc(("cat", 20, 10, 120, 60), ("cat", 0, 70, 30, 100))
    labels = workspace.read_labels(EXPORTS["CVAT VOC"] | {"Annotations/a.xml": xml})
    assert list_instances(labels) == [("cat", (0, 70, 30, 100), None), *EXPECTED_INSTANCES]


def test_read_run_labels_treats_listed_images_as_unlabelled(workspace):
    files = {
        "a.xml": make_cvat(
            make_cvat_polygon("cat", CAT_POLYGON), extra_xml='<image name="b.jpg"/><image name="gone.jpg"/>'
        )
    }
    image_paths = ["a.jpg", "b.jpg", "c.jpg"]
    labels, unlabelled_count = workspace.read_run_labels(files, image_paths)
    assert (labels.paths, unlabelled_count) == (["a.jpg"], 1)
    labels, _ = workspace.read_run_labels(files, image_paths, shapeless="empty")
    assert labels.paths == workspace.read_labels(files, image_paths).paths == image_paths[:2]


def test_read_label_studio_keeps_empty_task_and_omits_cancelled_task(workspace):
    cancelled_task = {"data": {"image": "c.jpg"}, "annotations": [{"was_cancelled": True, "result": []}]}
    labels, _ = workspace.read_run_labels(
        {"t.json": [make_task(*TASK_RESULTS), make_task(image_path="b.jpg"), cancelled_task]},
        ["a.jpg", "b.jpg", "c.jpg"],
    )
    assert (labels.paths, list_instances(labels, "b.jpg")) == (["a.jpg", "b.jpg"], [])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {f"train/{ROBOFLOW_STEM}.txt": YOLO_ROWS, "train/a_jpg.rf.77.txt": YOLO_ROWS},
            r"Roboflow has changed \(augmentation",
        ),
        (
            {
                f"{ROBOFLOW_STEM}.txt": YOLO_ROWS,
                "README.roboflow.txt": "* Resize to 64x64 (Fit (black edges))",
            },
            "black edges",
        ),
        ({"_classes.csv": "filename, cat\na.jpg, 1", "a.jpg": NOISE_IMAGE}, "whole photos"),
        ({"task-1-annotation-1-by-1-tag-cat-0.png": LABEL_MAP}, "export JSON"),
        (
            {"t.json": [make_task() | {"annotations": [{"result": [result]} for result in TASK_RESULTS]}]},
            "2 annotations that differ",
        ),
        (
            {
                "t.json": [
                    make_task(
                        make_result(
                            "brush", "cat", rle=make_brush_result("cat", LABEL_MAP == 1)["value"]["rle"][:40]
                        )
                    )
                ]
            },
            "truncated after 40 bytes",
        ),
        ({"t.json": [make_task(make_brush_result("cat", LABEL_MAP[:50] == 1))]}, "another size"),
        ({"t.json": [make_task(make_result("rectangle", "cat", x=1, y=1, height=5))]}, "pairs of numbers"),
        ({"t.json": [make_task(make_result("bitmask", "cat", imageDataURL="data:"))]}, "only polygons"),
        ({"a.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"a.xml": make_cvat('<cuboid label="cat"/>')}, "cuboid marks no area"),
        (
            {"a.xml": make_cvat('<mask label="cat" rle="1, 2" left="0" top="0" width="9" height="9"/>')},
            "add up",
        ),
        ({"a.xml": make_cvat_voc()}, "brush masks in SegmentationClass"),
        (
            {"labelmap.txt": CVAT_LABELMAP + "fox:200,0,0::", "a.png": PALETTE[LABEL_MAP]},
            "'dog' and 'fox' the same colour",
        ),
        ({"labelmap.txt": CVAT_LABELMAP, "a.png": PALETTE[LABEL_MAP] // 2}, "0,0,100 is not listed"),
        (
            {"v.json": make_via(make_via_region(CAT_POLYGON, size="big", pet="cat"))},
            "'pet' and 'size' could each be the class",
        ),
        ({"v.json": make_via(VIA_REGIONS[0], make_via_region(DOG_POLYGON))}, "0 values for 'pet'"),
        ({"v.json": {"project": {"vid_list": []}, "metadata": {}}}, "VIA 3"),
    ],
)
def test_read_labels_rejects_ambiguous_or_unsupported_export(workspace, files, message):
    with pytest.raises(CosegError, match=message):
        workspace.read_labels(files)
