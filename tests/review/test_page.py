"""Browser tests of the review page. The effect of each action is asserted on the server's `Review`."""

import numpy as np
import pytest
from playwright.sync_api import expect

from coseg import load
from coseg.errors import CosegError
from coseg.review.actions import Review

MARKUP = "<img src=x onerror=alert(1)>"
IMAGE_WIDTH = 240


class ReviewTab:
    """A page object whose input methods wait until the page's task queue is empty."""

    def __init__(self, page):
        self.page = page

    def wait_until_idle(self):
        expect(self.page.locator("body")).to_have_attribute("aria-busy", "false", timeout=60_000)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def submit_text(self, text):
        self.page.keyboard.type(text)
        self.press_keys("Enter")

    def open_image(self, name):
        self.press_keys("p")
        self.page.click(f".tile[aria-label='{name}']")
        self.wait_until_idle()

    def move_pointer(self, x, y):
        """Move the pointer to the centre of image pixel (`x`, `y`), at any zoom and pan."""
        image_box = self.page.locator(".image-layer img").first.bounding_box()
        scale = image_box["width"] / IMAGE_WIDTH
        self.page.mouse.move(image_box["x"] + (x + 0.5) * scale, image_box["y"] + (y + 0.5) * scale)

    def drag_pointer(self, *points, button="left"):
        """Drag through `points`, in image pixels. A single point is a click."""
        self.move_pointer(*points[0])
        self.page.mouse.down(button=button)
        for point in points[1:]:
            self.move_pointer(*point)
        self.page.mouse.up(button=button)
        self.wait_until_idle()

    @property
    def image_name(self):
        return self.page.text_content("#image-name")

    @property
    def instances(self):
        return self.page.locator("#viewport .instance")


@pytest.fixture
def tab_factory(browser, server_url):
    """A function that opens a tab. A script error or a request outside `server_url` fails the test."""
    context, errors = browser.new_context(viewport={"width": 1366, "height": 768}), []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: request.url.startswith(server_url) or errors.append(request.url))

    def open_tab():
        tab = ReviewTab(context.new_page())
        tab.page.goto(server_url)
        tab.wait_until_idle()
        return tab

    yield open_tab
    context.close()
    assert errors == []


@pytest.fixture
def tab(tab_factory):
    return tab_factory()


def test_class_edits_are_applied_and_names_are_escaped(tab, review: Review):
    page = tab.page
    expect(page.locator(".example image")).to_have_count(6)
    page.click("#name-1", click_count=3)
    tab.submit_text(MARKUP)
    page.click("#new-class")
    tab.submit_text("fig")
    assert list(review.names.values()) == [MARKUP, "foreground 2", "fig"]
    page.click("text=Merge into… >> nth=1")
    page.keyboard.type("img")
    page.keyboard.press("Enter")
    expect(page.locator(".class-card")).to_have_count(2)
    page.click("text=Drop >> nth=-1")
    tab.wait_until_idle()
    assert review.names == {1: MARKUP}
    tab.press_keys("Control+z")
    expect(page.locator(".class-card")).to_have_count(2)

    tab.press_keys("p")
    page.fill("[type=search]", "src")
    page.click(".tile")
    tab.wait_until_idle()
    assert tab.image_name == "cup<img src=x>\\xe9.jpg"
    tab.instances.first.hover()
    expect(page.locator(".tooltip .name")).to_have_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0


def test_tools_edit_pixels_under_pointer(tab, review: Review):
    def get_boxes():
        instances = review.objects("cat1.jpg")
        assert tab.instances.count() == len(instances)
        return sorted(instance.box for instance in instances)

    tab.open_image("cat1.jpg")
    [cat] = review.objects("cat1.jpg")
    x, y, width, height = cat.box
    centre = x + width // 2, y + height // 2
    for gesture in ([centre], [(x + width, y + height), (x, y)]):
        tab.press_keys("Shift+X")
        assert get_boxes() == []
        tab.drag_pointer(*gesture)
        assert review.objects("cat1.jpg")[0].mask[centre[::-1]]

    tab.press_keys("Shift+X", "b", "2")
    tab.drag_pointer((20, 160), (120, 160))
    [(left, top, length, thickness)] = get_boxes()
    assert (left + length // 2, top + thickness // 2) == (70, 160)
    assert review.objects("cat1.jpg")[0].class_id == 2
    tab.press_keys("Escape", "s")
    tab.drag_pointer((70, 140), (70, 178))
    assert len(get_boxes()) == 2
    tab.press_keys("j")
    tab.drag_pointer((30, 160))
    tab.drag_pointer((110, 160))
    assert get_boxes() == [(left, top, length, thickness)]
    tab.press_keys("e", "]", "]")
    tab.drag_pointer((20, 160), (60, 160))
    assert 60 < get_boxes()[0][0] < 70
    tab.press_keys("c")
    tab.submit_text("fig")
    expect(tab.page.locator("#class-list .option").last).to_contain_text("fig×1")
    tab.press_keys("ArrowDown", "1")
    assert review.objects("cat1.jpg")[0].class_id == 1
    tab.move_pointer(100, 160)
    tab.press_keys("x")
    assert get_boxes() == []
    tab.press_keys("Control+z")
    assert len(get_boxes()) == 1
    tab.press_keys("Control+y")
    assert get_boxes() == []


def test_grow_and_trim_send_image_coordinates_after_zoom_and_pan(tab, review: Review, monkeypatch):
    calls = []

    def make_spy(method):
        return lambda photo, id, point: calls.append((method, id, tuple(map(int, point))))

    for method in ("grow", "trim"):
        monkeypatch.setattr(review, method, make_spy(method))
    tab.open_image("cat1.jpg")
    [cat] = review.objects("cat1.jpg")
    x, y = cat.box[0] + cat.box[2] // 2, cat.box[1] + cat.box[3] // 2
    tab.move_pointer(x, y)
    initial_box = tab.instances.bounding_box()
    tab.press_keys("+")
    tab.drag_pointer((x, y), (x + 10, y + 10), button="right")
    assert tab.instances.bounding_box()["width"] > 1.3 * initial_box["width"]
    tab.drag_pointer((x, y))
    tab.page.keyboard.down("Shift")
    tab.drag_pointer((x, y + 60))
    tab.page.keyboard.up("Shift")
    tab.press_keys("t")
    tab.drag_pointer((x, y))
    assert calls == [("grow", cat.id, (x, y + 60)), ("trim", cat.id, (x, y))]


def test_queue_counts_corrections_and_persists_across_reload(tab, review: Review):
    page = tab.page
    tab.press_keys("q")
    first_image_name = tab.image_name
    tab.press_keys("ArrowRight")
    assert tab.image_name != first_image_name
    tab.open_image("cat1.jpg")
    tab.press_keys("Shift+X")
    page.reload()
    tab.wait_until_idle()
    assert (tab.image_name, tab.instances.count()) == ("cat1.jpg", 0)
    # The second command is issued before the first response can arrive.
    page.evaluate("runCommand(commandsById.acceptImage), runCommand(commandsById.acceptImage)")
    tab.wait_until_idle()
    expect(page.locator("#progress")).to_have_text("1 of 6 accepted")
    expect(page.locator("#correction-chart")).to_have_text("1")
    tab.press_keys("ArrowLeft")
    expect(page.locator("#image-state")).to_have_text("accepted")
    tab.press_keys("r")
    assert review.get_summary("cat1.jpg").state == "draft"


def test_accept_is_rejected_in_stale_tab(tab, tab_factory, review: Review):
    tab.open_image("cup1.jpg")
    other_tab = tab_factory()
    other_tab.open_image("cup1.jpg")
    other_tab.press_keys("Shift+X")
    tab.press_keys("Enter")
    expect(tab.page.locator("#toast")).to_contain_text("changed")
    assert review.get_summary("cup1.jpg").state == "draft"
    assert (tab.image_name, tab.instances.count()) == ("cup1.jpg", 0)


def test_failed_action_is_not_shown_as_saved(tab, review: Review, monkeypatch):
    def raise_disk_error(photo):
        raise OSError("no space left on device")

    monkeypatch.setattr(review, "clear", raise_disk_error)
    tab.open_image("cup1.jpg")
    tab.press_keys("Shift+X")
    expect(tab.page.locator("#toast")).to_have_text("No space left on device.")
    assert (tab.instances.count(), tab.page.text_content("#save-status")) == (1, "")


def test_finish_dialog_shows_failure_and_progress_and_updates_outputs(tab, review: Review, monkeypatch):
    def raise_save_error(on_progress):
        raise CosegError("the disk is full")

    page = tab.page
    tab.open_image("cup1.jpg")
    tab.press_keys("Shift+X", "Enter", "Control+Enter")
    with monkeypatch.context() as patch:
        patch.setattr(review, "save", raise_save_error)
        tab.press_keys("Enter")
        expect(page.locator("#finish-text")).to_contain_text("The disk is full.")
    page.click("#finish-start")
    tab.wait_until_idle()
    page.reload()
    expect(page.locator("#finish-title")).to_have_text("Everything is up to date", timeout=180_000)
    expect(page.locator("#phases")).to_contain_text("Writing results")
    assert not np.any(load(review.output_directory).masks["cup1.jpg"])
    tab.press_keys("Enter")
    tab.open_image("cat1.jpg")
    expect(page.locator("#progress")).to_have_text("1 of 6 accepted")
