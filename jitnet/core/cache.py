"""Machine code on disk.

Numba's own cache notices edits to a kernel's file only. Here the folder is named after everything that shapes the
code, so nothing in it can be stale, and each file carries a checksum, so a damaged one is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from jitnet.core import cpu

_KEEP_SECONDS = 30 * 24 * 3600
_CHECKSUM_BYTES = 32


def _digest_sources() -> str:
    package = Path(__file__).parent.parent
    files = [file for folder in ("core", "formulas", "kernels") for file in sorted((package / folder).glob("*.py"))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


# Read at import, so that an edit made while a program runs cannot file its old code under the new name.
_SOURCES = _digest_sources()


@functools.cache
def folder() -> Path:
    """Where this version's kernels for this processor are kept."""
    config = numba.config
    root = Path(config.CACHE_DIR, "jitnet") if config.CACHE_DIR else Path(user_cache_dir("jitnet", False))
    target = (cpu.architecture(), cpu.name(), cpu.features(), cpu.vector_unit())
    compiler = (numba.__version__, llvmlite.__version__, config.BOUNDSCHECK, config.OPT, config.LOOP_VECTORIZE)
    return root / f"kernels-{hashlib.sha256(repr((_SOURCES, target, compiler)).encode()).hexdigest()[:16]}"


def read(name: str) -> bytes | None:
    """The code stored under `name`, or None if it is absent or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def write(name: str, code: bytes) -> None:
    """Store code atomically. A folder that cannot be written costs compile time and nothing else."""
    with contextlib.suppress(OSError):
        _write(name, code)


def require_writable() -> None:
    _write("trial", b"")


def _write(name: str, code: bytes) -> None:
    if not folder().exists():
        folder().mkdir(parents=True, exist_ok=True)
        _prune()
    with tempfile.TemporaryDirectory(dir=folder()) as scratch:
        draft = Path(scratch, name)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        os.replace(draft, folder() / name)


def _prune() -> None:
    for other in folder().parent.glob("kernels-*"):
        if other.stat().st_mtime < time.time() - _KEEP_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
