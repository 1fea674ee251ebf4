"""How much memory this process can hope for."""

import math
import os
import sys
from pathlib import Path

from jitnet.core.errors import TooLargeError

_QUOTAS = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]


def memory_limit() -> float:
    """In bytes: the least of the machine's memory, the container's quota and `ulimit -v`. Infinite if none is told."""
    if sys.platform == "win32":
        return math.inf
    import resource

    quotas = [path.read_text().strip() for path in _QUOTAS if path.exists()]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    return min(limit for limit in (*limits, *map(int, filter(str.isdigit, quotas))) if limit > 0)


def require_memory(count: float, what: str, mend: str) -> None:
    """Refuse what cannot fit. The system would grant it, and then kill the process as it is filled."""
    if count > 1e8 and count > (limit := memory_limit()):
        raise TooLargeError(f"{what} would take {describe_bytes(count)}, and there is {describe_bytes(limit)}. {mend}")


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"
