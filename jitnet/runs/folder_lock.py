"""Keeping a second run out of a run folder, in a way that ends when the first is killed."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

LOCK, _OWNER = ".run.lock", ".owner.lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises `filelock.Timeout` if another run has the folder."""
    with contextlib.ExitStack() as stack:
        try:
            # filelock's own fallback outlives a job that is killed and then resumed under another host name.
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            stack.enter_context(_owned(folder / _OWNER))
        yield


def _identity(process: psutil.Process) -> str:
    """The start time tells a process from a later one with its number."""
    return f"{process.pid} {process.create_time():.0f} {socket.gethostname()}"


def _is_running(owner: str) -> bool:
    try:
        process = psutil.Process(int(owner.partition(" ")[0]))
        return _identity(process) == owner and process.status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.Error):
        return False


@contextlib.contextmanager
def _owned(path: Path) -> Iterator[None]:
    """For a file system without locks. A run on another machine cannot be seen, and is taken to have ended."""
    if path.exists() and _is_running(path.read_text("utf-8", "replace")):
        raise filelock.Timeout(str(path))
    path.write_text(_identity(psutil.Process()), "utf-8")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
