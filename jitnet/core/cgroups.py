"""The quotas that a container, Slurm or systemd has set for this process, on Linux."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for the process's group and each above it that sets a limit.

    A container sees its own group as the root, so the folders on the way there need not exist.
    """
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 has one tree for all
            for group in (PurePosixPath(own), *PurePosixPath(own).parents):
                files = [_MOUNT / (controllers and controller) / group.relative_to("/") / name for name in names]
                words = [word for file in files if file.exists() for word in file.read_text().split()]
                if words and all(map(str.isdigit, words)):
                    yield list(map(int, words))


def memory_quota() -> float:
    """In bytes."""
    return min((limit for limit, *_ in _settings("memory", "memory.max", "memory.limit_in_bytes")), default=math.inf)


def processor_quota() -> float:
    """In cores."""
    found = _settings("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((quota / period for quota, period in found), default=math.inf)
