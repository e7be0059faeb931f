"""What a weights download sends, as recorded by a mock hub."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from runs.commands import run_process

from coseg.features.backbones.specs import DINO

WEIGHTS = bytes(range(256))
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()
DOWNLOAD_SCRIPT = f"""
import dataclasses, huggingface_hub.constants
from coseg.store import weights
network = dataclasses.replace(weights.DINO, sha256="{SHA256}")
weights._download_weights(network, "", lambda *progress: None)
"""


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """The path and headers of each request to a hub that rejects the user's expired token."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.path, self.headers))
            self.send_response(401 if "Authorization" in self.headers else 200)
            self.send_header("X-Repo-Commit", DINO.revision)
            self.send_header("ETag", SHA256)
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "hf_expired")
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
            monkeypatch.delenv(name, raising=False)
        yield requests
        server.shutdown()


def test_download_sends_no_token_and_no_telemetry(hub_requests):
    run_process(sys.executable, "-c", DOWNLOAD_SCRIPT)
    expected_path = f"/{DINO.repository}/resolve/{DINO.revision}/model.safetensors"
    assert {path for path, _ in hub_requests} == {expected_path}
    for _, headers in hub_requests:
        assert "hf_expired" not in str(headers)
        products = {product.partition("/")[0] for product in headers["User-Agent"].split("; ")}
        assert products == {"unknown", "hf_hub", "python"}


def test_download_sends_no_request_when_cached(hub_requests, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    run_process(sys.executable, "-c", DOWNLOAD_SCRIPT)
    hub_requests.clear()
    run_process(sys.executable, "-c", DOWNLOAD_SCRIPT)
    assert hub_requests == []


def test_download_leaves_later_hub_calls_unchanged(hub_requests):
    code = f"""{DOWNLOAD_SCRIPT}
print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)
print(huggingface_hub.utils.build_hf_headers()["authorization"])
"""
    assert run_process(sys.executable, "-c", code).stdout.splitlines() == ["False", "Bearer hf_expired"]
