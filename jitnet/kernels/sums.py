"""Vectorised sums along a stretch of an array. LLVM would not reorder a plain loop's additions."""

from numpy import ndarray

from jitnet.core.compile import helper
from jitnet.kernels.vector import lanes, load_first, splat, total


@helper
def row_sum(x: ndarray, start: int, length: int) -> float:
    sums = splat(x, 0)
    for i in range(0, length, lanes(x)):
        sums += load_first(x, start + i, length - i)
    return total(sums)


@helper
def row_dot(a: ndarray, a_start: int, b: ndarray, b_start: int, length: int) -> float:
    sums = splat(a, 0)
    for i in range(0, length, lanes(a)):
        sums += load_first(a, a_start + i, length - i) * load_first(b, b_start + i, length - i)
    return total(sums)
