"""Convolution with one filter for each channel, where the tile would have only one column to work on.

Each result is a sum of *terms*: a cell of x times a row of the weight, which is (taps, channels). Padding is left out
of the terms, so nothing is copied, and the input's gradient is the same sum with other tables.
"""

from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.kernels.vector import claim_line, lanes, load, load_first, splat, store, store_first, where_greater

GROUP = 4  # positions that have the same terms, and share each load of the weights
FIRST_TERM, LAST_TERM, MEMBERS = range(3)
_AHEAD = 2048  # cells; the results are written in an order that the processor does not foresee
_GROUPS_IN_A_SUM = 64  # so that rounding stays small


class Stencil(NamedTuple):
    """A group with fewer members repeats its last."""

    groups: ndarray  # (first term, last term, members)
    origins: ndarray  # (groups, GROUP), in a sample of x
    results: ndarray  # the same in y
    terms: ndarray  # (offset from the origin, tap)


@helper
def _members(table: ndarray, group: int, start: int) -> tuple[int, int, int, int]:
    at = GROUP * group
    return start + table.flat[at], start + table.flat[at + 1], start + table.flat[at + 2], start + table.flat[at + 3]


@helper
def _two_vectors(x: ndarray, at: int, count: int) -> tuple:
    return load_first(x, at, count), load_first(x, at + lanes(x), count - lanes(x))


@helper
def _add_product(sums: tuple, left: tuple, right: tuple) -> tuple:
    return sums[0] + left[0] * right[0], sums[1] + left[1] * right[1]


@helper
def _gather_channels(
    x: ndarray, starts: tuple, terms: ndarray, weight: ndarray, c: int, count: int, ending: tuple, y: ndarray,
    places: tuple,
) -> None:  # fmt: skip
    bias, lowest = ending
    one = two = three = four = _two_vectors(bias, c, count if len(bias) else 0)
    for term in range(len(terms)):
        cell = terms.flat[2 * term] + c
        factors = _two_vectors(weight, terms.flat[2 * term + 1] * weight.shape[1] + c, count)
        one = _add_product(one, factors, _two_vectors(x, starts[0] + cell, count))
        two = _add_product(two, factors, _two_vectors(x, starts[1] + cell, count))
        three = _add_product(three, factors, _two_vectors(x, starts[2] + cell, count))
        four = _add_product(four, factors, _two_vectors(x, starts[3] + cell, count))
    _finish(y, places[0] + c, one, lowest, count)
    _finish(y, places[1] + c, two, lowest, count)
    _finish(y, places[2] + c, three, lowest, count)
    _finish(y, places[3] + c, four, lowest, count)


@helper
def _finish(y: ndarray, at: int, sums: tuple, lowest: object, count: int) -> None:
    claim_line(y, at + _AHEAD)
    store_first(y, at, where_greater(sums[0], lowest, sums[0], lowest), count)
    if count > lanes(y):
        store_first(y, at + lanes(y), where_greater(sums[1], lowest, sums[1], lowest), count - lanes(y))


@kernel
def gather(x: ndarray, stencil: Stencil, weight: ndarray, bias: ndarray, floor: float, y: ndarray) -> None:
    """`bias` may be empty."""
    channels, step, ending = weight.shape[1], 2 * lanes(x), (bias, splat(x, floor))
    whole = channels - channels % step
    for sample in range(len(x)):
        for group in range(len(stencil.groups)):
            terms = stencil.terms[stencil.groups[group, FIRST_TERM] : stencil.groups[group, LAST_TERM]]
            starts = _members(stencil.origins, group, sample * x.shape[1])
            places = _members(stencil.results, group, sample * y.shape[1])
            for c in range(0, whole, step):  # apart, so that these need no masks
                _gather_channels(x, starts, terms, weight, c, step, ending, y, places)
            if whole < channels:
                _gather_channels(x, starts, terms, weight, whole, channels - whole, ending, y, places)


@helper
def _add_channels(
    x: ndarray, starts: tuple, terms: ndarray, dy: ndarray, places: tuple, members: int, c: int, count: int,
    partial: ndarray,
) -> None:  # fmt: skip
    one, two = _two_vectors(dy, places[0] + c, count), _two_vectors(dy, places[1] + c, count)
    three, four = _two_vectors(dy, places[2] + c, count), _two_vectors(dy, places[3] + c, count)
    for term in range(len(terms)):
        cell, at = terms.flat[2 * term] + c, terms.flat[2 * term + 1] * partial.shape[1] + c
        sums = load(partial, at), load(partial, at + lanes(x))
        sums = _add_product(sums, one, _two_vectors(x, starts[0] + cell, count))
        if members > 1:
            sums = _add_product(sums, two, _two_vectors(x, starts[1] + cell, count))
        if members > 2:
            sums = _add_product(sums, three, _two_vectors(x, starts[2] + cell, count))
        if members > 3:
            sums = _add_product(sums, four, _two_vectors(x, starts[3] + cell, count))
        store(partial, at, sums[0])
        store(partial, at + lanes(x), sums[1])


@kernel
def add_weight_gradient(x: ndarray, stencil: Stencil, dy: ndarray, partial: ndarray, dw: ndarray) -> None:
    """`partial` is scratch like dw, but with rows of an even number of vectors."""
    channels, step, total = dw.shape[1], 2 * lanes(x), len(x) * len(stencil.groups)
    whole, sample, group = channels - channels % step, 0, 0
    for first in range(0, total, _GROUPS_IN_A_SUM):
        for i in range(partial.size):
            partial.flat[i] = 0
        for _ in range(min(_GROUPS_IN_A_SUM, total - first)):
            terms = stencil.terms[stencil.groups[group, FIRST_TERM] : stencil.groups[group, LAST_TERM]]
            starts = _members(stencil.origins, group, sample * x.shape[1])
            places, members = _members(stencil.results, group, sample * dy.shape[1]), stencil.groups[group, MEMBERS]
            plain = whole if members == GROUP else 0
            for c in range(0, plain, step):
                _add_channels(x, starts, terms, dy, places, GROUP, c, step, partial)
            for c in range(plain, channels, step):
                _add_channels(x, starts, terms, dy, places, members, c, channels - c, partial)
            sample, group = (sample, group + 1) if group + 1 < len(stencil.groups) else (sample + 1, 0)
        for tap in range(len(dw)):
            for c in range(channels):
                dw.flat[tap * channels + c] += partial.flat[tap * partial.shape[1] + c]
