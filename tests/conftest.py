import shutil

import pytest


def pytest_collection_modifyitems(items):
    """Sort tests/runs, the slowest tests, first in `items` to balance the xdist processes."""
    items.sort(key=lambda item: item.path.parent.name != "runs")


@pytest.fixture(scope="module")
def browser():
    """A Playwright browser that makes no background requests."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("the pages' tests need chromium on PATH")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-pings",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline_flags)
