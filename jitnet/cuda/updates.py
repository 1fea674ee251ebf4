"""An optimizer's step as one kernel over the flat buffers."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import STEP, THREADS, add_at, all_threads, first_item, helper, twin_of
from jitnet.formulas import math as formulas
from jitnet.kernels import orthogonal
from jitnet.kernels import updates as cpu
from jitnet.kernels.driver import HALT, NOT_FINITE
from jitnet.kernels.updates import (
    APPLY,
    CARRY,
    CLIP_NORM,
    CLIP_VALUE,
    COEFFICIENTS,
    DECAY_BIASES,
    L1,
    L2,
    SCALE,
    SHARE,
    SHRINK,
)


def _argument_builder(slots: int, coefficients: int) -> Callable[..., tuple]:
    """Makes a rule's arguments. A tuple cannot grow in a loop, so each member has a function that adds it."""

    def first_two(w: Any, g: Any, arrays: tuple, i: int, settings: ndarray) -> tuple:
        return w, g

    def longer(shorter: Callable[..., tuple], position: int) -> Callable[..., tuple]:
        def with_slot(w: Any, g: Any, arrays: tuple, i: int, settings: ndarray) -> tuple:
            return shorter(w, g, arrays, i, settings) + (arrays[1 + position][i],)  # noqa: RUF005

        def with_coefficient(w: Any, g: Any, arrays: tuple, i: int, settings: ndarray) -> tuple:
            return shorter(w, g, arrays, i, settings) + (settings[COEFFICIENTS + position - slots],)  # noqa: RUF005

        return helper(with_slot if position < slots else with_coefficient)

    return functools.reduce(longer, range(slots + coefficients), helper(first_two))


def _result_storer(slots: int) -> Callable[..., None]:
    def only_weight(arrays: tuple, i: int, results: Any) -> None:
        arrays[0][i] = results

    def none(arrays: tuple, i: int, results: tuple) -> None:
        pass

    def longer(shorter: Callable[..., None], position: int) -> Callable[..., None]:
        def store(arrays: tuple, i: int, results: tuple) -> None:
            shorter(arrays, i, results)
            arrays[position][i] = results[position]

        return helper(store)

    return functools.reduce(longer, range(1 + slots), helper(none)) if slots else helper(only_weight)


@helper
def _cells_in(segments: ndarray, index: int, used: ndarray) -> int:
    """Of a segment; or of its used rows, if it is a sparse table."""
    return used[0, 0] * (segments[index, 3] // (used.shape[1] - 1)) if len(used) else segments[index, 3]


@helper
def _place_of(segments: ndarray, index: int, used: ndarray, cell: int) -> int:
    """Where one of those cells lies in the flat buffers."""
    width = segments[index, 3] // (used.shape[1] - 1) if len(used) else 0
    return segments[index, 2] + (used[0, 1 + cell // width] * width + cell % width if width else cell)


@twin_of(cpu.update)
def update(dtype: np.dtype, rule: Callable[..., Any], coefficient_count: int) -> Callable[..., None]:
    slots = len(inspect.signature(rule).parameters) - 2 - coefficient_count
    formula, clip, sign = (on_gpu(each, dtype) for each in (rule, formulas.clip, formulas.sign))
    arguments_for = _argument_builder(slots, coefficient_count)
    store = _result_storer(slots)

    def update(
        here: ndarray, segments: ndarray, used: ndarray, table: ndarray, squares: ndarray, gradients: ndarray,
        arrays: tuple,
    ) -> None:  # fmt: skip
        settings, real = table[here[STEP]], gradients.dtype.type
        scale, limit = settings[SCALE], settings[CLIP_VALUE]
        if len(squares):
            scale *= min(real(1), settings[CLIP_NORM] / (real(math.sqrt(squares[0, 0])) * scale + real(1e-6)))
        for index in range(len(segments) if settings[APPLY] else 0):
            decays = real(1) if segments[index, 4] else settings[DECAY_BIASES]
            l1 = decays * settings[L1]
            l2 = decays * settings[L2]
            shrink = decays * settings[SHRINK]
            for cell in range(first_item(), _cells_in(segments, index, used), all_threads()):
                i = _place_of(segments, index, used, cell)
                w = arrays[0][i]
                gradient = clip(scale * gradients[i], -limit, limit) + l2 * w + l1 * sign(w)
                store(arrays, i, formula(*arguments_for(w - shrink * w, gradient, arrays, i, settings)))

    return update


@twin_of(cpu.halt_unless_finite)
def halt_unless_finite(
    here: ndarray, segments: ndarray, used: ndarray, gradients: ndarray, halted: ndarray, counters: ndarray
) -> None:
    for index in range(len(segments)):
        for cell in range(first_item(), _cells_in(segments, index, used), all_threads()):
            if not math.isfinite(gradients[_place_of(segments, index, used, cell)]):
                halted[0], counters[HALT] = here[STEP], NOT_FINITE


@twin_of(cpu.accumulate)
def accumulate(here: ndarray, segments: ndarray, table: ndarray, gradients: ndarray, sums: ndarray) -> None:
    carry, share = table[here[STEP], CARRY], table[here[STEP], SHARE]
    for index in range(len(segments)):
        for i in range(segments[index, 2] + first_item(), segments[index, 2] + segments[index, 3], all_threads()):
            sums[i] = share * gradients[i] + (sums[i] if carry else carry)


@twin_of(cpu.add_squares)
def add_squares(here: ndarray, segments: ndarray, used: ndarray, gradients: ndarray, running: ndarray) -> None:
    total, threads = 0.0, min(all_threads(), 16 * THREADS)  # each of which ends in an atomic addition
    for index in range(len(segments) if first_item() < threads else 0):
        for i in range(segments[index, 2] + first_item(), segments[index, 2] + segments[index, 3], threads):
            total += np.float64(gradients[i]) * np.float64(gradients[i])
    if total:
        add_at(running, 0, total)


@twin_of(orthogonal.descend)
def descend(here: ndarray, table: ndarray, column: int, factor: float, direction: ndarray, weight: ndarray) -> None:
    if table[here[STEP], cpu.APPLY]:
        for i in range(first_item(), weight.size, all_threads()):
            weight.flat[i] -= factor * table[here[STEP], column] * direction.flat[i]
