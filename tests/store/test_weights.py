"""The download of weights: its progress, as the hub's own reporter drives it, and its timeout."""

import dataclasses
import logging
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import _xet_progress_reporting as xet

from coseg.errors import CosegError
from coseg.features.backbones.specs import DINO
from coseg.io.files import hash_file
from coseg.store import weights


@pytest.mark.skipif(not hasattr(xet, "XetDownloadProgressReporter"), reason="this hub has one bar")
@pytest.mark.parametrize("received_bytes", [600, 1000, 1100])  # fewer with compression, more with retries
def test_download_weights_xet_progress_counts_each_byte_once(tmp_path, monkeypatch, received_bytes):
    file = tmp_path / "model.safetensors"
    file.write_bytes(bytes(1000))

    def simulate_download(*names, tqdm_class, **options):
        with xet.XetDownloadProgressReporter(
            reconstruction_desc="", total=1000, log_level=logging.INFO, tqdm_class=tqdm_class
        ) as reporter:
            for written, transferred in ((0, 300), (250, received_bytes), (1000, received_bytes)):
                state = SimpleNamespace(
                    total_bytes=1000,
                    total_bytes_completed=written,
                    total_bytes_completion_rate=None,
                    total_transfer_bytes_completed=transferred,
                    total_transfer_bytes_completion_rate=None,
                )
                reporter.update_progress(state)
        return file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", simulate_download)
    reports = []
    network = dataclasses.replace(DINO, sha256=hash_file(file))
    weights._download_weights(network, str(tmp_path), lambda *report: reports.append(report))
    assert reports[0] == (300, 1000)
    assert sum(increment for increment, _ in reports) == 1000
    assert {total for _, total in reports} == {1000}


def test_download_weights_with_huge_timeout_reaches_server(tmp_path, monkeypatch):
    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_error(404)

    requested_paths = []
    with HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        download = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(CosegError, match="cannot download"):
            weights._download_weights(dataclasses.replace(DINO, revision="0" * 40), str(tmp_path), print)
        server.shutdown()
    assert requested_paths
