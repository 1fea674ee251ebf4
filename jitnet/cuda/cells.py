"""One step of each recurrent cell for one unit, with the CPU's layout of what is kept.

An array comes with the offset of the unit's first cell in it; those of its gates are `n` apart.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import helper
from jitnet.formulas import math as formulas


def cell_steps(dtype: np.dtype) -> dict[str, Callable[..., Any]]:
    """By the names of the CPU's."""
    gate = on_gpu(formulas.gate, dtype)
    tanh = on_gpu(formulas.tanh, dtype)
    real = dtype.type

    def tanh_forward(
        input_sums: ndarray, hidden_sums: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        kept.flat[k] = tanh(input_sums.flat[at] + hidden_sums.flat[at])
        return kept.flat[k], c

    def tanh_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_input_sums: ndarray, _: ndarray, at: int
    ) -> tuple:
        d_input_sums.flat[at] = dh - dh * kept.flat[k] * kept.flat[k]
        return real(0), dc

    def relu_forward(
        input_sums: ndarray, hidden_sums: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        total = input_sums.flat[at] + hidden_sums.flat[at]
        kept.flat[k] = real(0) if total < real(0) else total
        return kept.flat[k], c

    def relu_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_input_sums: ndarray, _: ndarray, at: int
    ) -> tuple:
        d_input_sums.flat[at] = dh if kept.flat[k] > real(0) else real(0)
        return real(0), dc

    def gru_forward(
        input_sums: ndarray, hidden_sums: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        reset = gate(input_sums.flat[at] + hidden_sums.flat[at])
        update = gate(input_sums.flat[at + n] + hidden_sums.flat[at + n])
        candidate = tanh(input_sums.flat[at + 2 * n] + reset * hidden_sums.flat[at + 2 * n])
        kept.flat[k], kept.flat[k + n] = reset, update
        kept.flat[k + 2 * n], kept.flat[k + 3 * n] = candidate, hidden_sums.flat[at + 2 * n]
        return candidate + update * (h - candidate), c

    def gru_backward(
        kept: ndarray,
        k: int,
        n: int,
        before: Any,
        dh: Any,
        dc: Any,
        d_input_sums: ndarray,
        d_hidden_sums: ndarray,
        at: int,
    ) -> tuple:
        reset = kept.flat[k]
        update = kept.flat[k + n]
        candidate = kept.flat[k + 2 * n]
        one = real(1)
        d_candidate = dh * (one - update) * (one - candidate * candidate)
        d_input_sums.flat[at] = d_hidden_sums.flat[at] = d_candidate * kept.flat[k + 3 * n] * reset * (one - reset)
        d_input_sums.flat[at + n] = d_hidden_sums.flat[at + n] = dh * (before - candidate) * update * (one - update)
        d_input_sums.flat[at + 2 * n], d_hidden_sums.flat[at + 2 * n] = d_candidate, d_candidate * reset
        return dh * update, dc

    def lstm_forward(
        input_sums: ndarray, hidden_sums: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        for index in range(4):
            total = input_sums.flat[at + index * n] + hidden_sums.flat[at + index * n]
            kept.flat[k + index * n] = tanh(total) if index == 2 else gate(total)
        after = kept.flat[k + n] * c + kept.flat[k] * kept.flat[k + 2 * n]
        kept.flat[k + 4 * n], kept.flat[k + 5 * n] = c, tanh(after)
        return kept.flat[k + 3 * n] * kept.flat[k + 5 * n], after

    def lstm_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_input_sums: ndarray, _: ndarray, at: int
    ) -> tuple:
        write = kept.flat[k]
        forget = kept.flat[k + n]
        candidate = kept.flat[k + 2 * n]
        one = real(1)
        read, squashed = kept.flat[k + 3 * n], kept.flat[k + 5 * n]
        d_cell = dc + dh * read * (one - squashed * squashed)
        d_input_sums.flat[at] = d_cell * candidate * write * (one - write)
        d_input_sums.flat[at + n] = d_cell * kept.flat[k + 4 * n] * forget * (one - forget)
        d_input_sums.flat[at + 2 * n] = d_cell * write * (one - candidate * candidate)
        d_input_sums.flat[at + 3 * n] = dh * squashed * read * (one - read)
        return real(0), d_cell * forget

    steps = (
        tanh_forward,
        tanh_backward,
        relu_forward,
        relu_backward,
        gru_forward,
        gru_backward,
        lstm_forward,
        lstm_backward,
    )
    return {step.__name__: helper(step) for step in steps}
