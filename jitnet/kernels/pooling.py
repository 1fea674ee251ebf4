"""Pooling in any number of dimensions. `windows` and `taps` come from `products.pooling`."""

from numpy import ndarray

from jitnet.core.compile import helper, kernel, portable_kernel
from jitnet.kernels.portable import own_samples, own_values
from jitnet.kernels.vector import (
    lanes,
    load_first,
    load_indices,
    splat,
    splat_index,
    store,
    store_first,
    where_equal,
    where_greater,
)


@helper
def _store_ahead(array: ndarray, offset: int, vector: ndarray, count: int) -> None:
    """Store `count` lanes where the cells after them are yet to be written: a whole vector is quicker."""
    if offset + lanes(array) <= array.size:
        store(array, offset, vector)
    else:
        store_first(array, offset, vector, count)


@kernel
def max_pool(x: ndarray, windows: ndarray, taps: ndarray, y: ndarray, winners: ndarray) -> None:
    """`winners` gets the position in `taps` of each window's first maximum."""
    channels, step = y.shape[1] // len(windows), lanes(x)
    out = 0
    for sample in range(len(x)):
        for w in range(len(windows)):
            origin, first, last = windows[w, 0], windows[w, 1], windows[w, 2]
            for c in range(0, channels, step):
                start, count = sample * x.shape[1] + origin + c, channels - c
                best, winner = load_first(x, start, count), splat_index(x, first)
                for tap in range(first + 1, last):
                    value = load_first(x, start + taps.flat[tap], count)
                    winner = where_greater(value, best, splat_index(x, tap), winner)
                    best = where_greater(value, best, value, best)
                if out + c + step <= y.size:
                    store(y, out + c, best)
                    store(winners, out + c, winner)
                else:
                    store_first(y, out + c, best, count)
                    store_first(winners, out + c, winner, count)
            out += channels


@kernel
def scatter_to_winners(y: ndarray, windows: ndarray, taps: ndarray, winners: ndarray, x: ndarray) -> None:
    """The adjoint of `max_pool`: add each value into the cell of x that won its window."""
    channels = y.shape[1] // len(windows)
    for sample in range(len(x)):
        for w in range(len(windows)):
            out = sample * y.shape[1] + w * channels
            start = sample * x.shape[1] + windows[w, 0]
            for c in range(channels):
                x.flat[start + taps.flat[winners.flat[out + c]] + c] += y.flat[out + c]


@kernel
def fill_from_winners(y: ndarray, windows: ndarray, taps: ndarray, winners: ndarray, x: ndarray) -> None:
    """`scatter_to_winners` into zeros, for windows that hold each cell of x once."""
    channels, step, zero = y.shape[1] // len(windows), lanes(x), splat(x, 0)
    for sample in range(len(x)):
        for w in range(len(windows)):
            for c in range(0, channels, step):
                at = sample * y.shape[1] + w * channels + c
                start = sample * x.shape[1] + windows[w, 0] + c
                value = load_first(y, at, channels - c)
                winner = load_indices(x, winners, at, channels - c)
                for tap in range(len(taps)):
                    chosen = where_equal(winner, splat_index(x, tap), value, zero)
                    store_first(x, start + taps.flat[tap], chosen, channels - c)


@kernel
def sum_windows(x: ndarray, windows: ndarray, taps: ndarray, scale: float, y: ndarray) -> None:
    """`scale` times the sum of each window."""
    channels, step = y.shape[1] // len(windows), lanes(x)
    out = 0
    for sample in range(len(x)):
        for w in range(len(windows)):
            for c in range(0, channels, step):
                start = sample * x.shape[1] + windows[w, 0] + c
                even = odd = splat(x, 0)
                for tap in range(windows[w, 1], windows[w, 2]):
                    even, odd = odd, even + load_first(x, start + taps.flat[tap], channels - c)
                _store_ahead(y, out + c, (even + odd) * splat(x, scale), channels - c)
            out += channels


@kernel
def spread_windows(y: ndarray, windows: ndarray, taps: ndarray, scale: float, x: ndarray) -> None:
    """The adjoint of `sum_windows`: add `scale` times each value into all the cells of its window."""
    channels, step = y.shape[1] // len(windows), lanes(x)
    for sample in range(len(x)):
        for w in range(len(windows)):
            for c in range(0, channels, step):
                start, count = sample * x.shape[1] + windows[w, 0] + c, channels - c
                share = load_first(y, sample * y.shape[1] + w * channels + c, count) * splat(x, scale)
                for tap in range(windows[w, 1], windows[w, 2]):
                    cell = start + taps.flat[tap]
                    store_first(x, cell, load_first(x, cell, count) + share, count)


@portable_kernel
def gather_from_winners(x: ndarray, windows: ndarray, taps: ndarray, winners: ndarray, y: ndarray) -> None:
    """The adjoint of `scatter_to_winners`."""
    channels = y.shape[1] // len(windows)
    for sample in own_samples(len(x)):
        for w in range(len(windows)):
            out = sample * y.shape[1] + w * channels
            start = sample * x.shape[1] + windows[w, 0]
            for c in own_values(channels):
                y.flat[out + c] = x.flat[start + taps.flat[winners.flat[out + c]] + c]
