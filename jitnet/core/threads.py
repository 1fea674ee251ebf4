"""How many threads a step uses."""

import contextlib
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from numba import config

from jitnet.core import checks

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_chosen: int | None = None
_chosen_here: ContextVar[int | None] = ContextVar("threads", default=None)


def _default_threads() -> int:
    """Numba counts the cores that this process may use, but knows neither `OMP_NUM_THREADS` nor container quotas."""
    limits = [config.NUMBA_NUM_THREADS]
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit():
        limits.append(int(requested))
    if _CPU_QUOTA.exists():
        quota, period = _CPU_QUOTA.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def get_threads() -> int:
    """The number of threads that work is divided among."""
    global _chosen
    if _chosen is None:
        _chosen = _default_threads()
    return _chosen_here.get() or _chosen


def set_threads(threads: int) -> None:
    """Divide work among `threads` threads from now on. No more than `NUMBA_NUM_THREADS` run at once."""
    global _chosen
    _chosen = checks.integer("threads", threads)


@contextlib.contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Within the block, and only in this thread. None changes nothing."""
    token = _chosen_here.set(_chosen_here.get() if threads is None else checks.integer("threads", threads))
    try:
        yield
    finally:
        _chosen_here.reset(token)
