"""The review's Python API, on real runs."""

import sys
from collections.abc import Iterator

import numpy as np
import pytest
from runs.commands import read_doc_example, read_files, run_process
from runs.demo_project import RUN_ARGUMENTS, mask_iou, shift_first_vertex

from coseg import CosegError, load, load_model
from coseg.review.actions import Review


@pytest.fixture
def review(demo_project) -> Iterator[Review]:
    review = load(demo_project.output_directory).review()
    yield review
    review.close()


def get_truth_centroid(demo_project, stem):
    return [np.mean(axis) for axis in np.nonzero(demo_project.read_truth(stem))[::-1]]


def get_truth_box_xywh(demo_project, stem):
    rows, columns = np.nonzero(demo_project.read_truth(stem))
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


def snapshot_instances(review: Review, image_path):
    return [(instance.name, instance.box, instance.mask.tobytes()) for instance in review.objects(image_path)]


def test_accept_trains_immediately_and_fixes_mask(demo_project):
    (cup_id,) = demo_project.find_class_ids()["cup"]
    with load(demo_project.output_directory).review() as review:
        assert sorted(review.queue()) == sorted(f"{stem}.jpg" for stem in demo_project.load_masks())
        review.clear("cat1.jpg")
        cat_instance = review.add("cat1.jpg", "=tabby <b>", box=get_truth_box_xywh(demo_project, "cat1"))
        assert mask_iou(cat_instance.mask, demo_project.read_truth("cat1") > 0) > 0.85
        review.accept("cat1.jpg")
        assert "cat1.jpg" not in review.queue()
        assert (review.progress().accepted, review.progress().recent) == (1, [2])
        assert [instance.name for instance in review.objects("cat2.jpg")] == ["=tabby <b>"]
        assert [instance.class_id for instance in review.objects("cup1.jpg")] == [cup_id]
        # A draft is stored but not used for training.
        review.remove("cup2.jpg", review.objects("cup2.jpg")[0].id)
    assert demo_project.find_class_ids(excluded=["cup2"]) == {"cat": {cat_instance.class_id}, "cup": {cup_id}}
    assert not demo_project.load_masks()["cup2"].any()
    assert [
        instance.name
        for instance in load_model(demo_project.output_directory)
        .predict(demo_project.image_directory / "cat3.jpg")
        .objects
    ] == ["=tabby <b>"]

    (demo_project.image_directory / "cat1.jpg").rename(demo_project.image_directory / "cat0.jpg")
    demo_project.run_pipeline("--seed", 5, "--detail", "fast")
    assert np.array_equal(demo_project.load_masks()["cat0"], cat_instance.mask * cat_instance.class_id)
    demo_project.add_image("cat0", "07", mirrored=True)
    with load(demo_project.output_directory).review() as review:
        assert "Set aside 1 correction" in review.notices[0]
        assert (review.get_summary("cat0.jpg").state, review.get_summary("cup2.jpg").state) == (
            "open",
            "draft",
        )


def test_edits_apply_undo_and_redo(demo_project, review: Review):
    image_path = "cup1.jpg"
    (x, y) = get_truth_centroid(demo_project, "cup1")
    truth_mask = demo_project.read_truth("cup1") > 0
    states = [
        (snapshot_instances(review, image_path), read_files(demo_project.output_directory / "corrections"))
    ]

    def record_edit():
        """Record the state, assert changed corrections and disjoint masks, and return the instances."""
        instances = review.objects(image_path)
        assert np.max(sum(instance.mask.astype(int) for instance in instances)) <= 1
        states.append(
            (
                snapshot_instances(review, image_path),
                read_files(demo_project.output_directory / "corrections"),
            )
        )
        assert states[-1][1] != states[-2][1]
        return instances

    review.clear(image_path)
    assert not record_edit()
    review.add(image_path, "mug", point=(x, y))
    (mug_instance,) = record_edit()
    assert truth_mask[mug_instance.mask].mean() > 0.9
    review.paint(image_path, np.argwhere(truth_mask)[::9, ::-1], 2, id=mug_instance.id)
    (painted_instance,) = record_edit()
    review.split(image_path, mug_instance.id, [(x, 0), (x, 10)])
    first_part, second_part = record_edit()
    assert np.array_equal(first_part.mask | second_part.mask, painted_instance.mask)
    review.relabel(image_path, second_part.id, 1)
    assert [instance.name for instance in record_edit()] == ["mug", review.names[1]]
    review.join(image_path, [first_part.id, second_part.id])
    assert [(instance.name, instance.mask.sum()) for instance in record_edit()] == [
        ("mug", painted_instance.mask.sum())
    ]
    review.erase(image_path, [(x + 60, 0), (x + 60, 180)], 50)
    (erased_instance,) = record_edit()
    assert not erased_instance.mask[:, int(x) + 12 :].any()
    review.grow(image_path, mug_instance.id, (x + 25, y))
    (grown_instance,) = record_edit()
    assert mask_iou(grown_instance.mask, truth_mask) > mask_iou(erased_instance.mask, truth_mask) + 0.1
    review.paint(image_path, [(6, 6), (12, 6)], 5, id=mug_instance.id)
    record_edit()
    review.trim(image_path, mug_instance.id, (8, 6))
    assert mask_iou(record_edit()[0].mask, grown_instance.mask) > 0.995
    review.rename_class("mug", "beaker")
    assert record_edit()[0].name == "beaker"
    review.merge_classes([2, "beaker"])
    assert record_edit()[0].class_id == 2
    review.drop_class(2)
    assert not record_edit()

    for step in range(12):  # enough steps that the earliest are undone from disk
        review.paint(image_path, [(10 * step, 170)], 3, name=1)
        record_edit()

    for snapshot, _ in reversed(states[:-1]):
        review.undo()
        assert snapshot_instances(review, image_path) == snapshot
    assert not (
        review.can_undo
        or review.has_unsaved_changes
        or read_files(demo_project.output_directory / "corrections/photos")
    )
    for state in states[1:]:
        review.redo()
        assert snapshot_instances(review, image_path) == state[0]
    assert read_files(demo_project.output_directory / "corrections") == states[-1][1]


def test_review_killed_keeps_corrections_over_older_export(demo_project):
    demo_project.edit_export("cup1", shift_first_vertex)
    code = """
import os, coseg
review = coseg.load("out").review()
review.clear("cup1.jpg")
review.add("cat1.jpg", "paw", box=(10, 10, 30, 30))
review.accept("cat1.jpg")
review.add_class("unseen")
os.kill(os.getpid(), 9)
"""
    run_process(sys.executable, "-c", code, cwd=demo_project.directory, status=-9)
    with load(demo_project.output_directory).review() as review:
        assert review.has_unsaved_changes
        assert "another run is using" in demo_project.get_error_message(*RUN_ARGUMENTS)
        assert [instance.name for instance in review.objects("cat1.jpg")][-1] == "paw"
        assert not review.objects("cup1.jpg")
        assert review.progress().accepted == 2
        review.close()
    demo_project.run_pipeline("--detail", "fast")
    assert not demo_project.load_masks()["cup1"].any()
    assert {"paw", "unseen"} < set(demo_project.load_class_names().values())


def test_review_invalid_arguments_change_nothing(demo_project, review: Review):
    (instance,) = review.objects("cat1.jpg")
    for message, action in {
        "no photo": lambda: review.objects("../cat1.jpg"),
        "no object": lambda: review.remove("cat2.jpg", instance.id),
        "point lies outside": lambda: review.add("cat1.jpg", "a", point=(-3, 5)),
        "box is empty": lambda: review.add("cat1.jpg", "a", box=(5, 5, 0, 9)),
        "a box is x": lambda: review.add("cat1.jpg", "a", box=(5, 5, float("nan"), 9)),
        "cannot name": lambda: review.relabel("cat1.jpg", instance.id, " Background"),
        "no class 9": lambda: review.relabel("cat1.jpg", instance.id, 9),
        "across the object": lambda: review.split("cat1.jpg", instance.id, [(0, 0), (0, 0)]),
        "a stroke is": lambda: review.erase("cat1.jpg", [], 3),
        "have changed": lambda: review.accept("cat1.jpg", ids=[]),
        "nothing to undo": review.undo,
    }.items():
        with pytest.raises(CosegError, match=message):
            action()
    assert not (demo_project.output_directory / "corrections").exists()
    review.close()
    with pytest.raises(CosegError, match="closed"):
        review.clear("cat1.jpg")


def test_review_documented_example_edits_applied_directory_without_training(demo_project, monkeypatch):
    monkeypatch.chdir(demo_project.directory)
    demo_project.output_directory.rename("first")
    demo_project.call_command("apply", "first", "photos", "-o", "out")
    masks_before = demo_project.load_masks()
    namespace = {}
    exec(read_doc_example("docs/review.md", "python"), namespace)
    for stem, mask in demo_project.load_masks().items():
        assert np.array_equal(mask, masks_before[stem]) == (f"{stem}.jpg" != namespace["photo"])
    assert "fig" in demo_project.load_class_names().values()
