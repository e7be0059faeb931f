import errno
import fcntl
import subprocess
import sys

import pytest

from coseg.errors import CosegError
from coseg.runner import lock

LOCK_HOLDER_SCRIPT = f"""
import fcntl, pathlib, sys
from {lock.__name__} import {lock.lock_directory.__name__} as acquire_lock

def raise_enosys(*arguments):
    raise OSError(38, "Function not implemented")

fcntl.flock = raise_enosys
with acquire_lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_lock_directory_without_flock_excludes_runs_and_recovers_from_kill(tmp_path, monkeypatch):
    def raise_enosys(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(lock, "LOCK_TIMEOUT_SECONDS", 0.3)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(CosegError, match="another run"), lock.lock_directory(tmp_path):
            pass
        holder.kill()
    with lock.lock_directory(tmp_path):
        assert (tmp_path / lock.LOCK_FILE).exists()
    assert not (tmp_path / lock.LOCK_FILE).exists()
