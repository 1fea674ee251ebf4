"""Primitives that read no other value: constants, parameters, noise, and what follows from a shape."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.engine.operands import HERE, Buffer, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Axis, Cast, Padding, Primitive, Source, TimeUse, broadcast, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import elementwise
from jitnet.primitives.site import Place, Site

_LARGEST_SMALL_INT = 1 << 16  # so that sums of a few stay well within what float32 counts to


class _FromShapes(Primitive):
    reads, differentiable = 0, slice(0)


def _as_matrix(at: Site, values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):  # -1e100 in a mask is as good as infinity
        return np.array(values, at.dtype, order="C").reshape(1, -1)


class Constant(_FromShapes):
    def __init__(self, value: Any) -> None:
        kind = np.asarray(value).dtype.kind
        self.value = np.array(value, {"b": bool, "f": np.float64}.get(kind, np.int64))
        self.keeps_finite = bool(np.isfinite(self.value).all())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return "a constant" if self.value.ndim else f"{self.value:g}"

    def _key(self) -> tuple[Any, ...]:
        return self.value.shape, self.value.dtype, self.value.tobytes()

    def axes(self, *dims: Dims) -> list[Axis]:
        return list(map(Axis, self.value.shape))

    def dtype(self, *dtypes: DType) -> DType:
        if self.value.dtype != np.int64:
            return DType.BOOL if self.value.dtype == bool else DType.FLOAT
        return DType.SMALL_INT if np.abs(self.value).max() <= _LARGEST_SMALL_INT else DType.INT64

    def lower(self, at: Site) -> Any:
        return _as_matrix(at, self.value)


def number_in(node: Node) -> float | None:
    """If it is a constant without axes."""
    return float(node.op.value) if isinstance(node.op, Constant) and not node.dims else None


@dataclass(frozen=True)
class Read(_FromShapes):
    """A parameter, with its axes as they lie in memory. If it `is_fixed`, this use gives it no gradient."""

    parameter: Parameter
    is_fixed: bool = False

    def __call__(self, *inputs: Node) -> Node:
        return Node(self, (), self.parameter.stored_shape)  # which may be larger than any sample

    def axes(self, *dims: Dims) -> list[Axis]:
        return list(map(Axis, self.parameter.stored_shape))

    def lower(self, at: Site) -> Any:
        return self.parameter


def parameters_in(nodes: Iterable[Node]) -> list[Parameter]:
    return list(dict.fromkeys(node.op.parameter for node in nodes if isinstance(node.op, Read)))


def trainable_in(nodes: Iterable[Node]) -> list[Parameter]:
    learning = (node for node in nodes if isinstance(node.op, Read) and not node.op.is_fixed)
    return [each for each in parameters_in(learning) if each.trainable]


class Uniform(_FromShapes):
    """Noise between 0 and 1, both left out, in the shape of its operand. No two are equal."""

    differs_in_training = True

    def lower(self, at: Site) -> Any:
        return at.result_of(elementwise.draw_uniform, HERE, at.plan.random_state, at.plan.random_stream(self))


@dataclass(frozen=True)
class Leading(_FromShapes):
    """Only a shape: that of a stack of matrices of (1, 1), with the leading axes that its operands broadcast to."""

    def axes(self, *dims: Dims) -> list[Axis]:
        return [*broadcast(*(kept(own[:-2], operand) for operand, own in enumerate(dims))), Axis(1), Axis(1)]

    def mixed(self, *dims: Dims) -> set[Source]:
        return set()

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        return [list(operands)[:1]]


@dataclass(frozen=True)
class Positions(_FromShapes):
    """0, 1, 2, ... along one axis of its operand. It keeps the batch, so that time has its samples' lengths."""

    axis: int

    def axes(self, *dims: Dims) -> list[Axis]:
        own = kept(dims[0])
        axes = [own[0], *[Axis(1)] * (len(own) - 1)]
        axes[self.axis] = own[self.axis]._replace(mixes=True)
        return axes

    def dtype(self, *dtypes: DType) -> DType:
        return DType.SMALL_INT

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

    def dtype(self, *dtypes: DType) -> DType:
        return DType.SMALL_INT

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
        each = Cast(DType.FLOAT)(padding.broadcast_lengths(0)) ** len(timed) * Count(
            tuple(set(self.counted) - timed - {0})
        )(*inputs)
        return each.sum(0, keepdims=True) if 0 in self.counted else each

    def lower(self, at: Site) -> Any:
        return _as_matrix(at, math.prod(at.shapes[0][axis] for axis in self.counted))


@dataclass(frozen=True)
class GivenTarget(_FromShapes):
    """What a loss function is given to compare with. It follows the first `shared` axes of its operand, an output."""

    index: int
    shared: int  # the batch, and perhaps time
    shape: Dims

    def axes(self, *dims: Dims) -> list[Axis]:
        return [*kept(dims[0])[: self.shared], *map(Axis, self.shape)]
