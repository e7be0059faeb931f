from collections import Counter

import numpy as np
import pytest

from coseg.core.structures import Foregrounds
from coseg.groups.noise import (
    MAX_REFERENCE_IMAGES,
    Signature,
    compute_appearance_signature,
    compute_pooled_signature,
    find_noise,
)

ImageCounts = dict[str, dict[str, int]]  # by group and object category


def count_noise_images(
    image_counts: ImageCounts, scale: float = 1.0, group_shift: float = 0.0
) -> Counter[str]:
    """Sample Gaussian signatures for `image_counts`, and count the noise images of each category.

    `scale` multiplies all signatures. `group_shift` is the standard deviation of each group's offset.
    """
    rng = np.random.default_rng(0)
    centres = {category: 2 * rng.normal(size=32) for counts in image_counts.values() for category in counts}
    offsets = {group: group_shift * rng.normal(size=32) for group in image_counts}
    vectors = {
        f"{group} {category} {index}": scale * (centres[category] + offsets[group] + rng.normal(size=32))
        for group, counts in image_counts.items()
        for category, count in counts.items()
        for index in range(count)
    }
    keys = rng.permutation(list(vectors)).tolist()  # a run orders its images by content hash
    noise_keys = find_noise({key: key.split()[0] for key in keys}, lambda key: [vectors[key]], 0)
    return Counter(key.split()[1] for key in noise_keys)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_find_noise_detects_group_specific_categories_at_any_scale(scale: float) -> None:
    image_counts = {"a": {"car": 15, "face": 8}, "b": {"car": 15, "bird": 8}}
    assert count_noise_images(image_counts, scale) == {"face": 8, "bird": 8}


def test_find_noise_detects_single_outlier() -> None:
    assert count_noise_images({"a": {"car": 15, "face": 1}, "b": {"car": 15}}) == {"face": 1}


def test_find_noise_detects_unrelated_group() -> None:
    assert count_noise_images({"a": {"car": 15}, "b": {"car": 15}, "c": {"face": 9}}) == {"face": 9}


@pytest.mark.parametrize(
    "image_counts",
    [
        {"a": {"car": 20}, "b": {"car": 20}},
        {"a": {"car": 60}, "b": {"car": 4}, "c": {"car": 1}},
        {"a": {"car": 12, "bus": 12}, "b": {"car": 12, "bus": 12}},
        {"a": {"car": 12, "bus": 8}, "b": {"car": 12, "bus": 8}, "c": {"car": 12}},
    ],
)
def test_find_noise_keeps_categories_that_recur_in_another_group(image_counts: ImageCounts) -> None:
    assert not count_noise_images(image_counts)


def test_find_noise_keeps_subcategories_in_separate_groups() -> None:
    assert not count_noise_images({breed: {"cat": 8} for breed in "abcde"}, group_shift=0.8)


def test_find_noise_scores_images_outside_reference_set() -> None:
    image_counts = {"a": {"car": MAX_REFERENCE_IMAGES, "face": 40}, "b": {"car": 60, "bird": 40}}
    noise_counts = count_noise_images(image_counts)
    assert noise_counts["face"] == noise_counts["bird"] == 40
    assert noise_counts["car"] <= MAX_REFERENCE_IMAGES // 100


@pytest.mark.parametrize("groups", ["", "ab", "a" * 12, "ab" * 6])
def test_find_noise_keeps_too_few_or_identical_images(groups: str) -> None:
    group_by_key = {str(index): group for index, group in enumerate(groups)}
    assert not find_noise(group_by_key, lambda key: [np.ones(4)], 0)


def test_appearance_signature_separates_textures_of_equal_mean_colour() -> None:
    rng = np.random.default_rng(0)
    rows, columns = np.indices((96, 96))
    textures = {"uniform": 0 * rows, "horizontal": np.sin(rows / 2), "vertical": np.sin(columns / 2)}
    mask = (np.hypot(rows - 48, columns - 48) < 35).astype(np.uint8)

    def compute_signature(key: str) -> Signature:
        grey = 100 + 50 * mask * textures[key.split()[1]] + rng.normal(0, 6, mask.shape)
        return compute_appearance_signature(np.dstack([grey] * 3).astype(np.uint8), mask)

    image_counts = [
        ("a", "horizontal", 10),
        ("a", "vertical", 7),
        ("b", "horizontal", 10),
        ("b", "uniform", 7),
    ]
    group_by_key = {
        f"{group} {texture} {index}": group
        for group, texture, count in image_counts
        for index in range(count)
    }
    expected = {key for key in group_by_key if "horizontal" not in key}
    assert find_noise(group_by_key, compute_signature, 0) == expected


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (2, 512)])
def test_appearance_signature_is_finite_and_fixed_length_for_extreme_shapes(shape: tuple[int, int]) -> None:
    baseline = compute_appearance_signature(np.zeros((90, 120, 3), np.uint8), np.ones((90, 120), np.uint8))
    signature = compute_appearance_signature(np.full((*shape, 3), 200, np.uint8), np.zeros(shape, np.uint8))
    assert [block.shape for block in signature] == [block.shape for block in baseline]
    assert np.isfinite(np.concatenate(signature)).all()


def test_pooled_signature_weights_segments_by_area() -> None:
    foregrounds = Foregrounds(np.ones(2, np.uint8), np.float32([0.3, 0.4]), np.eye(2, dtype=np.float16))
    assert compute_pooled_signature(foregrounds)[0] == pytest.approx([0.6, 0.8])
