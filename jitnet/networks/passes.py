"""The plans behind `predict`, `forward` and `backward`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import copies
from jitnet.networks.tracing import Trace


def _fill(buffers: Sequence[np.ndarray], arrays: Sequence[np.ndarray]) -> None:
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer[: len(array)] = array


def _zeros(plan: Plan, shape: Shape) -> Tensor:
    tensor = plan.tensor(shape)
    plan.each(copies.clear, tensor)
    return tensor


class Prediction:
    """A forward pass that keeps nothing, and packs the weights only when they have changed."""

    def __init__(self, trace: Trace, input_shapes: Sequence[Shape]) -> None:
        plan = trace.plan
        inputs = [plan.tensor(shape) for shape in input_shapes]
        self._inputs = [plan.expose(x) for x in inputs]
        self._outputs = [plan.expose(y) for y in trace.forward(inputs)]
        self._packing, self._program = plan.link(packing_apart=True)
        self._store, self._packed_version = plan.store, -1

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Views of the plan's own memory."""
        batch, version = len(inputs[0]), self._store.changes
        if self._packed_version != version:
            self._packing.run(batch)
            self._packed_version = version
        _fill(self._inputs, inputs)
        self._program.run(batch)
        return [y[:batch] for y in self._outputs]


class RoundTrip:
    """A forward pass, and the backward pass that may follow it."""

    def __init__(self, trace: Trace, input_shapes: Sequence[Shape]) -> None:
        plan = self._plan = trace.plan
        inputs = [replace(plan.tensor(shape), needs_gradient=True) for shape in input_shapes]
        outputs = trace.forward(inputs)
        plan.new_section(trace.work)
        output_gradients = [plan.tensor(y.shape) for y in outputs]
        # An embedding's indices have no gradient; they get zeros.
        input_gradients = [
            dx or _zeros(plan, x.shape) for x, dx in zip(inputs, trace.backward(output_gradients), strict=True)
        ]
        plan.run_deferred()
        self._inputs, self._outputs, self._output_gradients, self._input_gradients = (
            [plan.expose(tensor) for tensor in group] for group in (inputs, outputs, output_gradients, input_gradients)
        )
        self.forward_program, self.backward_program = plan.link()
        self.batch = 0

    def forward(self, inputs: Sequence[np.ndarray], random_state: int) -> list[np.ndarray]:
        self.batch, self._plan.random_state[0] = len(inputs[0]), random_state
        _fill(self._inputs, inputs)
        self.forward_program.run(self.batch)
        return [y[: self.batch].copy() for y in self._outputs]

    def backward(self, output_gradients: Sequence[np.ndarray]) -> list[np.ndarray]:
        _fill(self._output_gradients, output_gradients)
        self.backward_program.run(self.batch)
        return [dx[: self.batch].copy() for dx in self._input_gradients]
