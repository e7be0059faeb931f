"""End-to-end runs of instance detection."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from runs.commands import compute_scores, get_error_message, list_finished_jobs, read_files, run_coseg
from runs.demo_project import SMALL_OPTIONS, SMALL_SETTINGS, mask_iou
from runs.synthetic_discs import make_disc_dataset

from coseg import fit, load, load_model
from coseg.features.backbones.specs import DINO, SAM


@pytest.fixture(scope="module")
def disc_directory(tmp_path_factory):
    directory = make_disc_dataset(tmp_path_factory.mktemp("discs"), image_count=5)
    Image.new("RGB", (320, 224), (20, 20, 200)).save(directory / "photos/fogged.png")
    run_coseg("run", "photos", "-o", "out", "--labels", "labels.json", *SMALL_OPTIONS, cwd=directory)
    return directory


def test_detection_separates_and_counts_touching_instances(disc_directory):
    scores = compute_scores(disc_directory / "out", disc_directory / "truth.json")
    assert min(scores["ap50"], scores["count"]) > 0.9
    assert SAM.name in load(disc_directory / "out").provenance["networks"]


def test_detection_keeps_each_annotated_instance_and_class(disc_directory):
    instance_table = load(disc_directory / "out").objects
    for image_id in (0, 1):
        annotations = [
            annotation
            for annotation in read_truth_annotations(disc_directory)
            if annotation["image_id"] == image_id
        ]
        detections = instance_table[instance_table["photo"] == f"{image_id}.png"]
        assert list(detections["class_id"]) == [annotation["category_id"] for annotation in annotations]
        assert (
            np.abs(
                detections[["x", "y", "width", "height"]].to_numpy()
                - [annotation["bbox"] for annotation in annotations]
            ).max()
            <= 4
        )


def read_truth_annotations(disc_directory):
    return json.loads((disc_directory / "truth.json").read_bytes())["annotations"]


def test_confidence_lowest_for_image_without_detections(disc_directory):
    assert load(disc_directory / "out").photos.sort_values("confidence")["photo"].iloc[0] == "fogged.png"


def test_detection_run_fit_apply_and_predict_agree(disc_directory, tmp_path):
    model = fit(
        sorted((disc_directory / "photos").iterdir()),
        labels=disc_directory / "labels.json",
        settings=SMALL_SETTINGS,
    )
    model.save(tmp_path / "fitted")
    assert read_files(tmp_path / "fitted") == read_files(disc_directory / "out/model")
    (tmp_path / "new").mkdir()
    Image.open(disc_directory / "photos/3.png").rotate(180).resize((960, 672)).save(tmp_path / "new/a.png")
    run_coseg("apply", disc_directory / "out", tmp_path / "new", "-o", tmp_path / "out")
    prediction = load_model(disc_directory / "out").predict(tmp_path / "new/a.png")
    applied_result = load(tmp_path / "out")
    assert np.array_equal(prediction.mask, applied_result.masks["a.png"])
    assert [instance.score for instance in prediction.objects] == list(applied_result.objects["confidence"])
    assert len(prediction.objects) == 9


@pytest.mark.slow
def test_weights_without_sam_fall_back_to_fast_with_warning(disc_directory, tmp_path):
    shutil.copy(hf_hub_download(DINO.repository, DINO.file_name, revision=DINO.revision), tmp_path)
    arguments = [
        "run",
        "photos",
        "-o",
        tmp_path / "out",
        "--labels",
        "labels.json",
        "--weights",
        tmp_path,
        *SMALL_OPTIONS,
    ]
    assert SAM.file_name in get_error_message(*arguments, "--detail", "fine", cwd=disc_directory)
    assert (
        "Ran at --detail fast"
        in run_coseg(*arguments, cwd=disc_directory, env={"HF_HUB_OFFLINE": "1"}).stdout
    )
    assert compute_scores(tmp_path / "out", disc_directory / "truth.json")["ap50"] > 0.8


def test_detail_fine_without_labels_reuses_earlier_stages(demo_project):
    class_ids = demo_project.find_class_ids()
    demo_project.run_pipeline("--detail", "fine")
    assert "split_regions" in list_finished_jobs(demo_project.output_directory)
    assert not {"extract_features", "find_seeds", "refine_masks"} & set(
        list_finished_jobs(demo_project.output_directory)
    )
    assert demo_project.find_class_ids() == class_ids
    assert compute_scores(demo_project.output_directory, demo_project.directory / "truth")["miou"] > 0.9
    assert (
        mask_iou(
            load_model(demo_project.output_directory).predict(demo_project.image_directory / "cup1.jpg").mask
            > 0,
            demo_project.read_truth("cup1") > 0,
        )
        > 0.9
    )
