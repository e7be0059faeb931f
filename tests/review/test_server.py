"""Tests of the review server: access control, responses, the command and its browser launch."""

import io
import json
import os
import signal
import stat
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from runs.commands import COSEG_COMMAND, get_error_message

from coseg.errors import CosegError
from coseg.review.actions import Review
from coseg.review.routes import BackgroundSave
from coseg.review.server import open_listener


def send_request(server_url, path="", body=None, **headers):
    """GET `path`, or POST `body` to it, and return the response and its content. `path` is not normalised."""
    url_parts = urlsplit(server_url)
    with closing(HTTPConnection(url_parts.netloc, timeout=60)) as connection:
        content = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request("GET" if body is None else "POST", url_parts.path + path, content, headers)
        response = connection.getresponse()
        return response, response.read()


def fetch_json(server_url, path, body=None):
    return json.loads(send_request(server_url, path, body)[1])


def fetch_image(server_url, path):
    return Image.open(io.BytesIO(send_request(server_url, path)[1]))


def fetch_first_image_key(server_url):
    return fetch_json(server_url, "photos")["photos"][0]["key"]


def test_server_rejects_wrong_token_origin_and_host(review: Review, server_url):
    root_url, action = server_url.rsplit("/", 2)[0], {"method": "add_class", "name": "fig"}
    for wrong_url in (
        f"{root_url}/",
        f"{root_url}/{'0' * 32}/",
        server_url[:-2] + "/",
        f"{root_url}/%C3%A9/",
    ):
        assert send_request(wrong_url)[0].status == send_request(wrong_url, "act", action)[0].status == 403
    for origin in ("http://example.invalid", "null", "http://127.0.0.1:1"):
        assert send_request(server_url, "act", action, Origin=origin)[0].status == 403
    assert send_request(server_url, "act", action, Host="example.invalid")[0].status == 400
    assert not review.has_unsaved_changes

    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert send_request(server_url, "act", action, **tunnel_headers)[0].status == 200
    assert "fig" in review.names.values()
    assert "default-src 'self'" in send_request(server_url)[0].headers["Content-Security-Policy"]


def test_open_listener_binds_loopback_and_reports_port_in_use():
    with open_listener(0) as listener:
        host, port = listener.getsockname()
        assert host == "127.0.0.1"
        with pytest.raises(CosegError, match=f"port {port}: Address already in use; choose another"):
            open_listener(port)


def test_server_rejects_paths_outside_assets(server_url):
    forbidden_paths = (
        "../routes.py",
        "%2e%2e/routes.py",
        "shared/../../page.py",
        "provenance.json",
        "photos/cat1.jpg/view.jpg",
    )
    assert {send_request(server_url, path)[0].status for path in forbidden_paths} <= {400, 404}


def test_crop_route_returns_requested_region_and_scale(review: Review, server_url):
    image_route = f"photos/{fetch_first_image_key(server_url)}"
    crop = np.array(fetch_image(server_url, f"{image_route}/40/30/9999/130/1.jpg"), int)
    assert np.abs(crop - review.get_pixels("cat1.jpg")[30:130, 40:]).mean() < 3
    assert fetch_image(server_url, f"{image_route}/0/0/240/180/0.5.jpg").size == (120, 90)
    assert "outside" in fetch_json(server_url, f"{image_route}/500/0/600/10/1.jpg")["error"]


def test_invalid_action_returns_error_and_changes_nothing(review: Review, server_url):
    add_action = {"method": "add", "photo": fetch_first_image_key(server_url), "name": 1}
    for action, expected_text in [
        ("{", "JSON"),
        ({"method": "close"}, "method"),
        ({"method": "remove", "photo": add_action["photo"]}, "'id'"),
        (add_action | {"point": [float("nan"), 1]}, "point"),
        (add_action | {"point": [999, 1]}, "outside"),
        (add_action | {"photo": "../cat1.jpg", "point": [1, 1]}, "no such photo"),
    ]:
        response, content = send_request(server_url, "act", action)
        assert response.status == 400
        assert expected_text in json.loads(content)["error"]
    assert not review.has_unsaved_changes


def test_background_save_is_cancelled_on_close():
    def report_progress_forever(on_progress):
        while True:
            on_progress({"Features": (1, 2)})

    save_task = BackgroundSave(report_progress_forever)
    save_task.start()
    save_task.close()
    assert save_task.status["error"] == "the review was stopped"


def test_review_command_locks_directory_and_keeps_corrections_on_sigint(output_directory):
    with subprocess.Popen(
        [*COSEG_COMMAND, "review", output_directory, "--no-browser"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore SIGINT
    ) as process:
        try:
            server_url = process.stdout.readline().split()[-1]
            fetch_json(server_url, "act", {"method": "rename_class", "which": 1, "name": "tabby"})
            correction_paths = (output_directory / "corrections").glob("*.*")
            assert any(b"tabby" in path.read_bytes() for path in correction_paths)
            assert str(output_directory) in get_error_message("review", output_directory, "--no-browser")
        finally:
            process.send_signal(signal.SIGINT)
        assert "Your corrections are kept" in process.stdout.read()
    assert process.returncode == 0


@pytest.fixture
def review_process(output_directory, tmp_path):
    """The process, its printed URL, and the arguments that it passed to the browser."""
    browser_command = tmp_path / "browser"
    browser_command.write_text('#!/bin/sh\necho "Arguments: $*"\n')
    browser_command.chmod(0o700)
    with subprocess.Popen(
        [*COSEG_COMMAND, "review", output_directory],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"BROWSER": str(browser_command)},
        umask=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        try:
            url, browser_arguments = (
                next(line for line in process.stdout if line.startswith(prefix)).removeprefix(prefix).strip()
                for prefix in ("Review:", "Arguments:")
            )
            yield process, url, browser_arguments
        finally:
            process.send_signal(signal.SIGINT)


def test_redirect_file_is_private_and_deleted_on_exit(review_process):
    process, url, browser_arguments = review_process
    assert url.split("/")[-2] not in browser_arguments
    redirect_file = Path.from_uri(browser_arguments)
    assert stat.S_IMODE(redirect_file.stat().st_mode) == 0o600
    process.send_signal(signal.SIGINT)
    process.wait()
    assert not redirect_file.exists()


def test_redirect_file_opens_working_page(review_process, browser):
    _, url, browser_arguments = review_process
    with browser.new_page() as page:
        page.goto(browser_arguments, wait_until="commit")
        expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=60_000)
        assert page.url.startswith(url)
        page.keyboard.press("p")
        expect(page.locator(".tile[aria-label='cat1.jpg']")).to_be_visible(timeout=60_000)
