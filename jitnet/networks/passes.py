"""The plans behind `predict`, `forward` and `backward`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.compilation import Compilation
from jitnet.compiler.padding import SizedGraph
from jitnet.data.sequences import Spans, is_data
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.ir.nodes import placeholder
from jitnet.networks.inputs import Inputs

_LENT_BYTES = 32 * 1024  # of a batch, from which on a copy takes longer than pointing the kernels at it


class Port:
    """A tensor that Python fills or reads. With spans, the arrays outside have a row for each step."""

    def __init__(self, plan: Plan, tensor: Tensor, lengths: Tensor | None = None) -> None:
        self.tensor, self.array = tensor, plan.expose(tensor)
        self.lengths: Any = lengths and plan.expose(lengths)

    def fill(self, source: np.ndarray, spans: Spans | None, rows: Any) -> None:
        if spans is None:
            chosen = source[rows]
            self.array[: len(chosen)] = chosen
            return
        lengths = spans.lengths[rows]
        batch = self.array[: len(lengths)]
        batch[...] = 0
        batch[is_data(lengths, batch.shape[1])] = source[spans.steps_of(rows)]
        if self.lengths is not None:
            self.lengths[: len(lengths)] = lengths

    def can_borrow(self, batch: np.ndarray) -> bool:
        """Whether the batch is laid out as the port is, and only the processor's kernels read the port."""
        is_alike = batch.dtype == self.array.dtype and batch.shape[1:] == self.array.shape[1:] and batch.flags.carray
        return is_alike and self.tensor.buffer.exposures == 1 and bool(self.tensor.buffer.words)

    def read(self, target: np.ndarray, spans: Spans | None, rows: Any, count: int) -> None:
        batch = self.array[:count]
        if spans is None:
            target[rows] = batch
        else:
            target[spans.steps_of(rows)] = batch[is_data(spans.lengths[rows], batch.shape[1])]

    def result(self, spans: Spans | None, count: int) -> np.ndarray:
        """Room for the values of `count` samples."""
        shape = (int(spans.lengths.sum()), *self.array.shape[2:]) if spans else (count, *self.array.shape[1:])
        return np.empty(shape, self.array.dtype)


def input_ports(compilation: Compilation, graph: SizedGraph) -> list[Port]:
    return [
        Port(compilation.plan, compilation.new_input(x), None if lengths is None else compilation.new_input(lengths))
        for x, lengths in zip(graph.inputs, graph.lengths, strict=True)
    ]


class Prediction:
    """A forward pass that keeps nothing, and packs the weights only when they have changed."""

    def __init__(
        self, store: ParameterStore, graph: SizedGraph, capacity: int, draws: Iterator[int], **options: Any
    ) -> None:
        """`options` are for the `Compilation`."""
        compilation = Compilation(store, capacity, graph.outputs, training=False, **options)
        plan, self.inputs = compilation.plan, input_ports(compilation, graph)
        self._before_layers(plan, [port.tensor for port in self.inputs])
        compilation.carry_states()
        self.outputs = [Port(plan, compilation.tensor(y)) for y in graph.outputs]
        self._packing, self._program = plan.link(packs_separately=True)
        self.carry, self._store, self._packed_version = plan.carry, plan.store, -1
        self.holds: object = None  # a mark of what a stream has left in the inputs
        self.nbytes, self._draws, self._random_state = plan.nbytes, plan.is_random and draws, plan.random_state

    def _before_layers(self, plan: Plan, inputs: list[Tensor]) -> None:
        """For a subclass's own calls."""

    def run(self, batch: int) -> None:
        if self._draws:
            self._random_state[0] = next(self._draws)
        version = self._store.changes
        if self._packed_version != version:
            self._packing.run(batch)
            self._packed_version = version
        self._program.run(batch)

    def run_on(self, x: np.ndarray) -> None:
        """For the only input. Kernels read a large batch where it lies: a copy would have to pass between the cores."""
        port = self.inputs[0]
        if x.nbytes < _LENT_BYTES or not port.can_borrow(x):
            port.array[: len(x)] = x
            return self.run(len(x))
        try:
            port.tensor.buffer.move_to(x)
            self.run(len(x))
        finally:
            port.tensor.buffer.move_to(port.array)


class RoundTrip:
    """A forward pass, and the backward pass that may follow it."""

    def __init__(
        self, store: ParameterStore, graph: SizedGraph, capacity: int, of_inputs: Sequence[bool], *, training: bool
    ) -> None:
        """`of_inputs` says which inputs' gradients are wanted."""
        seeds = [(y, placeholder(y.shape)) for y in graph.outputs]
        wanted = list(itertools.compress(graph.inputs, of_inputs))
        compilation = Compilation(store, capacity, graph.outputs, training=training, seeds=seeds, by_inputs=wanted)
        plan = self._plan = compilation.plan
        self._inputs = input_ports(compilation, graph)
        self._outputs = [Port(plan, compilation.tensor(y)) for y in graph.outputs]
        plan.new_section(compilation.work)
        self._output_gradients = [Port(plan, compilation.new_input(dy)) for _, dy in seeds]
        # An embedding's indices have no gradient; they get zeros.
        self._input_gradients = [
            Port(plan, dx or plan.zeros(x.shape)) if is_wanted else None
            for x, dx, is_wanted in zip(graph.inputs, compilation.backward(graph.inputs), of_inputs, strict=True)
        ]
        plan.run_deferred()
        self.forward_program, self.backward_program = plan.link()
        self.nbytes = plan.nbytes

    def forward(self, inputs: Inputs, random_state: int) -> list[Any]:
        self.given, self._plan.random_state[0] = inputs, random_state
        self._fill(self._inputs, inputs.arrays, inputs.spans)
        self.forward_program.run(inputs.count)
        return self._read(self._outputs, inputs.output_spans)

    def backward(self, output_gradients: Sequence[np.ndarray]) -> list[Any]:
        self._fill(self._output_gradients, output_gradients, self.given.output_spans)
        self.backward_program.run(self.given.count)
        return self._read(self._input_gradients, self.given.spans)

    def _fill(self, ports: Sequence[Port], arrays: Sequence[np.ndarray], spans: Sequence[Spans | None]) -> None:
        for port, array, own in zip(ports, arrays, spans, strict=True):
            port.fill(array, own, slice(None))

    def _read(self, ports: Sequence[Port | None], spans: Sequence[Spans | None]) -> list[Any]:
        results: list[Any] = []
        for port, own in zip(ports, spans, strict=True):
            if port is None:
                results.append(None)
                continue
            result = port.result(own, self.given.count)
            port.read(result, own, slice(None), self.given.count)
            results.append(own.as_given(result) if own else result)
        return results
