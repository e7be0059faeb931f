"""Tests that a repeated export removes stale results and preserves the user's files and edits."""

import errno
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from report.exported_run import ExportedRun, make_ring_and_bars

from coseg.formats.results.aggregation import aggregate_results
from coseg.formats.results.checksums import has_all_outputs
from coseg.io.files import PARTIAL_SUFFIX

SINGLE_CLASS_MAP = np.ones((16, 16), np.uint8)


@pytest.fixture
def run(tmp_path):
    run = ExportedRun(tmp_path)
    run.add_image("a")
    run.add_image("sub/b")
    run.export_results("yolo", "labelme")
    return run


def test_export_removes_stale_images_classes_and_formats(run):
    del run.inputs["sub/b"]
    run.add_image("a", SINGLE_CLASS_MAP)
    summary = run.export_results()
    assert (run.list_files("masks"), run.list_files("cutouts")) == (["a.png"], ["ring/a.png"])
    assert len(run.list_files("report")) == 3
    assert not any(
        (run.output_directory / name).exists() for name in ("yolo", "labelme", "cutouts/bar", "masks/sub")
    )
    assert summary.moved_files == []


def test_aggregate_results_removes_disabled_format(run):
    aggregate_results(run.make_target(["labelme"]), run.images, run.record_paths)
    assert (run.list_files("yolo"), len(run.list_files("labelme"))) == ([], 2)


def test_export_allows_image_to_change_shard(run):
    run.add_image("sub/b", SINGLE_CLASS_MAP)
    assert run.export_results(shard_count=2).moved_files == []
    assert np.array_equal(run.read_label_map("sub/b"), SINGLE_CLASS_MAP)


def test_export_backs_up_each_mask_edit(run):
    for edit in (b"first", b"second"):
        (run.output_directory / "masks/a.png").write_bytes(edit)
        summary = run.export_results()
    assert summary.moved_files == ["edited/1/masks/a.png", "edited/2/masks/a.png"]
    assert [(run.output_directory / path).read_bytes() for path in summary.moved_files] == [
        b"first",
        b"second",
    ]
    assert np.array_equal(run.read_label_map("a"), make_ring_and_bars())


def test_export_backs_up_edited_mask_of_removed_image(run):
    (run.output_directory / "masks/a.png").write_bytes(b"user content")
    del run.inputs["a"]
    assert run.export_results().moved_files == ["edited/1/masks/a.png"]
    assert run.list_files("masks") == ["sub/b.png"]


def test_export_never_moves_edited_labelme_file(run):
    (run.output_directory / "labelme/a.json").write_bytes(b"user content")
    run.add_image("a", SINGLE_CLASS_MAP)
    assert run.export_results("labelme").edited_exports == ["labelme/a.json"]
    assert run.export_results().edited_exports == ["labelme/a.json"]
    del run.inputs["a"]
    assert run.export_results("labelme").moved_files == []
    assert (run.output_directory / "labelme/a.json").read_bytes() == b"user content"


def test_export_keeps_user_files_and_removes_partial_files(run):
    for name in ("notes.txt", "c.png", f".0123{PARTIAL_SUFFIX}"):
        (run.output_directory / "masks" / name).write_bytes(b"user content")
    run.add_image("c")
    assert run.export_results().moved_files == ["edited/1/masks/c.png"]
    assert run.list_files("masks") == ["a.png", "c.png", "notes.txt", "sub/b.png"]


def test_export_recognises_unchanged_files_without_work_directory(run):
    shutil.rmtree(run.output_directory / "work")
    summary = run.export_results("labelme")
    assert summary.edited_exports == summary.moved_files == []


def test_export_restores_deleted_file(run):
    assert has_all_outputs(run.output_directory)
    (run.output_directory / "cutouts/bar/a.png").unlink()
    assert not has_all_outputs(run.output_directory)
    run.export_results()
    assert has_all_outputs(run.output_directory)


def test_checksums_stay_valid_after_disk_full_at_any_write(run, monkeypatch):
    original_replace = Path.replace
    for max_writes in itertools.count():
        write_counter = itertools.count()

        def replace_until_full(partial_file, path, write_counter=write_counter, max_writes=max_writes):
            if next(write_counter) >= max_writes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original_replace(partial_file, path)

        run.add_image("a", SINGLE_CLASS_MAP * 2)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_until_full)
            try:
                run.export_results("labelme")
                break
            except OSError:
                pass
        run.add_image("a", SINGLE_CLASS_MAP)
        summary = run.export_results("labelme")
        assert summary.edited_exports == summary.moved_files == []
        assert run.list_files("cutouts") == ["bar/sub/b.png", "ring/a.png", "ring/sub/b.png"]
    assert max_writes > 10


def test_case_only_rename_keeps_results_on_case_insensitive_disk(run):
    run.add_image("Cats/tom")
    run.export_results()
    del run.inputs["Cats/tom"]
    for subdirectory in ("masks", "cutouts/ring"):  # symlinks simulate case-insensitive look-up
        (run.output_directory / subdirectory / "cats").symlink_to("Cats")
    run.add_image("cats/tom", SINGLE_CLASS_MAP)
    assert run.export_results().moved_files == []
    assert np.array_equal(run.read_label_map("cats/tom"), SINGLE_CLASS_MAP)
    assert has_all_outputs(run.output_directory)


def test_case_only_rename_removes_old_results_on_case_sensitive_disk(run):
    run.add_image("Sub/b")
    del run.inputs["sub/b"]
    run.export_results()
    assert run.list_files("masks") == ["Sub/b.png", "a.png"]
