"""Aligned arrays, and the packing of short-lived buffers into one."""

import math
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


class Lifetime(NamedTuple):
    first: float
    last: float
    size: int


def place(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Byte offsets such that no two things alive at once overlap, and the bytes needed in all."""
    placed: list[tuple[int, int, Lifetime]] = []
    offsets = {}
    for key, life in sorted(lifetimes.items(), key=lambda item: -item[1].size):
        offset, size = 0, round_up(life.size, ALIGNMENT)
        for start, stop, other in sorted(placed):
            if other.first <= life.last and life.first <= other.last:
                if offset + size <= start:
                    break
                offset = max(offset, stop)
        placed.append((offset, offset + size, life))
        offsets[key] = offset
    return offsets, max((stop for _, stop, _ in placed), default=0)
