"""Layers that rearrange a sample or join several."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.compile import Kernel
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, elementwise, sensitivities, steps
from jitnet.layers.base import LAYERS, Backward, Layer
from jitnet.ops.nodes import TimeUse


def combine(plan: Plan, kernel: Kernel, tensors: Sequence[Tensor]) -> Tensor:
    """The sum or the product of tensors of one shape."""

    def pair(left: Tensor, right: Tensor) -> Tensor:
        result = plan.tensor(left.shape)
        plan.each(kernel, left, right, result)
        return result

    return functools.reduce(pair, tensors)


def repeated(plan: Plan, row: Tensor, rows: int) -> Tensor:
    result = plan.tensor((rows, row.size))
    plan.each(sensitivities.repeat_row, row, result)
    return result


@LAYERS.register("flatten")
class Flatten(Layer):
    """All of a sample's values in one row. `channels_first=True` gives PyTorch's order, for weights made there."""

    _only_rearranges = True

    def __init__(self, *, channels_first: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.channels_first = checks.flag("channels_first", channels_first)

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (math.prod(shapes[0]),)

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        if not self.channels_first:
            return x.reshaped((x.size,)), lambda dy: [dy.reshaped(x.shape)]

        def permute(source: Tensor, order: np.ndarray, shape: Shape) -> Tensor:
            target = plan.tensor(shape)
            plan.each(copies.permute, source, order, target)
            return target

        order = np.arange(x.size).reshape(-1, x.shape[-1]).T.reshape(-1)
        return permute(x, order, (x.size,)), lambda dy: [permute(dy, np.argsort(order), x.shape)]


@LAYERS.register("reshape")
class Reshape(Layer):
    """The same values in the same order, in another shape. One size may be -1, for whatever is left."""

    _only_rearranges = True

    def __init__(self, shape: int | Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        sizes = shape if isinstance(shape, list | tuple) else [shape]
        self.shape = tuple(checks.integer("Each size in shape", size, minimum=-1) for size in sizes)
        if not self.shape or 0 in self.shape or self.shape.count(-1) > 1:
            raise ArgumentError(f"shape must hold positive sizes and at most one -1, got {shape!r}.")

    def _output_shape(self, *shapes: Shape) -> Shape:
        values = math.prod(shapes[0])
        shape = tuple(values // -math.prod(self.shape) if size == -1 else size for size in self.shape)
        if math.prod(shape) != values:
            raise ShapeError(f"{values} values do not fill that shape.")
        return shape

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        return x.reshaped(self._output_shape(x.shape)), lambda dy: [dy.reshaped(x.shape)]


@LAYERS.register("last_step")
class LastStep(Layer):
    """Each sequence's last step: (steps, ...) to (...)."""

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) < 2:
            raise ShapeError("it needs (steps, features).")
        return shapes[0][1:]

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.ALL_STEPS

    def _output_steps(self, steps: Any) -> None:
        return None

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        y, lengths = plan.tensor(x.shape[1:]), plan.lengths_of(x)
        plan.each(steps.take_last_step, x, lengths, y)

        def backward(dy: Tensor) -> list[Tensor]:
            dx = plan.tensor(x.shape)
            plan.each(steps.put_last_step, dy, lengths, dx)
            return [dx]

        return y, backward


class _SameShapes(Layer):
    _input_count, axes_mixed = None, 0

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(set(shapes)) > 1:
            raise ShapeError("its inputs must all have one shape.")
        return shapes[0]


@LAYERS.register("add")
class Add(_SameShapes):
    """The sum of two or more inputs of one shape."""

    def _trace(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Backward]:
        return combine(plan, elementwise.add, inputs), lambda dy: [dy] * len(inputs)


@LAYERS.register("multiply")
class Multiply(_SameShapes):
    """The element-wise product of two or more inputs of one shape."""

    def _trace(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Backward]:
        def backward(dy: Tensor) -> list[Tensor | None]:
            return [
                combine(plan, elementwise.multiply, (dy, *inputs[:i], *inputs[i + 1 :])) if x.needs_gradient else None
                for i, x in enumerate(inputs)
            ]

        return combine(plan, elementwise.multiply, inputs), backward


@LAYERS.register("concat", "concatenate")
class Concat(Layer):
    """Two or more inputs side by side along `axis`. As in NumPy, axis 0 is the batch; the default is the channels."""

    _input_count = None

    def __init__(self, *, axis: int = -1, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = checks.integer("axis", axis, minimum=-64)

    def _sample_axis(self, rank: int) -> int:
        if not 0 < abs(self.axis) <= rank:
            raise ShapeError(f"axis must be from 1 to {rank} or from {-rank} to -1.")
        return self.axis - 1 if self.axis > 0 else self.axis + rank

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.OWN_STEP if self._sample_axis(len(shapes[0])) else TimeUse.FIXED_LENGTH

    def _output_shape(self, *shapes: Shape) -> Shape:
        axis, first = self._sample_axis(len(shapes[0])), shapes[0]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ShapeError("its inputs must agree on all the other axes.")
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])

    def _trace(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Backward]:
        if len(inputs) == 1:
            return inputs[0], lambda dy: [dy]
        # As a balanced tree of pairs, so that one kernel serves any number of inputs
        (left, left_backward), (right, right_backward) = (
            self._trace(plan, *half) for half in (inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :])
        )
        y = plan.tensor(self._output_shape(left.shape, right.shape))
        rows = math.prod(y.shape[: self._sample_axis(len(y.shape))])
        plan.each(copies.join_rows, left, right, rows, y)

        def backward(dy: Tensor) -> list[Tensor | None]:
            dleft, dright = plan.tensor(left.shape), plan.tensor(right.shape)
            plan.each(copies.split_rows, dy, rows, dleft, dright)
            return [*left_backward(dleft), *right_backward(dright)]

        return y, backward
