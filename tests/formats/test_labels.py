"""Format detection, the common formats, and errors for invalid labels."""

import re
from pathlib import Path

import numpy as np
import pytest
from formats.label_factories import (
    CAT_POLYGON,
    CSV_HEADER,
    DOG_POLYGON,
    LABEL_MAP,
    NOISE_IMAGE,
    PALETTE,
    encode_base64_png,
    get_boxes,
    get_label_map,
    make_coco,
    make_coco_polygon,
    make_coco_rle,
    make_labelme,
    make_palette_image,
    make_shape,
    make_voc_object,
    make_yolo_row,
)

from coseg.core.structures import UNKNOWN
from coseg.errors import CosegError
from coseg.formats.discovery import assign_output_stems
from coseg.formats.fingerprint import hash_shapes

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
DOC_EXAMPLES = dict(
    re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", (DOCS_DIRECTORY / "labels.md").read_text("utf-8"), re.S)
)
COCO_CAT = make_coco_polygon(CAT_POLYGON)
COCO_DOG = make_coco_polygon(DOG_POLYGON)
LABELME_CAT = make_shape("cat", CAT_POLYGON)
LABELME_DOG = make_shape("dog", DOG_POLYGON)
VOC_OBJECTS = make_voc_object("cat", CAT_POLYGON) + make_voc_object("dog", DOG_POLYGON)
FRAME_PATHS = [f"{name}.jpg" for name in "abcde"]


@pytest.mark.parametrize(
    "name",
    ["coco.json", "a.json", "a.xml", "a.txt", "boxes.csv", "annotations.xml", "tasks.json", "via.json"],
)
def test_read_labels_parses_documented_examples(workspace, name):
    labels = workspace.read_labels(
        {name: "\ufeff" + DOC_EXAMPLES[name], "classes.txt": "cat\n", "README.txt": b"caf\xe9"}
    )
    label_map = get_label_map(labels)
    assert (labels.classes, labels.paths) == (["cat"], ["a.jpg"])
    assert get_boxes(labels).tolist() == [[1, 20, 10, 120, 60]]
    assert (label_map[10:60, 20:120] == UNKNOWN).all()
    assert np.count_nonzero(label_map) == 5000


def test_assign_output_stems_matches_documentation():
    rows = re.findall(
        r"\| `(\S+)` \| `masks/(\S+)\.png` \|", (DOCS_DIRECTORY / "photos.md").read_text("utf-8")
    )
    paths, expected_stems = zip(*rows, strict=True)
    assert assign_output_stems(paths) == list(expected_stems)


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": LABEL_MAP},
        {"a.png": LABEL_MAP * 100},
        {"a.png": LABEL_MAP.astype(np.uint16) * 1000},
        {"a_mask.PNG": PALETTE[LABEL_MAP]},
        {"a.png": np.where(LABEL_MAP[..., None], PALETTE[LABEL_MAP], 255).astype(np.uint8)},
        {"a.png": np.dstack([PALETTE[np.maximum(LABEL_MAP, 1)], (LABEL_MAP > 0) * np.uint8(255)])},
        {"a.jpg.png": make_palette_image(LABEL_MAP, PALETTE[[0, 2, 1]])},
        {"a.png": make_palette_image(2 - LABEL_MAP, PALETTE[::-1])},
        {"c.json": make_coco([(1, COCO_CAT), (2, COCO_DOG)])},
        {"c.json": make_coco([(0, COCO_CAT), (1, COCO_DOG)], [(0, "z"), (1, "y")])},
        {"c.json": make_coco([(1, COCO_CAT), (2, COCO_DOG)], [(0, "y"), (2, "y"), (1, "z")])},
        {"c.json": make_coco([(90, COCO_CAT), (7, COCO_DOG)], [(3, "unused"), (90, "z"), (7, "y")])},
        {
            "c.json": make_coco(
                [
                    (1, make_coco_rle(LABEL_MAP == 1, compressed=True)),
                    (2, make_coco_rle(LABEL_MAP == 2, compressed=False)),
                ]
            )
        },
        {"a.json": make_labelme(LABELME_CAT, LABELME_DOG, image_path="C:\\old\\A.JPG")},
        {
            "a.json": make_labelme(
                LABELME_CAT,
                make_shape(
                    "dog", [[100, 50], [179, 89]], "mask", mask=encode_base64_png(np.ones((40, 80), np.uint8))
                ),
            )
        },
        {"a.xml": f"<annotation>{VOC_OBJECTS}</annotation>"},
        {
            "labels/train/a.txt": make_yolo_row(0, CAT_POLYGON) + make_yolo_row(1, DOG_POLYGON),
            "data.yaml": "names: {0: yes, 1: no}",
        },
    ],
)
def test_read_labels_gives_same_label_map_for_every_format(workspace, files):
    labels = workspace.read_labels(files)
    assert (labels.paths, len(labels.classes)) == (["a.jpg"], 2)
    assert np.array_equal(get_label_map(labels), LABEL_MAP)
    assert get_boxes(labels).shape == (0, 5)


def test_read_coco_decodes_rle_from_pycocotools(workspace):
    mask = np.random.default_rng(0).random((100, 200)) < np.linspace(0, 1, 200) ** 8
    labels = workspace.read_labels({"c.json": make_coco([(1, make_coco_rle(mask, compressed=True))])})
    assert np.array_equal(get_label_map(labels), mask)


def test_read_coco_keeps_indices_of_unused_classes(workspace):
    labels = workspace.read_labels({"c.json": make_coco([(2, COCO_DOG)])})
    assert labels.classes == ["cat", "dog"]
    assert get_label_map(labels).max() == 2


def test_read_masks_treats_255_as_class_only_in_binary_masks(workspace):
    binary_mask = (LABEL_MAP == 1) * np.uint8(255)
    assert get_label_map(workspace.read_labels({"a.png": binary_mask, "b.png": binary_mask * 0})).max() == 1
    assert get_label_map(workspace.read_labels({"b.png": LABEL_MAP})).max() == UNKNOWN


def test_read_masks_recovers_palette_indices_from_rgb(workspace):
    palette = PALETTE[[0, 2, 1]]
    labels = workspace.read_labels(
        {"a.png": make_palette_image(LABEL_MAP, palette), "b.png": palette[LABEL_MAP]}
    )
    assert np.array_equal(get_label_map(labels, "b.jpg"), LABEL_MAP)


def test_read_labelme_scribbles_leave_other_pixels_unknown(workspace):
    scribbles = make_shape("cat", [[30, 20], [90, 20]], "line"), make_shape("background", [[5, 90]], "point")
    label_map = get_label_map(workspace.read_labels({"a.json": make_labelme(*scribbles)}))
    assert (label_map[20, 60], label_map[90, 5], label_map[50, 50]) == (1, 0, UNKNOWN)


@pytest.mark.parametrize(("point", "expected_background"), [([50, 30], 0), ([150, 30], UNKNOWN)])
def test_read_labelme_point_refines_box_or_marks_another_instance(workspace, point, expected_background):
    labels = workspace.read_labels(
        {
            "a.json": make_labelme(
                make_shape("cat", [point], "point"), make_shape("cat", CAT_POLYGON, "rectangle")
            )
        }
    )
    label_map = get_label_map(labels)
    assert (label_map[point[1], point[0]], label_map[95, 5]) == (1, expected_background)


def test_read_labelme_circle_and_ignored_region(workspace):
    shapes = make_shape("__ignore__", CAT_POLYGON), make_shape("ball", [[120, 50], [150, 50]], "circle")
    label_map = get_label_map(workspace.read_labels({"a.json": make_labelme(*shapes)}))
    assert (label_map[10:60, 20:120] == UNKNOWN).all()
    assert (label_map[:, 120:] == 1).sum() == pytest.approx(np.pi * 30**2 / 2, rel=0.01)


@pytest.mark.parametrize(
    "table",
    [
        "Boxes\n\nLabel; Image; X; Y; Width; Height\n;;;;;\ncat; a.jpg; 20,0; 10; 100; 50\n;b.jpg\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,cat,20,10,120,60\nb.jpg,,,,,,,",
        "ImageID,XMin,XMax,YMin,YMax\ra,0.1,0.6,0.1,0.6\rb,,,,",
    ],
)
def test_read_box_tables_accepts_csv_dialects(workspace, table):
    labels = workspace.read_labels({"boxes.csv": table})
    assert get_boxes(labels).tolist() == [[1, 20, 10, 120, 60]]
    assert not get_label_map(labels, "b.jpg").any()


def test_read_labels_merges_unicode_equivalent_class_names(workspace):
    table = CSV_HEADER + "a.jpg,le caf\u00e9,1,2,3,4\nb.jpg,le\u00a0cafe\u0301,1,2,3,4"
    assert workspace.read_labels({"boxes.csv": table}).classes == ["le caf\u00e9"]


def test_read_labels_matches_images_across_layout_directories(workspace):
    files = {"train/labels/a.txt": DOC_EXAMPLES["a.txt"], "val/labels/b.txt": ""}
    labels = workspace.read_labels(files, ["train/images/a.jpg", "val/images/a.jpg", "val/images/b.jpg"])
    assert labels.paths == ["train/images/a.jpg", "val/images/b.jpg"]


def test_read_labels_omits_skipped_images(workspace):
    labels = workspace.read_labels({"a.png": LABEL_MAP, "b.png": LABEL_MAP[:5]}, skipped_paths=["b.jpg"])
    assert labels.paths == ["a.jpg"]


@pytest.mark.parametrize("name", ["a.png", "a_mask.png", "masks/a.png"])
def test_read_labels_finds_masks_among_images(workspace, name):
    files = {name: LABEL_MAP, "b.png": NOISE_IMAGE, "flat.png": LABEL_MAP * 0, "a.txt": "A caption"}
    labels = workspace.read_labels(files, ["a.jpg", "b.jpg", "b.png", "flat.png", name], "photos")
    assert (labels.mask_paths, labels.paths) == ({name}, ["a.jpg"])


def test_read_labels_finds_mask_directory_inside_image_directory(workspace):
    labels = workspace.read_labels({"a.png": LABEL_MAP}, ["a.png", "drawn/a.png"], "photos/drawn")
    assert (labels.mask_paths, labels.paths) == ({"drawn/a.png"}, ["a.png"])


@pytest.mark.parametrize(
    ("suffix", "annotated_content", "empty_content"),
    [
        ("txt", DOC_EXAMPLES["a.txt"], ""),
        ("xml", DOC_EXAMPLES["a.xml"], "<annotation/>"),
        ("png", LABEL_MAP, LABEL_MAP * 0),
    ],
)
def test_read_run_labels_applies_shapeless_setting(workspace, suffix, annotated_content, empty_content):
    files = {f"a.{suffix}": annotated_content} | {f"{name}.{suffix}": empty_content for name in "bcde"}
    labels, unlabelled_count = workspace.read_run_labels(files, FRAME_PATHS)
    assert (labels.paths, unlabelled_count) == (["a.jpg"], 4)
    assert workspace.read_labels(files, FRAME_PATHS).paths == FRAME_PATHS  # as ground truth
    with pytest.raises(
        CosegError, match=r"4 of the 5 label files.*--shapeless unlabelled.*--shapeless empty"
    ):
        workspace.read_run_labels(files, [*FRAME_PATHS, "f.jpg"])
    labels, _ = workspace.read_run_labels(files, [*FRAME_PATHS, "f.jpg"], shapeless="unlabelled")
    assert labels.paths == ["a.jpg"]
    assert workspace.read_run_labels(files, FRAME_PATHS, shapeless="empty")[0].paths == FRAME_PATHS


def test_read_run_labels_treats_few_empty_files_as_negatives(workspace):
    files = {"a.txt": DOC_EXAMPLES["a.txt"], "b.txt": DOC_EXAMPLES["a.txt"], "c.txt": ""}
    labels, unlabelled_count = workspace.read_run_labels(files, FRAME_PATHS)
    assert (labels.paths, unlabelled_count) == (FRAME_PATHS[:3], 0)


def test_read_run_labels_merges_sources_by_class_name(workspace):
    files = {
        "coco/c.json": make_coco([(2, COCO_DOG)]),
        "labelme/b.json": make_labelme(make_shape("ant", CAT_POLYGON), LABELME_DOG, image_path="b.jpg"),
        "duplicate/a.json": make_labelme(LABELME_CAT),
    }
    labels, _ = workspace.read_run_labels(files, FRAME_PATHS, subpaths=["coco", "labelme"])
    assert labels.classes == ["cat", "dog", "ant"]
    assert [np.unique(get_label_map(labels, path)).tolist() for path in labels.paths] == [[0, 2], [0, 2, 3]]
    with pytest.raises(CosegError, match="labelled twice"):
        workspace.read_run_labels(files, FRAME_PATHS, subpaths=["coco", "duplicate"])


def test_read_labelme_skips_unedited_exports(workspace):
    def make_mask_shape(foreground_level):
        return make_shape(
            "cat",
            [[0, 0], [3.0, 3]],
            "mask",
            mask=encode_base64_png(np.eye(4, dtype=np.uint8) * foreground_level),
        )

    metadata = {"classes": ["dog", "cat"], "shapes_sha256": hash_shapes([make_mask_shape(255)])}
    resaved_export = make_labelme(
        make_mask_shape(1) | {"group_id": None, "points": [[0.0, 1e-9], [3, 3]]}, coseg=metadata
    )
    with pytest.raises(CosegError, match=r"none .* has been edited"):
        workspace.read_labels({"a.json": resaved_export})
    labels = workspace.read_labels({"b.json": make_labelme(image_path="../photos/b.jpg", coseg=metadata)})
    assert (labels.classes, labels.paths) == (["dog", "cat"], ["b.jpg"])
    assert not get_label_map(labels, "b.jpg").any()
    assert workspace.read_labels(
        {"b.json": make_labelme(LABELME_CAT, image_path="b.jpg", coseg=metadata)}
    ).classes == ["dog", "cat"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "do not exist"),
        ({"notes.txt": "hello"}, "No labels found"),
        ({"a.png": LABEL_MAP * 0}, "marks no object"),
        ({"c.png": LABEL_MAP}, "c.png.*matches no photo"),
        ({"x/2.png": LABEL_MAP}, "matches no photo"),
        ({"1.png": LABEL_MAP}, "x/1.jpg or y/1.jpg"),
        ({"a.png": LABEL_MAP, "a_mask.png": LABEL_MAP}, "labelled twice"),
        ({"a.png": LABEL_MAP.T.copy()}, "100×200.*a.jpg is 200×100.*EXIF"),
        ({"a.png": np.tile(np.arange(200, dtype=np.uint8), (100, 1))}, "like a photo"),
        ({"a.png": b"\x89PNG"}, "a.png: not an image"),
        ({"a.png": LABEL_MAP, "classes.txt": "cat"}, "value 2 is not among"),
        ({"c.json": '{"annotations": ['}, "c.json: not valid JSON"),
        ({"c.json": make_coco([(1, COCO_CAT)], width=20, height=10)}, "20×10"),
        ({"c.json": make_coco([(3, COCO_CAT)])}, "category 3"),
        ({"c.json": make_coco([(1, {"bbox": [1, 2, "x", 4]})])}, r"annotations\.0\.bbox\.2"),
        ({"c.json": make_coco([(1, {"segmentation": {"size": [100, 200], "counts": [5, 5]}})])}, "add up"),
        ({"a.json": make_labelme(LABELME_CAT, image_path="b.jpg")}, "b.jpg or a.jpg"),
        ({"a.json": make_labelme(make_shape("cat", CAT_POLYGON, "star"))}, "unknown type"),
        ({"a.json": make_labelme(make_shape("cat", CAT_POLYGON[:2], "mask", mask="AAAA"))}, "a.json"),
        ({"a.json": make_labelme(make_shape("cat", [[0, 0], [1e12, 0], [5, 5]]))}, "outside"),
        ({"a.json": make_labelme(LABELME_CAT, make_shape("Cat", DOG_POLYGON))}, "spell them alike"),
        (
            {"a.json": make_labelme(*(make_shape(str(index), CAT_POLYGON) for index in range(255)))},
            "at most 254",
        ),
        ({"a.xml": "<annotation>"}, "not valid XML"),
        ({"a.xml": "<annotation><object/></annotation>"}, "xmin"),
        ({"a.txt": "0 20 10 100 50"}, "line 1.*fractions"),
        ({"a.txt": "0 0,5 0,5 0,1 0,1"}, "line 1.*expected"),
        ({"a.txt": "1 .5 .5 .1 .1", "data.yaml": "names: [cat]"}, "class 1 is not among"),
        ({"a.txt": DOC_EXAMPLES["a.txt"].encode("utf-16")}, "not UTF-8"),
        ({"a.txt": DOC_EXAMPLES["a.txt"], "a.xml": DOC_EXAMPLES["a.xml"]}, "Pascal VOC.*YOLO"),
        ({"t.csv": "a.jpg,cat,1,2,3,4"}, "needs the headings"),
        ({"t.csv": CSV_HEADER + "a.jpg,cat,1,2,3,4\na.jpg,cat,1,2,,4"}, "row 3.*not a number"),
        ({"t.csv": CSV_HEADER + 'a.jpg,cat,1,2,"1,234",4'}, "thousands"),
        ({"t.csv": CSV_HEADER.replace(",", ";") + "a.jpg;cat;1,5;2;1.234;4"}, "thousands"),
        ({"t.csv": CSV_HEADER + "a.jpg,cat,1,2,3,4\nb.jpg,cat.,1,2,3,4"}, "spell them alike"),
        ({"t.csv": CSV_HEADER + "a.jpg,cat,1,2,400,90"}, "far past"),
    ],
)
def test_read_labels_reports_invalid_input_in_one_line(workspace, files, message):
    with pytest.raises(CosegError, match=message) as exception_info:
        workspace.read_labels(files, ["a.jpg", "b.jpg", "x/1.jpg", "y/1.jpg", "y/2.jpg"])
    assert "\n" not in str(exception_info.value)
