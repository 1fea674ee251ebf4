"""Recurrent layers, trained by backpropagation through time."""

import functools
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.engine.products import Convolution, bias_gradient
from jitnet.engine.windows import Window
from jitnet.kernels import cells, copies, elementwise
from jitnet.kernels.recurrent import StepProduct, time_loops
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Backward, Layer
from jitnet.layers.shapes import Concat, combine
from jitnet.layers.specs import LayerLike, as_layer, to_spec

_FEWEST_SAMPLES = 16  # that share each step's visit to the weights


def _orthogonal_for_each_gate(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.concatenate([initializers.orthogonal(rng, (shape[1], shape[1])) for _ in range(shape[0] // shape[1])])


def _open_forget_gate(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.repeat(np.array([0, 1, 0, 0], np.float32), shape[0] // 4)


def _step_product(product: Convolution, bias: Parameter, x_size: int, y_size: int, transposed: bool) -> StepProduct:
    packed, tables = product.packed_for_rows(transposed)
    samples = np.arange(product.plan.share)
    return StepProduct(packed, tables.panels, bias.value, samples * x_size, tables.x_depth, samples * y_size)


class Recurrent(Layer):
    """From (steps, features) to the last state (units,), or with `return_sequences` to all of them (steps, units)."""

    cell: cells.Cell

    def __init__(self, units: int, *, return_sequences: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.units = checks.integer("units", units)
        self.return_sequences = checks.flag("return_sequences", return_sequences)

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) != 2:
            raise ShapeError("it needs (steps, features). A recurrent layer before it needs return_sequences=True.")
        return (shapes[0][0], self.units) if self.return_sequences else (self.units,)

    def make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        features, rows = shapes[0][-1], self.cell.gates * self.units
        first_bias = _open_forget_gate if self.cell is cells.LSTM else initializers.zeros
        return {
            "weight_ih": Parameter((rows, features), initializers.Named("glorot", features, rows), axes=(1, 0)),
            "weight_hh": Parameter((rows, self.units), _orthogonal_for_each_gate, axes=(1, 0)),
            "bias_ih": Parameter((rows,), first_bias, is_weight=False),
            "bias_hh": Parameter((rows,), initializers.zeros, is_weight=False),
        }

    def operations(self, *shapes: Shape) -> int:
        steps, features = shapes[0]
        return steps * self.cell.gates * self.units * (features + self.units)

    def trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        return self.trace_direction(plan, x, list(self.parameters.values()), reverse=False)

    def trace_direction(
        self, plan: Plan, x: Tensor, parameters: list[Parameter], reverse: bool
    ) -> tuple[Tensor, Backward]:
        weight_ih, weight_hh, bias_ih, bias_hh = parameters
        steps, units, width = x.shape[0], self.units, self.cell.gates * self.units
        forward_loop, backward_loop = time_loops(self.cell)
        each = functools.partial(plan.each, fewest_samples=_FEWEST_SAMPLES)
        nothing = plan.tensor((0,))
        before = plan.tensor((steps, units))
        kept = plan.tensor((steps, self.cell.kept * units))
        from_input = Convolution(plan, weight_ih, x.shape, Window.pointwise(1))
        from_state = Convolution(plan, weight_hh, before.shape, Window.pointwise(1))

        def zero_state() -> Tensor:
            state = plan.tensor((units,))
            plan.each(copies.clear, state)
            return state

        products = (
            _step_product(from_input, bias_ih, x.size, width, transposed=False),
            _step_product(from_state, bias_hh, units, width, transposed=False),
        )
        sums, h = (plan.tensor((width,)), plan.tensor((width,))), zero_state()
        sequence = plan.tensor((steps, units)) if self.return_sequences else nothing
        each(forward_loop, from_input.tile, x, *products, reverse, *sums, h, zero_state(), before, kept, sequence)

        def backward(dy: Tensor) -> list[Tensor | None]:
            d_given = plan.tensor((steps, width))
            d_fed_back = plan.tensor((steps, width)) if self.cell.has_own_fed_back_gradient else d_given
            # The loop changes dh in place, and dy may have other readers.
            dh = zero_state() if self.return_sequences else combine(plan, elementwise.add, [zero_state(), dy])
            to_state = _step_product(from_state, bias_hh, d_given.size, units, transposed=True)
            given = (from_state.tile, dy if self.return_sequences else nothing, to_state, reverse, before, kept)
            each(backward_loop, *given, dh, zero_state(), d_given, d_fed_back)
            for product, bias, factor, gradient in [
                (from_input, bias_ih, x, d_given),
                (from_state, bias_hh, before, d_fed_back),
            ]:
                bias_gradient(plan, bias, gradient)
                if product.weight.trainable:
                    product.weight_gradient(factor, gradient)
            return [from_input.scatter(d_given) if x.needs_gradient else None]

        return sequence if self.return_sequences else h, backward


@LAYERS.register("rnn")
class RNN(Recurrent):
    """h = f(W_ih x + b_ih + W_hh h + b_hh), where f is "tanh" or "relu"."""

    def __init__(
        self, units: int, *, return_sequences: bool = False, nonlinearity: str = "tanh", name: str | None = None
    ) -> None:
        super().__init__(units, return_sequences=return_sequences, name=name)
        self.nonlinearity = checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))

    @property
    def cell(self) -> cells.Cell:  # type: ignore[override]
        return cells.TANH if self.nonlinearity == "tanh" else cells.RELU


@LAYERS.register("gru")
class GRU(Recurrent):
    """n = tanh(W_in x + b_in + r (W_hn h + b_hn)) and h = (1 − z) n + z h, with sigmoid gates r and z."""

    cell = cells.GRU


@LAYERS.register("lstm")
class LSTM(Recurrent):
    """c = f c + i g and h = o tanh c, with sigmoid gates i, f and o and a tanh candidate g."""

    cell = cells.LSTM


@LAYERS.register("bidirectional")
class Bidirectional(Layer):
    """A recurrent layer run forward and, with weights of its own, backward; their outputs lie side by side."""

    def __init__(self, layer: LayerLike, *, name: str | None = None) -> None:
        super().__init__(name=name)
        inner = as_layer(layer)
        if not isinstance(inner, Recurrent) or inner.parameters:
            raise ArgumentTypeError(f"Bidirectional takes an RNN, GRU or LSTM that has no weights yet, got {inner!r}.")
        self.layer = inner

    def options(self) -> dict[str, Any]:
        return {"layer": to_spec(self.layer)}

    def output_shape(self, *shapes: Shape) -> Shape:
        return (*self.layer.output_shape(*shapes)[:-1], 2 * self.layer.units)

    def make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {
            key + end: each for end in ("", "_reverse") for key, each in self.layer.make_parameters(*shapes).items()
        }

    def operations(self, *shapes: Shape) -> int:
        return 2 * self.layer.operations(*shapes)

    def trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        parameters = list(self.parameters.values())
        onward, onward_backward = self.layer.trace_direction(plan, x, parameters[:4], reverse=False)
        reverse, reverse_backward = self.layer.trace_direction(plan, x, parameters[4:], reverse=True)
        y, split = Concat().trace(plan, onward, reverse)

        def backward(dy: Tensor) -> list[Tensor | None]:
            d_onward, d_reverse = split(dy)
            assert d_onward
            assert d_reverse
            parts = [dx for dx in (*onward_backward(d_onward), *reverse_backward(d_reverse)) if dx]
            return [combine(plan, elementwise.add, parts) if parts else None]

        return y, backward
