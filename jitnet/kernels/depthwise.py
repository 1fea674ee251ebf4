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
    channels, lowest = weight.shape[1], splat(x, floor)
    for sample in range(len(x)):
        for w in range(len(origins)):
            for c in range(0, channels, lanes(x)):
                start, count = sample * x.shape[1] + origins[w] + c, channels - c
                value = load_first(bias, c, len(bias) - c)
                for tap in range(len(taps)):
                    value += load_first(x, start + taps[tap], count) * load_first(weight, tap * channels + c, count)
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
                        cell, value = (
                            start + origins.flat[w],
                            load_first(y, sample * y.shape[1] + w * channels + c, count),
                        )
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
