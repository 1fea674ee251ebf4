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
        given: ndarray, fed_back: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        kept.flat[k] = tanh(given.flat[at] + fed_back.flat[at])
        return kept.flat[k], c

    def tanh_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_given: ndarray, _: ndarray, at: int
    ) -> tuple:
        d_given.flat[at] = dh - dh * kept.flat[k] * kept.flat[k]
        return real(0), dc

    def relu_forward(
        given: ndarray, fed_back: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        total = given.flat[at] + fed_back.flat[at]
        kept.flat[k] = real(0) if total < real(0) else total
        return kept.flat[k], c

    def relu_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_given: ndarray, _: ndarray, at: int
    ) -> tuple:
        d_given.flat[at] = dh if kept.flat[k] > real(0) else real(0)
        return real(0), dc

    def gru_forward(given: ndarray, fed_back: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int) -> tuple:
        reset = gate(given.flat[at] + fed_back.flat[at])
        update = gate(given.flat[at + n] + fed_back.flat[at + n])
        candidate = tanh(given.flat[at + 2 * n] + reset * fed_back.flat[at + 2 * n])
        kept.flat[k], kept.flat[k + n] = reset, update
        kept.flat[k + 2 * n], kept.flat[k + 3 * n] = candidate, fed_back.flat[at + 2 * n]
        return candidate + update * (h - candidate), c

    def gru_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_given: ndarray, d_fed_back: ndarray, at: int
    ) -> tuple:
        reset = kept.flat[k]
        update = kept.flat[k + n]
        candidate = kept.flat[k + 2 * n]
        one = real(1)
        d_candidate = dh * (one - update) * (one - candidate * candidate)
        d_given.flat[at] = d_fed_back.flat[at] = d_candidate * kept.flat[k + 3 * n] * reset * (one - reset)
        d_given.flat[at + n] = d_fed_back.flat[at + n] = dh * (before - candidate) * update * (one - update)
        d_given.flat[at + 2 * n], d_fed_back.flat[at + 2 * n] = d_candidate, d_candidate * reset
        return dh * update, dc

    def lstm_forward(
        given: ndarray, fed_back: ndarray, at: int, n: int, h: Any, c: Any, kept: ndarray, k: int
    ) -> tuple:
        for index in range(4):
            total = given.flat[at + index * n] + fed_back.flat[at + index * n]
            kept.flat[k + index * n] = tanh(total) if index == 2 else gate(total)
        after = kept.flat[k + n] * c + kept.flat[k] * kept.flat[k + 2 * n]
        kept.flat[k + 4 * n], kept.flat[k + 5 * n] = c, tanh(after)
        return kept.flat[k + 3 * n] * kept.flat[k + 5 * n], after

    def lstm_backward(
        kept: ndarray, k: int, n: int, before: Any, dh: Any, dc: Any, d_given: ndarray, _: ndarray, at: int
    ) -> tuple:
        write = kept.flat[k]
        forget = kept.flat[k + n]
        candidate = kept.flat[k + 2 * n]
        one = real(1)
        read, squashed = kept.flat[k + 3 * n], kept.flat[k + 5 * n]
        d_cell = dc + dh * read * (one - squashed * squashed)
        d_given.flat[at] = d_cell * candidate * write * (one - write)
        d_given.flat[at + n] = d_cell * kept.flat[k + 4 * n] * forget * (one - forget)
        d_given.flat[at + 2 * n] = d_cell * write * (one - candidate * candidate)
        d_given.flat[at + 3 * n] = dh * squashed * read * (one - read)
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
