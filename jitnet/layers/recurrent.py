"""Recurrent layers: what they share, the three gated and plain cells, and running one both ways."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, ShapeError
from jitnet.engine.carry import ParameterJacobian, Recurrence, StepJacobians
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Initializer, Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import cells, copies
from jitnet.kernels.recurrent import StepProduct, recur, recur_backward, step_jacobians
from jitnet.kernels.tiles.base import Tile
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Backward, Composite, Layer
from jitnet.layers.shapes import Concat
from jitnet.layers.specs import LayerLike, as_layer, to_spec
from jitnet.ops.nodes import Node, TimeUse
from jitnet.products.base import bias_gradient
from jitnet.products.few_rows import MOST_ROWS
from jitnet.products.matmul import by_weight
from jitnet.products.tiled import Tiled
from jitnet.products.transposed import Transposed


class Recurrent(Layer):
    """From (steps, features) to the last output (units,), or with `return_sequences` to all of them (steps, units)."""

    _parts: ClassVar[int] = 1  # of the state, each of `units` values
    _reverse = False  # set on the copy that Bidirectional runs from the last step to the first

    def __init__(self, units: int, *, return_sequences: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.units = checks.integer("units", units)
        self.return_sequences = checks.flag("return_sequences", return_sequences)

    @property
    def _state_shape(self) -> tuple[int, int]:
        return self._parts, self.units

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) != 2:
            raise ShapeError(
                "it needs (steps, features). One signal is (steps, 1), indices need an Embedding, and a recurrent "
                "layer before it needs return_sequences=True."
            )
        return (shapes[0][0], self.units) if self.return_sequences else (self.units,)

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.ALL_STEPS if self._reverse else TimeUse.PAST

    def _output_steps(self, steps: Any) -> Any:
        return steps if self.return_sequences else None

    def _first_state(self, plan: Plan, x: Tensor) -> list[Tensor]:
        """Its two parts, for the loop to change in place: zeros, or what the plan carries from its last replay."""
        if not (plan.carry and x.lengths):
            return [plan.zeros((self.units,)), plan.zeros((self.units * (self._parts - 1),))]
        pairs = [plan.carry.take(self.units) for _ in range(self._parts)]
        for before, after in pairs:
            plan.each(copies.copy, before, after)
        return [*(after for _, after in pairs), plan.tensor((0,))][:2]

    def _note_recurrence(self, plan: Plan, x: Tensor, trace_jacobians: Any) -> list[Tensor]:
        """Returns the list that is to get the gradient of the first state."""
        recurrence = Recurrence(trace_jacobians, [])
        if plan.carry and x.lengths:
            plan.carry.recurrences.append(recurrence)
        return recurrence.first_gradient


def _orthogonal_for_each_gate(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.concatenate([initializers.orthogonal(rng, (shape[1], shape[1])) for _ in range(shape[0] // shape[1])])


def _open_forget_gate(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.repeat(np.array([0, 1, 0, 0], np.float32), shape[0] // 4)


def _spread_timescales(signs: tuple[int, ...], longest: int, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """The chrono initialisation of Tallec and Ollivier (2018): a gate with bias log(t) keeps its state for t steps."""
    return np.outer(signs, np.log(rng.uniform(1, longest, shape[0] // len(signs)))).reshape(shape)


def _step_product(
    product: Tiled | Transposed, tile: Tile, bias: Parameter, x_size: int, y_size: int, transposed: bool
) -> StepProduct:
    tables, samples = product.tables(tile, transposed), np.arange(product.plan.share)
    packed = product.packed(tile, tables.panels, transposed)
    return StepProduct(packed, tables.panels, bias.value, samples * x_size, tables.x_depth, samples * y_size)


class _WithCell(Recurrent):
    _cell: cells.Cell
    _state_jacobian = "dense"
    _fewest_samples = 16  # which share each step's visit to the weights

    def _first_bias(self) -> Initializer:
        return initializers.zeros

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        features, rows = shapes[0][-1], self._cell.gates * self.units
        return {
            "weight_ih": Parameter((rows, features), initializers.Named("glorot", features, rows), axes=(1, 0)),
            "weight_hh": Parameter((rows, self.units), _orthogonal_for_each_gate, axes=(1, 0)),
            "bias_ih": Parameter((rows,), self._first_bias(), is_weight=False),
            "bias_hh": Parameter((rows,), initializers.zeros, is_weight=False),
        }

    def _operations(self, *shapes: Shape) -> int:
        steps, features = shapes[0]
        return steps * self._cell.gates * self.units * (features + self.units)

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        h, c = self._first_state(plan, x)
        sequence, through_steps = self._trace_steps(plan, x, h, c, is_carried=bool(plan.carry and x.lengths))

        def backward(dy: Tensor) -> list[Tensor | None]:
            # The loop changes dh in place, and dy may have other readers.
            dh = plan.zeros(h.shape) if self.return_sequences else plan.copy(dy)
            return [through_steps(dy, dh, plan.zeros(c.shape))]

        return sequence if self.return_sequences else h, backward

    def _trace_steps(
        self, plan: Plan, x: Tensor, h: Tensor, c: Tensor, *, is_carried: bool
    ) -> tuple[Tensor, Callable[[Tensor, Tensor, Tensor], Tensor | None]]:
        """The loop over time, which turns the first state (h, c) into the last. That is zero unless it `is_carried`.

        Returns every step's output and the backward pass. That takes the gradients of the outputs and of the last
        state, turns the latter into those of a carried first state, and returns that of x.
        """
        weight_ih, weight_hh, bias_ih, bias_hh = self._parameters.values()
        cell, steps, units, width = self._cell, x.shape[0], self.units, self._cell.gates * self.units
        each = functools.partial(plan.each, fewest_samples=self._fewest_samples)
        nothing, lengths = plan.tensor((0,)), plan.lengths_of(x)
        kept_steps = steps if plan.with_backward or not plan.device.has_shards else 0
        before, kept = plan.tensor((kept_steps, units)), plan.tensor((kept_steps or 1, cell.kept * units))
        method: Any = by_weight if weight_hh.axes else Transposed  # the latter for weights that lie as PyTorch's do
        from_input, from_state = method(plan, weight_ih, x.shape), method(plan, weight_hh, (steps, units))
        tile = from_state.tile()
        products = (
            _step_product(from_input, tile, bias_ih, x.size, width, transposed=False),
            _step_product(from_state, tile, bias_hh, units, width, transposed=False),
        )
        # A few samples would leave the tile nearly empty at each step, so their inputs' sums are made beforehand.
        # Not in a stream, whose bits must not depend on how it is cut.
        at_once = plan.share <= MOST_ROWS < steps and plan.device.has_shards and not plan.carry
        sums = (from_input.forward(x, bias_ih) if at_once else plan.tensor((width,)), plan.tensor((width,)))
        manner = self._reverse, is_carried
        sequence = plan.tensor((steps, units)) if self.return_sequences else nothing
        routines = tile.routines(plan.scratch, plan.share, max(x.shape[1], units))
        given = (routines, x, lengths, *products, *manner, *sums, h, c, before, kept, sequence)
        each(recur(cell.forward, cell.kept), *given, multiply_adds=from_input.work * (not at_once) + from_state.work)

        def sums_gradients(rows: int) -> tuple[Tensor, Tensor]:
            d_input_sums = plan.tensor((rows, width))
            return d_input_sums, plan.tensor((rows, width)) if self._cell.has_own_hidden_gradient else d_input_sums

        def trace_jacobians() -> StepJacobians:
            within_unit = plan.tensor((self._parts, self._parts, units))
            input_sums, hidden_sums = sums_gradients(self._parts)
            plan.each(step_jacobians(cell.backward, cell.gates), before, kept, within_unit, input_sums, hidden_sums)
            biases = [ParameterJacobian(bias_ih, input_sums), ParameterJacobian(bias_hh, hidden_sums)]
            return StepJacobians(
                within_unit,
                ParameterJacobian(weight_ih, input_sums, x),
                ParameterJacobian(weight_hh, hidden_sums, before),
                biases,
            )

        d_state = self._note_recurrence(plan, x, trace_jacobians)

        def backward(dy: Tensor, dh: Tensor, dc: Tensor) -> Tensor | None:
            d_input_sums, d_hidden_sums = sums_gradients(steps)
            d_state[:] = dh, dc
            to_state = _step_product(from_state, tile, bias_hh, d_input_sums.size, units, transposed=True)
            routines = tile.routines(plan.scratch, plan.share, width)
            given = (routines, dy if self.return_sequences else nothing, lengths, to_state, *manner, before, kept)
            kernel = recur_backward(cell.backward, cell.gates, cell.kept)
            each(kernel, *given, *d_state, d_input_sums, d_hidden_sums, multiply_adds=from_state.work)
            if d_input_sums is d_hidden_sums:
                bias_gradient(plan, d_input_sums, bias_ih, bias_hh)
            else:
                bias_gradient(plan, d_input_sums, bias_ih)
                bias_gradient(plan, d_hidden_sums, bias_hh)
            for product, factor, gradient in [(from_input, x, d_input_sums), (from_state, before, d_hidden_sums)]:
                if product.weight.trainable:
                    product.weight_gradient(factor, gradient)
            return from_input.input_gradient(d_input_sums) if x.needs_gradient else None

        return sequence, backward


@LAYERS.register("rnn")
class RNN(_WithCell):
    """h = f(W_ih x + b_ih + W_hh h + b_hh), where f is "tanh" or "relu"."""

    def __init__(
        self, units: int, *, return_sequences: bool = False, nonlinearity: str = "tanh", name: str | None = None
    ) -> None:
        super().__init__(units, return_sequences=return_sequences, name=name)
        self.nonlinearity = checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))

    @property
    def _cell(self) -> cells.Cell:  # type: ignore[override]
        return cells.TANH if self.nonlinearity == "tanh" else cells.RELU


class _Gated(_WithCell):
    """With `timescale`, the units start out keeping their state for anything from 1 to that many steps."""

    _keeping_signs: ClassVar[tuple[int, ...]]  # of each gate's bias, for a unit that keeps its state

    def __init__(
        self, units: int, *, return_sequences: bool = False, timescale: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(units, return_sequences=return_sequences, name=name)
        self.timescale = None if timescale is None else checks.integer("timescale", timescale)

    def _first_bias(self) -> Initializer:
        if self.timescale:
            return functools.partial(_spread_timescales, self._keeping_signs, self.timescale)
        return _open_forget_gate if self._cell is cells.LSTM else initializers.zeros


@LAYERS.register("gru")
class GRU(_Gated):
    """n = tanh(W_in x + b_in + r (W_hn h + b_hn)) and h = (1 − z) n + z h, with sigmoid gates r and z."""

    _cell, _keeping_signs = cells.GRU, (0, 1, 0)


@LAYERS.register("lstm")
class LSTM(_Gated):
    """c = f c + i g and h = o tanh c, with sigmoid gates i, f and o and a tanh candidate g."""

    _cell, _parts, _keeping_signs = cells.LSTM, 2, (-1, 1, 0, 0)


@LAYERS.register("bidirectional")
class Bidirectional(Composite):
    """A recurrent layer run forward and, with weights of its own, backward; their outputs lie side by side."""

    def __init__(self, layer: LayerLike, *, name: str | None = None) -> None:
        super().__init__(name=name)
        inner = as_layer(layer)
        if not isinstance(inner, Recurrent) or inner._parameters:
            raise ArgumentTypeError(f"Bidirectional takes a recurrent layer that has no weights yet, got {inner!r}.")
        self.layer = inner

    def _options(self) -> dict[str, Any]:
        return {"layer": to_spec(self.layer)}

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*self.layer._output_shape(*shapes)[:-1], 2 * self.layer.units)

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.ALL_STEPS

    def _output_steps(self, steps: Any) -> Any:
        return self.layer._output_steps(steps)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {
            key + end: each for end in ("", "_reverse") for key, each in self.layer._make_parameters(*shapes).items()
        }

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        keys, halves = [key for key in self._parameters if not key.endswith("_reverse")], []
        for end in ("", "_reverse"):
            half = self._part(copy.copy(self.layer), {key: key + end for key in keys})
            half._reverse = bool(end)
            halves.append(half._expand(inputs, (*shape[:-1], half.units)))
        return self._part(Concat(), {})._expand(tuple(halves), shape)
