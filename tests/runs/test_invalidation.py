"""A change reruns exactly the jobs that depend on it."""

import json
import os
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from runs.commands import (
    QUICK_OPTIONS,
    REPOSITORY_ROOT,
    list_finished_jobs,
    read_files,
    read_mask_files,
    run_coseg,
)
from safetensors.numpy import load_file, save_file

from coseg import load
from coseg.features.backbones.specs import DINO

EXTRACTION_RULES = {"compute_superpixels", "extract_features"}
NO_DETECTION_OPTIONS = ["--set", "objects.find=false"]


def run_and_list_jobs(image_directory, output_directory, *options, **process_options):
    run_coseg("run", image_directory, "-o", output_directory, *QUICK_OPTIONS, *options, **process_options)
    return list_finished_jobs(output_directory)


def test_invalidation_image_added_changed_and_removed(image_directory, baseline_run, tmp_path):
    output_directory = tmp_path / "out"
    assert run_and_list_jobs(image_directory, output_directory).count("extract_features") == 2
    assert run_and_list_jobs(image_directory, output_directory) == []

    original_bytes = (image_directory / "00.jpg").read_bytes()
    shutil.copy(image_directory / "06.jpg", image_directory / "00.jpg")
    os.utime(image_directory / "00.jpg", (1e9, 1e9))
    assert "extract_features" in run_and_list_jobs(image_directory, output_directory)
    assert not np.array(Image.open(output_directory / "masks/00.png")).any()

    (image_directory / "00.jpg").unlink()
    assert run_and_list_jobs(image_directory, output_directory).count("extract_features") == 1
    assert not list(output_directory.glob("[mc]*/**/00.png"))
    assert len(list(output_directory.glob("work/features/*"))) == 2

    (image_directory / "00.jpg").write_bytes(original_bytes)
    assert run_and_list_jobs(image_directory, output_directory).count("extract_features") == 1
    assert read_mask_files(output_directory) == read_mask_files(baseline_run)


def test_invalidation_settings_labels_and_edited_outputs(demo_directory, baseline_run, tmp_path):
    image_directory = demo_directory / "photos"
    output_directory = tmp_path / "out"
    label_directory = tmp_path / "labels"
    shutil.copytree(baseline_run, output_directory)
    assert set(run_and_list_jobs(image_directory, output_directory, "--set", "outlines.rounds=1")) == {
        "scan_inputs",
        "refine_masks",
        "find_noise_and_neighbours",
        "assign_class_ids",
        "save_model",
        "export_results",
        "write_report",
        "all",
    }

    Image.new("P", (480, 360)).save(output_directory / "masks/01.png")
    edited_mask = (output_directory / "masks/01.png").read_bytes()
    (output_directory / "masks/mine.txt").write_text("mine")
    assert not EXTRACTION_RULES & set(run_and_list_jobs(image_directory, output_directory, "-k", 2))
    assert len(list((output_directory / "cutouts").iterdir())) == 2
    assert list(read_files(output_directory / "edited").values()) == [edited_mask]
    (output_directory / "masks/mine.txt").unlink()

    label_directory.mkdir()
    for name in ("03.png", "04.png"):
        shutil.copy(demo_directory / "truth" / name, label_directory)
    assert not EXTRACTION_RULES & set(
        run_and_list_jobs(
            image_directory, output_directory, "--labels", label_directory, *NO_DETECTION_OPTIONS
        )
    )
    (label_directory / "class_names.txt").write_text("_background_\ncat\ncup\nbike\n")
    run_and_list_jobs(image_directory, output_directory, "--labels", label_directory, *NO_DETECTION_OPTIONS)
    assert sorted(path.name for path in (output_directory / "cutouts").iterdir()) == ["bike", "cat", "cup"]

    run_and_list_jobs(image_directory, output_directory, "--labels", "none")
    (output_directory / "masks/02.png").unlink()
    assert set(run_and_list_jobs(image_directory, output_directory)) == {
        "scan_inputs",
        "save_model",
        "export_results",
        "write_report",
        "all",
    }
    assert read_mask_files(output_directory) == read_mask_files(baseline_run)


@pytest.mark.slow
def test_invalidation_changed_weights_and_version(demo_directory, baseline_run, tmp_path):
    image_directory = demo_directory / "photos"
    output_directory = tmp_path / "out"
    weights_directory = tmp_path / "weights"
    weights_directory.mkdir()
    shutil.copy(
        hf_hub_download(DINO.repository, DINO.file_name, revision=DINO.revision),
        weights_directory / DINO.file_name,
    )
    environment = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    run_and_list_jobs(image_directory, output_directory, "--weights", weights_directory, env=environment)
    assert read_mask_files(output_directory) == read_mask_files(baseline_run)

    tensors = load_file(weights_directory / DINO.file_name)
    save_file(
        tensors | {"layernorm.bias": tensors["layernorm.bias"] + 0.5}, weights_directory / DINO.file_name
    )
    assert (
        run_and_list_jobs(
            image_directory, output_directory, "--weights", weights_directory, env=environment
        ).count("extract_features")
        == 2
    )
    assert json.loads((output_directory / "provenance.json").read_bytes())["weights_sha256"] != DINO.sha256

    newer_checkout = tmp_path / "later"
    for name in ("src", "workflow", "envs"):
        shutil.copytree(REPOSITORY_ROOT / name, newer_checkout / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(REPOSITORY_ROOT / name, newer_checkout)
    with (newer_checkout / "src/coseg/__init__.py").open("a") as file:
        file.write('__version__ = "99"\n')
    assert {"refine_masks", *EXTRACTION_RULES} <= set(
        run_and_list_jobs(
            image_directory,
            output_directory,
            "--weights",
            weights_directory,
            env=environment | {"PYTHONPATH": str(newer_checkout / "src")},
        )
    )
    assert json.loads((output_directory / "provenance.json").read_bytes())["coseg"] == "99"


def test_rename_and_reshard_keep_results_and_remove_stale_artifacts(demo_project):
    options = ["--set", "seeding.sample=5"]  # both classes recur in any sample of 5 images
    demo_project.run_pipeline(*options, "--set", "shard_size=2")
    masks_before = demo_project.load_masks()
    for index, image_path in enumerate(sorted(demo_project.image_directory.iterdir(), reverse=True)):
        image_path.rename(demo_project.image_directory / f"{index} {image_path.name}")
    demo_project.run_pipeline(*options, "--set", "shard_size=2")
    assert not EXTRACTION_RULES & set(list_finished_jobs(demo_project.output_directory))
    demo_project.run_pipeline(*options, "--set", "shard_size=128")
    assert all(
        np.array_equal(mask, masks_before[name[2:]]) for name, mask in demo_project.load_masks().items()
    )
    assert (
        len(
            {
                path.stem[-16:]
                for path in demo_project.output_directory.glob("[wl]*/**/*" + "[0-9a-f]" * 16 + ".[nl]*")
            }
        )
        == 1
    )
    job_counts = {
        stage["stage"]: stage["jobs"] for stage in load(demo_project.output_directory).provenance["stages"]
    }
    assert (job_counts["extract_features"], job_counts["refine_masks"], job_counts["export_results"]) == (
        1,
        2,
        1,
    )


@pytest.mark.slow
def test_invalidation_library_upgrade_bypasses_cache(demo_project):
    demo_project.run_pipeline("--cache", "cache", "-o", "first")
    metadata_directory = demo_project.directory / "site/pillow-99.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: pillow\nVersion: 99\n")
    demo_project.run_pipeline(
        "--cache", "cache", "-o", "first", env={"PYTHONPATH": str(metadata_directory.parent)}
    )
    assert set(list_finished_jobs(demo_project.directory / "first")) >= EXTRACTION_RULES
    assert len(list((demo_project.directory / "cache/extract_features").rglob("*.npz"))) == 12
