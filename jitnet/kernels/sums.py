"""Vectorised sums and maxima along a stretch of an array. LLVM would not reorder a plain loop's additions."""

from typing import Any

from llvmlite import ir
from numba import types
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


@intrinsic
def _larger_bits(_: Any, peak: Any, values: Any, is_signed: Any) -> Any:
    """Lane by lane, as integers. Signed, the largest positive float wins; unsigned, the lowest negative one."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        integers = ir.VectorType(ir.IntType(peak.dtype.bitwidth), peak.lanes)
        left, right = (builder.bitcast(each, integers) for each in given[:2])
        is_larger = builder.select(
            given[2], *(compare(">", left, right) for compare in (builder.icmp_signed, builder.icmp_unsigned))
        )
        return builder.bitcast(builder.select(is_larger, left, right), given[0].type)

    return peak(peak, values, types.boolean), generate


@helper
def range_of_products(x: ndarray, start: int, factors: ndarray) -> tuple[Any, Any]:
    """The least and the largest of zero and `x[start + i] * factors[i]`. A NaN makes one of the two NaN."""
    step, count = lanes(x), len(factors)
    low, high, whole = splat(x, -0.0), splat(x, 0), count - count % step
    for i in range(0, whole, step):
        values = load(x, start + i) * load(factors, i)
        low, high = _larger_bits(low, values, False), _larger_bits(high, values, True)
    rest = load_first(x, start + whole, count - whole) * load_first(factors, whole, count - whole)
    return -largest(_larger_bits(low, rest, False) * -1), largest(_larger_bits(high, rest, True))
