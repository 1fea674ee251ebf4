"""PyTorch's recurrent modules. They are not traced: their one operation is caught as it is called."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitnet.engine.parameters import Parameter
from jitnet.interop.pytorch.backend import costs
from jitnet.interop.pytorch.backend.batching import Layout
from jitnet.interop.pytorch.backend.region import capacity_for
from jitnet.interop.pytorch.backend.report import (
    JITNET,
    PYTORCH,
    SAVED_TENSOR_HOOKS,
    SECOND_DERIVATIVES,
    TOO_SMALL,
    ReportRow,
    note,
)
from jitnet.interop.pytorch.backend.runner import Network, Output, SizedCall, Slot, has_saved_tensor_hooks
from jitnet.ir.nodes import placeholder
from jitnet.kernels import cells
from jitnet.layers import initializers
from jitnet.primitives.recurrence import StatefulCellRecurrence
from jitnet.primitives.sources import Read

_CELLS: dict[Any, cells.Cell] = {
    torch.lstm: cells.LSTM,
    torch.gru: cells.GRU,
    torch.rnn_tanh: cells.TANH,
    torch.rnn_relu: cells.RELU,
}


class InJitnet(torch.overrides.TorchFunctionMode):
    """Within it, one module's recurrence runs in jitnet if that pays."""

    def __init__(self) -> None:
        super().__init__()
        self._has_second_derivatives = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _CELLS or kwargs:
            return function(*args, **(kwargs or {}))
        is_packed = not isinstance(args[2], list)
        x, weights = args[0], args[3 if is_packed else 2]
        multiply_adds = x.numel() // x.shape[-1] * sum(each.numel() for each in weights if each.ndim == 2)
        reason = "its sequences are packed" if is_packed else self._reason_to_leave(function, *args)
        note(ReportRow(PYTORCH if reason else JITNET, function.__name__, reason or ""), multiply_adds)
        return function(*args) if reason else self._run(function, *args)

    def _reason_to_leave(
        self, function: Any, x: Tensor, first: Any, weights: list[Tensor], has_biases: bool,
        layers: int, dropout: float, train: bool, bidirectional: bool, batch_first: bool,
    ) -> str | None:  # fmt: skip
        tensors, runs = [x, *(first if function is torch.lstm else [first]), *weights], layers * (1 + bidirectional)
        if self._has_second_derivatives:
            return SECOND_DERIVATIVES
        if has_saved_tensor_hooks():
            return SAVED_TENSOR_HOOKS
        if torch.is_autocast_enabled("cpu"):
            return "autocast is on"
        if x.dtype not in (torch.float32, torch.float64) or any(each.dtype != x.dtype for each in tensors):
            return f"it works on {x.dtype}"
        if not all(each.is_cpu and type(each) in (Tensor, torch.nn.Parameter) for each in tensors):
            return "its tensors are not plain ones on the CPU"
        if len(weights) != runs * (4 if has_biases else 2):
            return "jitnet has no proj_size"
        rows, units = len(weights[0]), tensors[1].shape[-1]
        features = [x.shape[-1] if run <= bidirectional else units * (1 + bidirectional) for run in range(runs)]
        shapes = [[(rows, each), (rows, units), (rows,), (rows,)][: len(weights) // runs] for each in features]
        expected = [shape for own in shapes for shape in own]
        if [each.shape for each in weights] != expected or rows != units * _CELLS[function].gates:
            return "its weights do not fit its input"  # which is for PyTorch to report
        gain = costs.recurrent_gain(x, weights, x.shape[batch_first], runs, function is torch.lstm) if x.numel() else 0
        return None if gain > 0 else TOO_SMALL

    def _run(
        self, function: Any, x: Tensor, first: Any, weights: list[Tensor], has_biases: bool, layers: int,
        dropout: float, train: bool, bidirectional: bool, batch_first: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """As in PyTorch, sequences are (time, batch, features) in memory, which decides the masks of dropout."""
        x, states = x.transpose(0, 1) if batch_first else x, first if function is torch.lstm else [first]
        directions, count, last_states = 1 + bidirectional, 4 if has_biases else 2, []
        for depth in range(layers):
            x, halves = functional.dropout(x, dropout, train) if depth and dropout else x, []
            for direction in range(directions):
                index = depth * directions + direction
                own = weights[index * count : (index + 1) * count]
                own = own if has_biases else [*own, *[x.new_zeros(len(own[0]))] * 2]
                call = _call(function, x.dtype, tuple(x.shape), own[1].shape[1], bool(direction))
                sequence, *last = call(self._give_up, x, *(state[index] for state in states), *own)
                halves.append(sequence)
                last_states.append(last)
            x = torch.cat(halves, -1) if bidirectional else halves[0]
        return x.transpose_(0, 1) if batch_first else x, *map(torch.stack, zip(*last_states, strict=True))

    def _give_up(self) -> None:
        self._has_second_derivatives = True


@functools.lru_cache(1024)
def _call(function: Any, dtype: torch.dtype, shape: tuple[int, int, int], units: int, reverse: bool) -> SizedCall:
    """One layer in one direction. It takes x, the first state and four weights, and gives y and the last state."""
    (steps, batch, features), parts = shape, 2 if function is torch.lstm else 1
    sequence = Output((steps, batch, units), (batch * units, units, 1), dtype)
    outputs = [sequence, *[Output((batch, units), (units, 1), dtype)] * parts]

    def in_pytorch(x: Tensor, *others: Tensor) -> list[Tensor]:
        first = [each[None] for each in others[:parts]]
        given = (first if parts == 2 else first[0], others[parts:], True, 1, 0.0, True, False, False)
        y, *last = function(x.flip(0) if reverse else x, *given)
        return [y.flip(0) if reverse else y, *(each[0] for each in last)]

    network = _network(function, dtype, steps, features, units, reverse)
    return SizedCall(network, batch, capacity_for(batch), outputs, in_pytorch)


@functools.lru_cache(256)
def _network(function: Any, dtype: torch.dtype, steps: int, features: int, units: int, reverse: bool) -> Network:
    cell, parts = _CELLS[function], 2 if function is torch.lstm else 1
    rows = cell.gates * units
    parameters = [Parameter(shape, initializers.zeros) for shape in ((rows, features), (rows, units), (rows,), (rows,))]
    inputs = [placeholder((steps, features)), *(placeholder((units,)) for _ in range(parts))]
    loop = StatefulCellRecurrence(cell=cell, units=units, parts=parts, returns_sequence=True, reverse=reverse)
    sequence = loop(inputs[0], *(Read(each)() for each in parameters), *inputs[1:])
    states = [Layout((-1, units), (0, 1))] * parts
    layouts = [Layout((steps, -1, features), (1, 0, 2)), *states]
    layouts += [Layout(each.shape, tuple(range(len(each.shape)))) for each in parameters]
    slots, outputs = list(map(Slot, range(len(layouts)), layouts)), [Layout((steps, -1, units), (1, 0, 2)), *states]
    results = [sequence, *loop.last_state(sequence)]
    return Network(dtype, slots, inputs, parameters, results, outputs, [range(len(slots))] * len(outputs))
