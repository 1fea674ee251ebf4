"""Primitives that combine the values along an axis."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.engine.operands import PerShard
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Axis, KeepsType, Padding, Primitive, Source, TimeUse, along, broadcast, kept
from jitnet.ir.sizes import BATCH, Dims
from jitnet.kernels import reductions, softmax
from jitnet.primitives.arrangement import Broadcast
from jitnet.primitives.maps import chain, equal, exp, where
from jitnet.primitives.site import Place, Site


@dataclass(frozen=True)
class _Reduction(Primitive):
    """Over the axes from `first` to before `last`, which become axes of one."""

    first: int
    last: int
    neutral = 0.0

    def axes(self, *dims: Dims) -> list[Axis]:
        return [Axis(1) if self.first <= axis < self.last else own for axis, own in enumerate(kept(dims[0]))]

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        is_over_time = any(self.first <= axis < self.last for axis in padding.time_axes(0))
        return self(padding.masked(0, self.neutral) if is_over_time else inputs[0])

    def _sizes(self, at: Site) -> tuple[int, int]:
        return math.prod(at.shapes[0][self.first : self.last]), math.prod(at.shapes[0][self.last :])


class Sum(_Reduction):
    def dtype(self, *dtypes: DType) -> DType:
        return DType.SMALL_INT if dtypes[0] is DType.BOOL else DType.FLOAT

    def sums_batch(self, *dims: Dims) -> bool:
        return self.first == 0 and dims[0][0] == BATCH

    def lower(self, at: Site) -> Any:
        if at.place is not Place.SUMS:
            return at.result_of(reductions.sums, at.operands[0], *self._sizes(at))
        sums = at.zeros()
        at.call(reductions.add_column_sums, at.operands[0], PerShard(sums.rows, sums.shape[1:]))
        return sums

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Broadcast()(dy, inputs[0])]


class Maximum(KeepsType, _Reduction):
    """It has no derivative of its own: see `SharedAmongLargest`."""

    neutral = -math.inf
    differentiable = slice(0)

    def lower(self, at: Site) -> Any:
        kernel = reductions.integer_maxima if at.dtype == np.int64 else reductions.maxima
        return at.result_of(kernel, at.operands[0], *self._sizes(at))


@dataclass(frozen=True)
class SharedAmongLargest(KeepsType):
    """Its first operand, the maximum of the second over `reduced`. Equal winners share its gradient."""

    reduced: tuple[int, ...]
    reads, differentiable = 1, slice(1, None)

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(inputs[0], padding.masked(1, -math.inf))

    def lower(self, at: Site) -> Any:
        return at.operands[0]

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        wins = equal(*inputs)
        return [where(wins, dy / wins.sum(self.reduced, keepdims=True), 0.0)]


@dataclass(frozen=True)
class RunningSum(KeepsType):
    axis: int
    backwards: bool = False

    def dtype(self, *dtypes: DType) -> DType:
        return max(dtypes[0], DType.SMALL_INT)

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), self.axis)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS if self.backwards else TimeUse.PAST

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.masked(0) if self.backwards else inputs[0])

    def lower(self, at: Site) -> Any:
        sizes = at.shape[self.axis], math.prod(at.shape[self.axis + 1 :])
        return at.result_of(reductions.running_sums, at.operands[0], *sizes, self.backwards)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [RunningSum(self.axis, not self.backwards)(dy)]


@dataclass(frozen=True)
class Softmax(Primitive):
    """Over the last axis."""

    gives_logarithm: bool

    @property
    def link(self) -> str | None:
        return None if self.gives_logarithm else "softmax"

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), len(dims[0]) - 1)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        is_over_time = len(inputs[0].dims) - 1 in padding.time_axes(0)
        return self(padding.masked(0, -math.inf) if is_over_time else padding.finite(0))

    def lower(self, at: Site) -> Any:
        kernel = softmax.log_softmax if self.gives_logarithm else softmax.softmax
        return at.result_of(kernel, at.operands[0], at.shape[-1], at.empty())

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [SoftmaxGradient(self.gives_logarithm)(y, dy)]


@dataclass(frozen=True)
class SoftmaxGradient(Primitive):
    """From the result and its gradient."""

    gives_logarithm: bool

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(broadcast(kept(dims[0]), kept(dims[1], 1)), len(dims[0]) - 1)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.masked(0, -math.inf if self.gives_logarithm else 0.0), padding.masked(1))

    def lower(self, at: Site) -> Any:
        kernel = softmax.log_softmax_gradient if self.gives_logarithm else softmax.softmax_gradient
        return at.result_of(kernel, *at.operands, at.shape[-1])

    def decompose(self, inputs: Sequence[Node]) -> Node:
        y, dy = inputs
        if self.gives_logarithm:
            return dy - chain(exp(y), dy.sum(-1, keepdims=True))
        return chain(y, dy - chain(dy, y).sum(-1, keepdims=True))
