"""PyTorch's operations that write by indices, and those that sort."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.arithmetic import mapped
from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.shapes import sliced
from jitnet.interop.pytorch.translation import Translation, handles
from jitnet.interop.pytorch.values import Value, aligned, single
from jitnet.ir.nodes import Node

_REDUCTIONS = ("sum", "mean", "amax", "amin")
_LAST = "last"  # of several values for one place, as PyTorch's plain scatter keeps on a CPU


def _scattered(x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool) -> Value:
    """As `Tensor.scatter_reduce`, for an index and a source that broadcast against each other."""
    if reduce not in (*_REDUCTIONS, _LAST):
        raise ConversionError(f"jitnet can scatter with {', '.join(_REDUCTIONS)}, but not with {reduce!r}")
    (old, places, new), frame = aligned([x, index, source], apart=dim % x.rank - x.rank)
    axis = frame.axes[dim][0]
    if any(own == 1 < other for own, other in zip(new.dims, places.dims, strict=True)):
        new = new + ops.zeros_like(places)

    def combined(function: Callable[..., Node], values: Node) -> Node:
        return function(values, places, old, axis=axis)

    if reduce == "sum" and include_self:
        return frame.value(old + combined(ops.segment_sum, new))
    counts = combined(ops.segment_sum, ops.ones_like(places))
    if reduce == _LAST:
        last = combined(ops.segment_max, ops.zeros_like(places) + ops.positions(new, axis))
        zeros = ops.where(abs(new) < math.inf, new - ops.stop_gradient(new), 0.0)  # as in PyTorch, all get the gradient
        written = ops.take_along_axis(ops.stop_gradient(new), last, axis) + combined(ops.segment_sum, zeros)
        return frame.value(ops.where(counts, written, old))
    if reduce in ("sum", "mean"):
        total = combined(ops.segment_sum, new) + old if include_self else combined(ops.segment_sum, new)
        result = total if reduce == "sum" else total / ops.maximum(counts + int(include_self), 1)
        return frame.value(ops.where(counts, result, old))
    sign = 1.0 if reduce == "amax" else -1.0
    result = sign * combined(ops.segment_max, sign * new)
    # PyTorch shares the gradient equally among all that tie, and counts the old value even if that is left out.
    ties = combined(ops.segment_sum, ops.equal(new, ops.take_along_axis(result, places, axis)))
    own_share = ops.equal(old, result) / (ties + 1)
    difference = (old if include_self else ops.stop_gradient(old)) - result  # only its gradient matters
    result = result + own_share * ops.where(own_share, difference, 0.0)
    wins = sign * old > sign * result if include_self else ops.zeros_like(counts)
    return frame.value(ops.where(ops.logical_or(wins, ops.logical_not(counts)), old, result))


def _require_plain_numbers(t: Translation, reduce: str | None) -> None:
    if t.result.dtype == torch.bool or (reduce == "mean" and not t.result.is_floating_point()):
        raise ConversionError(f"jitnet cannot reduce {t.result.dtype} in this way. Convert it to floats")


@handles("scatter scatter_add scatter_reduce")
def _scatter(
    t: Translation, given: Any, dim: int, index: Any, src: Any = None, value: Any = None, reduce: Any = None,
    include_self: bool = True,
) -> Value:  # fmt: skip
    x, places, source = t.value(given), t.value(index), t.value(value if src is None else src)
    if any(axis != dim % x.rank and size != x.dims[axis] for axis, size in enumerate(places.dims)):
        raise ConversionError("its index must have the tensor's sizes on the other axes")
    source = source.picking([None] * x.rank) if not source.rank else source
    for axis, size in enumerate(places.dims):
        source = sliced(source, axis, 0, size) if size < source.dims[axis] else source
    if name_of(t.node.target) == "scatter" and reduce is None:
        return _scattered(x, dim, places, source, _LAST, include_self=False)
    _require_plain_numbers(t, reduce)
    return _scattered(x, dim, places, source, "sum" if reduce in (None, "add") else reduce, include_self)


@handles("index_add index_reduce")
def _index_add(
    t: Translation, given: Any, dim: int, index: Any, source: Any, alpha: Any = 1, reduce: str = "sum",
    include_self: bool = True,
) -> Value:  # fmt: skip
    x, places = t.value(given), t.value(index)
    places = places.picking([0 if axis == dim % x.rank and places.rank else None for axis in range(x.rank)])
    scaled = t.value(source) if alpha == 1 else mapped(t, ops.multiply, source, alpha)
    _require_plain_numbers(t, reduce)
    return _scattered(x, dim, places, scaled, reduce, include_self)


@handles("index_put")
def _index_put(t: Translation, x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Value:
    masks, rank = t.example("indices"), t.value(x).rank
    if accumulate or len(masks) > 1 or masks[0].dtype != torch.bool or t.value(values).rank > rank - masks[0].ndim:
        raise ConversionError("jitnet can write by an index only one value where a mask is true. Use index_add")
    mask = t.value(indices[0])
    return mapped(t, ops.where, mask.picking([*range(mask.rank), *[None] * (rank - mask.rank)]), values, x)


@handles("sort argsort")
def _sort(t: Translation, given: Any, dim: int = -1, descending: bool = False) -> Any:
    x, own = single(t.value(given), dim)
    order = ops.argsort(x.node, own, descending=descending)
    if name_of(t.node.target) == "argsort":
        return x.on(order)
    return x.on(ops.take_along_axis(x.node, order, own)), x.on(order)


@handles("topk")
def _top_k(t: Translation, given: Any, k: Any, dim: int, largest: bool, sorted: bool) -> tuple[Value, Value]:
    if not (isinstance(k, int) and sorted):
        raise ConversionError("it needs a fixed k, and sorted=True")
    x, own = single(t.value(given), dim)
    order = ops.swapaxes(ops.top_k(ops.swapaxes(x.node if largest else -x.node, own, -1), k)[1], own, -1)
    return x.on(ops.take_along_axis(x.node, order, own)), x.on(order)
