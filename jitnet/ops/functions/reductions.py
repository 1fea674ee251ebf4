"""Functions along axes. Axis 0 is the batch, and None means all axes. Padded steps are left out."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jitnet.core import checks
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Cast
from jitnet.ir.sizes import axes_of, axis_of
from jitnet.ops.calls import Operand, operation
from jitnet.ops.functions.arrangement import positions, swapaxes
from jitnet.ops.functions.elementwise import (
    astype,
    equal,
    exp,
    finite_or_zero,
    isnan,
    log,
    sqrt,
    square,
    stop_gradient,
    where,
)
from jitnet.primitives.arrangement import Slice, without
from jitnet.primitives.reductions import Maximum, RunningSum, SharedAmongLargest, Softmax, Sum
from jitnet.primitives.sources import Count

Axes = int | Sequence[int] | None


def _runs(axes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Neighbouring axes go together. Outer ones come first, since their loops are long, but the batch comes last."""
    groups = [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(sorted(axes)), lambda p: p[1] - p[0])]
    return ((run[0], run[-1] + 1) for run in sorted(groups, key=lambda run: run[0] == 0))


def _finished(x: Node, axis: Axes, keepdims: bool) -> Node:
    return x if checks.flag("keepdims", keepdims) else without(x, *axes_of(axis, len(x.dims)))


def _count(x: Node, axis: Axes) -> Node:
    return Count(tuple(axes_of(axis, len(x.dims))))(x)


@operation()
def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    axes = axes_of(axis, len(x.dims))
    if x.dtype in (DType.SMALL_INT, DType.INT64):  # whose sums only the running sum's kernel keeps exact
        for each in axes:
            x = Slice(each, -1, None)(cumsum(x, each))
    else:
        for run in _runs(axes):
            x = Cast(DType.SMALL_INT)(Sum(*run)(x)) if x.dtype is DType.SMALL_INT else Sum(*run)(x)
    return _finished(x, axis, keepdims)


@operation()
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    return _finished(sum(astype(x, None), axis, True) / _count(x, axis), axis, keepdims)


@operation()
def var(x: Operand, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Node:
    squares = sum(square(x - mean(x, axis, True)), axis, True)
    return _finished(squares / (_count(x, axis) - checks.not_negative("ddof", ddof)), axis, keepdims)


@operation()
def std(x: Operand, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Node:
    length = norm(x - mean(x, axis, True), axis=axis, keepdims=True)
    return _finished(length / sqrt(_count(x, axis) - checks.not_negative("ddof", ddof)), axis, keepdims)


@operation("amax")
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    """Equal winners share the gradient."""
    largest, axes = x, axes_of(axis, len(x.dims))
    for run in _runs(axes):
        largest = Maximum(*run)(largest)
    return _finished(SharedAmongLargest(tuple(axes))(largest, x), axis, keepdims)


@operation("amin")
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    return -max(-x, axis, keepdims)


@operation()
def argmax(x: Operand, axis: int, keepdims: bool = False) -> Node:
    """The position of the first of the largest values."""
    wins = equal(x, max(x, axis, True)) + isnan(x)
    return Cast(DType.SMALL_INT)(min(where(wins, positions(x, axis), math.inf), axis, keepdims))


@operation()
def argmin(x: Operand, axis: int, keepdims: bool = False) -> Node:
    return argmax(-x, axis, keepdims)


@operation()
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    largest = stop_gradient(finite_or_zero(max(x, axis, True)))
    return _finished(largest + log(sum(exp(x - largest), axis, True)), axis, keepdims)


@operation()
def norm(x: Operand, *, axis: Axes = None, keepdims: bool = False) -> Node:
    """The Euclidean length."""
    # Squares of tiny values underflow, which makes the root's gradient infinite, and those of huge ones overflow.
    largest = stop_gradient(finite_or_zero(max(abs(x), axis, True)))
    unit = where(largest, largest, 1.0)
    return _finished(unit * sqrt(sum(square(x / unit), axis, True)), axis, keepdims)


@operation()
def cumsum(x: Operand, axis: int) -> Node:
    return RunningSum(axis_of(axis, len(x.dims)))(Cast(DType.INT64)(x) if x.dtype is DType.SMALL_INT else x)


def _on_last_axis(primitive: Softmax, x: Node, axis: Any) -> Node:
    return swapaxes(primitive(swapaxes(x, axis, -1)), axis, -1)


@operation()
def softmax(x: Operand, axis: int = -1) -> Node:
    return _on_last_axis(Softmax(gives_logarithm=False), x, axis)


@operation()
def log_softmax(x: Operand, axis: int = -1) -> Node:
    return _on_last_axis(Softmax(gives_logarithm=True), x, axis)
