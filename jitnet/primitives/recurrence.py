"""Loops over the steps of (batch, steps, features): the RNN, GRU and LSTM cells, and the linear recurrent unit.

Each keeps an object as its SAVED output, which adds the calls of the backward pass and of RTRL's Jacobians.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.engine.carry import ParameterJacobian, StepJacobians
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.formulas import activations
from jitnet.ir.nodes import Node, placeholder
from jitnet.ir.primitive import (
    SAVED,
    Axis,
    FusedGradient,
    Gradients,
    Output,
    Padding,
    Primitive,
    Source,
    TimeUse,
    batch_axis,
)
from jitnet.ir.sizes import Dims, known_size
from jitnet.kernels import cells, copies, lru
from jitnet.kernels.recurrent import StepProduct, recur, recur_backward, step_jacobians
from jitnet.primitives.arrangement import filled_like
from jitnet.primitives.loops.body import Kind, Span, cut_out, result_of
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.maps import Activate
from jitnet.primitives.site import MAIN, Site
from jitnet.products.base import Epilogue, bias_gradient
from jitnet.products.few_rows import MOST_ROWS
from jitnet.products.matmul import by_weight
from jitnet.products.transposed import Transposed

_LENGTHS = 5  # the position of that operand, or of the first state


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(Primitive):
    """Its operands are x, four weights, and for padded sequences the lengths. It gives every step's output or the last.

    With lengths, in a plan that carries state, it goes on from where the last replay ended. Otherwise it starts at 0.
    """

    units: int
    parts: int  # of the state, each of `units` values
    returns_sequence: bool
    reverse: bool = False
    exact = slice(_LENGTHS, None)
    jacobian: Any = None  # "dense" or "diagonal": how a step's state depends on the one before, for RTRL

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.parts, self.units

    @property
    def width(self) -> int:
        """Of one step's output."""
        return self.units

    def axes(self, *dims: Dims) -> list[Axis]:
        steps = [Axis(dims[0][1], ((0, 1),), True)] if self.returns_sequence else []
        return [batch_axis(*dims), *steps, Axis(self.width)]

    def multiply_adds(self, node: Node) -> int:
        matrices = [weight.dims for weight in node.inputs[1:_LENGTHS] if len(weight.dims) == 2]
        return known_size(node.inputs[0].dims[:2]) * sum(map(known_size, matrices))

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.FIXED_LENGTH if set(mixed) != {(0, 1)} else TimeUse.ALL_STEPS if self.reverse else TimeUse.PAST

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.finite(0), *inputs[1:], padding.lengths(0))

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [*RecurrenceGradient().of(inputs[:_LENGTHS], y, dy, _LENGTHS), *[None] * (len(inputs) - _LENGTHS)]

    def first_state(self, at: Site) -> tuple[list[Tensor], bool]:
        """Its two parts, for the loop to change in place, and whether they may be other than zero."""
        plan = at.plan
        if not (plan.carry and len(at.operands) > _LENGTHS):
            return [plan.zeros((self.units,)), plan.zeros((self.units * (self.parts - 1),))], False
        pairs = [plan.carry.take(self.units) for _ in range(self.parts)]
        for before, after in pairs:
            plan.each(copies.copy, before, after)
        return [*(after for _, after in pairs), plan.tensor((0,))][:2], True


@dataclass(frozen=True)
class RecurrenceGradient(FusedGradient):
    def lower(self, at: Site) -> Any:
        dy, loop = at.operands[-2:]
        return loop.backward(at, dy)


@dataclass(frozen=True, eq=False, kw_only=True)
class CellRecurrence(Recurrence):
    """Its weights are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. The matrices have a column for each gate."""

    cell: cells.Cell
    jacobian: Any = "dense"
    fewest_samples = 16  # which share each step's visit to the weights

    def lower(self, at: Site) -> Any:
        loop = at.outputs[SAVED] = _CellLoop(self, at, by_weight, *self.first_state(at), at.lengths(_LENGTHS))
        return loop.sequence if self.returns_sequence else loop.state[0]

    def decompose(self, inputs: Sequence[Node]) -> Node | None:
        """The general loop, which is slower but has derivatives of every order, and can be within another loop."""
        x, weight_ih, weight_hh, bias_ih, bias_hh = inputs[:_LENGTHS]
        states, sums = [placeholder((self.units,)) for _ in range(self.parts)], placeholder(bias_ih.dims)
        updates = _cell_step(self.cell, sums, states[0] @ weight_hh + bias_hh, states, self.units)
        firsts = dict.fromkeys(states, filled_like(Span((self.units,))(x), 0.0))
        body, operands = cut_out(firsts, updates, {sums: x @ weight_ih + bias_ih}, [], {})
        loop = Loop(body, self.reverse, has_lengths=len(inputs) > _LENGTHS)(
            *operands, *inputs[_LENGTHS:], Span((), 2)(x)
        )
        return (
            result_of(loop, Kind.STEPS, updates[0]) if self.returns_sequence else result_of(loop, Kind.LAST, states[0])
        )


def _cell_step(cell: cells.Cell, from_input: Node, from_state: Node, state: Sequence[Node], units: int) -> list[Node]:
    """The new state, by the equations of `kernels.cells`. The sums have a part of `units` values for each gate."""
    sigmoid, tanh = Activate(activations.logistic), Activate(activations.hyperbolic_tangent)
    a, b = ([x[..., k * units : (k + 1) * units] for k in range(cell.gates)] for x in (from_input, from_state))
    if cell is cells.LSTM:
        c = sigmoid(a[1] + b[1]) * state[-1] + sigmoid(a[0] + b[0]) * tanh(a[2] + b[2])
        return [sigmoid(a[3] + b[3]) * tanh(c), c]
    if cell is cells.GRU:
        candidate = tanh(a[2] + sigmoid(a[0] + b[0]) * b[2])
        return [candidate + sigmoid(a[1] + b[1]) * (state[0] - candidate)]
    return [(tanh if cell is cells.TANH else Activate(activations.relu))(a[0] + b[0])]


class StatefulCellRecurrence(CellRecurrence):
    """As in PyTorch: the matrices have a row for each gate, and the parts of the first state follow them as operands.

    It gives every step's output. `last_state` gives the parts of the last state.
    """

    def decompose(self, inputs: Sequence[Node]) -> None:
        return None

    def last_state(self, y: Node) -> list[Node]:
        return [Output(name)(y, first) for name, first in zip("hc", y.inputs[_LENGTHS:], strict=False)]

    def lower(self, at: Site) -> Any:
        plan = at.plan
        state = [*map(plan.copy, at.operands[_LENGTHS:]), plan.tensor((0,))][:2]
        loop = _CellLoop(self, at, Transposed, state, True, plan.tensor((0,), np.int64))
        at.outputs |= {SAVED: loop, "h": state[0], "c": state[1]}
        return loop.sequence

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node, **of_last_state: Node) -> Gradients:
        """The last state's gradients take the place of the first state, whose shapes they have."""
        given = (*inputs[:_LENGTHS], *(of_last_state[name] for name in "hc"[: self.parts]))
        return RecurrenceGradient().of(given, y, dy, len(inputs))


class _CellLoop:
    """Making it adds the loop over time, which turns `state` from the first into the last."""

    def __init__(
        self, op: CellRecurrence, at: Site, method: Any, state: list[Tensor], has_state: bool, lengths: Tensor
    ) -> None:
        plan, x, cell = at.plan, at.operands[0], op.cell
        self._op, self._plan, self._x, self.state, self.lengths = op, plan, x, state, lengths
        self._weights = weight_ih, weight_hh, bias_ih, bias_hh = [at.weight(operand) for operand in range(1, _LENGTHS)]
        self._manner, self._width = (op.reverse, has_state), cell.gates * op.units
        self._each = functools.partial(plan.each, fewest_samples=op.fewest_samples)
        self.first_gradient: list[Tensor] = []  # of the two parts of the first state, after `backward`
        steps, units, width = x.shape[0], op.units, self._width
        kept_steps = steps if plan.with_backward or not plan.device.has_shards else 0
        self._kept = plan.tensor((kept_steps, units)), plan.tensor((kept_steps or 1, cell.kept * units))
        self._from_input, self._from_state = method(plan, weight_ih, x.shape), method(plan, weight_hh, (steps, units))
        self._tile = self._from_state.tile()
        products = (
            self._step_product(self._from_input, bias_ih, x.size, width, transposed=False),
            self._step_product(self._from_state, bias_hh, units, width, transposed=False),
        )
        # A few samples would leave the tile nearly empty at each step, so their inputs' sums are made beforehand.
        # So they are on a GPU, where that product fills the card. Not in a stream, whose bits must not depend on how
        # it is cut.
        at_once = (plan.share <= MOST_ROWS or not plan.device.has_shards) and steps > MOST_ROWS and not plan.carry
        input_sums = self._from_input.forward(x, Epilogue(bias_ih)) if at_once else plan.tensor((width,))
        self.sequence = plan.tensor((steps, units) if op.returns_sequence else (0,))
        routines = self._tile.routines(plan.scratch, plan.share, max(x.shape[1], units))
        given = (routines, x, lengths, *products, *self._manner, input_sums, plan.tensor((width,)), *state)
        work = self._from_state.work + (0 if at_once else self._from_input.work)
        self._each(recur(cell.forward, cell.kept), *given, *self._kept, self.sequence, multiply_adds=work)

    def _step_product(self, product: Any, bias: Parameter, x_size: int, y_size: int, transposed: bool) -> StepProduct:
        tables, samples = product.tables(self._tile, transposed), np.arange(self._plan.share)
        packed = product.packed(self._tile, tables.panels, transposed)
        return StepProduct(packed, tables.panels, bias.value, samples * x_size, tables.x_depth, samples * y_size)

    def _sums_gradients(self, rows: int) -> tuple[Tensor, Tensor]:
        """Memory for the gradients of the input's sums and of the state's, which are the same in most cells."""
        of_input = self._plan.tensor((rows, self._width))
        return of_input, self._plan.tensor(of_input.shape) if self._op.cell.has_own_hidden_gradient else of_input

    def backward(self, at: Site, dy: Tensor) -> Tensor | None:
        plan, op, cell, (h, c) = self._plan, self._op, self._op.cell, self.state
        # The loop turns the last state's gradients into the first's in place, and they may have other readers.
        given_state = at.operands[_LENGTHS:-2] or ([] if op.returns_sequence else [dy])
        zeros = [plan.zeros(part.shape) for part in (h, c)[len(given_state) :]]
        self.first_gradient[:] = *map(plan.copy, given_state), *zeros
        at.outputs |= {str(operand): each for operand, each in enumerate(self.first_gradient, _LENGTHS)}
        d_input_sums, d_hidden_sums = self._sums_gradients(self._x.shape[0])
        to_state = self._step_product(self._from_state, self._weights[3], d_input_sums.size, op.units, transposed=True)
        routines = self._tile.routines(plan.scratch, plan.share, self._width)
        given = (routines, dy if op.returns_sequence else plan.tensor((0,)), self.lengths, to_state, *self._manner)
        self._each(
            recur_backward(cell.backward, cell.gates, cell.kept),
            *(*given, *self._kept, *self.first_gradient, d_input_sums, d_hidden_sums),
            multiply_adds=self._from_state.work,
        )
        weight_ih, weight_hh, bias_ih, bias_hh = map(at.gradient, range(1, _LENGTHS))
        if d_input_sums is d_hidden_sums:
            bias_gradient(plan, d_input_sums, bias_ih, bias_hh)
        else:
            bias_gradient(plan, d_input_sums, bias_ih)
            bias_gradient(plan, d_hidden_sums, bias_hh)
        if weight_ih:
            self._from_input.weight_gradient(self._x, d_input_sums, weight_ih)
        if weight_hh:
            self._from_state.weight_gradient(self._kept[0], d_hidden_sums, weight_hh)
        return self._from_input.input_gradient(d_input_sums) if MAIN in at.used else None

    def step_jacobians(self) -> StepJacobians:
        """For a plan of one step."""
        op, (weight_ih, weight_hh, bias_ih, bias_hh) = self._op, self._weights
        within_unit = self._plan.tensor((op.parts, op.parts, op.units))
        input_sums, hidden_sums = self._sums_gradients(op.parts)
        kernel = step_jacobians(op.cell.backward, op.cell.gates)
        self._plan.each(kernel, *self._kept, within_unit, input_sums, hidden_sums)
        return StepJacobians(
            within_unit,
            ParameterJacobian(weight_ih, input_sums, self._x),
            ParameterJacobian(weight_hh, hidden_sums, self._kept[0]),
            [ParameterJacobian(bias_ih, input_sums), ParameterJacobian(bias_hh, hidden_sums)],
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearRecurrence(Recurrence):
    """s = λ s + γ B x, for complex modes s. It gives their real parts and then their imaginary parts.

    Its weights are B, `nu_log`, `theta_log` and `gamma_log`.
    """

    parts: int = 2
    jacobian: Any = "diagonal"

    @property
    def width(self) -> int:
        return 2 * self.units

    def lower(self, at: Site) -> Any:
        loop = at.outputs[SAVED] = _LinearLoop(self, at)
        return loop.result


class _LinearLoop:
    def __init__(self, op: LinearRecurrence, at: Site) -> None:
        plan, x = at.plan, at.operands[0]
        self._op, self._plan, self._x, self.lengths = op, plan, x, at.lengths(_LENGTHS)
        self._weight, *self._rates = (at.weight(operand) for operand in range(1, _LENGTHS))
        self.first_gradient: list[Tensor] = []
        self._table = plan.array((lru.TABLE_ROWS, op.units), resident=True)
        plan.prepare(lru.fill_table, 1, *(each.value for each in self._rates), self._table)
        self._product = by_weight(plan, self._weight, x.shape)
        self._driven = self._product.forward(x)
        state = op.first_state(at)[0]
        self._before, self.result = plan.tensor(self._driven.shape), at.empty()
        sequence = self.result if op.returns_sequence else plan.tensor((0,))
        plan.each(lru.scan, self._driven, self.lengths, self._table, op.reverse, *state, self._before, sequence)
        if not op.returns_sequence:
            plan.each(copies.join_rows, *state, 1, self.result)

    def backward(self, at: Site, dy: Tensor) -> Tensor | None:
        plan, op, d_driven = self._plan, self._op, self._plan.tensor(self._driven.shape)
        self.first_gradient[:] = [plan.zeros((op.units,)) for _ in range(op.parts)]
        if not op.returns_sequence:
            plan.each(copies.split_rows, dy, 1, *self.first_gradient)
        given = (dy if op.returns_sequence else plan.tensor((0,)), self.lengths, self._table, op.reverse, self._driven)
        of_rates = map(at.sums_or_discard, range(2, _LENGTHS))
        plan.each(lru.scan_backward, *given, self._before, *self.first_gradient, d_driven, *of_rates)
        return self._product.backward(self._x, d_driven, at.gradient(1), MAIN in at.used)

    def step_jacobians(self) -> StepJacobians:
        plan, units = self._plan, self._op.units
        within_unit, by_driven = plan.tensor((2, 2, units)), plan.tensor((2, 2 * units))
        uses = [ParameterJacobian(each, plan.tensor((2, units))) for each in self._rates]
        jacobians = (within_unit, by_driven, *(use.jacobian for use in uses))
        plan.each(lru.step_jacobians, self._table, self._driven, self._before, *jacobians)
        return StepJacobians(within_unit, ParameterJacobian(self._weight, by_driven, self._x), None, uses)


@dataclass(frozen=True, eq=False)
class NewState(Primitive):
    """For RTRL: its first operand, all the state of a user's loop after one step, as (batch, 1, units).

    The others are the state before the step, and the lengths.
    """

    units: int
    differentiable, exact, jacobian = slice(1), slice(None), "dense"

    @property
    def state_shape(self) -> tuple[int, int]:
        return 1, self.units

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *map(Axis, dims[0][1:])]

    def lower(self, at: Site) -> Any:
        return at.operands[0]

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [dy]


def carried_states(nodes: Iterable[Node]) -> dict[Node, tuple[int, int]]:
    """Of a graph with padding: the recurrent layers along its sequences, each with the shape of its state."""
    return {
        node: node.op.state_shape
        for node in nodes
        if isinstance(node.op, NewState) or (isinstance(node.op, Recurrence) and len(node.inputs) > _LENGTHS)
    }
