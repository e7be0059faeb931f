"""End-to-end runs with examples, and with the score and area thresholds."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from runs.commands import QUICK_SETTINGS, BaseProject, list_finished_jobs, read_files
from runs.demo_project import mask_iou
from runs.project_model import TINY_SETTINGS
from runs.synthetic_discs import make_disc_dataset

import coseg
from coseg.core.structures import BACKGROUND, UNKNOWN
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.io.files import save_json
from coseg.runner.messages import list_warnings
from coseg.store.artifacts import ArtifactStore

SETTINGS = TINY_SETTINGS | {"features": {"patches": 200}, "export": []}
OPTIONS = [
    argument for key, value in SETTINGS.items() for argument in ("--set", f"{key}={json.dumps(value)}")
]
EXAMPLE_BOX = (35, 140, 85, 170)  # x, y, x, y; a polygon, so it is published pixel for pixel


def write_shapes(file, *shapes):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"shapes": shapes}))


def make_polygon(label, box_xyxy=EXAMPLE_BOX):
    left, top, right, bottom = box_xyxy
    return {
        "label": label,
        "points": [[left, top], [right, top], [right, bottom], [left, bottom]],
        "shape_type": "polygon",
    }


def open_resolver(output_directory):
    """Return the directory's resolver, and its image keys by path."""
    store = ArtifactStore(output_directory)
    return AnnotationResolver(store), {store.get_image_path(key): key for key in store.iterate_keys()}


@pytest.fixture(scope="module")
def baseline_directory(tmp_path_factory):
    """A run on four images: 0.png has labels and examples, and 1.png has one example."""
    directory = make_disc_dataset(tmp_path_factory.mktemp("examples") / "discs", 4, labelled_count=1)
    for stem in "01":
        write_shapes(directory / f"examples/{stem}.json", make_polygon("striped"))
    options = ["--labels", "labels.json", "--examples", "examples", "--min-score", "0", *OPTIONS]
    output = BaseProject(directory).call_command("run", "photos", "-o", "out", *options)
    assert "Your labels override the examples of 0.png." in output
    assert "Examples: examples" in output
    return directory


@pytest.fixture
def discs(baseline_directory, tmp_path):
    return BaseProject(shutil.copytree(baseline_directory, tmp_path / "discs"))


def test_examples_are_published_but_not_accepted(discs):
    result = coseg.load(discs.output_directory)
    assert (result.provenance["labelled"], result.provenance["examples"]) == (["0.png"], ["1.png"])
    assert list(result.photos["labelled"]) == [True, False, False, False]
    assert (result.masks["1.png"][140:170, 35:85] == 2).all()
    assert result.dataset(discs.directory / "set", "coco", only_accepted=True).photos == 1
    scores = json.loads(discs.call_command("evaluate", "out", "truth.json", "--json"))
    assert scores["photos"] == 2
    assert scores["object_recall"] > 0
    assert np.mean(list(scores["class_ap50"].values())) == pytest.approx(scores["ap50"])
    assert "AP50" in discs.call_command("evaluate", "out", "truth.json")
    resolver, keys = open_resolver(discs.output_directory)
    assert not resolver.get_scene(keys["1.png"]).annotation.is_exhaustive
    assert len(resolver.get_training_instances(keys["1.png"])) == 1


def test_fit_with_examples_equals_run(baseline_directory, tmp_path):
    images = sorted((baseline_directory / "photos").iterdir())
    sources = {"labels": baseline_directory / "labels.json", "examples": baseline_directory / "examples"}
    coseg.fit(images, **sources, settings=SETTINGS).save(tmp_path)
    assert read_files(tmp_path) == read_files(baseline_directory / "out/model")
    assert b"partial_labels" not in (tmp_path / "model.json").read_bytes()


def test_examples_invalid_use_is_refused(discs):
    assert "nowhere do not exist" in discs.get_error_message("run", "-o", "out", "--examples", "nowhere")
    arguments = "apply", "out", "photos", "-o", "applied", "--set", "examples=examples"
    assert "takes no examples" in discs.get_error_message(*arguments)
    settings_file = discs.output_directory / paths.SETTINGS
    settings_file.write_text(settings_file.read_text().replace('/examples"', '/missing"'))
    assert "--examples none" in discs.get_error_message("run", "-o", "out")
    with pytest.raises(coseg.CosegError, match="both be files or both be arrays"):
        coseg.fit(
            [discs.image_directory / "0.png"], labels="labels.json", examples=[np.ones((224, 320), int)]
        )


def test_annotation_report_makes_labels_examples(discs):
    key = open_resolver(discs.output_directory)[1]["0.png"]
    save_json(
        discs.output_directory / paths.ANNOTATION_REPORT, {"partial_keys": [key], "warnings": ["Partial."]}
    )
    resolver, _ = open_resolver(discs.output_directory)
    ground_truth = resolver.get_ground_truth(key)
    assert resolver.is_example(key)
    assert not (resolver.is_labelled(key) or resolver.is_fully_annotated(key) or ground_truth.is_exhaustive)
    assert (ground_truth.label_map == UNKNOWN).all()
    assert (resolver.get_scene(key).annotation.mask == BACKGROUND).any()
    assert "Partial." in list_warnings(discs.output_directory)


def test_thresholds_rerun_only_export_and_agree_with_predict(baseline_directory, discs):
    unfiltered = coseg.run(discs.image_directory, discs.output_directory).objects
    detections = unfiltered[unfiltered["photo"] > "1.png"]
    min_score = float(detections["confidence"].median())
    discs.call_command("run", "-o", "out", "--min-score", min_score)
    assert set(list_finished_jobs(discs.output_directory)) == {
        "scan_inputs",
        "export_results",
        "write_report",
        "all",
    }
    result = coseg.load(discs.output_directory)
    expected = unfiltered[unfiltered["confidence"] >= min_score]
    assert len(unfiltered) > len(expected)
    assert list(result.objects["area"]) == list(expected["area"])
    assert sum(np.count_nonzero(mask) for mask in result.masks.values()) == expected["area"].sum()

    discs.call_command("run", "-o", "out", "--min-area", 10**6)
    result = coseg.load(discs.output_directory)
    assert (list(result.photos["objects"]), result.provenance["min_score"]) == ([9, 1, 0, 0], min_score)
    assert {name[-5:] for name in read_files(discs.output_directory / "cutouts")} == {"0.png", "1.png"}
    output = discs.call_command("dataset", "out", "-o", "set", "--format", "coco", "--min-score", "0")
    assert "To get the lower-scoring ones" in output

    model, image = coseg.load_model(baseline_directory / "out"), discs.image_directory / "2.png"
    scores = [instance.score for instance in model.predict(image, min_score=0).objects]
    threshold = float(np.median(scores))
    prediction = model.predict(image, min_score=threshold, min_area=20)
    assert 0 < len(prediction.objects) < len(scores)
    applied = coseg.apply(
        baseline_directory / "out",
        discs.image_directory,
        discs.directory / "applied",
        min_score=threshold,
        min_area=20,
    )
    assert np.array_equal(prediction.mask, applied.masks["2.png"])


@pytest.mark.slow
def test_examples_changed_after_correction_do_not_supersede_it(discs):
    with coseg.load(discs.output_directory).review() as review:
        resolver, keys = open_resolver(discs.output_directory)
        assert not resolver.is_fully_annotated(keys["1.png"])
        review.clear("1.png")
        review.accept("1.png")
    write_shapes(discs.directory / "more/1.json", make_polygon("plain"))
    output = discs.call_command("run", "-o", "out", "--examples", "examples", "--examples", "more")
    assert "Your corrections override the examples of 1.png." in output
    result = coseg.load(discs.output_directory)
    assert (result.provenance["labelled"], result.provenance["examples"]) == (["0.png", "1.png"], [])
    assert not result.masks["1.png"].any()

    write_shapes(discs.directory / "more/2.json", make_polygon("plain"))
    assert "up to date" in discs.call_command("dataset", "out", "-o", "set", "--format", "yolo")
    assert coseg.load(discs.output_directory).provenance["examples"] == ["2.png"]
    result = coseg.run(discs.image_directory, discs.output_directory, examples="none")
    assert (result.provenance["examples"], result.provenance["config"]["examples"]) == ([], None)


@pytest.mark.slow
def test_partial_labels_true_makes_labels_examples(discs):
    discs.call_command("run", "-o", "out", "--examples", "none", "--set", "objects.partial_labels=true")
    provenance = coseg.load(discs.output_directory).provenance
    assert (provenance["labelled"], provenance["examples"]) == ([], ["0.png"])


@pytest.mark.slow
def test_examples_of_only_points_run_detector(discs):
    left, top, width, height = json.loads((discs.directory / "truth.json").read_bytes())["annotations"][0][
        "bbox"
    ]
    x, y = left + width // 2, top + height // 2
    write_shapes(
        discs.directory / "points/0.json", {"label": "disc", "shape_type": "point", "points": [[x, y]]}
    )
    result = coseg.run(
        discs.image_directory, discs.directory / "new", examples=discs.directory / "points", settings=SETTINGS
    )
    resolver, keys = open_resolver(result.out)
    assert ArtifactStore(result.out).plan.instance_size
    assert resolver.get_scene(keys["0.png"]).annotation.points == ((1, x, y),)
    assert len(resolver.get_training_instances(keys["0.png"])) == 0
    assert result.masks["0.png"][y, x] == 1


def test_fit_region_segmenter_does_not_take_unmarked_object_as_background(demo_directory):
    stems = ["16", "00", "07", "12"]  # the first has two cats, of which only the left is marked
    truth = np.array(Image.open(demo_directory / "truth/16.png"))
    is_right = np.arange(truth.shape[1]) >= truth.shape[1] // 2
    images = [demo_directory / f"photos/{stem}.jpg" for stem in stems]
    settings = QUICK_SETTINGS | {"k": "auto", "objects": {"find": False}}
    model = coseg.fit(images, examples={0: truth * ~is_right}, names=["cat"], settings=settings)
    assert mask_iou(model.predict(images[0]).mask > 0, truth > 0) > 0.8


@pytest.mark.slow
def test_examples_renamed_class_keeps_its_id(discs):
    for name in ("patch", "tile"):
        write_shapes(discs.directory / "examples/1.json", make_polygon(name))
        output = discs.call_command("run", "-o", "out")
        assert coseg.load(discs.output_directory).names == {1: "plain", 2: "striped", 3: name}
    assert "Renamed class 3 from patch to tile" in output
