"""PyTorch's recurrent modules: as layers where they start from zeros, and otherwise as a loop of operations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.layers import linear
from jitnet.interop.pytorch.noise import dropped
from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.shapes import joined, selected, sliced, stacked
from jitnet.interop.pytorch.translation import Translation, handles
from jitnet.interop.pytorch.values import Value, aligned, whole
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import BATCH

_KEYS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _step(t: Translation, cell: str, from_input: Value, state: Sequence[Value], weight: Any, bias: Any) -> list[Value]:
    given = [from_input, linear(t, state[0], weight, bias), state[-1]]
    (a, b, last), frame = aligned(given, [[-1]] * 3)
    if cell == "lstm":
        i, f, g, o = ops.split(a + b, 4, -1)
        c = ops.sigmoid(f) * last + ops.sigmoid(i) * ops.tanh(g)
        results = [ops.sigmoid(o) * ops.tanh(c), c]
    elif cell == "gru":
        (ar, az, an), (br, bz, bn) = ops.split(a, 3, -1), ops.split(b, 3, -1)
        n = ops.tanh(an + ops.sigmoid(ar + br) * bn)
        results = [n + ops.sigmoid(az + bz) * (last - n)]
    else:
        results = [getattr(ops, cell)(a + b)]
    return [frame.value(each, -1) for each in results]


@handles("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(t: Translation, x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    cell, state = name_of(t.node.target).split("_")[-2], list(map(t.value, hx if isinstance(hx, Sequence) else [hx]))
    results = _step(t, cell, linear(t, x, w_ih, b_ih), state, w_hh, b_hh)
    return results if cell == "lstm" else results[0]


@handles("recur")
def _recur(
    t: Translation, cell: str, x: Any, first: Sequence[Any], weights: Sequence[Any], has_biases: bool, layers: int,
    dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> list[Any]:  # fmt: skip
    keys, ends = _KEYS[: 2 + 2 * has_biases], ["", "_reverse"][: 1 + bidirectional]
    if len(weights) != layers * len(ends) * len(keys):
        raise ConversionError("jitnet has no proj_size")
    x, given = t.value(x).picking([0, 1, 2] if batch_first else [1, 0, 2]), iter(weights)
    if BATCH in x.factors(1):
        raise ConversionError("it would recur over the batch. Is batch_first as it should be?")
    used = {user.args[1] for user in t.node.users if user.users}
    are_zeros = all(isinstance(each, Value) and each.node in t.zeros for each in first)
    finals: list[Sequence[Value]] = []
    for depth in range(layers):
        x = dropped(t, x, dropout, train) if depth else x
        own = {(key, end): next(given) for end in ends for key in keys}
        path = t.weights.path_of({f"{key}_l{depth}{end}": each for (key, end), each in own.items()})
        if path and are_zeros and 2 not in used and x.axes[0] == (0,):
            only_last = bidirectional and depth == layers - 1 and 0 not in used
            x, last = _as_layer(t, cell, x, own, f"{path}.{depth}", only_last)
        else:
            starts = [[selected(t.value(each), 0, len(finals) + way) for each in first] for way in range(len(ends))]
            x, last = _as_loop(t, cell, x, own, starts)
        finals += last
    states = [stacked(t, part, 0) for part in zip(*finals, strict=True)]
    return [x and x.picking([0, 1, 2] if batch_first else [1, 0, 2]), *states, None]


def _as_layer(
    t: Translation, cell: str, x: Value, own: Mapping[tuple[str, str], Any], name: str, only_last: bool
) -> tuple[Any, list[list[Value]]]:
    ends, (rows, units) = list(dict.fromkeys(end for _, end in own)), own["weight_hh", ""].shape
    # Biases that the module does without are zeros here, and stay so.
    tensors = {key + end: own.get((key, end), torch.zeros(rows)) for end in ends for key in _KEYS}
    options: dict[str, Any] = {"units": units, "return_sequences": not only_last}
    kind, options = (cell, options) if cell in ("lstm", "gru") else ("rnn", options | {"nonlinearity": cell})
    kind, options = ("bidirectional", {"layer": {"type": kind, **options}}) if len(ends) > 1 else (kind, options)
    layer: Any = t.weights.layer(kind, tensors, f"{name}.last" if only_last else name, **options)
    y = whole(layer(aligned([x], [[1, 2]])[0][0]), channels=2 - only_last)
    ways = [y] if len(ends) == 1 else [sliced(y, -1, 0, units), sliced(y, -1, units, None)]
    lasts = [[each if only_last else selected(each, 1, step)] for each, step in zip(ways, (-1, 0), strict=False)]
    return None if only_last else y, lasts


def _as_loop(
    t: Translation, cell: str, x: Value, own: Mapping[tuple[str, str], Any], starts: Sequence[Sequence[Value]]
) -> tuple[Value, list[Any]]:
    ways, lasts = [], []
    for end, first in zip(("", "_reverse"), starts, strict=False):
        from_input = linear(t, x, own["weight_ih", end], own.get(("bias_ih", end)))
        weights = own["weight_hh", end], own.get(("bias_hh", end))
        every_step, last = _one_way(t, cell, from_input, first, weights, reverse=bool(end))
        ways.append(every_step)
        lasts.append(last)
    return joined(t, ways, -1), lasts


def _one_way(
    t: Translation, cell: str, from_input: Value, first: Sequence[Value], weights: tuple[Any, Any], *, reverse: bool
) -> tuple[Value, list[Value]]:
    (sums, *state), frame = aligned([from_input, *first], [[1, 2], *[[1]] * len(first)])
    sums = ops.moveaxis(sums, -2, 1)
    zeros = ops.zeros_like(sums[:, 0, ..., : first[0].dims[1]])

    def step(state: Sequence[Node], now: Node) -> Any:
        old = [frame.value(each, -1) for each in state]
        new = _step(t, cell, frame.value(now, -1), old, *weights)
        nodes = aligned([old[0], *new], [[1]] * (1 + len(new)))[0][1:]
        return nodes, nodes[0]

    last, every_step = ops.scan(step, [zeros + each for each in state], sums, reverse=reverse)
    return frame.value(ops.moveaxis(every_step, 1, -2), 1, 2), [frame.value(each, -1) for each in last]
