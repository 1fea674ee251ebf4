"""The loops over time. A block takes one sample through all the steps, so one launch does the whole sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.portable import clear_from, own_units
from jitnet.cuda.runtime import TILE, all_blocks, barrier, block, helper, twin_of
from jitnet.kernels import recurrent as cpu
from jitnet.kernels.recurrent import StepProduct
from jitnet.kernels.steps import length_of as length_on_cpu

length_of = on_gpu(length_on_cpu, np.dtype(np.int64))


@helper
def _column_of(x: ndarray, start: int, packed: ndarray, column: int) -> float:
    """One cell of a row of x times the packed weights."""
    total = x.dtype.type(0)
    for k in range(packed.shape[1]):
        total += x.flat[start + k] * packed[column // TILE, k, column % TILE]
    return total


@twin_of(cpu.recur)
def recur(dtype: np.dtype, step_forward: Callable[..., Any], kept_per_unit: int) -> Callable[..., None]:
    forward = on_gpu(step_forward, dtype)

    def recur(
        tile: int, x: ndarray, lengths: ndarray, from_input: StepProduct, from_state: StepProduct, reverse: int,
        is_carried: int, input_sums: ndarray, hidden_sums: ndarray, h: ndarray, c: ndarray, before: ndarray,
        kept: ndarray, y: ndarray,
    ) -> None:  # fmt: skip
        n, features = h.shape[1], len(from_input.x_depth)
        steps, width = x.shape[1] // features, hidden_sums.shape[1]
        has_sums = input_sums.shape[1] > width
        for sample in range(block(), len(x), all_blocks()):
            length = length_of(lengths, sample, steps)
            clear_from(before, sample, length * n)
            clear_from(y, sample, length * n)
            for turn in range(length):
                step = length - 1 - turn if reverse else turn
                row = (sample * steps + step) * features
                for j in own_units(width, 1):
                    if not has_sums:
                        input_sums[sample, j] = from_input.bias[j] + _column_of(x, row, from_input.packed, j)
                    hidden_sums[sample, j] = from_state.bias[j] + _column_of(h, sample * n, from_state.packed, j)
                for j in own_units(n, 1):
                    before[sample, step * n + j] = h[sample, j]
                barrier()
                own = kept[sample, step * kept_per_unit * n :]
                forward(input_sums[sample, step * width * has_sums :], hidden_sums[sample], h[sample], c[sample], own)
                for j in own_units(n if y.shape[1] else 0, 1):
                    y[sample, step * n + j] = h[sample, j]
                barrier()

    return recur


@twin_of(cpu.recur_backward)
def recur_backward(
    dtype: np.dtype, step_backward: Callable[..., Any], gates: int, kept_per_unit: int
) -> Callable[..., None]:
    backward = on_gpu(step_backward, dtype)

    def recur_backward(
        tile: int, dy: ndarray, lengths: ndarray, to_state: StepProduct, reverse: int, is_carried: int,
        before: ndarray, kept: ndarray, dh: ndarray, dc: ndarray, d_input_sums: ndarray, d_hidden_sums: ndarray,
    ) -> None:  # fmt: skip
        n = dh.shape[1]
        steps = before.shape[1] // n
        for sample in range(block(), len(dh), all_blocks()):
            length = length_of(lengths, sample, steps)
            clear_from(d_input_sums, sample, length * gates * n)
            clear_from(d_hidden_sums, sample, length * gates * n)
            for turn in range(length):
                step = turn if reverse else length - 1 - turn
                for j in own_units(n if dy.shape[1] else 0, 1):
                    dh[sample, j] += dy[sample, step * n + j]
                own, old = kept[sample, step * kept_per_unit * n :], before[sample, step * n :]
                at = step * gates * n
                backward(own, old, dh[sample], dc[sample], d_input_sums[sample, at:], d_hidden_sums[sample, at:])
                barrier()
                for j in own_units(n, 1):
                    dh[sample, j] += _column_of(d_hidden_sums, (sample * steps + step) * gates * n, to_state.packed, j)

    return recur_backward
