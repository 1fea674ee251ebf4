"""Kernels that compare values: sorting along rows, and the maxima of segments."""

import numpy as np
from numpy import ndarray

from jitnet.core.compile import helper, portable_kernel
from jitnet.kernels.portable import own_cells, own_samples, own_values
from jitnet.kernels.strided import position_of


@helper
def _comes_later(x: ndarray, row: int, a: int, b: int, descending: int) -> bool:
    """Of two positions in a row. NaN counts as the largest value, and equal values keep their order."""
    low, high = (x.flat[row + a], x.flat[row + b]) if descending else (x.flat[row + b], x.flat[row + a])
    if (low < high) | ((high != high) & (low == low)):
        return True
    return ((low == high) | ((low != low) & (high != high))) & (a > b)


@helper
def _sift_down(x: ndarray, row: int, descending: int, y: ndarray, heap: int, size: int, place: int, new: int) -> None:
    """Put a position into a heap of them at `place` or below. The heap's top is the one that comes last."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _comes_later(
            x, row, int(y.flat[heap + child + 1]), int(y.flat[heap + child]), descending
        ):
            child += 1
        if not _comes_later(x, row, int(y.flat[heap + child]), new, descending):
            break
        y.flat[heap + place], place = y.flat[heap + child], child
    y.flat[heap + place] = new


@portable_kernel
def first_in_order(x: ndarray, length: int, count: int, descending: int, y: ndarray) -> None:
    """The positions of the first `count` values in each sorted row. A heap of that size is all that it needs."""
    for line in own_cells(x.size // length):
        row, heap = line * length, line * count
        for i in range(count - 1, -1, -1):
            _sift_down(x, row, descending, y, heap, count, i, i)
        limit = x.flat[row + int(y.flat[heap])]
        for i in range(count, length):
            is_out = x.flat[row + i] <= limit if descending else x.flat[row + i] >= limit  # as most are
            if not is_out and _comes_later(x, row, int(y.flat[heap]), i, descending):
                _sift_down(x, row, descending, y, heap, count, 0, i)
                limit = x.flat[row + int(y.flat[heap])]
        for size in range(count - 1, 0, -1):
            moved, y.flat[heap + size] = int(y.flat[heap + size]), y.flat[heap]
            _sift_down(x, row, descending, y, heap, size, 0, moved)


@portable_kernel
def first_by_counting(x: ndarray, length: int, count: int, descending: int, y: ndarray) -> None:
    """The same for short rows. Counting the values that come before each one has no branches, and vectorizes."""
    for line in own_cells(x.size // length):
        row = line * length
        for i in range(length):
            own, rank = x.flat[row + i], np.int32(0)
            for j in range(length):
                other = x.flat[row + j]
                low, high = (own, other) if descending else (other, own)
                is_tied = (low == high) | ((low != low) & (high != high))
                is_before = (low < high) | ((high != high) & (low == low)) | (is_tied & (np.int32(j) < np.int32(i)))
                rank = np.int32(rank + is_before)
            if rank < count:
                y.flat[line * count + rank] = i


@portable_kernel
def segment_maxima(x: ndarray, indices: ndarray, sizes: tuple, lowest: float, y: ndarray) -> None:
    """x and the indices are (any number, length, inner), and y has `count` in place of the length."""
    length, count, inner = sizes
    for outer in own_samples(y.size // (count * inner)):
        for segment in range(outer * count, (outer + 1) * count):
            for i in own_values(inner):
                y.flat[segment * inner + i] = lowest
        for row in range(outer * length, (outer + 1) * length):
            for i in own_values(inner):
                value = x.flat[row * inner + i]
                cell = (outer * count + position_of(indices.flat[row * inner + i], count)) * inner + i
                y.flat[cell] = value if (value > y.flat[cell]) | (value != value) else y.flat[cell]
