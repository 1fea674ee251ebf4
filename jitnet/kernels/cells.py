"""One step of each recurrent cell for one sample, on either device, with PyTorch's equations and gate order.

All arguments are rows, which may run on beyond the cells that are used; only `h` and `dh` tell the number of units.
`input_sums` and `hidden_sums` are the gates' sums from the input and from the state, biases included.
`h` and `c` are the state, changed in place; `dh` and `dc` are its gradients, likewise. A backward step leaves in `dh`
only what does not pass through the recurrent weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

from numpy import ndarray

from jitnet.core.compile import helper
from jitnet.formulas.math import gate
from jitnet.kernels.portable import own_units
from jitnet.kernels.squashing import tanh
from jitnet.kernels.vector import lanes, load_first, splat, store_first


@dataclass(frozen=True)
class Cell:
    gates: int
    kept: int  # values that the backward step needs, for each unit
    forward: Callable[..., None]
    backward: Callable[..., None]
    has_own_hidden_gradient: bool = False  # otherwise `d_hidden_sums` is `d_input_sums`


@helper
def _squash_sum(a: ndarray, b: ndarray, y: ndarray, first: int, n: int, is_gate: bool) -> None:
    for i in own_units(n, lanes(y)):
        total = load_first(a, first + i, n - i) + load_first(b, first + i, n - i)
        store_first(y, first + i, gate(total) if is_gate else tanh(total), n - i)


@helper
def tanh_forward(input_sums: ndarray, hidden_sums: ndarray, h: ndarray, c: ndarray, kept: ndarray) -> None:
    _squash_sum(input_sums, hidden_sums, h, 0, len(h), False)
    for i in own_units(len(h), lanes(h)):
        store_first(kept, i, load_first(h, i, len(h) - i), len(h) - i)


@helper
def tanh_backward(kept: ndarray, before: ndarray, dh: ndarray, dc: ndarray, d_input_sums: ndarray, _: ndarray) -> None:
    for i in own_units(len(dh), 1):
        d_input_sums[i], dh[i] = dh[i] - dh[i] * kept[i] * kept[i], 0


@helper
def relu_forward(input_sums: ndarray, hidden_sums: ndarray, h: ndarray, c: ndarray, kept: ndarray) -> None:
    for i in own_units(len(h), 1):
        total, zero = input_sums[i] + hidden_sums[i], h.dtype.type(0)
        h[i] = kept[i] = zero if total < zero else total


@helper
def relu_backward(kept: ndarray, before: ndarray, dh: ndarray, dc: ndarray, d_input_sums: ndarray, _: ndarray) -> None:
    for i in own_units(len(dh), 1):
        d_input_sums[i], dh[i] = dh[i] if kept[i] > dh.dtype.type(0) else dh.dtype.type(0), 0


@helper
def gru_forward(input_sums: ndarray, hidden_sums: ndarray, h: ndarray, c: ndarray, kept: ndarray) -> None:
    """Keeps the reset gate, the update gate, the candidate and the candidate's sum from the state."""
    n = len(h)
    for index in range(2):
        _squash_sum(input_sums, hidden_sums, kept, index * n, n, True)
    for i in own_units(n, lanes(h)):
        count = n - i
        from_state = load_first(hidden_sums, 2 * n + i, count)
        candidate = tanh(load_first(input_sums, 2 * n + i, count) + from_state * load_first(kept, i, count))
        store_first(h, i, candidate + load_first(kept, n + i, count) * (load_first(h, i, count) - candidate), count)
        store_first(kept, 2 * n + i, candidate, count)
        store_first(kept, 3 * n + i, from_state, count)


@helper
def gru_backward(
    kept: ndarray, before: ndarray, dh: ndarray, dc: ndarray, d_input_sums: ndarray, d_hidden_sums: ndarray
) -> None:
    n, one = len(dh), splat(dh, 1)
    for i in own_units(n, lanes(dh)):
        count = n - i
        reset = load_first(kept, i, count)
        update = load_first(kept, n + i, count)
        candidate = load_first(kept, 2 * n + i, count)
        gradient = load_first(dh, i, count)
        d_candidate = gradient * (one - update) * (one - candidate * candidate)
        d_reset = d_candidate * load_first(kept, 3 * n + i, count) * reset * (one - reset)
        d_update = gradient * (load_first(before, i, count) - candidate) * update * (one - update)
        store_first(d_input_sums, i, d_reset, count)
        store_first(d_input_sums, n + i, d_update, count)
        store_first(d_input_sums, 2 * n + i, d_candidate, count)
        store_first(d_hidden_sums, i, d_reset, count)
        store_first(d_hidden_sums, n + i, d_update, count)
        store_first(d_hidden_sums, 2 * n + i, d_candidate * reset, count)
        store_first(dh, i, gradient * update, count)


@helper
def lstm_forward(input_sums: ndarray, hidden_sums: ndarray, h: ndarray, c: ndarray, kept: ndarray) -> None:
    """Keeps the input, forget, candidate and output gates, the cell before the step and tanh of the cell after it."""
    n = len(h)
    for index in range(4):
        _squash_sum(input_sums, hidden_sums, kept, index * n, n, index != 2)
    for i in own_units(n, lanes(h)):
        count = n - i
        before = load_first(c, i, count)
        written = load_first(kept, i, count) * load_first(kept, 2 * n + i, count)
        cell = load_first(kept, n + i, count) * before + written
        squashed = tanh(cell)
        store_first(h, i, load_first(kept, 3 * n + i, count) * squashed, count)
        store_first(c, i, cell, count)
        store_first(kept, 4 * n + i, before, count)
        store_first(kept, 5 * n + i, squashed, count)


@helper
def lstm_backward(kept: ndarray, before: ndarray, dh: ndarray, dc: ndarray, d_input_sums: ndarray, _: ndarray) -> None:
    n, one = len(dh), splat(dh, 1)
    for i in own_units(n, lanes(dh)):
        count = n - i
        write = load_first(kept, i, count)
        forget = load_first(kept, n + i, count)
        candidate = load_first(kept, 2 * n + i, count)
        read = load_first(kept, 3 * n + i, count)
        squashed = load_first(kept, 5 * n + i, count)
        gradient = load_first(dh, i, count)
        d_cell = load_first(dc, i, count) + gradient * read * (one - squashed * squashed)
        store_first(d_input_sums, i, d_cell * candidate * write * (one - write), count)
        store_first(d_input_sums, n + i, d_cell * load_first(kept, 4 * n + i, count) * forget * (one - forget), count)
        store_first(d_input_sums, 2 * n + i, d_cell * write * (one - candidate * candidate), count)
        store_first(d_input_sums, 3 * n + i, gradient * squashed * read * (one - read), count)
        store_first(dc, i, d_cell * forget, count)
        store_first(dh, i, splat(dh, 0), count)


TANH = Cell(1, 1, tanh_forward, tanh_backward)
RELU = Cell(1, 1, relu_forward, relu_backward)
GRU = Cell(3, 4, gru_forward, gru_backward, has_own_hidden_gradient=True)
LSTM = Cell(4, 6, lstm_forward, lstm_backward)
