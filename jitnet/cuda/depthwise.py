"""Convolutions in which each channel has its own filter."""

from numpy import ndarray

from jitnet.cuda.losses import PARTIAL_SUMS
from jitnet.cuda.runtime import add_at, all_threads, first_item, twin_of
from jitnet.kernels import depthwise as cpu
from jitnet.kernels.depthwise import FIRST_TERM, GROUP, LAST_TERM, MEMBERS, Stencil


@twin_of(cpu.gather)
def gather(x: ndarray, stencil: Stencil, weight: ndarray, bias: ndarray, floor: float, y: ndarray) -> None:
    (groups, origins, results, terms), channels = stencil, weight.shape[1]
    for i in range(first_item(), len(x) * origins.size * channels, all_threads()):
        (sample, place), c = divmod(i // channels, origins.size), i % channels
        group, member = divmod(place, GROUP)
        if member < groups[group, MEMBERS]:
            total = bias[c] if len(bias) else x.dtype.type(0)
            for term in range(groups[group, FIRST_TERM], groups[group, LAST_TERM]):
                total += x[sample, origins[group, member] + terms[term, 0] + c] * weight[terms[term, 1], c]
            y[sample, results[group, member] + c] = floor if total < floor else total


@twin_of(cpu.add_weight_gradient)
def add_weight_gradient(x: ndarray, stencil: Stencil, dy: ndarray, partial: ndarray, dw: ndarray) -> None:
    (groups, origins, results, terms), channels, rows = stencil, dw.shape[1], len(x) * len(stencil.groups)
    for item in range(first_item(), min(rows, PARTIAL_SUMS) * dw.size, all_threads()):
        (tap, c), total = divmod(item % dw.size, channels), x.dtype.type(0)
        for row in range(item // dw.size, rows, PARTIAL_SUMS):
            sample, group = divmod(row, len(groups))
            for term in range(groups[group, FIRST_TERM], groups[group, LAST_TERM]):
                for member in range(groups[group, MEMBERS] if terms[term, 1] == tap else 0):
                    cell = origins[group, member] + terms[term, 0] + c
                    total += x[sample, cell] * dy[sample, results[group, member] + c]
        add_at(dw, (tap, c), total)
