"""The baseline: OpenCV's GrabCut per image, from a rectangle inset by a tenth of the width."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

from coseg.formats.discovery import is_image_file, walk_files
from coseg.seeding.supervised import make_inset_rectangle


def run_grabcut_on_image(image_path: Path, mask_file: Path) -> None:
    image = cv2.imread(str(image_path))
    mask = np.zeros(image.shape[:2], np.uint8)
    box_xywh = cv2.boundingRect(make_inset_rectangle(image.shape))
    cv2.grabCut(image, mask, box_xywh, None, None, 5, cv2.GC_INIT_WITH_RECT)
    mask_file.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(mask_file), mask & 1)


def run_grabcut_on_directory(
    image_directory: Path, mask_directory: Path, core_count: int, start_method: str = "fork"
) -> list[str]:
    """Write a mask for each image to `mask_directory`, and return the images' relative paths.

    Uses `core_count` processes. The `start_method` "fork" excludes import time from the baseline, but can
    deadlock a caller that has threads.
    """
    image_paths = [
        image_path
        for image_path in walk_files(image_directory)
        if is_image_file(image_directory / image_path)
    ]
    with ProcessPoolExecutor(core_count, get_context(start_method), cv2.setNumThreads, (1,)) as pool:
        mask_files = [(mask_directory / image_path).with_suffix(".png") for image_path in image_paths]
        list(
            pool.map(
                run_grabcut_on_image, [image_directory / image_path for image_path in image_paths], mask_files
            )
        )
    return image_paths
