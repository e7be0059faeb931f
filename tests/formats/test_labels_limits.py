"""Size limits: errors name the file, the value and the limit, and large valid labels are accepted."""

import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from formats.label_factories import (
    CAT_POLYGON,
    CSV_HEADER,
    LABEL_MAP,
    encode_base64_png,
    get_annotation,
    get_label_map,
    make_coco,
    make_coco_polygon,
    make_coco_rle,
    make_labelme,
    make_shape,
    make_voc_object,
    make_yolo_row,
)
from runs.commands import run_process

from coseg.core.masks import crop_mask
from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.labels import shapes
from coseg.formats.labels.labelme import LabelMeShape
from coseg.formats.labels.rasterise import rasterise_shapes
from coseg.formats.labels.rle import compute_run_bounds
from coseg.store.corrections import Correction

POLYGON_FORMATS = ["labelme", "coco", "label_studio", "via", "cvat", "voc", "yolo"]
LARGE_IMAGE = ImageRecord("a.jpg", "", 6000, 4000, "", "a")


def make_zigzag(vertex_count, width=200):
    return [[width * (index % 2), 10 + index % 80] for index in range(vertex_count)]


def make_polygon_files(format_name, polygons):
    """Return files in `format_name` that label the `polygons` as cats on a.jpg, which is 200 × 100."""
    match format_name:
        case "labelme":
            return {"a.json": make_labelme(*(make_shape("cat", points) for points in polygons))}
        case "coco":
            return {"c.json": make_coco([(1, make_coco_polygon(points)) for points in polygons])}
        case "label_studio":
            results = [{"value": {"points": [[x / 2, y] for x, y in points]}} for points in polygons]
            return {"t.json": [{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}]}
        case "via":
            attributes = [
                {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
                for xs, ys in (zip(*points, strict=True) for points in polygons)
            ]
            regions = [{"shape_attributes": attribute} for attribute in attributes]
            return {"v.json": {"a": {"filename": "a.jpg", "regions": regions}}}
        case "cvat":
            texts = (";".join(f"{x},{y}" for x, y in points) for points in polygons)
            body = "".join(f'<polygon label="cat" points="{text}"/>' for text in texts)
            return {"c.xml": f'<annotations><image name="a.jpg">{body}</image></annotations>'}
        case "voc":
            body = "".join(make_voc_object("cat", points) for points in polygons)
            return {"a.xml": f"<annotation>{body}</annotation>"}
    return {"a.txt": "".join(make_yolo_row(0, points) for points in polygons)}


def make_brush_file(byte_count):
    annotation = {"result": [{"value": {"rle": [0] * byte_count}}]}
    return {"t.json": [{"data": {"image": "a.jpg"}, "annotations": [annotation]}]}


def make_cvat_mask_file():
    mask = '<mask label="cat" left="0" top="0" width="3" height="2" rle="1, 2, 1, 2"/>'
    return {"c.xml": f'<annotations><image name="a.jpg">{mask}</image></annotations>'}


def set_limit(monkeypatch, name, maximum):
    monkeypatch.setitem(vars(getattr(limits, name)), "maximum", maximum)


def get_error_message(workspace, files, **options):
    with pytest.raises(CosegError) as exception_info:
        get_annotation(workspace.read_labels(files, **options))
    assert "\n" not in str(exception_info.value)
    return str(exception_info.value)


@pytest.mark.parametrize("format_name", POLYGON_FORMATS)
def test_read_labels_refuses_zigzag_polygon(workspace, format_name):
    files = make_polygon_files(format_name, [make_zigzag(26_000)])
    message = get_error_message(workspace, files)
    assert next(iter(files)) in message
    assert "5,200,000 pixels of outline in one shape exceed the limit of 5,000,000" in message


@pytest.mark.parametrize("format_name", POLYGON_FORMATS)
@pytest.mark.parametrize(
    ("limit_name", "value"),
    [("SHAPE_VERTICES", 4), ("IMAGE_SHAPES", 3), ("IMAGE_OUTLINE_LENGTH", 900), ("IMAGE_BOX_AREA", 15_000)],
)
def test_read_labels_accepts_polygons_up_to_limit(workspace, monkeypatch, format_name, limit_name, value):
    files = make_polygon_files(format_name, [CAT_POLYGON] * 3)
    set_limit(monkeypatch, limit_name, value)
    assert get_label_map(workspace.read_labels(files)).sum() == 5000
    set_limit(monkeypatch, limit_name, value - 1)
    message = get_error_message(workspace, files)
    assert next(iter(files)) in message
    assert re.search(f" {value:,} .* limit of {value - 1:,}", message)


MASK_SHAPE_FILE = {
    "a.json": make_labelme(make_shape("cat", [[0, 0], [199, 99]], "mask", mask=encode_base64_png(LABEL_MAP)))
}
RLE_FILE = {"c.json": make_coco([(1, make_coco_rle(LABEL_MAP == 1, compressed=False))])}
CSV_FILE = {"t.csv": CSV_HEADER + "a.jpg,cat,1,2,30,40\n" * 3}
SCRIBBLE_FILE = {"a.json": make_labelme(make_shape("cat", CAT_POLYGON, "linestrip"))}


@pytest.mark.parametrize("source", ["labels", "labels.zip"])
@pytest.mark.parametrize(
    ("limit_name", "files"),
    [
        ("FILE_BYTES", RLE_FILE),
        ("FILE_BYTES", CSV_FILE),
        ("FILE_BYTES", make_cvat_mask_file()),
        ("JSON_VALUES", RLE_FILE),
        ("JSON_CONTAINERS", RLE_FILE),
        ("XML_TAGS", make_cvat_mask_file()),
        ("TEXT_LINES", CSV_FILE),
        ("YAML_BYTES", {"data.yaml": "names: [cat]", "a.txt": make_yolo_row(0, CAT_POLYGON)}),
        ("SHAPE_VERTICES", SCRIBBLE_FILE),
        ("SHAPE_OUTLINE_LENGTH", SCRIBBLE_FILE),
        ("MASK_SHAPE_PIXELS", MASK_SHAPE_FILE),
        ("MASK_SHAPE_PIXELS", make_cvat_mask_file()),
        ("RLE_LENGTH", RLE_FILE),
        ("RLE_LENGTH", make_cvat_mask_file()),
        ("RLE_LENGTH", make_brush_file(3)),
        ("IMAGE_SHAPES", CSV_FILE),
        ("IMAGE_SHAPES", {"a_instances.png": np.maximum(LABEL_MAP, np.eye(100, 200, dtype=np.uint8) * 3)}),
        *(("IMAGE_BOX_AREA", files) for files in (MASK_SHAPE_FILE, RLE_FILE, CSV_FILE, {"a.png": LABEL_MAP})),
        ("MASK_OBJECTS", {"a.png": np.tile(LABEL_MAP[::2, ::2], (2, 2))}),
    ],
)
def test_read_labels_refuses_file_over_limit(workspace, monkeypatch, limit_name, files, source):
    set_limit(monkeypatch, limit_name, 2)
    message = get_error_message(workspace, files, source=source)
    assert f"{source}/{next(iter(files))}" in message
    assert f"{getattr(limits, limit_name).quantity} exceed the limit of 2;" in message


def test_read_labels_refuses_yaml_alias_expansion(workspace):
    levels = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 8)]
    text = "\n".join(["a0: &a0 text", *levels, "path: *a7"])
    assert "aliases expanded" in get_error_message(workspace, {"data.yaml": text}, subpath="data.yaml")


def test_read_labels_accepts_ordinary_yaml_alias(workspace):
    files = {"data.yaml": "classes: &names [cat]\nnames: *names", "a.txt": make_yolo_row(0, CAT_POLYGON)}
    assert workspace.read_labels(files).classes == ["cat"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_labels_refuses_xml_entities(workspace, encoding):
    text = '<!DOCTYPE annotation [<!ENTITY a "text">]><annotation>&a;</annotation>'
    assert "entity declarations" in get_error_message(workspace, {"a.xml": text.encode(encoding)})


def test_read_labels_accepts_coco_annotation_with_file_name(workspace):
    labels = workspace.read_labels(
        {
            "c.json": make_coco(
                [(1, make_coco_polygon(CAT_POLYGON) | {"file_name": "a.jpg"})], image_id=0, category_id=1
            )
        }
    )
    assert get_label_map(labels).sum() == 5000


def test_correction_refuses_groups_that_span_image():
    corners = [[[0, 0], [9, 0], [9, 9]], [[5990, 3990], [6000, 3990], [6000, 4000]]]
    parts = [
        LabelMeShape(label="1", points=points, group_id=index) for index in range(42) for points in corners
    ]
    correction = Correction(photo="a.jpg", sha256="", pixels_sha256="", shapes=parts)
    with pytest.raises(CosegError, match="1,008,000,000 pixels in the bounding boxes"):
        correction.rasterise_shapes(LARGE_IMAGE)


def test_draw_accepts_dense_outline_on_24_megapixels():
    angles = np.linspace(0, 2 * np.pi, 200_000, endpoint=False)
    radii = 1900 + 20 * np.sin(5000 * angles)
    points = np.column_stack([3000 + radii * np.cos(angles), 2000 + radii * np.sin(angles)])
    mask = rasterise_shapes([shapes.make_polygon("cat", points, LARGE_IMAGE)], LARGE_IMAGE, {"cat": 1}).mask
    assert np.count_nonzero(mask) == pytest.approx(math.pi * 1900**2, rel=0.001)


def test_compute_run_bounds_matches_decoded_mask():
    for mask in np.random.default_rng(0).random((300, 4, 5)) < 0.12:
        counts = np.array(make_coco_rle(mask, compressed=False)["segmentation"]["counts"])
        cropped_mask = crop_mask(0, 0, mask)
        assert compute_run_bounds(counts, 4) == (cropped_mask and cropped_mask.box_xyxy)


LOW_MEMORY_SCRIPT = """
import resource, sys, psutil
from pathlib import Path
sys.path.insert(0, sys.argv[2])
from formats.label_factories import get_annotation, make_image_records
from coseg.errors import CosegError
from coseg.formats.labels import read_labels
limit = psutil.Process().memory_info().vms + 100 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    get_annotation(read_labels(Path(sys.argv[1]), Path(), make_image_records(["a.jpg"])))
except CosegError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize(
    "make_points",
    [lambda: make_zigzag(24_000), lambda: [[1, 1]] * 600_000, lambda: [[]] * 3_000_000],
    ids=["pycocotools", "pydantic", "json"],
)
def test_read_labels_reports_out_of_memory(tmp_path, make_points):
    file = tmp_path / "a.json"
    file.write_text(json.dumps(make_labelme(make_shape("cat", make_points()))))
    process = run_process(sys.executable, "-c", LOW_MEMORY_SCRIPT, file, Path(__file__).parents[1])
    assert process.stdout.startswith(f"{file}: out of memory")
    assert not process.stderr
