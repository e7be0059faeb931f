"""Generate a small synthetic image set with ground truth from scikit-image's bundled photographs."""

import shutil
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage import data

from coseg.formats.results.encoding import encode_mask

IMAGE_HEIGHT = 360
IMAGE_WIDTH = 480
TEXTURE_SIDE = 512  # of scikit-image's textures, in pixels
# Approximate object contours in the source photographs, as "x y x y ...".
CAT_POLYGON = (
    "50 45 42 0 95 22 140 2 290 2 330 22 385 0 378 45 355 75 362 125 348 185 315 235 285 278 "
    "235 290 165 272 95 228 48 170 35 100"
)
CUP_POLYGON = (
    "78 210 92 155 125 110 178 76 205 40 250 20 300 18 355 32 392 66 420 68 420 95 460 140 479 205 "
    "466 275 420 340 350 378 280 388 205 373 135 330 92 275"
)
MOTORCYCLE_POLYGON = (
    "95 202 140 198 142 150 200 160 255 185 340 188 375 160 420 145 470 140 478 110 520 100 560 130 "
    "562 180 545 200 580 262 630 290 665 335 684 390 665 435 620 450 560 420 520 360 508 305 525 270 "
    "500 235 475 250 478 330 440 368 380 380 270 362 240 392 195 402 145 375 122 320 135 265 112 245"
)
# For each image, one digit per instance from left to right: its class id.
# Every class is absent from most images, and two images are empty.
LAYOUTS = ["1", "2", "3", "12", "23", "31", "", "1", "2", "3", "21", "13", "1", "", "2", "3", "11", "32"]
TEXTURE_RGB_GAINS = [(0.65, 1.0, 0.5), (0.8, 0.9, 1.1), (1.1, 1.05, 0.9)]


def make_demo(directory: Path) -> None:
    """Create `directory` atomically, with the images in `photos/` and their label maps in `truth/`."""
    sources = {
        1: (data.chelsea(), CAT_POLYGON),
        2: (data.coffee(), CUP_POLYGON),
        3: (data.stereo_motorcycle()[0], MOTORCYCLE_POLYGON),
    }
    textures = data.grass(), data.brick(), data.gravel()
    rng = np.random.default_rng(0)
    staging_directory = directory.with_name(f".{directory.name}-draft")
    shutil.rmtree(staging_directory, ignore_errors=True)
    for name in ("photos", "truth"):
        (staging_directory / name).mkdir(parents=True)
    for image_index, layout in enumerate(LAYOUTS):
        image = _sample_background(textures, rng)
        label_map = np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH), np.uint8)
        for column, class_id in enumerate(map(int, layout)):
            centre_x = IMAGE_WIDTH * (column + 0.5) / len(layout)
            centre_y = IMAGE_HEIGHT * rng.uniform(0.38, 0.62)
            width = rng.uniform(0.85, 1.0) * (290 - 40 * len(layout))
            pixels, alpha = _warp_instance(*sources[class_id], np.array([centre_x, centre_y]), width, rng)
            image += alpha[..., None] * (pixels - image)
            label_map[alpha > 0.5] = class_id
        image_path = staging_directory / f"photos/{image_index:02}.jpg"
        Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(image_path, quality=92)
        (staging_directory / f"truth/{image_index:02}.png").write_bytes(encode_mask(label_map))
    (staging_directory / "truth/class_names.txt").write_text("_background_\ncat\ncup\nmotorcycle\n")
    staging_directory.rename(directory)


def _sample_background(textures: tuple[np.ndarray, ...], rng: np.random.Generator) -> np.ndarray:
    """Return a blurred, tinted random crop of one of the greyscale `textures`, as (H, W, 3) float RGB."""
    texture_index = rng.integers(len(textures))
    top, left = rng.integers(TEXTURE_SIDE - IMAGE_HEIGHT), rng.integers(TEXTURE_SIDE - IMAGE_WIDTH)
    crop = textures[texture_index][top : top + IMAGE_HEIGHT, left : left + IMAGE_WIDTH]
    return (60 + 0.7 * cv2.GaussianBlur(crop, (0, 0), 1.2)[..., None]) * TEXTURE_RGB_GAINS[texture_index]


def _warp_instance(
    source_image: np.ndarray, polygon: str, centre_xy: np.ndarray, width: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Warp the object inside `polygon` to `centre_xy` and `width`, with random rotation, flip and gain.

    Returns the (H, W, 3) pixels and the (H, W) alpha in [0, 1], at the size of a demo image.
    """
    vertices = np.array(polygon.split(), np.int32).reshape(-1, 2)
    source_alpha = cv2.fillPoly(np.zeros(source_image.shape[:2], np.float32), [vertices], (1.0,))
    source_centre_xy = (vertices.min(0) + vertices.max(0)) / 2
    linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-15, 15), width / np.ptp(vertices[:, 0]))[:, :2]
    linear[:, 0] *= rng.choice([-1, 1])
    affine = np.column_stack([linear, centre_xy - linear @ source_centre_xy])
    pixels, alpha = (
        cv2.warpAffine(cv2.GaussianBlur(layer, (0, 0), 0.8), affine, (IMAGE_WIDTH, IMAGE_HEIGHT))
        for layer in (source_image, source_alpha)
    )
    return pixels * rng.uniform(0.85, 1.15), alpha
