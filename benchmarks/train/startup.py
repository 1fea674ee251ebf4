"""What jitnet's start is measured against."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_ONE_KERNEL = """
import numba
import numpy

@numba.njit(cache=True)
def total(x):
    return x.sum()

total(numpy.ones(4))
import os; os._exit(0)
"""


@contextlib.contextmanager
def empty_cache() -> Iterator[dict[str, str]]:
    """The environment of a process that finds no kernels."""
    with tempfile.TemporaryDirectory() as folder:
        yield {"NUMBA_CACHE_DIR": folder}


def bare_numba() -> float:
    """Seconds for a process to import Numba and call one cached kernel."""
    with empty_cache() as environment:
        script = Path(environment["NUMBA_CACHE_DIR"], "one_kernel.py")
        script.write_text(_ONE_KERNEL)
        for _ in ("to fill the cache", "to use it"):
            began = time.perf_counter()
            subprocess.run([sys.executable, script], env=os.environ | environment, check=True)
        return time.perf_counter() - began
