"""Primitives that read no other value: constants, parameters, noise, and what follows from a shape."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.engine.operands import HERE, Buffer, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.kernels import elementwise
from jitnet.ops.dims import Dims
from jitnet.ops.nodes import Node, TimeUse
from jitnet.ops.primitives.base import Axis, Padding, Primitive, Source, broadcast, kept
from jitnet.ops.site import Place, Site


class _FromShapes(Primitive):
    reads, differentiable = 0, slice(0)


def _as_matrix(at: Site, values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):  # -1e100 in a mask is as good as infinity
        return np.array(values, at.plan.dtype, order="C").reshape(1, -1)


class Constant(_FromShapes):
    def __init__(self, value: Any) -> None:
        self.value = np.array(value, np.float64)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return "a constant" if self.value.ndim else f"{self.value:g}"

    def _key(self) -> tuple[Any, ...]:
        return self.value.shape, self.value.tobytes()

    def axes(self, *dims: Dims) -> list[Axis]:
        return list(map(Axis, self.value.shape))

    def lower(self, at: Site) -> Any:
        return _as_matrix(at, self.value)


def number_in(node: Node) -> float | None:
    """If it is a constant without axes."""
    return float(node.layer.value) if isinstance(node.layer, Constant) and not node._dims else None


@dataclass(frozen=True)
class Read(_FromShapes):
    """A parameter, with its axes as they lie in memory."""

    parameter: Parameter

    @property
    def _parameters(self) -> dict[str, Parameter]:  # type: ignore[override]
        return {"": self.parameter}

    def axes(self, *dims: Dims) -> list[Axis]:
        return list(map(Axis, self.parameter.stored_shape))

    def lower(self, at: Site) -> Any:
        return self.parameter.value.reshape(1, -1)


class Uniform(_FromShapes):
    """Noise between 0 and 1, both left out, in the shape of its operand. No two are equal."""

    _differs_in_training = True

    def lower(self, at: Site) -> Any:
        return at.result_of(elementwise.draw_uniform, HERE, at.plan.random_state, at.plan.new_random_stream())


@dataclass(frozen=True)
class Leading(_FromShapes):
    """Only a shape: that of a stack of matrices of (1, 1), with the leading axes that its operands broadcast to."""

    def axes(self, *dims: Dims) -> list[Axis]:
        return [*broadcast(*(kept(own[:-2], operand) for operand, own in enumerate(dims))), Axis(1), Axis(1)]

    def mixed(self, *dims: Dims) -> set[Source]:
        return set()

    def _in_step(self, operands: Sequence[int]) -> list[list[int]]:
        return [list(operands[:1])]


@dataclass(frozen=True)
class Positions(_FromShapes):
    """0, 1, 2, ... along one axis of its operand. It keeps the batch, so that time has its samples' lengths."""

    axis: int

    def axes(self, *dims: Dims) -> list[Axis]:
        own = kept(dims[0])
        axes = [own[0], *[Axis(1)] * (len(own) - 1)]
        axes[self.axis] = own[self.axis]._replace(mixes=True)
        return axes

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.PAST

    def lower(self, at: Site) -> Any:
        line = np.arange(at.shape[self.axis]).reshape(-1, *[1] * (len(at.shape) - self.axis - 1))
        values = _as_matrix(at, np.broadcast_to(line, at.shape))
        return (
            Tensor(Buffer(values.size // at.shape[0], values.dtype, values), at.shape[1:])
            if at.place is Place.ROWS
            else values
        )


class Spanning(Positions):
    """Only their shape."""

    def axes(self, *dims: Dims) -> list[Axis]:
        return [axis._replace(mixes=False) for axis in super().axes(*dims)]


@dataclass(frozen=True)
class Step(Primitive):
    """In a stream: its first operand, the number of the step, in the shape of the `Positions` of the second."""

    axis: int
    reads, differentiable = 1, slice(0)

    def axes(self, *dims: Dims) -> list[Axis]:
        axes = [Axis(dims[0][0], ((0, 0), (1, 0))), *[Axis(1)] * (len(dims[1]) - 1)]
        axes[self.axis] = kept(dims[1], 1)[self.axis]
        return axes

    def lower(self, at: Site) -> Any:
        return at.operands[0].reshaped(at.shape[1:])


@dataclass(frozen=True)
class Count(_FromShapes):
    """The number of values along some axes of its operand. Only ever broadcast it: with padding it has axes."""

    counted: tuple[int, ...]

    def axes(self, *dims: Dims) -> list[Axis]:
        return []

    def mixed(self, *dims: Dims) -> set[Source]:
        return {(0, axis) for axis in self.counted}

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        timed = set(self.counted).intersection(padding.time_axes(0))
        if not timed:
            return self(*inputs)
        each = padding.lengths(0) ** len(timed) * Count(tuple(set(self.counted) - timed - {0}))(*inputs)
        return each.sum(0, keepdims=True) if 0 in self.counted else each

    def lower(self, at: Site) -> Any:
        return _as_matrix(at, math.prod(at.shapes[0][axis] for axis in self.counted))


@dataclass(frozen=True)
class Target(_FromShapes):
    """What a loss function is given to compare with. It follows the first `shared` axes of its operand, an output."""

    index: int
    shared: int  # the batch, and perhaps time
    shape: Dims

    def axes(self, *dims: Dims) -> list[Axis]:
        return [*kept(dims[0])[: self.shared], *map(Axis, self.shape)]

    def lower(self, at: Site) -> Any:
        return at.plan.notes[Target](self.index, at.shape[1:])
