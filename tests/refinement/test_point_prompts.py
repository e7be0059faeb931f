import numpy as np
from method.patch_scenes import make_label_grid, make_patch_scene, upsample_grid

from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation
from coseg.refinement.point_prompts import segment_boxes, segment_correction

# Each box is four pixels larger on every side than its block in `make_label_grid`.
LEFT_BOX_XYXY, RIGHT_BOX_XYXY = (12, 20, 60, 76), (68, 20, 116, 76)


def make_annotation(boxes_by_label):
    mask = np.full((96, 128), BACKGROUND, np.uint8)
    for left, top, right, bottom in boxes_by_label.values():
        mask[top:bottom, left:right] = UNKNOWN
    boxes = sorted((label, *box_xyxy) for label, box_xyxy in boxes_by_label.items())
    return Annotation(mask, np.array(boxes, np.int32))


def test_segment_boxes_excludes_background_and_keeps_labels():
    annotation = make_annotation({7: LEFT_BOX_XYXY, 3: RIGHT_BOX_XYXY})
    mask = segment_boxes(make_patch_scene(make_label_grid(1, 2), 0), annotation)
    assert np.mean(mask == upsample_grid(make_label_grid(7, 3))) > 0.99


def test_segment_boxes_keeps_exact_and_ignored_pixels():
    annotation = make_annotation({1: LEFT_BOX_XYXY})
    annotation.mask[40:44, 30:40], annotation.mask[:8], annotation.mask[-8:] = BACKGROUND, UNKNOWN, 2
    expected = upsample_grid(make_label_grid(1))
    expected[40:44, 30:40], expected[:8], expected[-8:] = BACKGROUND, UNKNOWN, 2
    assert np.array_equal(segment_boxes(make_patch_scene(make_label_grid(1), 0), annotation), expected)


def test_segment_boxes_with_box_covering_image():
    grid = np.zeros((12, 16), np.uint8)
    grid[2:10, 3:13] = 1
    mask = segment_boxes(make_patch_scene(grid, 0), make_annotation({1: (0, 0, 128, 96)}))
    assert np.mean(mask == upsample_grid(grid)) > 0.99


def test_segment_correction_with_box_and_point():
    boxes = make_annotation({1: LEFT_BOX_XYXY}).boxes
    annotation = Annotation(np.full((96, 128), UNKNOWN, np.uint8), boxes, ((2, 90, 48),))
    mask, instances = segment_correction(make_patch_scene(make_label_grid(1, 2), 0), annotation)
    assert instances.categories.tolist() == [2]
    assert np.mean(mask == upsample_grid(make_label_grid(1, 2))) > 0.99
