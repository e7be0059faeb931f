"""End-to-end runs on images with unusual names, formats, sizes and content."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs.commands import QUICK_OPTIONS, list_finished_jobs, mark_slow, run_coseg
from skimage import data

from coseg import load


def test_run_unusual_files_match_clean_files(image_directory):
    source_image = Image.open(image_directory / "03.jpg")
    rotated_image, exif = source_image.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[274] = 6  # Orientation: rotate 90 degrees clockwise
    rotated_image.save(image_directory / "turned.PNG", exif=exif)
    source_image.save(image_directory / "wrong suffix.jpg", "BMP")
    source_image.resize((1920, 1440), Image.Resampling.LANCZOS).save(
        image_directory / "large.webp", quality=95
    )
    duplicate_names = [
        "turned.PNG",
        "wrong suffix.jpg",
        "a{b}'$(c) \n.jpg",
        os.fsdecode(b"caf\xe9.jpg"),
        "03.jpeg",
    ]
    for name in duplicate_names[2:]:
        shutil.copy(image_directory / "03.jpg", image_directory / name)
    (image_directory / "cut short.jpg").write_bytes((image_directory / "03.jpg").read_bytes()[:9000])
    for name in ("nothing.png", "._03.jpg", "notes.txt"):
        (image_directory / name).write_text("not a photo")
    output_directory = image_directory / "out {1} 'x'"

    process = run_coseg("run", image_directory, "-o", output_directory, *QUICK_OPTIONS)

    masks = load(output_directory).masks
    assert len(np.unique(masks["03.jpg"])) == 3
    assert all((masks[name] == masks["03.jpg"]).mean() > 0.999 for name in duplicate_names)
    assert (masks["large.webp"][2::4, 2::4] == masks["03.jpg"]).mean() > 0.98
    assert (output_directory / "masks/03.jpeg.png").exists()
    skipped_rows = pd.read_csv(output_directory / "photos.csv").query("status == 'skipped'")
    assert list(skipped_rows["photo"]) == ["cut short.jpg", "nothing.png"]
    assert skipped_rows["reason"].notna().all()
    assert "2 files skipped" in process.stdout
    run_coseg("run", image_directory, "-o", output_directory, *QUICK_OPTIONS)
    assert list_finished_jobs(output_directory) == []


@pytest.mark.parametrize("preset", ["default", mark_slow("mfc"), mark_slow("multigroup")])
def test_run_extreme_sizes_and_single_image(demo_directory, tmp_path, preset):
    image_directory, source_image = tmp_path / "photos", Image.open(demo_directory / "photos/00.jpg")
    image_directory.mkdir()
    Image.new("RGB", (300, 200), "teal").save(image_directory / "flat.png")
    command = ["run", image_directory, "-o", tmp_path / "out", "--preset", preset]
    command += ["--set", "auction.rounds=1" if preset == "mfc" else "outlines.rounds=2"]
    run_coseg(*command)
    assert not load(tmp_path / "out").masks["flat.png"].any()

    sizes = {"thumbnail.png": (16, 16), "panorama.png": (6000, 200), "line.png": (1, 900), "dot.png": (1, 1)}
    for name, size in (sizes | {"plain.png": source_image.size}).items():
        source_image.resize(size).save(image_directory / name)
    for name in ("07.jpg", "12.jpg"):
        shutil.copy(demo_directory / "photos" / name, image_directory)
    run_coseg(*command)
    masks = load(tmp_path / "out").masks
    assert {name: masks[name].shape[::-1] for name in sizes} == sizes
    assert masks["plain.png"].any()


def test_run_unrelated_images_report_no_recurrence_unless_only_two(tmp_path):
    (image_directory := tmp_path / "photos").mkdir()
    images = [data.astronaut(), data.chelsea(), data.coffee(), data.coins(), data.stereo_motorcycle()[0]]
    for image_count, message, has_foreground in ((2, "So few photos", True), (5, "Nothing recurs", False)):
        for index, image in enumerate(images[:image_count]):
            Image.fromarray(image).save(image_directory / f"{index}.jpg")
        assert message in run_coseg("run", image_directory, "-o", tmp_path / "out", "--detail", "fast").stdout
        assert {mask.any() for mask in load(tmp_path / "out").masks.values()} == {has_foreground}
    with load(tmp_path / "out").review() as review:  # the remedy that the message suggests
        review.add("1.jpg", "cat", box=(10, 10, 380, 280))
        review.accept("1.jpg")
    assert "cat" in set(load(tmp_path / "out").objects.query("photo == '1.jpg'")["class"])
