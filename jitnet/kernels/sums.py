"""Vectorised sums and maxima along a stretch of an array. LLVM would not reorder a plain loop's additions."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic
from numpy import ndarray

from jitnet.core.compile import helper
from jitnet.kernels import emit
from jitnet.kernels.vector import lanes, largest, load, load_first, splat, total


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


@intrinsic
def _larger_magnitude(_: Any, peak: Any, values: Any) -> Any:
    """Lane by lane, where `peak` has no sign. Compared as integers, NaN is the largest of all."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        bits = peak.dtype.bitwidth
        integers = ir.VectorType(ir.IntType(bits), peak.lanes)
        left, right = (builder.bitcast(each, integers) for each in given)
        right = builder.and_(right, integers([(1 << (bits - 1)) - 1] * peak.lanes))
        name = f"llvm.smax.v{peak.lanes}i{bits}"
        return builder.bitcast(emit.call_intrinsic(builder, name, integers, left, right), given[0].type)

    return peak(peak, values), generate


@helper
def largest_magnitude(x: ndarray, start: int, count: int) -> float:
    """The largest magnitude among `count` values, or NaN."""
    step, stop = lanes(x), start + count
    even = odd = splat(x, 0)
    whole = stop - count % (2 * step)
    for i in range(start, whole, 2 * step):
        even, odd = _larger_magnitude(even, load(x, i)), _larger_magnitude(odd, load(x, i + step))
    for i in range(whole, stop, step):
        even = _larger_magnitude(even, load_first(x, i, stop - i))
    return largest(_larger_magnitude(even, odd))
