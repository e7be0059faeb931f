"""No result is removed silently, and corrupt artifacts and caches are rebuilt."""

import shutil

import pytest
from huggingface_hub import hf_hub_download
from runs.commands import mark_slow, read_files, read_mask_files
from runs.demo_project import RUN_ARGUMENTS

from coseg import load
from coseg.features.backbones.specs import DINO


def read_result_files(output_directory):
    return {
        name: content
        for name, content in read_files(output_directory).items()
        if not name.startswith(("work", "logs", "."))
    }


def test_run_unreachable_images_fail_and_keep_results(demo_project):
    mount_point = demo_project.directory / "disk"
    mount_point.mkdir()
    (demo_project.image_directory / "cat1.jpg").rename(mount_point / "cat1.jpg")
    (demo_project.image_directory / "trip").symlink_to(mount_point)
    demo_project.run_pipeline()
    files_before = read_result_files(demo_project.output_directory)

    mount_point.rename(demo_project.directory / "unmounted")
    assert f"the link {demo_project.image_directory / 'trip'}" in demo_project.get_error_message(
        *RUN_ARGUMENTS
    )
    mount_point.mkdir()
    assert "missing or empty" in demo_project.get_error_message(*RUN_ARGUMENTS)
    (demo_project.directory / "unmounted").rename(mount_point)
    for name in ("cat2", "cat3", "cup1", "cup2"):
        (demo_project.image_directory / f"{name}.jpg").unlink()
    assert "4 of the last run's 6 photos" in demo_project.get_error_message(*RUN_ARGUMENTS)
    assert read_result_files(demo_project.output_directory) == files_before
    assert len(load(demo_project.output_directory).masks) == 6

    assert "Removed the results of 4 photos" in demo_project.run_pipeline("--allow-missing")
    assert sorted(read_mask_files(demo_project.output_directory)) == ["cup3.png", "trip/cat1.png"]
    assert "Removed" not in demo_project.run_pipeline()


def test_export_persists_until_disabled(demo_project):
    demo_project.run_pipeline("--export", "yolo")
    demo_project.add_image("cat4", "00", mirrored=True)
    demo_project.run_pipeline()
    assert (
        len(read_files(demo_project.output_directory / "labelme"))
        == len(read_files(demo_project.output_directory / "yolo/labels"))
        == 7
    )
    assert "Removed the labelme export" in demo_project.run_pipeline("--export", "none", "--export", "yolo")
    assert [(demo_project.output_directory / name).exists() for name in ("labelme", "yolo")] == [False, True]


def test_dry_run_changes_no_file(demo_project):
    demo_project.run_pipeline()
    assert "Nothing to be done" in demo_project.run_pipeline("--", "-n")
    (demo_project.output_directory / "masks/cat1.png").unlink()
    demo_project.edit_export("cup1", list.clear)
    files_before = read_files(demo_project.output_directory)
    assert "scan_inputs" in demo_project.run_pipeline("--", "--dry-run")
    assert "scan_inputs" in demo_project.run_pipeline("-k", 1, "--export", "none", "--", "-np")
    assert read_files(demo_project.output_directory) == files_before
    assert load(demo_project.output_directory).names
    assert "scan_inputs" in demo_project.run_pipeline("-o", "new", "--", "-n")
    assert not (demo_project.directory / "new").exists()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_file_interior(path):
    content = path.read_bytes()
    path.write_bytes(content[:2000] + bytes(len(content) - 8000) + content[-6000:])


@pytest.mark.parametrize(
    ("corrupt_file", "pattern"),
    [
        (truncate_file, "**/*.*"),
        (truncate_file, "outlines/2/cut/*"),
        (zero_file_interior, "features/*"),
        mark_slow(zero_file_interior, "networks/*"),
    ],
)
def test_corrupt_artifacts_are_recomputed(demo_project, corrupt_file, pattern):
    files_before = read_mask_files(demo_project.output_directory)
    for path in (demo_project.output_directory / "work").glob(pattern):
        corrupt_file(path)
    (demo_project.output_directory / "masks/cat1.png").unlink()
    demo_project.run_pipeline("--set", "shard_size=3" if "networks" in pattern else "seed=0")
    assert read_mask_files(demo_project.output_directory) == files_before
    assert not (demo_project.output_directory / "edited").exists()


@pytest.mark.slow
def test_corrupt_cache_is_rebuilt(demo_project):
    environment = {"XDG_CACHE_HOME": str(demo_project.directory / "home")}
    (demo_project.directory / "weights").mkdir()
    shutil.copy(
        hf_hub_download(DINO.repository, DINO.file_name, revision=DINO.revision),
        demo_project.directory / "weights",
    )
    options = ["--cache", "cache", "--weights", "weights"]
    demo_project.run_pipeline("-o", "first", *options, env=environment)
    cache_files = [
        *demo_project.directory.glob("cache/**/*.npz"),
        *demo_project.directory.glob("home/coseg/*"),
    ]
    assert len(cache_files) == 13
    for path in cache_files:
        truncate_file(path)
    demo_project.run_pipeline("-o", "second", *options, env=environment)
    assert read_mask_files(demo_project.directory / "second") == read_mask_files(
        demo_project.output_directory
    )

    (demo_project.directory / "file").touch()  # not even root can write below a file
    unwritable_home_environment = {"HOME": str(demo_project.directory / "file/home"), "XDG_CACHE_HOME": ""}
    demo_project.run_pipeline("-o", "third", *options, env=unwritable_home_environment)
    assert read_mask_files(demo_project.directory / "third") == read_mask_files(demo_project.output_directory)
