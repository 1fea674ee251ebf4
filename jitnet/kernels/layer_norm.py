"""Layer norm. Each loop takes a row's whole vectors and then the rest, so that only the rest needs a mask."""

import math

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.kernels.portable import add_first
from jitnet.kernels.vector import keep_first, lanes, load, load_first, splat, store, store_first, total


@helper
def _statistics(x: ndarray, row: int, width: int, eps: float) -> tuple[float, float, float]:
    """The row's first value, its mean's distance from that, and the inverse of its standard deviation.

    Sums are of differences from the first value, so a large mean costs no accuracy.
    """
    real, origin, rest = x.dtype.type, x.flat[row], width % lanes(x)
    end = row + width - rest
    last = load_first(x, end, rest) - origin
    even, odd = keep_first(last, rest), splat(x, 0)
    for i in range(row, end, lanes(x)):
        even, odd = odd, even + (load(x, i) - origin)
    mean = total(even + odd) * (real(1) / real(width))
    even, odd = keep_first((last - mean) * (last - mean), rest), splat(x, 0)
    for i in range(row, end, lanes(x)):
        deviation = load(x, i) - origin - mean
        even, odd = odd, even + deviation * deviation
    return origin, mean, real(1) / math.sqrt(total(even + odd) * (real(1) / real(width)) + eps)


@kernel
def layer_norm(
    x: ndarray, weight: ndarray, bias: ndarray, eps: float, normal: ndarray, inverse_std: ndarray, y: ndarray
) -> None:
    """`normal` gets x standardised along its last axis, and `inverse_std` one value for each such row.

    Both are empty if no backward pass follows.
    """
    width, rest = len(weight), len(weight) % lanes(x)
    whole, keeps = width - rest, normal.size > 0
    for row in range(0, x.size, width):
        origin, mean, scale = _statistics(x, row, width, eps)
        if keeps:
            inverse_std.flat[row // width] = scale
        for c in range(0, whole, lanes(x)):
            values = (load(x, row + c) - origin - mean) * scale
            if keeps:
                store(normal, row + c, values)
            store(y, row + c, values * load(weight, c) + load(bias, c))
        if rest:
            values = (load_first(x, row + whole, rest) - origin - mean) * scale
            if keeps:
                store_first(normal, row + whole, values, rest)
            store_first(y, row + whole, values * load_first(weight, whole, rest) + load_first(bias, whole, rest), rest)


@kernel
def layer_norm_gradient(
    normal: ndarray, inverse_std: ndarray, weight: ndarray, dy: ndarray, dx: ndarray, dweight: ndarray
) -> None:
    width, rest, real = len(weight), len(weight) % lanes(dy), dy.dtype.type
    whole, share = width - rest, real(1) / real(width)
    for index in range(inverse_std.size):
        row = index * width
        last_normal, last_dy = load_first(normal, row + whole, rest), load_first(dy, row + whole, rest)
        sums = last = last_dy * load_first(weight, whole, rest)
        products = last * last_normal
        for c in range(0, whole, lanes(dy)):
            values, gradient = load(normal, row + c), load(dy, row + c)
            store(dweight, c, load(dweight, c) + gradient * values)
            sums += gradient * load(weight, c)
            products += gradient * load(weight, c) * values
        mean, slope, scale = total(sums) * share, total(products) * share, inverse_std.flat[index]
        for c in range(0, whole, lanes(dy)):
            store(dx, row + c, (load(dy, row + c) * load(weight, c) - mean - load(normal, row + c) * slope) * scale)
        if rest:
            add_first(dweight, whole, last_dy * last_normal, rest)
            store_first(dx, row + whole, (last - mean - last_normal * slope) * scale, rest)
