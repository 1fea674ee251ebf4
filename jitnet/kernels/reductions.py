"""Sums and maxima along the middle axis of an array of (any number, count, inner)."""

from numpy import int32, ndarray

from jitnet.core.compile import helper, kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.portable import own_cells, place_in_replay
from jitnet.kernels.sums import row_sum
from jitnet.kernels.vector import fetch_line, lanes, largest, load, load_first, splat, store_first, where_greater

_ROWS_AT_A_TIME = 64  # at most; they stay in cache while each vector of columns has its turn, and rounding stays small
_CELLS_AT_A_TIME = 1024


@helper
def _add_rows(x: ndarray, first: int, last: int, inner: int, sums: ndarray, to: int) -> None:
    block = min(max(4 * _CELLS_AT_A_TIME // inner, 8), _ROWS_AT_A_TIME) * inner
    for start in range(first, last, block):
        stop, ahead = min(start + block, last), start + block
        for c in range(0, inner, lanes(x)):
            even = odd = splat(x, 0)
            for row in range(start + c, stop, inner):
                fetch_line(x, ahead)
                ahead += lanes(x)
                even, odd = odd, even + load_first(x, row, inner - c)
            store_first(sums, to + c, load_first(sums, to + c, inner - c) + (even + odd), inner - c)


@kernel
def add_column_sums(x: ndarray, sums: ndarray) -> None:
    """sums (channels,) += the sum of x (samples, positions × channels) over samples and positions."""
    _add_rows(x, 0, x.size, len(sums), sums, 0)


@kernel
def sums(x: ndarray, count: int, inner: int, y: ndarray) -> None:
    for to in range(0, y.size, inner):
        if inner == 1:
            total = 0.0
            for start in range(0, count, _CELLS_AT_A_TIME):
                total += row_sum(x, to * count + start, min(_CELLS_AT_A_TIME, count - start))
            y.flat[to] = total
        else:
            for c in range(0, inner, lanes(x)):
                store_first(y, to + c, splat(x, 0), inner - c)
            _add_rows(x, to * count, (to + inner) * count, inner, y, to)


@helper
def row_maximum(x: ndarray, start: int, length: int) -> float:
    """NaN counts as the largest."""
    best = x.flat[start]
    if length < lanes(x):
        for i in range(start + 1, start + length):
            best = x.flat[i] if (x.flat[i] > best) | (x.flat[i] != x.flat[i]) else best
        return best
    most = load(x, start + length - lanes(x))
    for i in range(start, start + length - lanes(x), lanes(x)):
        most = where_greater(load(x, i), most, load(x, i), most)
    return largest(most)


@kernel
def keep_classes(here: Here, scores: ndarray, kept: ndarray) -> None:
    """Like `copies.keep_samples`, but it keeps only the position of the first of each row's largest scores."""
    classes = scores.shape[1] // kept.shape[1]
    for row in range(len(scores) * kept.shape[1]):
        start, first = row * classes, int32(classes)
        best = row_maximum(scores, start, classes)
        for c in range(classes):
            score = scores.flat[start + c]
            first = min(first, int32(c if (score == best) | (score != score) else classes))
        kept.flat[place_in_replay(here, 0, len(scores)) * kept.shape[1] + row] = first


@kernel
def maxima(x: ndarray, count: int, inner: int, y: ndarray) -> None:
    for to in range(0, y.size, inner):
        if inner == 1:
            y.flat[to] = row_maximum(x, to * count, count)
            continue
        for c in range(0, inner, lanes(x)):
            most = load_first(x, to * count + c, inner - c)
            for row in range(to * count + c + inner, (to + inner) * count, inner):
                values = load_first(x, row, inner - c)
                most = where_greater(values, most, values, most)
            store_first(y, to + c, most, inner - c)


@portable_kernel
def integer_maxima(x: ndarray, count: int, inner: int, y: ndarray) -> None:
    for to in own_cells(y.size):
        first = to // inner * count * inner + to % inner
        best = x.flat[first]
        for i in range(1, count):
            best = max(best, x.flat[first + i * inner])
        y.flat[to] = best


@portable_kernel
def running_sums(x: ndarray, count: int, inner: int, backwards: int, y: ndarray) -> None:
    for line in own_cells(x.size // count):
        first, total = line // inner * count * inner + line % inner, x.dtype.type(0)
        for i in range(count):
            cell = first + (count - 1 - i if backwards else i) * inner
            total += x.flat[cell]
            y.flat[cell] = total
