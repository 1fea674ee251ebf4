"""Gathering and scattering by indices that are values of the graph."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, KeepsType, Padding, Primitive, Source, TimeUse, along, broadcast, kept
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

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        return [[each] for each in operands]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        indices = padding.masked(0)
        if self.axis not in padding.time_axes(1):
            return self(indices, inputs[1])
        lengths = padding.broadcast_lengths(1)
        indices = indices + (indices < 0) * lengths if self.from_end else indices
        message = self.message.partition("{range}")[0] + "within each sample's own length."
        # An index beyond the length becomes -1, which the check refuses.
        return CheckedIndices(self.axis, False, message)((indices + 1) * (indices < lengths) - 1, inputs[1])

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

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        """The steps that it picks from need not be as many as the indices."""
        picks_steps = set(operands.get(0, ())) == {self.axis}
        return [[each] for each in sorted(operands, reverse=True)] if picks_steps else [list(operands)]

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
    neutral = 0.0

    def axes(self, *dims: Dims) -> list[Axis]:
        axes = [
            Axis(size, tuple((operand, axis) for operand, own in enumerate(dims) if own[axis] == size))
            for axis, size in enumerate(dims[2])
        ]
        axes[self.axis] = kept(dims[2], 2)[self.axis]
        return along(axes, self.axis)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        if set(operands.get(2, ())) != {self.axis}:
            return [list(operands)]
        return [group for group in ([2], [each for each in operands if each != 2]) if group]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        sums_time = self.axis in padding.time_axes(0)
        return self(padding.masked(0, self.neutral) if sums_time else inputs[0], *inputs[1:])

    def sums_batch(self, *dims: Dims) -> bool:
        return dims[0][0] == dims[1][0] == BATCH and (dims[2][0] == 1 or self.axis == 0)

    def lower(self, at: Site) -> Any:
        y, given = at.zeros(), _lookup(self.axis, at.shape, at.operands[1], at.shapes[1], at.shapes[0])
        at.call(strided.scatter, at.operands[0], *given, y)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Take(self.axis)(dy, inputs[1])]


@dataclass(frozen=True)
class Resized(Primitive):
    """Only a shape: that of its first operand, with this size along the axis, or else with that of the second."""

    axis: int
    size: int | None
    reads, differentiable = 0, slice(0)

    def axes(self, *dims: Dims) -> list[Axis]:
        axes = kept(dims[0])
        axes[self.axis] = kept(dims[1], 1)[self.axis] if self.size is None else Axis(self.size)
        return axes

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        follows_first = bool(set(operands.get(0, ())) - {self.axis})
        return [[each] for each in sorted(operands, reverse=not follows_first)]
