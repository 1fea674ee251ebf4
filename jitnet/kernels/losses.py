"""Element-wise losses, and the sum that turns any loss's values into one number.

A sample has no weights (all are one), one weight, or one for each of its equal parts, such as steps in time.
"""

import math
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from jitnet.core.compile import helper, kernel, kernel_family, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.copies import SUM_BLOCK
from jitnet.kernels.driver import HALT, NOT_FINITE
from jitnet.kernels.portable import own_cells, step_of
from jitnet.kernels.sums import row_dot, row_sum

HAS_NON_FINITE, HAS_NAN = range(2)  # the places in `times` of `note_if_not_finite`
_SHORT_SUM = 256  # values summed in the network's precision before they go into float64


@helper
def weight_of(weights: ndarray, sample: int, position: int, positions: int) -> float:
    if weights.shape[1] == 0:
        return weights.dtype.type(1)
    return weights[sample, position * weights.shape[1] // positions]


@kernel_family
def compare(function: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., None]:
    def compare(
        here: Here, output: ndarray, target: ndarray, weights: ndarray, scales: ndarray, options: tuple,
        losses: ndarray, gradient: ndarray,
    ) -> None:  # fmt: skip
        real = output.dtype.type
        length = output.size // max(weights.size, 1)
        for part in range(max(weights.size, 1)):
            weight = weights.flat[part] if weights.size else real(1)
            scale, first = weight * scales[here.step], part * length
            for i in range(first, first + length):
                # A target of zero weight may be NaN.
                losses.flat[i] = (
                    weight * real(function(output.flat[i], target.flat[i], *options)) if weight else real(0)
                )
                gradient.flat[i] = (
                    scale * real(derivative(output.flat[i], target.flat[i], *options)) if weight else real(0)
                )

    return compare


@kernel
def add_total(values: ndarray, running: ndarray) -> None:
    for start in range(0, values.size, _SHORT_SUM):
        running[0] += row_sum(values, start, min(_SHORT_SUM, values.size - start))


@portable_kernel
def record_loss(here: Here, shard_totals: ndarray, totals: ndarray, counters: ndarray) -> None:
    """Note this step's total, and halt the replay before its update if that is not finite."""
    for _ in own_cells(1):
        total = 0.0
        for shard in range(len(shard_totals)):
            total += shard_totals[shard, 0]
        totals[step_of(here)] = total
        if not math.isfinite(total):
            counters[HALT] = NOT_FINITE


@kernel
def halt_if_huge(here: Here, gradients: ndarray, counters: ndarray) -> None:
    """Halt the replay if the squares in one of blocks `start` to `stop` overflow, as they would in an optimizer."""
    for start in range(here.start * SUM_BLOCK, here.stop * SUM_BLOCK, SUM_BLOCK):
        if not math.isfinite(row_dot(gradients, start, gradients, start, min(SUM_BLOCK, len(gradients) - start))):
            counters[HALT] = NOT_FINITE


@portable_kernel
def note_if_not_finite(x: ndarray, clock: ndarray, times: ndarray) -> None:
    """`times` gets the clock's count when x first holds a value that is not finite, and when it first holds NaN."""
    for i in own_cells(x.size):
        if x.flat[i] - x.flat[i] != 0:
            for kind in range(2 if x.flat[i] != x.flat[i] else 1):
                if times[kind] == 0:
                    clock[0] += 1
                    times[kind] = clock[0]
