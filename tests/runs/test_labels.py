"""End-to-end runs with labels, with the paper presets, and with groups."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs.commands import (
    COSEG_COMMAND,
    QUICK_OPTIONS,
    compute_scores,
    read_doc_example,
    run_coseg,
    run_process,
)

LABELLED_STEMS = ["00", "01", "02", "04"]
CLASS_NAMES = ["cat", "cup", "motorcycle"]


def read_pixels(path):
    return np.array(Image.open(path))


def iterate_truth_regions(demo_directory):
    """Yield the stem, class name and (rows, columns) of each class in each labelled image."""
    for stem in LABELLED_STEMS:
        truth = read_pixels(demo_directory / f"truth/{stem}.png")
        for class_id in np.unique(truth)[1:]:
            yield stem, CLASS_NAMES[class_id - 1], np.nonzero(truth == class_id)


def write_mask_labels(demo_directory, directory):
    for name in [*(f"{stem}.png" for stem in LABELLED_STEMS), "class_names.txt"]:
        shutil.copy(demo_directory / "truth" / name, directory)


def write_box_labels(demo_directory, directory):
    rows = [
        f"{stem}.jpg,{name},{x.min()},{y.min()},{x.max()},{y.max()}"
        for stem, name, (y, x) in iterate_truth_regions(demo_directory)
    ]
    (directory / "boxes.csv").write_text("\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))


def write_scribble_labels(demo_directory, directory):
    """Write one line across each instance to `directory`, and none on the background."""
    shapes_by_stem = {}
    for stem, name, (y, x) in iterate_truth_regions(demo_directory):
        points = [[x.mean() - 50, y.mean()], [x.mean() + 50, y.mean()]]
        shapes_by_stem.setdefault(stem, []).append({"label": name, "shape_type": "line", "points": points})
    for stem, shapes in shapes_by_stem.items():
        document = {"shapes": shapes, "imagePath": f"{stem}.jpg", "imageHeight": 360, "imageWidth": 480}
        (directory / f"{stem}.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("write_labels", "options", "min_miou"),
    [
        (write_mask_labels, [*QUICK_OPTIONS, "--detail", "fast"], 0.9),
        (write_box_labels, [*QUICK_OPTIONS, "--detail", "fast"], 0.85),
        (write_scribble_labels, QUICK_OPTIONS, 0.8),
        (write_mask_labels, ["--preset", "mfc", "--set", "auction.rounds=2"], 0.6),
    ],
)
def test_labels_name_classes_and_generalise(demo_directory, tmp_path, write_labels, options, min_miou):
    write_labels(demo_directory, tmp_path)
    output_directory = tmp_path / "out"
    process = run_coseg(
        "run", demo_directory / "photos", "-o", output_directory, "--labels", tmp_path.resolve(), *options
    )
    scores = compute_scores(output_directory, demo_directory / "truth")
    assert "3  motorcycle" in process.stdout
    assert scores["photos"] == 18 - len(LABELLED_STEMS)
    assert scores["miou"] > min_miou
    agreement = np.mean(
        [
            read_pixels(output_directory / f"masks/{stem}.png")
            == read_pixels(demo_directory / f"truth/{stem}.png")
            for stem in LABELLED_STEMS
        ]
    )
    assert agreement == 1 if write_labels is write_mask_labels else agreement > 0.95


@pytest.mark.slow
def test_labels_one_point_per_instance_suffices(demo_directory, tmp_path):
    shapes_by_stem = {}
    for stem, name, (y, x) in iterate_truth_regions(demo_directory):
        shapes_by_stem.setdefault(stem, []).append(
            {"label": name, "shape_type": "point", "points": [[x.mean(), y.mean()]]}
        )
    for stem, shapes in shapes_by_stem.items():
        (tmp_path / f"{stem}.json").write_text(json.dumps({"shapes": shapes}))
    run_coseg("run", demo_directory / "photos", "-o", tmp_path / "out", "--labels", tmp_path, *QUICK_OPTIONS)
    assert compute_scores(tmp_path / "out", demo_directory / "truth")["miou"] > 0.85
    for stem in LABELLED_STEMS:
        assert (
            np.mean(
                read_pixels(tmp_path / f"out/masks/{stem}.png")
                == read_pixels(demo_directory / f"truth/{stem}.png")
            )
            > 0.95
        )


def test_labels_empty_files_count_as_unlabelled(demo_project):
    for image_path in (demo_project.directory / "photos").iterdir():
        row = {"cat1": "0 .5 .5 .6 .8", "cup1": "1 .5 .5 .6 .8"}.get(image_path.stem, "")
        image_path.with_suffix(".txt").write_text(row)
    output = demo_project.run_pipeline("-o", "fresh", "--labels", "photos", "--detail", "fast")
    assert "Took 4 label files without shapes as unlabelled" in output
    assert demo_project.find_class_ids("fresh") == {"cat": {1}, "cup": {2}}


def test_groups_documented_example_runs_offline(demo_directory, tmp_path):
    for group, stems in {
        "studio": ["00", "07", "12"],
        "garden": ["01", "08", "14"],
        "street": ["02", "09"],
    }.items():
        (tmp_path / "photos" / group).mkdir(parents=True)
        for stem in stems:
            shutil.copy(demo_directory / f"photos/{stem}.jpg", tmp_path / "photos" / group)
            (tmp_path / "truth" / group).mkdir(parents=True, exist_ok=True)
            shutil.copy(demo_directory / f"truth/{stem}.png", tmp_path / "truth" / group)
    (tmp_path / "links.yaml").write_text(read_doc_example("docs/groups.md", "yaml"))
    offline_environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    run_coseg("run", "photos", "-o", "out", "--config", "links.yaml", cwd=tmp_path, env=offline_environment)
    assert compute_scores(tmp_path / "out", tmp_path / "truth")["jaccard"] > 0.8
    assert set(pd.read_csv(tmp_path / "out/photos.csv")["group"]) == {"studio", "garden", "street"}


def test_noise_dropped_only_with_option(demo_directory, tmp_path):
    # Both groups show the cat; one also repeats the cup, and the other the motorcycle.
    for group, noise_stems in {"a": ["01", "08", "14"], "b": ["02", "09", "15"]}.items():
        (tmp_path / "photos" / group).mkdir(parents=True)
        for index, stem in enumerate(["00", "07", "12", "16"] * 2 + noise_stems * 2):
            image = Image.open(demo_directory / f"photos/{stem}.jpg").rotate(
                2 * index + 7 * (group == "b") - 15
            )
            image.save(tmp_path / f"photos/{group}/{'stray' if stem in noise_stems else 'cat'}{index}.jpg")
    command = ["run", tmp_path / "photos", "-o", tmp_path / "out", *QUICK_OPTIONS]
    command += ["--set", "shard_size=99", "--set", "outlines.rounds=1"]
    run_coseg(*command)
    assert set(pd.read_csv(tmp_path / "out/photos.csv")["status"]) == {"ok"}
    run_coseg(*command, "--drop-noise")
    table = pd.read_csv(tmp_path / "out/photos.csv")
    assert list(table["status"] == "noise") == list(table["photo"].str.contains("stray"))
    assert not read_pixels(tmp_path / "out/masks/a/stray9.png").any()


@pytest.mark.slow
def test_sweep_documented_example_extracts_features_once(demo_directory, tmp_path):
    for name in ("photos", "truth"):
        (tmp_path / name).mkdir()
        for path in sorted((demo_directory / name).iterdir())[:4]:
            shutil.copy(path, tmp_path / name)
    script = read_doc_example("docs/experiments.md", "sh", "for ")
    command = f'coseg() {{ "{COSEG_COMMAND[0]}" -m coseg "$@"; }}\nset -e\n{script}'
    header, _, *rows = run_process("bash", "-c", command, cwd=tmp_path).stdout.splitlines()[-4:]
    columns = [cell.strip() for cell in header.split("|")]
    assert {"outlines.smoothness", "miou", "seconds"} <= set(columns)
    assert "seed" not in columns
    assert len(rows) == 2
    cache_files = list((tmp_path / "cache/extract_features").rglob("*.npz"))
    first_finish_time = min(path.stat().st_mtime for path in tmp_path.glob("runs/*/provenance.json"))
    assert len(cache_files) == 4
    assert max(path.stat().st_mtime for path in cache_files) < first_finish_time
