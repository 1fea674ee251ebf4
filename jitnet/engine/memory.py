"""Aligned arrays, and the packing of short-lived buffers into one."""

import math
import mmap
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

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
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def reserved(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that only holds a range of addresses. Unlike `np.empty`, it never takes pages that are resident."""
    pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype).reshape(shape)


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
