"""A saved model, applied by the command and in memory."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from runs.commands import (
    compute_scores,
    get_error_message,
    mark_slow,
    read_doc_example,
    read_files,
    run_process,
)
from runs.demo_project import SMALL_SETTINGS, mask_iou

import coseg
from coseg import CosegError, fit, load, load_model


@pytest.mark.parametrize(
    ("preset", "min_jaccard"), [("default", 0.9), mark_slow("mfc", 0.5), mark_slow("multigroup", 0.7)]
)
def test_apply_standalone_model_matches_predict(demo_project, preset, min_jaccard, monkeypatch):
    if preset != "default":
        options = ["-k", 2, "--set", "auction.rounds=2"] if preset == "mfc" else ["-k", 1]
        demo_project.call_command("run", "photos", "-o", "out", "--preset", preset, *options)
    class_names, class_ids = demo_project.load_class_names(), demo_project.find_class_ids()
    (demo_project.output_directory / "model").rename(demo_project.directory / "mailed")
    assert str(demo_project.directory).encode() not in b"".join(
        read_files(demo_project.directory / "mailed").values()
    )
    for directory in ("out", "photos", "truth"):
        shutil.rmtree(demo_project.directory / directory)
    for stem, source_stem in {"cat1": "00", "cup1": "08", "cup2": "14"}.items():
        demo_project.add_image(stem, source_stem, mirrored=True)
    exif = Image.Exif()
    exif[274] = 6  # Orientation: rotate 90 degrees clockwise
    large_image = (
        Image.open(demo_project.image_directory / "cat1.jpg").resize((1600, 1200)).transpose(Image.ROTATE_90)
    )
    large_image.save(demo_project.image_directory / "cat2.jpg", exif=exif)

    output = demo_project.call_command(
        "apply", "mailed", "photos", "-o", "out", "--export", "yolo", "--set", "shard_size=2"
    )

    assert "from the model" in output
    assert demo_project.load_class_names() == class_names
    assert preset != "default" or demo_project.find_class_ids() == class_ids
    assert (
        compute_scores(demo_project.output_directory, demo_project.directory / "truth")["jaccard"]
        > min_jaccard
    )
    assert {"report.html", "annotations.json", "yolo/data.yaml", "model/model.json"} <= read_files(
        demo_project.output_directory
    ).keys()
    monkeypatch.setattr(subprocess, "Popen", None)
    model = load_model(demo_project.directory / "mailed")
    instance_table = load(demo_project.output_directory).objects
    for stem, mask in demo_project.load_masks().items():
        path = demo_project.image_directory / f"{stem}.jpg"
        prediction = model.predict(path)
        assert np.array_equal(prediction.mask, mask)
        rows = instance_table[instance_table["photo"] == path.name][["x", "y", "width", "height"]]
        assert [instance.box for instance in prediction.objects] == list(map(tuple, rows.to_numpy().tolist()))
        if stem == "cat2":
            assert np.array_equal(model.predict(Image.open(path)).mask, mask)
            assert np.array_equal(model.predict(np.rot90(np.array(Image.open(path)), -1)).mask, mask)


def test_apply_results_accept_corrections_and_protect_source_run(demo_project):
    assert "another folder" in get_error_message(
        "apply", "out", "photos", "-o", "out", cwd=demo_project.directory
    )
    assert "leave out 'outlines.rounds'" in get_error_message(
        "apply", "out", "photos", "-o", "x", "--set", "outlines.rounds=9", cwd=demo_project.directory
    )
    demo_project.output_directory.rename(demo_project.directory / "first")
    applied_result = coseg.apply(
        demo_project.directory / "first",
        demo_project.image_directory,
        demo_project.output_directory,
        settings={"export": ["labelme"]},
    )
    masks_before = dict(applied_result.masks)
    demo_project.edit_export("cup1", list.clear)
    demo_project.call_command("classes", "out", "--rename", "1=mine")
    assert demo_project.load_class_names()[1] == "mine"
    for name, mask in load(demo_project.output_directory).masks.items():
        assert np.array_equal(mask, masks_before[name] * (name != "cup1.jpg"))


def test_fit_matches_run_model(baseline_demo_project, tmp_path):
    image_paths = sorted(baseline_demo_project.image_directory.iterdir())
    fit(image_paths, settings=SMALL_SETTINGS).save(tmp_path / "fitted")
    assert read_files(tmp_path / "fitted") == read_files(baseline_demo_project.output_directory / "model")
    with pytest.raises(CosegError, match="holds no model"):
        load_model(tmp_path / "fitted").save(baseline_demo_project.image_directory)


def test_fit_accepts_arrays_with_masks_and_paths_with_label_files(baseline_demo_project, tmp_path):
    image_paths = sorted(baseline_demo_project.image_directory.iterdir())
    masks = {0: baseline_demo_project.read_truth("cat1"), 3: baseline_demo_project.read_truth("cup1")}
    images = [np.array(Image.open(path)) for path in image_paths]
    for name in ("cat1.png", "cup1.png"):
        shutil.copy(baseline_demo_project.directory / "truth" / name, tmp_path)
    model = fit(images, labels=masks, names=["cat", "cup"], settings=SMALL_SETTINGS)
    prediction = model.predict(images[5])
    assert mask_iou(prediction.mask == 2, baseline_demo_project.read_truth("cup3") > 0) > 0.9
    assert np.array_equal(
        fit(image_paths, labels=tmp_path, settings=SMALL_SETTINGS).predict(image_paths[5]).mask,
        prediction.mask,
    )

    detections = prediction.to_supervision()
    assert (detections.class_id.tolist(), detections.data["class_name"].tolist()) == ([2], ["cup"])
    assert np.array_equal(detections.mask[0], prediction.mask == 2)
    rows, columns = np.nonzero(prediction.mask)
    assert detections.xyxy.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert np.array_equal((np.array(prediction.overlay()) != images[5]).any(2), prediction.mask > 0)
    assert prediction._repr_png_().startswith(b"\x89PNG")
    assert not len(model.predict(np.zeros((40, 50), np.uint8)).to_supervision())

    for invalid_image, message in ((np.zeros((3, 40, 50)), "shape"), (tmp_path / "none.jpg", "none.jpg")):
        with pytest.raises(CosegError, match=message):
            model.predict(invalid_image)
    with pytest.raises(CosegError, match="mask of image 0"):
        fit(images, labels=[masks[0][:-1]])


def test_model_documented_python_examples(demo_project, monkeypatch):
    monkeypatch.chdir(demo_project.directory)
    shutil.copy("photos/cup1.jpg", "new.jpg")
    namespace = {}
    exec(read_doc_example("docs/applying.md", "python", "load_model"), namespace)
    assert namespace["found"].objects
    exec(read_doc_example("docs/applying.md", "python", "coseg.fit"), namespace)
    assert load_model("my-model").names


def make_metadata_edit(modify_metadata):
    """Return a function that applies `modify_metadata` to the model.json in a directory."""

    def corrupt_model(directory):
        metadata = json.loads((directory / "model.json").read_bytes())
        modify_metadata(metadata)
        (directory / "model.json").write_text(json.dumps(metadata))

    return corrupt_model


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda directory: (directory / "model.json").unlink(), "holds no coseg model"),
        (lambda directory: (directory / "model.json").write_text("[1"), "damaged: its model.json"),
        (lambda directory: (directory / "arrays.npz").write_bytes(b"PK"), "damaged: its arrays.npz"),
        (make_metadata_edit(lambda metadata: metadata["classes"]["ids"].pop()), "damaged: its model.json"),
        (make_metadata_edit(lambda metadata: metadata.update(format=99)), "upgrade coseg"),
    ],
)
def test_load_model_corrupt_or_newer_format_fails(baseline_demo_project, tmp_path, corrupt_model, message):
    corrupt_model(shutil.copytree(baseline_demo_project.output_directory / "model", tmp_path / "model"))
    assert message in get_error_message(
        "apply", tmp_path / "model", baseline_demo_project.image_directory, "-o", tmp_path / "out"
    )
    with pytest.raises(CosegError, match=message):
        load_model(tmp_path / "model")
    assert not (tmp_path / "out").exists()


def test_run_python_api_shows_progress_and_keeps_pillow_limit(demo_project):
    (demo_project.image_directory / "cat1.jpg").rename(demo_project.image_directory / "-1.jpg")
    code = f"""
import coseg, PIL.Image
pixel_limit = PIL.Image.MAX_IMAGE_PIXELS
result = coseg.run("photos", "out", settings={SMALL_SETTINGS!r}, progress=True)
assert all(result.masks[row.photo].any() for row in result.photos.itertuples())
coseg.load_model("out").predict("photos/-1.jpg")
assert PIL.Image.MAX_IMAGE_PIXELS == pixel_limit
"""
    assert "Writing results" in run_process(sys.executable, "-c", code, cwd=demo_project.directory).stderr
