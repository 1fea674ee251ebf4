"""Run folders on file systems that have no locks."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jitnet as jn
from jitnet.runs.folder import claim

fcntl = pytest.importorskip("fcntl")

KILLED = """
import fcntl, os, socket, sys
from jitnet.runs.folder import claim

def flock(*_):
    raise OSError(int(sys.argv[1]), "no locks")

fcntl.flock, socket.gethostname = flock, lambda: sys.argv[2]
with claim("run", "data", False) as folder:
    folder.write("config.yaml", "")
    os._exit(0)
"""


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS])
def without_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    return request.param


def test_a_run_still_has_its_folder_to_itself(without_locks):
    with (
        claim("run", "data", False),
        pytest.raises(jn.FileAccessError, match="Another run"),
        claim("run", "data", True),
    ):
        pass
    assert not Path("run").exists()


def test_a_killed_run_does_not_block_its_resumption(without_locks):
    host = "another-node" if without_locks == errno.ENOSYS else os.uname().nodename
    subprocess.run([sys.executable, "-c", KILLED, str(without_locks), host], check=True)
    with claim("run", "data", True) as folder:
        assert (folder.path / "config.yaml").exists()
