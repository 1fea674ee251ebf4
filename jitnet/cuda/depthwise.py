"""Convolutions in which each channel has its own filter."""

from numpy import ndarray

from jitnet.cuda.losses import PARTIAL_SUMS
from jitnet.cuda.runtime import add_at, all_threads, first_item, twin_of
from jitnet.kernels import depthwise as cpu


@twin_of(cpu.gather)
def gather(
    x: ndarray, origins: ndarray, taps: ndarray, weight: ndarray, bias: ndarray, floor: float, y: ndarray
) -> None:
    for i in range(first_item(), y.size, all_threads()):
        sample = i // y.shape[1]
        position, c = divmod(i % y.shape[1], weight.shape[1])
        total = bias[c] if len(bias) else x.dtype.type(0)
        for tap in range(len(taps)):
            total += x[sample, origins[position] + taps[tap] + c] * weight[tap, c]
        y.flat[i] = floor if total < floor else total


@twin_of(cpu.scatter)
def scatter(y: ndarray, origins: ndarray, taps: ndarray, weight: ndarray, x: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        sample = i // y.shape[1]
        position, c = divmod(i % y.shape[1], weight.shape[1])
        for tap in range(len(taps)):
            add_at(x, (sample, origins[position] + taps[tap] + c), y.flat[i] * weight[tap, c])


@twin_of(cpu.add_weight_gradient)
def add_weight_gradient(x: ndarray, origins: ndarray, taps: ndarray, dy: ndarray, dw: ndarray) -> None:
    channels, rows = dw.shape[1], len(x) * len(origins)
    for item in range(first_item(), min(rows, PARTIAL_SUMS) * dw.size, all_threads()):
        (tap, c), total = divmod(item % dw.size, channels), x.dtype.type(0)
        for row in range(item // dw.size, rows, PARTIAL_SUMS):
            total += x[row // len(origins), origins[row % len(origins)] + taps[tap] + c] * dy.flat[row * channels + c]
        add_at(dw, (tap, c), total)
