"""The mask reader: lossy and blurred masks, and instance masks."""

import numpy as np
import pytest
from formats.label_factories import (
    LABEL_MAP,
    NOISE_IMAGE,
    PALETTE,
    get_label_map,
    list_instances,
    make_palette_image,
)
from PIL import Image, ImageFilter

from coseg.errors import CosegError

BINARY_MASK = (LABEL_MAP > 0) * np.uint8(255)


def blur_image(pixels, radius=1.0):
    return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def make_instance_map(count, dtype=np.uint8):
    """Return a map of `count` adjacent instances of 10 × 20 pixels, with ids from 1."""
    instance_map = np.zeros((100, 200), dtype)
    instance_map[40:60, : 10 * count] = np.arange(1, count + 1).repeat(10)
    return instance_map


@pytest.mark.parametrize(
    "files",
    [
        *({f"a.{suffix}": BINARY_MASK} for suffix in ("jpg", "webp", "bmp", "gif", "tif", "avif")),
        {"a.png": blur_image(BINARY_MASK, 0.4)},
        {"a.png": blur_image(BINARY_MASK, 3)},
        {"a.jpg": blur_image(BINARY_MASK)},
        {"a.png": blur_image(BINARY_MASK).astype(np.uint16) * 257},
        {"a.tif": blur_image(BINARY_MASK).astype(np.float32) / 255},
        {"a.png": np.dstack([NOISE_IMAGE, blur_image(BINARY_MASK)])},
        {"a_cutout.webp": np.dstack([NOISE_IMAGE, BINARY_MASK])},
        {"a.png": np.dstack([NOISE_IMAGE[..., 0], BINARY_MASK])},
        {"images/a.png": NOISE_IMAGE, "masks/a.jpg": BINARY_MASK},
        {"a.jpg": NOISE_IMAGE, "b.jpg": NOISE_IMAGE, "a_mask.png": BINARY_MASK},
    ],
)
def test_read_masks_recovers_binary_mask_from_any_encoding(workspace, files):
    labels = workspace.read_labels(files)
    assert (labels.paths, len(labels.classes)) == (["a.jpg"], 1)
    assert np.count_nonzero(get_label_map(labels) != (LABEL_MAP > 0)) < 80  # a blur rounds the corners


@pytest.mark.parametrize("palette", [PALETTE, np.uint8([0, 100, 200])])
def test_read_masks_gives_blurred_masks_consistent_classes(workspace, palette):
    labels = workspace.read_labels({"a.jpg": palette[LABEL_MAP], "b.png": blur_image(palette[LABEL_MAP])})
    assert len(labels.classes) == 2
    for path in labels.paths:
        assert np.count_nonzero(get_label_map(labels, path) != LABEL_MAP) < 100


def test_read_masks_preserves_thin_classes(workspace):
    lines = np.zeros_like(LABEL_MAP)
    lines[[10, 20, 30, 40], 50:150] = [[50], [100], [150], [200]]
    lines[70:90, 50:150] = 250
    assert len(workspace.read_labels({"a.png": lines}).classes) == 5
    noisy_label_map = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 3, 255]), LABEL_MAP.shape)
    assert np.array_equal(get_label_map(workspace.read_labels({"a.png": noisy_label_map})), noisy_label_map)


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"a_masks.tif": make_instance_map(3, np.uint16)}, 3),
        ({"a_cp_masks.png": make_instance_map(3)}, 3),
        ({"a_instances.png": make_instance_map(2)}, 2),
        ({"SegmentationObject/a.png": make_palette_image(make_instance_map(2), PALETTE)}, 2),
        ({"a.png": make_instance_map(8), "b.png": make_instance_map(5)}, 8),
        ({"a.png": make_instance_map(8, np.uint16)}, 8),
        (
            {
                "a.png": NOISE_IMAGE[0][make_instance_map(12)] * (make_instance_map(12) > 0)[..., None],
                "b.png": NOISE_IMAGE[1][make_instance_map(9)] * (make_instance_map(9) > 0)[..., None],
            },
            12,
        ),
    ],
)
def test_read_masks_separates_touching_instances(workspace, files, count):
    assert sorted(list_instances(workspace.read_labels(files))) == [
        ("foreground", (10 * index, 40, 10 * index + 10, 60), 200) for index in range(count)
    ]


def test_read_masks_accepts_more_instances_than_max_classes(workspace):
    cells = np.arange(1, 801, dtype=np.uint16).reshape(20, 40).repeat(5, 0).repeat(5, 1)
    labels = workspace.read_labels({"a.tif": cells, "classes.txt": "cell"})
    assert [(name, area) for name, _, area in list_instances(labels)] == [("cell", 25)] * 800


def test_read_masks_splits_semantic_mask_by_instance_mask(workspace):
    instance_map = make_instance_map(3)
    instance_map[80:90, :10] = 1  # a second component of an occluded instance
    labels = workspace.read_labels(
        {
            "a.png": np.uint8([0, 1, 1, 2])[instance_map],
            "a_instances.png": instance_map,
            "classes.txt": "nut\nfig",
        }
    )
    assert [(name, area) for name, _, area in list_instances(labels)] == [
        ("nut", 300),
        ("nut", 200),
        ("fig", 200),
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": make_instance_map(8), "classes.txt": "\n".join("abcdefgh")},
        {"a.png": make_instance_map(8) + np.roll(make_instance_map(8), 30, 0), "b.png": make_instance_map(5)},
        {"a.png": make_instance_map(4), "b.png": make_instance_map(8) * (make_instance_map(8) > 4)},
        {"two_objects.png": make_instance_map(4), "b.png": make_instance_map(8) * (make_instance_map(8) > 4)},
    ],
)
def test_read_masks_does_not_mistake_classes_for_instances(workspace, files):
    assert len(workspace.read_labels(files, ["a.jpg", "b.jpg", "two_objects.jpg"]).classes) == 8


def test_read_labels_classifies_jpeg_among_images_by_content(workspace):
    files = {"a_mask.jpg": BINARY_MASK, "b_mask.jpg": NOISE_IMAGE}
    labels = workspace.read_labels(files, ["a.jpg", "b.jpg", *files], "photos")
    assert (labels.mask_paths, labels.paths) == ({"a_mask.jpg"}, ["a.jpg"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": make_instance_map(8)}, "could be objects or classes"),
        ({"a.jpg": LABEL_MAP}, "compression has blurred"),
        ({"a.jpg": BINARY_MASK, "b.jpg": NOISE_IMAGE}, "b.jpg.*like a photo"),
        ({"a.png": LABEL_MAP, "b_instances.png": LABEL_MAP}, "no mask of classes"),
    ],
)
def test_read_masks_rejects_ambiguous_or_invalid_mask(workspace, files, message):
    with pytest.raises(CosegError, match=message):
        workspace.read_labels(files)
