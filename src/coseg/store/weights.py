"""Download a network's weights, and cache the ONNX graphs that are built from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any

import numpy as np

from coseg.core.install_paths import get_user_cache_directory, is_writable
from coseg.errors import CosegError, DamagedFileError
from coseg.features.backbones.specs import DINO, SAM, NetworkSpec
from coseg.io.archive import load_archive, save_archive
from coseg.io.files import hash_file, hash_json
from coseg.io.sources import find_imported_sources

MAX_HUB_TIMEOUT = 86_400  # seconds; httpcore2 2.19 raises OverflowError on connecting with one over 24 days

ProgressCallback = Callable[[int, int], None]  # takes the new and the total number of bytes


def build_network(
    network: NetworkSpec,
    weights_directory: Path | None,
    report_progress: ProgressCallback = lambda increment, total: None,
) -> dict[str, np.ndarray]:
    """Return the serialised ONNX graphs of `network` as uint8 arrays, and its weights' `sha256`.

    Without a `weights_directory`, the pinned weights are downloaded.
    """
    network.check_directory(weights_directory)
    local_file = weights_directory / network.file_name if weights_directory else None
    checksum = hash_file(local_file) if local_file else network.sha256
    source_checksums = list(map(hash_file, list_builder_sources()))
    cache_file = (
        get_user_cache_directory() / f"{network.name}-{hash_json([checksum, source_checksums])[:16]}.npz"
    )
    with suppress(DamagedFileError, OSError):
        return dict(load_archive(cache_file)["network"])
    with TemporaryDirectory() as temporary_directory:
        weights_file = local_file or _download_weights(network, temporary_directory, report_progress)
        graphs = _build_graphs(network, weights_file)
    arrays = {name: np.frombuffer(graph, np.uint8) for name, graph in graphs.items()}
    arrays["sha256"] = np.array(checksum)
    with suppress(OSError):  # a read-only home directory only means building the graphs again, in a second
        save_archive(cache_file, [("network", arrays)])
    return arrays


def list_builder_sources() -> list[Path]:
    """Return the source files that a cached graph depends on: those that `_build_graphs` imports."""
    return find_imported_sources([Path(__file__)], ["coseg.io", "coseg.store"])


@contextmanager
def _configure_hub() -> Iterator[None]:
    """Turn the hub's telemetry off and bound its timeout, without affecting the caller's own downloads."""
    from huggingface_hub import constants  # its environment variables are read only on import

    previous_values = constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT)
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT = previous_values


@_configure_hub()
def _download_weights(network: NetworkSpec, fallback_cache: str, report_progress: ProgressCallback) -> Path:
    """Return the verified file. It lies in `fallback_cache` if the hub's own cache is read-only."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from tqdm import tqdm

    reported_bytes = 0

    class ProgressAdapter(tqdm):
        """Xet counts a file twice, as received and as written, so only the bar that is ahead reports."""

        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)
            self.file_size = int(self.total or 0)  # the hub increases `total` during the download

        def update(self, n: float | None = 1) -> None:
            nonlocal reported_bytes
            self.n += int(n or 0)
            if (completed_bytes := min(self.n, self.file_size)) > reported_bytes:
                report_progress(completed_bytes - reported_bytes, self.file_size)
                reported_bytes = completed_bytes

    ProgressAdapter.set_lock(RLock())  # tqdm's own lock is a semaphore, which a forked job would leak
    hub_file = network.repository, "model.safetensors"
    can_use_hub_cache = is_writable(Path(constants.HF_HUB_CACHE)) or try_to_load_from_cache(
        *hub_file, revision=network.revision
    )
    for force_download in (False, True):  # the hub's cache keeps a damaged file until it is forced
        try:
            path = hf_hub_download(
                *hub_file,
                revision=network.revision,
                cache_dir=None if can_use_hub_cache else fallback_cache,
                force_download=force_download,
                token=False,  # the repositories are public
                tqdm_class=ProgressAdapter,
            )
        except Exception as error:
            raise CosegError(
                f"cannot download the weights of {network.repository} ({type(error).__name__}); "
                f"try again, or {network.download_advice}"
            ) from error
        if (checksum := hash_file(path)) == network.sha256:
            return Path(path)
    raise CosegError(
        f"the downloaded weights are damaged: expected SHA-256 {network.sha256}, got {checksum}; "
        f"try again, or {network.download_advice}"
    )


def _build_graphs(network: NetworkSpec, weights_file: Path) -> dict[str, bytes]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    from coseg.features.backbones import hiera, mask_decoder, vit

    builders: dict[NetworkSpec, dict[str, Callable[..., bytes]]] = {
        DINO: {"graph": vit.build_graph},
        SAM: {"encoder": hiera.build_graph, "decoder": mask_decoder.build_graph},
    }
    try:
        weights = load_file(weights_file)
        return {name: build_graph(weights) for name, build_graph in builders[network].items()}
    except (SafetensorError, KeyError, ValueError) as error:
        raise CosegError(
            f"{weights_file} does not hold the weights of {network.repository} ({error}); "
            f"{network.download_advice}"
        ) from None
