"""File discovery and output names."""

import os

import pytest
from PIL import Image

import coseg.formats.images  # noqa: F401  (registers the HEIF plugin)
from coseg.errors import CosegError
from coseg.formats.discovery import assign_output_stems, is_image_file, walk_files


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_walk_files_skips_hidden_system_and_excluded_paths(tmp_path):
    expected_paths = ["a.jpg", os.fsdecode(b"caf\xe9.jpg"), "z/{b} c.txt"]
    touch_files(
        tmp_path,
        *expected_paths,
        "._a.jpg",
        ".git/a",
        "__MACOSX/a",
        "out/.coseg",
        "out/a.png",
        "skip/a",
        ".coseg",
    )
    os.mkfifo(tmp_path / "pipe.jpg")
    assert walk_files(tmp_path, [tmp_path / "skip"]) == expected_paths


def test_walk_files_follows_links_without_cycles(tmp_path):
    touch_files(tmp_path, "elsewhere/a.jpg", "photos/b.jpg")
    for link, target in {
        "photos/more": "elsewhere",
        "elsewhere/back": "photos",
        "photos/self": "photos/self",
        "photos/dangling": "gone",
    }.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert walk_files(tmp_path / "photos") == ["b.jpg", "more/a.jpg"]


def test_walk_files_names_missing_directory(tmp_path):
    with pytest.raises(CosegError, match="gone"):
        walk_files(tmp_path / "gone")


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_is_image_file_detects_signature_without_suffix(tmp_path, format_name):
    Image.new("RGB", (16, 16)).save(tmp_path / "a", format_name)
    assert is_image_file(tmp_path / "a")


def test_is_image_file_rejects_text_and_raw_files(tmp_path):
    (tmp_path / "cars.txt").write_text("BMW and other makes")
    Image.new("RGB", (16, 16)).save(tmp_path / "a.NEF", "TIFF")
    touch_files(tmp_path, "broken.JPeG")
    assert [name for name in walk_files(tmp_path) if is_image_file(tmp_path / name)] == ["broken.JPeG"]


@pytest.mark.parametrize(
    ("paths", "expected_stems"),
    [
        (["a.jpg", "x.y/a.b.jpg", "x.y/c"], ["a", "x.y/a.b", "x.y/c"]),
        (["a.jpg", "A.png", "b.jpg"], ["a.jpg", "A.png", "b"]),
        (["a.jpg", "a.png", "a.jpg.png"], ["a.jpg", "a.png", "a.jpg.png"]),
        (["a.jpg", "a.JPG"], ["a.jpg~2", "a.JPG"]),
    ],
)
def test_assign_output_stems_avoids_collisions(paths, expected_stems):
    assert assign_output_stems(paths) == expected_stems


def test_assign_output_stems_avoids_directory_names():
    assert assign_output_stems(["a.jpg", "a.png/b.jpg", "c.jpg"]) == ["a.jpg", "a.png/b", "c"]
