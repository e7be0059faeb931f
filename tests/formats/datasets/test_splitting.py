"""The training and validation splits."""

import itertools

import numpy as np
import pytest
from formats.datasets.finished_run import make_image, make_mask
from PIL import Image, ImageDraw, ImageEnhance

from coseg.formats.datasets.splitting import assign_splits


def make_splits(labels, val_fraction=0.2, links=(), previous_splits=None, seed=0):
    digests = {name: f"{seed} {name}" for name in labels}
    return assign_splits(digests, labels, links, val_fraction, previous_splits or {})


def get_split_classes(split, splits, labels):
    return set().union(*(labels[name] for name in splits if splits[name] == split))


@pytest.mark.parametrize("count", [2, 5, 18, 100, 2000])
def test_assign_splits_approaches_val_fraction(count):
    for seed in range(5):
        splits = make_splits({str(name): {1} for name in range(count)}, seed=seed)
        val_count = list(splits.values()).count("val")
        assert 0 < val_count < count
        assert abs(val_count - 0.2 * count) <= max(0.2 * count / 3, 1)


def test_assign_splits_added_images_move_no_others():
    small, large = (make_splits({str(name): {name % 3} for name in range(count)}) for count in (200, 300))
    assert small.items() <= large.items()


def test_assign_splits_stratifies_whenever_exhaustive_search_can():
    random = np.random.default_rng(0)
    for seed in range(150):
        labels = {str(name): set(np.flatnonzero(random.random(6) < 0.3).tolist()) for name in range(7)}
        present = set().union(*labels.values())
        repeated = {item for item in present if sum(item in class_ids for class_ids in labels.values()) > 1}

        def is_stratified(splits, labels=labels, expected=(present, repeated)):
            return (
                get_split_classes("train", splits, labels),
                get_split_classes("val", splits, labels),
            ) == expected

        candidates = (
            dict(zip(labels, item, strict=True)) for item in itertools.product(("train", "val"), repeat=7)
        )
        splits = make_splits(labels, seed=seed)
        assert get_split_classes("train", splits, labels) == present
        assert is_stratified(splits) or not any(map(is_stratified, candidates))


def test_assign_splits_long_chain_breaks_at_weakest_link():
    links = [(0.9 if name == 14 else 0.1, str(name), str(name + 1)) for name in range(19)]
    splits = make_splits({str(name): {1} for name in range(20)}, links=links)
    assert {name for name in splits if splits[name] == "val"} == set(map(str, range(15, 20)))


def test_split_survives_added_renamed_and_changed_images(run):
    for index in range(6):
        run.add_image(f"{index}.png")
    before = run.export_dataset("yolo", val=0.5).sides
    (run.image_directory / "0.png").rename(run.image_directory / "renamed.png")
    run.masks["renamed.png"], before["renamed.png"] = run.masks.pop("0.png"), before.pop("0.png")
    for index in range(1, 12):
        run.add_image(f"{index}.png", image=make_image(100 + index))
    assert before.items() <= run.export_dataset("yolo").sides.items()


def test_split_near_duplicates_stay_together(run):
    for index in range(6):
        image = make_image(index)
        run.add_image(f"{index}.png", image=image)
        run.add_image(f"{index}-brighter.jpg", image=ImageEnhance.Brightness(image).enhance(1.1), quality=50)
        run.add_image(f"{index}-cropped.png", image=image.crop((3, 1, 79, 58)).resize((80, 60)))
    splits = run.export_dataset("yolo", val=0.5).sides
    assert len({(path[0], split) for path, split in splits.items()}) == 6
    assert set(splits.values()) == {"train", "val"}


def test_split_fixed_camera_images_are_not_near_duplicates(run):
    for index in range(8):
        image, mask, left = make_image(0), np.zeros((60, 80), np.uint8), 10 * index
        ImageDraw.Draw(image).rectangle((left, 20, left + 7, 27), "white")
        mask[20:28, left : left + 8] = 1 + 2 * (index % 2)
        run.add_image(f"{index}.png", mask, image)
    assert run.export_dataset("yolo", val=0.5).notices == []


def make_frame(scene, shift, seed):
    """A hand-held frame: the scene shifted by `shift` pixels, with sensor noise."""
    pixels = np.array(make_image(scene, (70, 100)))[5:65, shift : shift + 80]
    noise = np.random.default_rng(seed).normal(0, 2, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(("burst_count", "frame_count"), [(2, 10), (3, 25)])
def test_split_bursts_of_a_scene_stay_together(run, burst_count, frame_count):
    for index, (scene, burst, frame) in enumerate(np.ndindex(6, burst_count, frame_count)):
        run.add_image(f"{scene}-{burst}-{frame}.png", image=make_frame(scene, 3 * burst, index))
    splits = run.export_dataset("yolo", val=0.5).sides
    assert len({(path[0], split) for path, split in splits.items()}) == 6
    assert set(splits.values()) == {"train", "val"}


@pytest.mark.parametrize("axis", [0, 1])
def test_split_mirrored_copies_stay_together(run, axis):
    for scene in range(10):
        image = make_image(scene)
        run.add_image(f"{scene}.png", image=image)
        run.add_image(
            f"{scene}-mirrored.jpg", np.flip(make_mask(), axis).copy(), Image.fromarray(np.flip(image, axis))
        )
    splits = run.export_dataset("yolo", val=0.5).sides
    assert len({(path[0], split) for path, split in splits.items()}) == 10
    assert set(splits.values()) == {"train", "val"}
