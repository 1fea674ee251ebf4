"""Element-wise losses, and the sum that turns any loss's values into one number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import STEP, add_at, all_threads, first_item, helper, twin_of
from jitnet.kernels import losses as cpu
from jitnet.kernels.driver import HALT, NOT_FINITE

PARTIAL_SUMS = 256  # of one total, each of which ends in an atomic addition


@helper
def weight_of(weights: ndarray, position: int, positions: int) -> float:
    """`position` counts through the whole batch, which has `positions`."""
    return weights.flat[position // (positions // weights.size)] if weights.size else weights.dtype.type(1)


@twin_of(cpu.compare)
def compare(dtype: np.dtype, function: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., None]:
    term, slope = on_gpu(function, dtype), on_gpu(derivative, dtype)

    def compare(
        here: ndarray,
        output: ndarray,
        target: ndarray,
        weights: ndarray,
        scales: ndarray,
        options: tuple,
        losses: ndarray,
        gradient: ndarray,
    ) -> None:
        for i in range(first_item(), output.size, all_threads()):
            losses.flat[i] = gradient.flat[i] = 0
            weight = weight_of(weights, i, output.size)
            if weight != 0:  # a target of zero weight may be NaN
                losses.flat[i] = weight * term(output.flat[i], target.flat[i], *options)
                gradient.flat[i] = weight * scales[here[STEP]] * slope(output.flat[i], target.flat[i], *options)

    return compare


@twin_of(cpu.add_total)
def add_total(values: ndarray, running: ndarray) -> None:
    for first in range(first_item(), min(values.size, PARTIAL_SUMS), all_threads()):
        total = 0.0
        for i in range(first, values.size, PARTIAL_SUMS):
            total += np.float64(values.flat[i])
        add_at(running, 0, total)


@twin_of(cpu.halt_if_huge)
def halt_if_huge(here: ndarray, gradients: ndarray, counters: ndarray) -> None:
    for i in range(first_item(), len(gradients), all_threads()):
        if not math.isfinite(gradients[i] * gradients[i]):
            counters[HALT] = NOT_FINITE
