"""How many threads a step uses."""

import math
import os
from pathlib import Path

from numba import config

from jitnet.core import checks

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_chosen: int | None = None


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
    return _chosen


def set_threads(threads: int) -> None:
    """Divide work among `threads` threads from now on. No more than `NUMBA_NUM_THREADS` run at once."""
    global _chosen
    _chosen = checks.integer("threads", threads)
