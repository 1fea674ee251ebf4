"""The passes of a `CustomLayer`, for which a replay returns to Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.mirrors import keep_on_host, on_host
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import SAVED, Axis, FusedGradient, Gradients, Padding, Primitive, batch_axis, kept
from jitnet.ir.sizes import Dims
from jitnet.primitives.site import Site


@dataclass(frozen=True, eq=False)
class CallPython(Primitive):
    """Its operands are x, the layer's parameters, and for padded sequences the lengths.

    Attributes:
        parameters: By their names.
        shared_axes: How many leading axes, counting the batch, the result has in common with x.
        other_sizes: The sizes of the result's other axes.
    """

    layer: Any
    parameters: dict[str, Parameter]
    shared_axes: int
    other_sizes: Shape
    differs_in_training, keeps_finite, exact = True, False, slice(1, None)  # for all that jitnet can tell

    @property
    def statistics(self) -> list[Parameter]:
        return [each for each in self.parameters.values() if not each.learned]

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *kept(dims[0])[1 : self.shared_axes], *map(Axis, self.other_sizes)]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        needs_lengths = self.statistics and set(padding.time_axes(0)) == {1}
        return self(padding.finite(0), *inputs[1:], *([padding.lengths(0)] if needs_lengths else []))

    def lower(self, at: Site) -> Any:
        for each in self.parameters.values():
            keep_on_host(each.value)
        y, passes = at.empty(), _Passes(self, at.plan.training)
        lengths = at.operands[1 + len(self.parameters) :] if at.plan.training else []
        at.plan.on_host(passes.forward, at.operands[0], y, *lengths)
        at.outputs[SAVED] = passes
        return y

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return CallPythonGradient(tuple(self.parameters)).of(inputs, y, dy, len(inputs))


@dataclass(frozen=True)
class CallPythonGradient(FusedGradient):
    names: tuple[str, ...]  # of the parameters

    def lower(self, at: Site) -> Any:
        (dy, passes), dx = at.operands[-2:], at.empty()
        needed = {name: into for operand, name in enumerate(self.names, 1) if (into := at.gradient(operand))}
        passes.sums = {name: at.plan.gradient_sums(into) for name, into in needed.items()}
        at.plan.on_host(passes.backward, dy, dx)
        return dx


class _Passes:
    """Calls the layer's methods for one plan, and checks what they return."""

    def __init__(self, call: CallPython, training: bool) -> None:
        self._layer, self._training, self._statistics = call.layer, training, call.statistics if training else []
        self.sums: dict[str, Any] = {}  # for the gradients that are needed, by their parameters' names
        self._saved: Any = None
        self._is_data: np.ndarray | None = None  # for each step of each sample, if statistics must not see padding

    def forward(self, x: np.ndarray, y: np.ndarray, lengths: np.ndarray | None = None) -> None:
        self._is_data = None if lengths is None else np.arange(x.shape[1]) < lengths[:, None]
        before = [each.value.copy() for each in self._statistics]
        result, self._saved = self._pair("forward", self._layer.forward(self._taken(x), self._training))
        self._put("The output", result, y)
        for each, old in zip(self._statistics, before, strict=True):
            np.copyto(each.value, old, where=~np.isfinite(each.value))  # as batch norm does

    def backward(self, dy: np.ndarray, dx: np.ndarray) -> None:
        result, gradients = self._pair("backward", self._layer.backward(self._saved, self._taken(dy)))
        self._put("The input's gradient", result, dx)
        for name, shards in self.sums.items():
            gradient = self._checked(f"The gradient of {name!r}", gradients.get(name), shards.shape)
            on_host(shards.rows)[0, : gradient.size] += gradient.reshape(-1)

    def _taken(self, array: np.ndarray) -> np.ndarray:
        array = array if self._is_data is None else array[self._is_data][:, None]
        array.flags.writeable = False
        return array

    def _put(self, what: str, result: Any, output: np.ndarray) -> None:
        if self._is_data is None:
            output[...] = self._checked(what, result, output.shape)
        else:
            output[~self._is_data] = 0
            output[self._is_data] = self._checked(what, result, (int(self._is_data.sum()), 1, *output.shape[2:]))[:, 0]

    def _pair(self, method: str, result: Any) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ShapeError(f"{type(self._layer).__name__}.{method} must return a pair, got {type(result).__name__}.")
        return result

    def _checked(self, what: str, array: Any, shape: Shape) -> np.ndarray:
        if array is None or np.shape(array) != shape:
            got = "nothing" if array is None else np.shape(array)
            raise ShapeError(f"{what} of {type(self._layer).__name__} must have shape {shape}, got {got}.")
        return np.asarray(array)
