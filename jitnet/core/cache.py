"""Machine code on disk.

Numba's own cache notices edits to a kernel's file only. Here the folder is named after the compiler and the processor,
and each file after the sources that its kernel imports, so nothing can be stale. Each file carries a checksum, so a
damaged one is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from jitnet.core import cpu
from jitnet.core.version import VERSION

_KEEP_SECONDS = 30 * 24 * 3600
_CHECKSUM_BYTES = 32
_MOST_SECONDS_TO_WAIT = 30
_COMPILER = ["jitnet.core." + name for name in ("compile", "cpu", "entry", "native", "precision")]
_IMPORT = re.compile(r"^ *from (jitnet[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def _read_sources() -> dict[str, str]:
    top = Path(__file__).parents[2]
    files = [file for folder in ("formulas", "kernels") for file in (top / "jitnet" / folder).rglob("*.py")]
    files += [top / f"{module.replace('.', '/')}.py" for module in _COMPILER]
    return {".".join(file.relative_to(top).with_suffix("").parts): file.read_text("utf-8") for file in files}


# Read at import, so that an edit made while a program runs cannot file its old code under the new name.
_SOURCES = _read_sources()


@functools.cache
def _imports_of(module: str) -> list[str]:
    found = _IMPORT.findall(_SOURCES[module])
    named = [
        each for origin, names in found for each in (origin, *(f"{origin}.{n}" for n in re.findall(r"\w+", names)))
    ]
    return [each for each in named if each in _SOURCES]


@functools.cache
def source_digest(module: str) -> str:
    """Of a module of kernels or formulas, and of all those that it imports, however indirectly."""
    reached = [module] if module in _SOURCES else []
    for each in reached:
        reached += [other for other in dict.fromkeys(_imports_of(each)) if other not in reached]
    return hashlib.sha256("\0".join(_SOURCES[each] for each in reached).encode()).hexdigest()[:16]


@functools.cache
def folder() -> Path:
    """Where this version's kernels for this processor are kept."""
    config = numba.config
    root = Path(config.CACHE_DIR, "jitnet") if config.CACHE_DIR else Path(user_cache_dir("jitnet", False))
    target = (cpu.architecture(), cpu.name(), cpu.features(), cpu.vector_unit())
    compiler = (numba.__version__, llvmlite.__version__, config.BOUNDSCHECK, config.OPT, config.LOOP_VECTORIZE)
    own = (VERSION, *(_SOURCES[module] for module in _COMPILER))
    return root / f"kernels-{hashlib.sha256(repr((own, target, compiler)).encode()).hexdigest()[:16]}"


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


def read_or_make(name: str, make: Callable[[], bytes]) -> bytes:
    """A process that needs what another is compiling waits for that, though not for ever."""
    if code := read(name):
        return code
    import filelock  # slow to import, and not needed with a warm cache

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            _make_folder()
            held.enter_context(filelock.FileLock(folder() / f".{name}.lock", timeout=_MOST_SECONDS_TO_WAIT))
        if not (code := read(name)):
            write(name, code := make())
    return code


def require_writable() -> None:
    _write("trial", b"")


def _make_folder() -> None:
    if not folder().exists():
        folder().mkdir(parents=True, exist_ok=True)
        _prune()


def _write(name: str, code: bytes) -> None:
    _make_folder()
    with tempfile.TemporaryDirectory(dir=folder()) as scratch:
        draft = Path(scratch, name)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        os.replace(draft, folder() / name)


def _prune() -> None:
    for other in folder().parent.glob("kernels-*"):
        if other.stat().st_mtime < time.time() - _KEEP_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
