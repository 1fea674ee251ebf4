"""Pooling in any number of dimensions. A thread takes one channel of one window."""

import math

from numpy import ndarray

from jitnet.cuda.runtime import add_at, all_threads, first_item, helper, twin_of
from jitnet.kernels import pooling as cpu


@helper
def _window_of(i: int, y: ndarray, windows: ndarray) -> tuple[int, int, int]:
    """For cell i of y: its sample, its window, and the window's first cell within that sample of x."""
    w, c = divmod(i % y.shape[1], y.shape[1] // len(windows))
    return i // y.shape[1], w, windows[w, 0] + c


@twin_of(cpu.max_pool)
def max_pool(x: ndarray, windows: ndarray, taps: ndarray, y: ndarray, winners: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        sample, w, start = _window_of(i, y, windows)
        best, winner = x[sample, start], windows[w, 1]
        for tap in range(windows[w, 1] + 1, windows[w, 2]):
            value = x[sample, start + taps[tap]]
            if value > best or math.isnan(value):
                best, winner = value, tap
        y.flat[i], winners.flat[i] = best, winner


@twin_of(cpu.scatter_to_winners)
def scatter_to_winners(y: ndarray, windows: ndarray, taps: ndarray, winners: ndarray, x: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        sample, _, start = _window_of(i, y, windows)
        add_at(x, (sample, start + taps[winners.flat[i]]), y.flat[i])


@twin_of(cpu.sum_windows)
def sum_windows(x: ndarray, windows: ndarray, taps: ndarray, scale: float, y: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        (sample, w, start), total = _window_of(i, y, windows), x.dtype.type(0)
        for tap in range(windows[w, 1], windows[w, 2]):
            total += x[sample, start + taps[tap]]
        y.flat[i] = total * scale


@twin_of(cpu.spread_windows)
def spread_windows(y: ndarray, windows: ndarray, taps: ndarray, scale: float, x: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        sample, w, start = _window_of(i, y, windows)
        for tap in range(windows[w, 1], windows[w, 2]):
            add_at(x, (sample, start + taps[tap]), y.flat[i] * scale)
