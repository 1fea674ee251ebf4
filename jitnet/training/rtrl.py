"""Real-time recurrent learning, as an addition to the plan of one step.

An ordinary backward pass through that step gives the gradient that the parameters have directly, and the gradient of
the state before it. The sensitivities, which are that state's derivatives by the parameters, supply the rest.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.core import cpu
from jitnet.core.errors import ArgumentError
from jitnet.core.memory_limit import describe_bytes, memory_limit
from jitnet.engine.carry import Recurrence, Term
from jitnet.engine.memory import round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.products import Convolution
from jitnet.engine.windows import Window
from jitnet.kernels import copies, elementwise, sensitivities
from jitnet.kernels.sensitivities import Layout, Product
from jitnet.kernels.tile import Tile
from jitnet.layers.base import Layer, Node, in_order
from jitnet.layers.custom import CustomLayer
from jitnet.layers.dropout import Dropout
from jitnet.layers.lru import Modes
from jitnet.layers.norms import BatchNorm
from jitnet.layers.recurrent import Recurrent
from jitnet.layers.shapes import combine, repeated
from jitnet.networks.timeline import Timeline
from jitnet.networks.tracing import Trace

_SHARE_OF_MEMORY = 0.75
_WORK_PER_VALUE = 8


@dataclass(frozen=True)
class Block:
    """The derivatives of one layer's state by one parameter. `is_apart`: each cell acts on one unit only."""

    parameter: Parameter
    layer: Recurrent
    is_apart: bool

    @property
    def rows(self) -> int:
        return self.layer.parts * (1 if self.is_apart else self.layer.units)

    @property
    def columns(self) -> int:
        return self.parameter.value.shape[-1]

    @property
    def inputs(self) -> int:
        return self.parameter.size // self.columns

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, cpu.vector_unit().lanes(self.parameter.value.itemsize))

    @property
    def shape(self) -> tuple[int, int, int]:
        """In memory (see `kernels.sensitivities`)."""
        if self.is_apart:
            return self.inputs, self.rows, self.columns
        width = cpu.vector_unit().panel_width(self.parameter.value.itemsize)
        return -(-self.inputs * self.padded_columns // width), self.rows, width

    @property
    def work(self) -> int:
        return math.prod(self.shape) * (_WORK_PER_VALUE + self.layer.units * (not self.is_apart))

    def layout(self) -> Layout:
        panels, rows, width = self.shape
        starts = np.arange(0, panels * width, cpu.vector_unit().lanes(self.parameter.value.itemsize))
        index, column = np.divmod(starts, self.padded_columns)
        vectors = np.stack([np.where(index < self.inputs, index, -1), column], 1).reshape(panels, -1, 2)
        return Layout(vectors, np.arange(rows + 1) * width, self.columns, width)

    def unpacked(self, stored: np.ndarray) -> np.ndarray:
        """As (rows, inputs, columns), whatever the processor."""
        matrix = stored.reshape(self.shape).transpose(1, 0, 2).reshape(self.rows, -1)
        padded = self.columns if self.is_apart else self.padded_columns
        return matrix[:, : self.inputs * padded].reshape(self.rows, self.inputs, -1)[..., : self.columns].copy()

    def packed(self, values: np.ndarray) -> np.ndarray:
        first, rows, last = self.shape
        spare = 0 if self.is_apart else self.padded_columns - self.columns
        matrix = np.pad(values, [(0, 0), (0, 0), (0, spare)]).reshape(rows, -1)
        return (
            np.pad(matrix, [(0, 0), (0, first * last - matrix.shape[1])]).reshape(rows, first, last).transpose(1, 0, 2)
        )


def _trainable(nodes: list[Node]) -> list[Parameter]:
    found = (each for node in nodes if node.layer for each in node.layer.parameters.values() if each.trainable)
    return list(dict.fromkeys(found))


def blocks_of(recurrent: Mapping[Node, Recurrent]) -> list[dict[Parameter, Block]]:
    """For each recurrent layer, a block for each parameter that its state depends on."""
    mixed = {each for node in recurrent for each in _trainable(in_order(node.inputs))}
    return [
        {
            each: Block(each, layer, isinstance(layer, Modes) and each not in mixed)
            for each in _trainable(in_order([node]))
        }
        for node, layer in recurrent.items()
    ]


def check_feasible(timeline: Timeline, batch: int) -> int:
    """Refuse what RTRL cannot do, and return the multiply-adds of one step of one sample."""
    require_steps_apart(timeline, "RTRL")
    for node in in_order([source for each in timeline.recurrent for source in each.inputs]):
        if isinstance(node.layer, CustomLayer) and _trainable(in_order([node])):
            raise ArgumentError(
                f"RTRL cannot follow parameters through the custom layer {node.layer.name!r} into a recurrent layer. "
                'Write it as a @jn.activation, or use algorithm="bptt".'
            )
    blocks = [block for each in blocks_of(timeline.recurrent) for block in each.values()]
    each_sample = sum(math.prod(block.shape) * block.parameter.value.itemsize for block in blocks)
    if batch * each_sample > _SHARE_OF_MEMORY * memory_limit():
        smaller = "a smaller batch, " if each_sample < _SHARE_OF_MEMORY * memory_limit() else ""
        raise ArgumentError(
            f"RTRL's sensitivities (state size × parameters, for each of {batch} in the batch) need "
            f"{describe_bytes(batch * each_sample)}, and there are {describe_bytes(memory_limit())} of memory. Use "
            f'{smaller}fewer units, a single LRU layer, or algorithm="bptt" with truncate=k.'
        )
    return max(1, sum(block.work for block in blocks))


def require_steps_apart(timeline: Timeline, what: str) -> None:
    for node in timeline.uses:
        if isinstance(node.layer, BatchNorm) and _trainable([node]):
            raise ArgumentError(
                f"{what} cannot go with layer {node.layer.name!r} (BatchNorm), whose statistics look ahead in time. "
                "Use LayerNorm, or freeze it."
            )


@contextlib.contextmanager
def _frozen(layer: Layer) -> Iterator[None]:
    thawed = [parameter for parameter in layer.parameters.values() if not parameter.frozen]
    try:
        for parameter in thawed:
            parameter.frozen = True
        yield
    finally:
        for parameter in thawed:
            parameter.frozen = False


class _LayerStep:
    """The derivatives of one recurrent layer's new state within a step.

    They are by its old state, by the new outputs of the recurrent layers `below` it, and by parameters.
    """

    def __init__(self, trace: Trace, node: Node, layer: Recurrent, recurrence: Recurrence) -> None:
        self._trace, self._plan, self._layer = trace, trace.plan, layer
        self.first_gradient, self.lengths = recurrence.first_gradient, trace.tensors[node.inputs[0]].lengths
        self.rows, slopes = layer.parts * layer.units, recurrence.trace_slopes()
        self.within_unit, self._spread = slopes.within_unit, dict[Tensor, Tensor]()
        self.own = {term.parameter: term for term in (slopes.from_input, slopes.from_state, *slopes.others) if term}
        self.through_weights = slopes.from_state and self._through_weights(slopes.from_state)
        self.earlier_terms: list[Term] = []
        self.below: dict[Node, Tensor] = {}
        if trace.tensors[node.inputs[0]].needs_gradient:
            self._pull_back(node.inputs[0], self._through_weights(slopes.from_input))

    def terms(self, parameter: Parameter) -> list[Term]:
        own = [self.own[parameter]] if parameter in self.own else []
        earlier = [term for term in self.earlier_terms if term.parameter is parameter]
        return [term._replace(slopes=self.spread(term.slopes)) for term in own] + earlier

    def by_state(self) -> Tensor:
        """After the backward pass."""
        plan, joined = self._plan, self._plan.tensor((self.rows + 1, self._layer.units))
        given = (self.through_weights or plan.tensor((0,)), self.within_unit, self.first_gradient[0])
        plan.each(sensitivities.join_by_state, *given, joined)
        return joined

    def spread(self, slopes: Tensor) -> Tensor:
        if slopes not in self._spread:
            self._spread[slopes] = self._plan.tensor((self.rows, slopes.shape[-1]))
            self._plan.each(
                sensitivities.spread_over_units, slopes, self._layer.parts, self._layer.units, self._spread[slopes]
            )
        return self._spread[slopes]

    def _through_weights(self, term: Term) -> Tensor:
        product = Convolution(self._plan, term.parameter, (self.rows, len(term.parameter.value)), Window.pointwise(1))
        return product.scatter(self.spread(term.slopes))

    def _pull_back(self, start: Node, by_start: Tensor) -> None:
        """A backward pass through the per-step layers, with a row for each value of the state."""
        parts, tensors = defaultdict(list, {start: [by_start]}), self._trace.tensors
        for node in reversed(in_order([start])):
            if node.layer and node in parts and tensors[node].needs_gradient:
                slopes = combine(self._plan, elementwise.add, parts[node]).reshaped((self.rows, node.shape[-1]))
                if isinstance(node.layer, Recurrent):
                    self.below[node] = slopes
                    continue
                given = [tensors[source] for source in node.inputs]
                if _trainable([node]):
                    self.earlier_terms += node.layer.trace_terms(self._plan, given[0], slopes)
                if any(x.needs_gradient for x in given):
                    for source, by_source in zip(
                        node.inputs, self._through(node, node.layer, given, slopes), strict=True
                    ):
                        parts[source] += [by_source] if by_source else []

    def _through(self, node: Node, layer: Layer, given: list[Tensor], slopes: Tensor) -> list[Tensor | None]:
        plan = self._plan
        if isinstance(layer, Dropout):  # whose mask would differ from row to row
            ones = plan.tensor(node.shape)
            plan.each(copies.fill, 1.0, ones)
            (mask,) = self._trace.backwards[node](ones)
            assert mask
            return [combine(plan, elementwise.multiply, [slopes, repeated(plan, mask, self.rows)])]
        rows = [replace(repeated(plan, x, self.rows), needs_gradient=x.needs_gradient) for x in given]
        with _frozen(layer):
            return list(layer.trace(plan, *rows)[1](slopes))


class Sensitivities:
    """Make it when the trace has gone through the layers that take sequences, and call `advance` after its backward."""

    def __init__(self, trace: Trace) -> None:
        plan = self._plan = trace.plan
        assert plan.carry
        recurrent = {node: node.layer for node in trace.tensors if isinstance(node.layer, Recurrent)}
        self.has_error = np.zeros(1, np.int64)  # whether the replay includes the backward pass
        self.blocks = dict(zip(recurrent, blocks_of(recurrent), strict=True))
        self._steps = {
            node: _LayerStep(trace, node, layer, recurrence)
            for (node, layer), recurrence in zip(recurrent.items(), plan.carry.recurrences, strict=True)
            if self.blocks[node]
        }
        blocks = [(node, block) for node, own in self.blocks.items() for block in own.values()]
        self._terms = {
            (node, block.parameter): [] if block.is_apart else self._steps[node].terms(block.parameter)
            for node, block in blocks
        }
        self._tensors = {(node, block.parameter): plan.tensor(block.shape) for node, block in blocks}
        self.arrays = {key: plan.expose(tensor) for key, tensor in self._tensors.items()}
        self.clear()

    def clear(self) -> None:
        for array in self.arrays.values():
            array.fill(0)

    def advance(self, gradients: np.ndarray, base: int) -> None:
        """Add the calls. `gradients` is laid out like the flat ones from offset `base` on.

        They share one stage: those for one parameter divide its panels alike, so each lane follows its own work.
        """
        for node, step in self._steps.items():
            by_state = None if all(block.is_apart for block in self.blocks[node].values()) else step.by_state()
            for parameter, block in self.blocks[node].items():
                self._advance(node, step, by_state, block, gradients[parameter.offset - base :][: parameter.size])

    def _advance(
        self, node: Node, step: _LayerStep, by_state: Tensor | None, block: Block, gradient: np.ndarray
    ) -> None:
        plan, parameter, items, work = self._plan, block.parameter, block.shape[0], self._plan.capacity * block.work
        s, nothing, common = self._tensors[node, parameter], plan.tensor((0,)), (HERE, step.lengths, self.has_error)
        if block.is_apart:
            _, slopes, factor = step.own[parameter]
            given: Any = (tuple(step.first_gradient), step.within_unit, slopes, factor or nothing)
            plan.defer(sensitivities.advance_apart, items, *common, *given, s, gradient, work=work)
            return

        def product(matrix: Any) -> Product:
            rows, depth = matrix.shape
            return Product(Tile.address(plan.dtype), matrix, np.arange(rows) * depth, np.arange(depth))

        terms = [(term.slopes, term.factor or nothing) for term in self._terms[node, parameter]] or [(nothing, nothing)]
        layout, mixed = block.layout(), plan.scratch(block.rows + 1, block.shape[2])
        given = (step.first_gradient[1], step.within_unit, product(by_state), *terms[0], layout, mixed)
        plan.defer(sensitivities.advance, items, *common, *given, s, gradient, work=work)
        for term in terms[1:]:
            plan.defer(sensitivities.add_term, items, HERE, step.lengths, *term, layout, s)
        for below, matrix in step.below.items():
            if parameter in self.blocks[below]:
                given = (product(matrix), self._tensors[below, parameter], layout, s)
                plan.defer(sensitivities.add_from_below, items, HERE, step.lengths, *given, work=work)
