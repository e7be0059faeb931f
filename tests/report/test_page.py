"""Browser tests of `report.html`, opened from disk."""

import io
import json
import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from report.exported_run import ExportedRun, make_ring_and_bars

from coseg.core.instances import Instances, Segmentation
from coseg.core.masks import CroppedMask
from coseg.formats.results.encoding import LABEL_COLOURS
from coseg.formats.results.export import load_shard_results, save_shard_results
from coseg.report.page import publish_scores, write_report

MARKUP = '<img src=x onerror="throw 1"><!--<script>{{ 1 }}#%41'
SEARCH_SELECTOR = "[type=search]"
PROVENANCE = {
    "schema": 1,
    "coseg": "0.1.0",
    "created": "2026-01-02T03:04:05+00:00",
    "config": {"preset": "default", "k": 2, "seed": 0, "labels": None, "auction": {"rounds": 3}},
    "versions": {"numpy": "2.4.6"},
    "code_sha256": "ab" * 32,
    "weights_sha256": None,
    "inputs": {"a.png": "cd" * 32},
    "classes": ["ring", "bar"],
    "objective": [1.0, 3.5, 3.0],
    "best_round": 2,
    "stages": [{"stage": "features", "jobs": 2, "seconds": 75.0, "peak_mib": 300.0}],
    "seconds": 80.0,
}
SCORES = {
    "jaccard": 0.8125,
    "precision": 0.95,
    "miou": 0.75,
    "presence": 1.0,
    "box_iou": None,
    "photos": 2,
    "classes": {f"</script>{MARKUP}": None, "bar": 0.75},
    "matched": {f"</script>{MARKUP}": None, "bar": "ring"},
    "per_photo": {"a.png": 0.9, "b.png": 0.25, "c.png": None},
}


@pytest.fixture
def report_opener(browser):
    """A function that opens a run's report. A script error, missing file or network request fails a test."""
    page = browser.new_page(offline=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("requestfailed", lambda request: "ABORTED" in request.failure or errors.append(request.url))

    def open_report(run: ExportedRun):
        page.goto((run.output_directory / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []


def render_report(run: ExportedRun, **provenance_overrides):
    provenance = PROVENANCE | provenance_overrides
    write_report(
        run.output_directory,
        run.image_directory,
        run.make_target().class_names,
        run.images,
        run.record_paths,
        provenance,
    )


@pytest.fixture
def run(tmp_path) -> ExportedRun:
    run = ExportedRun(tmp_path)
    run.add_image("a", group="north", confidence=0.9, neighbours=("d.png", "b.png"))
    run.add_image("b", np.ones((16, 16), np.uint8), group="south", confidence=0.3)
    run.add_image("c", np.zeros((16, 16), np.uint8), group="south", confidence=0.5)
    run.add_image("d", group="north", confidence=0.1, ground_truth=make_ring_and_bars())
    run.add_skipped_image("e", "cut short")
    run.export_results(shard_count=2)
    render_report(run)
    return run


def get_names(page, container_selector=".tiles"):
    return page.locator(f"{container_selector} .name").all_text_contents()


def select_option(page, menu_label, option_label):
    page.get_by_label(menu_label, exact=True).select_option(label=option_label)


def test_overview_shows_counts_and_provenance(run: ExportedRun, report_opener):
    page = report_opener(run)
    expect(page.locator(".lead")).to_have_text("2 foregrounds found in 3 of 4 photos, in 1 min 20 s.")
    expect(page.locator(".counts")).to_have_text(["3 photos · 3 objects", "2 photos · 4 objects"])
    thumbnails = page.locator(".cutouts img")
    assert thumbnails.evaluate_all("images => images.filter(image => image.naturalWidth).length") == 5
    expect(page.locator("h1")).to_have_text(f"{run.directory.name} / photos")
    expect(page.locator("#objective circle")).to_have_count(3)
    expect(page.locator("#stages")).to_contain_text("1 min 15 s")
    expect(page.locator("#provenance")).to_contain_text("auction.rounds3")
    assert "cd" * 32 not in page.content()


def test_gallery_filters_by_group_status_class_and_search(run: ExportedRun, report_opener):
    page = report_opener(run)
    select_option(page, "Group", "south")
    assert get_names(page) == ["b.png", "c.png"]
    select_option(page, "Status", "empty (1)")
    assert get_names(page) == ["c.png"]
    page.click(".class-card >> nth=1")
    assert get_names(page) == ["a.png", "d.png"]
    expect(page.locator(".chip[aria-pressed=true]")).to_have_text("bar")
    page.click(".chip >> nth=0")
    assert get_names(page) == ["a.png", "b.png", "d.png"]
    page.fill(SEARCH_SELECTOR, "zebra")
    expect(page.locator(".empty-state")).to_be_visible()
    page.click(".pill.skipped")
    expect(page.locator(".tiles")).to_contain_text("cut short")


def test_gallery_normalises_search_shows_badges_and_copies_suggestions(tmp_path, report_opener):
    run, long_stem = ExportedRun(tmp_path), "north/" + "long" * 20
    run.add_image("cafe\u0301", confidence=0.5)
    run.add_image(long_stem, confidence=0.2)
    run.add_image("negative", ground_truth=np.zeros((48, 64), np.uint8))
    run.export_results()
    render_report(run)
    page = report_opener(run)
    for text in ("caf\u00e9", " CAFE\u0301.png ", "cafe"):
        page.fill(SEARCH_SELECTOR, text)
        assert get_names(page) == ["cafe\u0301.png"]
    page.fill(SEARCH_SELECTOR, "")
    select_option(page, "Status", "labelled (1)")
    expect(page.locator(".tiles .badge")).to_have_text(["labelled", "empty"])

    assert page.locator(".path").first.evaluate("path => path.scrollWidth <= path.clientWidth")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("#copy-paths")
    assert page.evaluate("navigator.clipboard.readText()") == f"{long_stem}.png\ncafe\u0301.png\n"


def test_overlay_separates_adjacent_instances_with_class_colour_and_tooltip(tmp_path, report_opener):
    run = ExportedRun(tmp_path, [f"class {class_id}" for class_id in range(1, 13)])
    run.add_image("tall", np.zeros((240, 80), np.uint8))
    export_input = run.inputs["tall"]
    class_ids = [*range(1, 13), *[12] * 12]
    masks = [CroppedMask(index // 12 * 40, index % 12 * 20, np.ones((20, 40), bool)) for index in range(24)]
    detections = Instances((240, 80), masks, categories=class_ids, scores=[0.5] * len(masks))
    run.inputs["tall"] = export_input._replace(segmentation=Segmentation.from_instances(detections, 0.5))
    run.export_results()
    render_report(run)
    page = report_opener(run)
    tile = page.locator(".tiles .preview")
    tile.scroll_into_view_if_needed()
    expect(tile.locator(".instance")).to_have_count(24)
    tile_box, last_box = tile.bounding_box(), tile.locator(".instance").last.bounding_box()
    assert last_box["y"] + last_box["height"] / 2 < tile_box["y"] + tile_box["height"]

    tile.click()
    page.hover("#viewer-preview .instance >> nth=6")
    expect(page.locator(".tooltip")).to_have_text("class 750%")
    screenshot = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
    for class_id in range(1, 13):
        box = page.locator("#viewer-preview .instance").nth(class_id - 1).bounding_box()
        row = screenshot[round(box["y"] + box["height"] / 2), round(box["x"]) :][:10]
        assert list(LABEL_COLOURS[class_id]) in row.tolist()


def test_overlay_controls_set_visibility_and_opacity(run: ExportedRun, report_opener):
    page = report_opener(run)
    page.fill(".toolbar .overlay-opacity", "25")
    page.locator(".tiles").scroll_into_view_if_needed()
    instance = page.locator(".tiles .instance").first
    expect(instance).to_have_css("fill-opacity", "0.25")
    page.uncheck(".toolbar .overlay-switch")
    expect(instance).to_be_hidden()
    page.keyboard.press("o")
    expect(instance).to_be_visible()


def test_viewer_navigates_by_arrow_keys_and_neighbours(run: ExportedRun, report_opener):
    page = report_opener(run)
    page.click(".tiles .tile >> nth=1")
    page.click("#viewer-previous")
    for key, expected_name in [("ArrowLeft", "a.png"), ("ArrowRight", "b.png"), ("ArrowLeft", "a.png")]:
        page.keyboard.press(key)
        expect(page.locator("#viewer-name")).to_have_text(expected_name)
    assert get_names(page, "#neighbours") == ["d.png", "b.png"]
    page.click("#neighbours .tile >> nth=0")
    expect(page.locator("#viewer-name")).to_have_text("d.png")
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator(".tiles .tile").first).to_be_focused()


def test_history_back_pops_neighbours_closes_viewer_and_keeps_filters(run: ExportedRun, report_opener):
    page = report_opener(run)
    select_option(page, "Group", "north")
    page.click(".tiles .tile >> nth=0")
    page.click("#neighbours .tile >> nth=1")
    page.go_back()
    expect(page.locator("#viewer-name")).to_have_text("a.png")
    expect(page.locator("#viewer-position")).to_have_text("1 of 2")
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    page.click("nav a >> nth=0")
    page.goto((run.output_directory / "masks/a.png").as_uri())
    page.go_back()
    expect(page.get_by_label("Group")).to_have_value("north")
    assert get_names(page) == ["a.png", "d.png"]


def test_scores_are_shown_until_report_is_rewritten(run: ExportedRun, report_opener):
    publish_scores(run.output_directory, SCORES | {"jaccard": None, "per_photo": {"a.png": None}})
    expect(report_opener(run).get_by_label("Order")).not_to_contain_text("Jaccard")
    publish_scores(run.output_directory, SCORES)
    assert json.loads((run.output_directory / "scores.json").read_text()) == SCORES
    page = report_opener(run)
    expect(page.locator(".metric b")).to_have_text(["0.813", "0.950", "0.750", "1.000"])
    rows = [row.locator("td").all_text_contents() for row in page.locator("#class-scores tr").all()]
    assert rows == [
        ["ring", "bar", "", "0.750"],
        ["bar", "none", "", "–"],
        ["none", f"</script>{MARKUP}", "", "–"],
    ]
    select_option(page, "Order", "Lowest Jaccard first")
    assert page.locator(".tiles .caption").all_text_contents()[:2] == [
        "b.pngJaccard 0.25",
        "a.pngJaccard 0.90",
    ]
    render_report(run)
    assert not (run.output_directory / "scores.json").exists()
    expect(report_opener(run).locator("#scores")).to_be_hidden()


def test_names_are_escaped_and_fit_narrow_viewport(tmp_path, report_opener):
    run = ExportedRun(tmp_path, [f"</script>{MARKUP}", "long" * 50, "unused"])
    run.add_image(MARKUP, group=MARKUP)
    run.add_image(os.fsdecode(b"caf\xe9"), group="long" * 50)
    run.export_results()
    config = PROVENANCE["config"] | {"labels": MARKUP + os.fsdecode(b"\xe9"), "export": [MARKUP]}
    render_report(run, config=config, objective=[], best_round=None, stages=[])
    page = report_opener(run)
    page.set_viewport_size({"width": 360, "height": 740})
    assert get_names(page) == [f"{MARKUP}.png", "caf\\xe9.png"]
    assert get_names(page, "#foregrounds") == run.class_names
    assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click(".tiles .tile >> nth=0")
    page.goto(page.locator("#viewer-mask").evaluate("link => link.href"))
    assert page.locator("img").evaluate("image => image.naturalWidth") == 64


def test_report_size_is_bounded_with_ten_thousand_images(run: ExportedRun, report_opener):
    template_image, result = run.images[0], load_shard_results(run.record_paths[0])[0]
    images = [replace(template_image, path=f"{index:05}.png") for index in range(10_000)]
    save_shard_results(run.record_paths[0], [replace(result, path=image.path) for image in images])
    write_report(
        run.output_directory,
        run.image_directory,
        run.make_target().class_names,
        images,
        run.record_paths[:1],
        PROVENANCE,
    )
    assert (run.output_directory / "report.html").stat().st_size < 4_000_000
    page = report_opener(run)
    assert page.locator("*").count() < 2000
    page.click(".pagination button >> nth=1")
    assert get_names(page)[0] == "00060.png"
    page.fill(SEARCH_SELECTOR, "09999")
    assert get_names(page) == ["09999.png"]


def test_scores_of_boxes_show_ap_for_each_class(run: ExportedRun, report_opener):
    object_scores = {"miou": None, "ap50": 0.5, "object_recall": 0.25, "class_ap50": {"bar": 0.625}}
    publish_scores(run.output_directory, SCORES | object_scores)
    page = report_opener(run)
    expect(page.locator(".metric", has_text="Object recall").locator("b")).to_have_text("0.250")
    expect(page.locator("#class-panel th:visible")).to_have_text(["Foreground", "Class in the truth", "AP50"])
    expect(page.locator("#class-scores tr").first.locator("td:visible")).to_have_text(
        ["ring", "bar", "0.625"]
    )
