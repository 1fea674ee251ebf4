"""How many threads a step uses."""

import functools
import math
import os
from contextlib import AbstractContextManager
from contextvars import ContextVar

from numba import config

from jitnet.core import cgroups, checks
from jitnet.core.scopes import setting

_chosen: int | None = None
_sharers = 1
_chosen_here: ContextVar[int | None] = ContextVar("threads", default=None)


def _default_threads(sharers: int = 1) -> int:
    """Numba counts the cores that this process may use, but knows neither `OMP_NUM_THREADS` nor container quotas."""
    limits = [config.NUMBA_NUM_THREADS, *([len(usable_cores()) // sharers] if sharers > 1 else [])]
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit():
        limits.append(int(requested))
    if math.isfinite(quota := cgroups.processor_quota()):
        limits.append(math.ceil(quota / sharers))
    return max(1, min(limits))


_cached_default = functools.cache(_default_threads)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_cores(processes: int) -> None:
    """Make the default a fair share, among this many processes on the same cores."""
    global _sharers
    _sharers = processes


def get_threads() -> int:
    """The number of threads that work is divided among."""
    return _chosen_here.get() or _chosen or _cached_default(_sharers)


def set_threads(threads: int) -> None:
    """Divide work among `threads` threads from now on. No more than `NUMBA_NUM_THREADS` run at once."""
    global _chosen
    _chosen = checks.integer("threads", threads)


def using_threads(threads: int | None) -> AbstractContextManager[None]:
    """Within the block, and only in this thread. None changes nothing."""
    return setting(_chosen_here, _chosen_here.get() if threads is None else checks.integer("threads", threads))
