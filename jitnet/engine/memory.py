"""Aligned arrays, and the packing of short-lived buffers into one."""

import contextlib
import ctypes
import math
import mmap
import platform
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from jitnet.core.errors import TooLargeError
from jitnet.core.memory_limit import describe_bytes

ALIGNMENT = 64
Key = TypeVar("Key", bound=Hashable)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def equal_parts(length: int, most: int) -> int:
    """The size of the fewest equal parts, none larger than `most`."""
    return -(-length // -(-length // most))


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line. Pages that are never written take no memory."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    try:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise TooLargeError(
            f"The system refused {describe_bytes(size)} more of memory. Use a smaller network or batch."
        ) from error
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def mapped_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros on pages of their own, which take no memory until they are written and go back to the system afterwards.

    The allocator behind `np.zeros` promises neither for arrays below some tens of megabytes.
    """
    pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only some systems have huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def trim_heap() -> None:
    """Give the heap's free pages back to the system. glibc keeps them for good otherwise."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Lifetime(NamedTuple):
    first: float
    last: float
    size: int


def place(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Byte offsets such that no two things alive at once overlap, and the bytes needed in all."""
    ordered = sorted(lifetimes.items(), key=lambda item: -item[1].size)
    firsts, lasts = np.array([(life.first, life.last) for _, life in ordered]).reshape(-1, 2).T.copy()
    starts, stops = np.zeros((2, len(ordered)), np.int64)
    for index, (_, life) in enumerate(ordered):  # each takes the lowest gap among the larger ones that it meets
        size = round_up(life.size, ALIGNMENT)
        (met,) = ((firsts[:index] <= life.last) & (lasts[:index] >= life.first)).nonzero()
        if len(met):
            # A gap lies between the k-th end and the next start, each in their own order.
            ends, following = np.sort(stops[met]), np.sort(starts[met])
            if following[0] < size:
                (gaps,) = (following[1:] - ends[:-1] >= size).nonzero()
                starts[index] = ends[gaps[0] if len(gaps) else -1]
        stops[index] = starts[index] + size
    return dict(zip((key for key, _ in ordered), starts.tolist(), strict=True)), int(stops.max(initial=0))
