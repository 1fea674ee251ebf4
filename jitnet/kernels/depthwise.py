"""Convolution with one filter for each channel, where the tile would have only one column to work on.

`origins` has the offset of each window in a padded sample, `taps` those of a window's cells, and the weight is
(taps, channels).
"""

from numpy import ndarray

from jitnet.core.compile import kernel
from jitnet.kernels.vector import lanes, load_first, splat, store_first, where_greater

_WINDOWS = 64  # that stay in cache while each tap takes its turn


@kernel
def gather(
    x: ndarray, origins: ndarray, taps: ndarray, weight: ndarray, bias: ndarray, floor: float, y: ndarray
) -> None:
    """`bias` may be empty."""
    channels = weight.shape[1]
    lowest = splat(x, floor)
    last = len(origins) - 1
    for sample in range(len(x)):
        # Four windows at a time share each load of the weights. At the end, the last window is done again.
        for first in range(0, len(origins), 4):
            windows = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
            starts = origins[windows[0]], origins[windows[1]], origins[windows[2]], origins[windows[3]]
            for c in range(0, channels, lanes(x)):
                count = channels - c
                one = two = three = four = load_first(bias, c, len(bias) - c)
                for tap in range(len(taps)):
                    cell = sample * x.shape[1] + taps.flat[tap] + c
                    factor = load_first(weight, tap * channels + c, count)
                    one += load_first(x, cell + starts[0], count) * factor
                    two += load_first(x, cell + starts[1], count) * factor
                    three += load_first(x, cell + starts[2], count) * factor
                    four += load_first(x, cell + starts[3], count) * factor
                for w, value in ((windows[0], one), (windows[1], two), (windows[2], three), (windows[3], four)):
                    store_first(
                        y, sample * y.shape[1] + w * channels + c, where_greater(value, lowest, value, lowest), count
                    )


@kernel
def scatter(y: ndarray, origins: ndarray, taps: ndarray, weight: ndarray, x: ndarray) -> None:
    """Add the adjoint of `gather` into x."""
    channels = weight.shape[1]
    for sample in range(len(x)):
        for first in range(0, len(origins), _WINDOWS):
            for tap in range(len(taps)):
                for c in range(0, channels, lanes(x)):
                    start, count = sample * x.shape[1] + taps[tap] + c, channels - c
                    factor = load_first(weight, tap * channels + c, count)
                    for w in range(first, min(first + _WINDOWS, len(origins))):
                        cell = start + origins.flat[w]
                        value = load_first(y, sample * y.shape[1] + w * channels + c, count)
                        store_first(x, cell, load_first(x, cell, count) + value * factor, count)


@kernel
def add_weight_gradient(x: ndarray, origins: ndarray, taps: ndarray, dy: ndarray, dw: ndarray) -> None:
    channels = dw.shape[1]
    for sample in range(len(x)):
        for first in range(0, len(origins), _WINDOWS):
            for tap in range(len(taps)):
                for c in range(0, channels, lanes(x)):
                    start, count = sample * x.shape[1] + taps[tap] + c, channels - c
                    even = odd = splat(x, 0)
                    for w in range(first, min(first + _WINDOWS, len(origins))):
                        gradient = load_first(dy, sample * dy.shape[1] + w * channels + c, count)
                        even, odd = odd, even + load_first(x, start + origins.flat[w], count) * gradient
                    store_first(dw, tap * channels + c, load_first(dw, tap * channels + c, count) + (even + odd), count)
