"""How much memory this process can hope for."""

import os
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/memory.max")


def memory_limit() -> float:
    """In bytes: the machine's memory, or the container's quota if that is less. Infinite where neither is told."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")]
    if _QUOTA.exists() and (quota := _QUOTA.read_text().strip()).isdigit():
        limits.append(int(quota))
    return min(limits)


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"
