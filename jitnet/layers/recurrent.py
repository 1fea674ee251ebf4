"""Recurrent layers: what they share, the three gated and plain cells, and running one both ways."""

import functools
from typing import Any, ClassVar

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, ShapeError
from jitnet.engine.parameters import Initializer, Parameter
from jitnet.ir.nodes import Node
from jitnet.kernels import cells
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Layer
from jitnet.layers.specs import LayerLike, as_layer, to_spec
from jitnet.primitives.recurrence import CellRecurrence


class Recurrent(Layer):
    """From (steps, features) to the last output (units,), or with `return_sequences` to all of them (steps, units)."""

    def __init__(self, units: int, *, return_sequences: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.units = checks.integer("units", units)
        self.return_sequences = checks.flag("return_sequences", return_sequences)

    def _check(self, *inputs: Node) -> None:
        if len(inputs[0].shape) != 2:
            raise ShapeError(
                "it needs (steps, features). One signal is (steps, 1), indices need an Embedding, and a recurrent "
                "layer before it needs return_sequences=True."
            )
        if inputs[0].shape[1] is None:
            raise ShapeError("the size of None must be its first. Move it there with ops.transpose.")


def _orthogonal_for_each_gate(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.concatenate([initializers.orthogonal(rng, (shape[1], shape[1])) for _ in range(shape[0] // shape[1])])


def _open_forget_gate(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.repeat(np.array([0, 1, 0, 0], np.float32), shape[0] // 4)


def _spread_timescales(signs: tuple[int, ...], longest: int, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """The chrono initialisation of Tallec and Ollivier (2018): a gate with bias log(t) keeps its state for t steps."""
    return np.outer(signs, np.log(rng.uniform(1, longest, shape[0] // len(signs)))).reshape(shape)


class _WithCell(Recurrent):
    _cell: cells.Cell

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

    def _forward(self, x: Node, reverse: bool = False, **weights: Node) -> Node:
        parts = 2 if self._cell is cells.LSTM else 1
        loop = CellRecurrence(
            cell=self._cell, units=self.units, parts=parts, returns_sequence=self.return_sequences, reverse=reverse
        )
        return loop(x, *weights.values())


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

    _cell, _keeping_signs = cells.LSTM, (-1, 1, 0, 0)


@LAYERS.register("bidirectional")
class Bidirectional(Layer):
    """A recurrent layer run forward and, with weights of its own, backward; their outputs lie side by side."""

    def __init__(self, layer: LayerLike, *, name: str | None = None) -> None:
        super().__init__(name=name)
        inner = as_layer(layer)
        if not isinstance(inner, Recurrent) or inner._parameters:
            raise ArgumentTypeError(f"Bidirectional takes a recurrent layer that has no weights yet, got {inner!r}.")
        self.layer = inner

    def _options(self) -> dict[str, Any]:
        return {"layer": to_spec(self.layer)}

    def _check(self, *inputs: Node) -> None:
        self.layer._check(*inputs)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {
            key + end: each for end in ("", "_reverse") for key, each in self.layer._make_parameters(*shapes).items()
        }

    def _forward(self, x: Node, **weights: Node) -> Node:
        keys = [key for key in weights if not key.endswith("_reverse")]
        forward = self.layer._forward(x, **{key: weights[key] for key in keys})
        backward = self.layer._forward(x, reverse=True, **{key: weights[f"{key}_reverse"] for key in keys})
        return ops.concatenate([forward, backward], -1)
