"""How much memory this process can hope for."""

import sys

from jitnet.core import cgroups
from jitnet.core.errors import TooLargeError


def memory_limit() -> float:
    """In bytes: the least of the machine's memory, the quota of the container or job, and `ulimit -v`."""
    import psutil  # here, since only large requests need it

    limits = [psutil.virtual_memory().total, cgroups.memory_quota()]
    if sys.platform != "win32":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(count: float, what: str, hint: str) -> None:
    """Refuse what cannot fit. The system would grant it, and then kill the process as it is filled."""
    if count > 1e8 and count > (limit := memory_limit()):
        raise TooLargeError(f"{what} would take {describe_bytes(count)}, and there is {describe_bytes(limit)}. {hint}")


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"
