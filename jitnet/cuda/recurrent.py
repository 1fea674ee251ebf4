"""The loops over time. A block takes one sample through all the steps, so one launch does the whole sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.cells import cell_steps
from jitnet.cuda.runtime import (
    THREADS,
    TILE,
    Kernel,
    all_blocks,
    all_threads,
    barrier,
    block,
    first_item,
    helper,
    kernel,
    thread,
)
from jitnet.cuda.steps import length_of
from jitnet.kernels.recurrent import StepProduct


@helper
def _column_of(x: ndarray, start: int, packed: ndarray, column: int) -> float:
    """One cell of a row of x times the packed weights."""
    total = x.dtype.type(0)
    for k in range(packed.shape[1]):
        total += x.flat[start + k] * packed[column // TILE, k, column % TILE]
    return total


@helper
def _clear_from(x: ndarray, sample: int, first: int) -> None:
    for i in range(first + thread(), x.shape[1], THREADS):
        x[sample, i] = 0


def recur(dtype: np.dtype, step_forward: Callable[..., Any], kept_per_unit: int) -> Kernel:
    forward = cell_steps(dtype)[step_forward.__name__]

    @kernel
    def recur(
        tile: int,
        x: ndarray,
        lengths: ndarray,
        from_input: StepProduct,
        from_state: StepProduct,
        reverse: int,
        is_carried: int,
        input_sums: ndarray,
        hidden_sums: ndarray,
        h: ndarray,
        c: ndarray,
        before: ndarray,
        kept: ndarray,
        y: ndarray,
    ) -> None:
        n, features, width = h.shape[1], len(from_input.x_depth), input_sums.shape[1]
        steps = x.shape[1] // features
        for sample in range(block(), len(x), all_blocks()):
            length = length_of(lengths, sample, steps)
            _clear_from(before, sample, length * n)
            _clear_from(y, sample, length * n)
            for turn in range(length):
                place = sample * steps + (length - 1 - turn if reverse else turn)
                for j in range(thread(), width, THREADS):
                    input_sums[sample, j] = from_input.bias[j] + _column_of(x, place * features, from_input.packed, j)
                    hidden_sums[sample, j] = from_state.bias[j] + _column_of(h, sample * n, from_state.packed, j)
                barrier()
                for j in range(thread(), n, THREADS):
                    old = before.flat[place * n + j] = h[sample, j]
                    cell = c[sample, j] if c.shape[1] else old
                    h[sample, j], cell = forward(
                        input_sums, hidden_sums, sample * width + j, n, old, cell, kept, place * kept_per_unit * n + j
                    )
                    if c.shape[1]:
                        c[sample, j] = cell
                    if y.shape[1]:
                        y.flat[place * n + j] = h[sample, j]
                barrier()

    return recur


def recur_backward(dtype: np.dtype, step_backward: Callable[..., Any], gates: int, kept_per_unit: int) -> Kernel:
    backward = cell_steps(dtype)[step_backward.__name__]

    @kernel
    def recur_backward(
        tile: int,
        dy: ndarray,
        lengths: ndarray,
        to_state: StepProduct,
        reverse: int,
        is_carried: int,
        before: ndarray,
        kept: ndarray,
        dh: ndarray,
        dc: ndarray,
        d_input_sums: ndarray,
        d_hidden_sums: ndarray,
    ) -> None:
        n, zero = dh.shape[1], dh.dtype.type(0)
        steps = before.shape[1] // n
        for sample in range(block(), len(dh), all_blocks()):
            length = length_of(lengths, sample, steps)
            _clear_from(d_input_sums, sample, length * gates * n)
            _clear_from(d_hidden_sums, sample, length * gates * n)
            for turn in range(length):
                place = sample * steps + (turn if reverse else length - 1 - turn)
                for j in range(thread(), n, THREADS):
                    pull = dh[sample, j] + (dy.flat[place * n + j] if dy.shape[1] else zero)
                    cell = dc[sample, j] if dc.shape[1] else zero
                    own, old = place * kept_per_unit * n + j, before.flat[place * n + j]
                    dh[sample, j], cell = backward(
                        kept, own, n, old, pull, cell, d_input_sums, d_hidden_sums, place * gates * n + j
                    )
                    if dc.shape[1]:
                        dc[sample, j] = cell
                barrier()
                for j in range(thread(), n, THREADS):
                    dh[sample, j] += _column_of(d_hidden_sums, place * gates * n, to_state.packed, j)

    return recur_backward


def step_jacobians(dtype: np.dtype, step_backward: Callable[..., Any], gates: int) -> Kernel:
    backward = cell_steps(dtype)[step_backward.__name__]

    @kernel
    def step_jacobians(
        before: ndarray,
        kept: ndarray,
        seeds: ndarray,
        within_unit: ndarray,
        by_input_sums: ndarray,
        by_hidden_sums: ndarray,
    ) -> None:
        n, real = before.shape[1], before.dtype.type
        parts = by_input_sums.shape[1] // (gates * n)
        for i in range(first_item(), before.size * parts, all_threads()):
            (sample, part), j = divmod(i // n, parts), i % n
            dh, dc = backward(
                kept,
                sample * kept.shape[1] + j,
                n,
                before[sample, j],
                real(1 - part),
                real(part),
                by_input_sums,
                by_hidden_sums,
                i // n * gates * n + j,
            )
            within_unit[sample, part * parts * n + j] = dh
            if parts == 2:
                within_unit[sample, (2 * part + 1) * n + j] = dc

    return step_jacobians
