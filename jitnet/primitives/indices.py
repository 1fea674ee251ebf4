"""Gathering and scattering by indices that are values of the graph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, KeepsType, Padding, Primitive, along, broadcast, kept
from jitnet.ir.sizes import BATCH, Dims, strides_of
from jitnet.kernels import strided
from jitnet.primitives.site import Site, walks


def _bad_index(message: str, low: int, limit: int, found: np.ndarray) -> DataError:
    return DataError(message.replace("{range}", f"from {low} to {limit - 1}").replace("{found}", f"{found[0]:g}"))


def indices_message(whose: str) -> str:
    return f"The indices of {whose} must be whole numbers {{range}}, got {{found}}."


@dataclass(frozen=True)
class CheckedIndices(KeepsType):
    """Its first operand, which halts the replay unless it holds positions along an axis of the second."""

    axis: int
    from_end: bool  # whether they may be negative
    message: str = field(compare=False)  # which may hold {range} and {found}
    reads, differentiable = 1, slice(0)

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.masked(0), inputs[1])

    def lower(self, at: Site) -> Any:
        plan, limit, found = at.plan, at.shapes[1][self.axis], at.plan.array(1)
        low = -limit * self.from_end
        given = (float(low), float(limit), len(plan.faults), plan.counters, found)
        plan.faults.append(functools.partial(_bad_index, self.message, low, limit, found))
        at.call(strided.check_indices, at.operands[0], *given)
        return at.operands[0]


def _lookup(axis: int, table: Shape, indices: Any, index_shape: Shape, taken: Shape) -> tuple[Any, ...]:
    """The middle arguments of the two kernels."""
    strides = strides_of(table)
    stride, strides[axis] = strides[axis], 0
    walk, index_walk = walks(taken, strides, strides_of(index_shape))
    return walk, indices, index_walk, table[axis], stride


@dataclass(frozen=True)
class Take(KeepsType):
    """As `np.take_along_axis`."""

    axis: int
    differentiable = slice(1)

    def axes(self, *dims: Dims) -> list[Axis]:
        table = kept(dims[0])
        table[self.axis] = Axis(1)
        return broadcast(table, kept(dims[1], 1))

    def lower(self, at: Site) -> Any:
        given = _lookup(self.axis, at.shapes[0], at.operands[1], at.shapes[1], at.shape)
        return at.result_of(strided.take, at.operands[0], *given)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Scatter(self.axis)(dy, inputs[1], inputs[0])]


@dataclass(frozen=True)
class Scatter(Primitive):
    """The adjoint of `Take`, in the shape of its third operand."""

    axis: int
    reads, differentiable, exact = 2, slice(1), slice(1, None)

    def axes(self, *dims: Dims) -> list[Axis]:
        axes = [
            Axis(size, tuple((operand, axis) for operand, own in enumerate(dims) if own[axis] == size))
            for axis, size in enumerate(dims[2])
        ]
        return along(axes, self.axis)

    def sums_batch(self, *dims: Dims) -> bool:
        return dims[0][0] == dims[1][0] == BATCH and (dims[2][0] == 1 or self.axis == 0)

    def lower(self, at: Site) -> Any:
        y, given = at.zeros(), _lookup(self.axis, at.shape, at.operands[1], at.shapes[1], at.shapes[0])
        at.call(strided.scatter, at.operands[0], *given, y)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Take(self.axis)(dy, inputs[1])]
