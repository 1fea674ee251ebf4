"""Recurrent loops in ONNX's operations. With lengths, the padding of their input must be zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ir.nodes import Node
from jitnet.kernels import cells
from jitnet.primitives.recurrence import CellRecurrence, LinearRecurrence

# For each cell: ONNX's name, which of PyTorch's gates comes at each of its places, and its options
_CELLS: dict[cells.Cell, tuple[str, list[int], dict[str, Any]]] = {
    cells.TANH: ("RNN", [0], {"activations": ["Tanh"]}),
    cells.RELU: ("RNN", [0], {"activations": ["Relu"]}),
    cells.GRU: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    cells.LSTM: ("LSTM", [0, 3, 1, 2], {}),
}


def write_recurrence(g: OnnxGraph, node: Node, x: str, lengths: str | None = None) -> str:
    weights = [each.op.parameter.outside_view(each.op.parameter.value) for each in node.inputs[1:5]]
    write: Any = _with_cell if isinstance(node.op, CellRecurrence) else _with_modes
    return write(g, node.op, weights, x, lengths)


def _with_cell(g: OnnxGraph, op: CellRecurrence, weights: Sequence[np.ndarray], x: str, lengths: str | None) -> str:
    kind, order, of_cell = _CELLS[op.cell]
    w, r, *biases = (each.reshape(len(order), op.units, -1)[order].reshape(1, *each.shape) for each in weights)
    options: dict[str, Any] = {"hidden_size": op.units, "direction": "reverse" if op.reverse else "forward"}
    given = g("Transpose", x, perm=[1, 0, 2]), w, r, np.hstack(biases), g.cast(lengths, "INT32") if lengths else ""
    steps, last = g.several(2, kind, *given, **options, **of_cell)
    return g("Transpose", g("Squeeze", steps, [1]), perm=[1, 0, 2]) if op.returns_sequence else g("Squeeze", last, [0])


def _with_modes(g: OnnxGraph, op: LinearRecurrence, weights: Sequence[np.ndarray], x: str, lengths: str | None) -> str:
    n = op.units
    weight, *rates = (each.astype(np.float64) for each in weights)
    decay, phase, gain = np.exp(rates)
    turn, body = np.exp(-decay + 1j * phase), OnnxGraph(g)
    state, driven = (body.input(body.new_name(), [2 * n]) for _ in range(2))
    swapped = body("Gather", state, np.roll(np.arange(2 * n), n), axis=1)
    turned = body("Add", body("Mul", state, np.tile(turn.real, 2)), body("Mul", swapped, np.r_[-turn.imag, turn.imag]))
    for new in [body("Add", turned, driven)] * 2:
        body.output(body.new_name(), new, [2 * n])
    first = g.zeros(g("Concat", g("Shape", x, end=1), [2 * n], axis=0))
    ways = {
        f"scan_{side}_{what}": [value]
        for side in ("input", "output")
        for what, value in (("axes", 1), ("directions", int(op.reverse)))
    }
    given = g("MatMul", x, weight.T * np.tile(gain, 2))
    last, steps = g.several(2, "Scan", first, given, body=body.graph(), num_scan_inputs=1, **ways)
    if op.returns_sequence:
        return steps
    if lengths is None or op.reverse:  # in reverse the padding comes first, and leaves the state at zero
        return last
    return g("GatherND", steps, g("Unsqueeze", g("Sub", lengths, 1), [1]), batch_dims=1)
