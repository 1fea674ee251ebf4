"""PyTorch's operations that make, rearrange and pick from tensors."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.arithmetic import mapped
from jitnet.interop.pytorch.reading import is_symbolic, name_of
from jitnet.interop.pytorch.sizes import Size, expression
from jitnet.interop.pytorch.translation import WRITERS, Translation, handles
from jitnet.interop.pytorch.values import Value, aligned, repeated, single, viewed
from jitnet.ir.sizes import BATCH, is_known

_UNCHANGED = "alias clone contiguous lift_fresh lift_fresh_copy requires_grad resolve_conj positive"
_VIEWS = "view view_as reshape reshape_as unsafe_view flatten unflatten ravel squeeze unsqueeze"
_TURNS = "permute transpose swapaxes swapdims t mT numpy_T movedim moveaxis"
_SPLITS = "split split_with_sizes unsafe_split chunk unsafe_chunk"

handles(_UNCHANGED)(lambda t, x: x)
handles(f"{_UNCHANGED} detach to type_as dropout", WRITERS)(lambda t, x, part: part)
handles(_VIEWS, WRITERS)(lambda t, x, part: viewed(t.value(part), t.value(x).dims))


@handles(_VIEWS)
def _view(t: Translation, given: Any) -> Value:
    x = t.value(given)
    y = viewed(x, t.dims)
    keeps_channels = name_of(t.node.target) == "flatten" and x.channels == 1 and y.dims[:2] == x.dims[:2]
    return replace(y, channels=1) if keeps_channels else y


def _order(t: Translation, rank: int) -> list[int]:
    """PyTorch tells, on a tensor whose sizes number its axes."""
    return [size - 2 for size in t.node.target(torch.empty(*range(2, rank + 2), device="meta"), *t.node.args[1:]).shape]


@handles(_TURNS)
def _turn(t: Translation, given: Any) -> Value:
    x = t.value(given)
    return x.picking(_order(t, x.rank)) if x.rank > 1 else x


@handles(_TURNS, WRITERS)
def _turn_back(t: Translation, _: Any, part: Any) -> Value:
    x = t.value(part)
    return x.picking(list(map(_order(t, x.rank).index, range(x.rank))))


# Broadcasting and new tensors


def expanded(t: Translation, given: Any, shape: Sequence[Any]) -> Value:
    x = t.value(given)
    x = x.picking([*[None] * (len(shape) - x.rank), *range(x.rank)])
    for axis, (size, wanted) in enumerate(zip(shape, t.sizes.dims(shape), strict=True)):
        if x.dims[axis] == wanted or is_known(wanted):
            x = repeated(x, axis, wanted // x.dims[axis])
        elif wanted == BATCH and x.has_batch and not any(0 in group for group in x.axes):
            x = replace(x, axes=(*x.axes[:axis], (0,), *x.axes[axis + 1 :]))
        else:
            x = mapped(t, operator.add, x, t.sizes.zeros(size).picking([0, *[None] * (x.rank - axis - 1)]))
    return x


handles("expand expand_as broadcast_to")(lambda t, x: expanded(t, x, t.result.shape))
handles("copy")(lambda t, _, src: expanded(t, src, t.result.shape))
handles("fill")(lambda t, _, value: expanded(t, value, t.result.shape))


@handles("zeros zeros_like new_zeros zero empty empty_like new_empty ones ones_like new_ones full full_like new_full")
def _filled(t: Translation, _: Any, fill_value: Any = 0) -> Any:
    value = 1 if "ones" in name_of(t.node.target) else fill_value
    if not (isinstance(value, Size) or any(map(is_symbolic, t.result.shape))):
        return torch.full(t.dims, value, dtype=t.result.dtype)
    x = expanded(t, value, t.result.shape)
    if value == 0:
        t.zeros.add(x.node)
    return x


@handles("arange")
def _arange(t: Translation, first: Any, end: Any = None, step: Any = 1) -> Value:
    start, size = 0 if end is None else first, t.result.shape[0]
    x = t.sizes.range(size) if is_symbolic(size) else t.value(torch.arange(int(size)))
    return x if (start, step) == (0, 1) else mapped(t, lambda at, low, gap: low + gap * at, x, start, step)


@handles("tril triu")
def _triangle(t: Translation, x: Any, diagonal: Any) -> Value:
    rows, columns = (t.sizes.range(n) if is_symbolic(n) else t.value(torch.arange(int(n))) for n in t.result.shape[-2:])
    stays = operator.le if name_of(t.node.target) == "tril" else operator.ge
    return mapped(
        t, lambda each, i, j, k: ops.where(stays(j - i, k), each, 0.0), x, rows.picking([0, None]), columns, diagonal
    )


@handles("repeat")
def _repeat(t: Translation, given: Any, repeats: Sequence[Any]) -> Value:
    x = t.value(given)
    x = x.picking([*[None] * (len(repeats) - x.rank), *range(x.rank)])
    for axis, times in enumerate(repeats):
        if isinstance(times, Size) and x.dims[axis] > 1:
            raise ConversionError("it repeats an axis as often as the batch or a sequence is long")
        x = x if isinstance(times, Size) else repeated(x, axis, times)
    return expanded(t, x, t.result.shape)


@handles("repeat_interleave")
def _repeat_each(t: Translation, x: Any, repeats: Any = None, dim: int | None = None) -> Any:
    return (
        repeated(t.value(x), dim, repeats, inner=True)
        if isinstance(repeats, int) and dim is not None
        else NotImplemented
    )


# Parts


def sliced(x: Value, dim: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    if not start and stop is None and step == 1:
        return x
    x, own = single(x, dim)
    return x.on(x.node[(*[slice(None)] * own, slice(start, stop, step))])


def selected(x: Value, dim: int, index: int) -> Value:
    y = x if x.dims[dim] == 1 else sliced(x, dim, index, index + 1 or None)
    return replace(y.picking([axis for axis in range(x.rank) if axis != dim % x.rank]), channels=None)


def _bound(given: Any, size: Any) -> Any:
    """A symbolic one that lies a fixed way from the end is counted from there."""
    if isinstance(given, Size) and (gap := expression(given) - expression(size)).is_Integer:
        return int(gap) if gap < 0 else None
    return None if isinstance(given, int) and given >= (2**62 if is_symbolic(size) else size) else given


@handles("slice")
def _slice(t: Translation, x: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    size, wanted = t.example().shape[dim], t.result.shape[dim]
    if expression(wanted) == 0:
        return torch.empty(0)
    if expression(size) == expression(wanted):
        return t.value(x)
    start, end = _bound(start, size), _bound(end, size)
    if not isinstance(start, Size) and not isinstance(end, Size):
        return sliced(t.value(x), dim, start, end, step)
    places = t.sizes.range(wanted) if is_symbolic(wanted) else torch.arange(int(wanted))
    return taken(
        t.value(x),
        dim,
        mapped(t, lambda at, low: low + step * at, places, start or 0) if start or step > 1 else t.value(places),
    )


@handles("select")
def _select(t: Translation, x: Any, dim: int, index: Any) -> Value:
    index = _bound(index, t.example().shape[dim])
    return taken(t.value(x), dim, index.value()) if isinstance(index, Size) else selected(t.value(x), dim, index)


@handles(_SPLITS)
def _split(t: Translation, x: Any, dim: int) -> list[Value]:
    ends = itertools.accumulate((t.sizes.dims(each.shape)[dim] for each in t.result), initial=0)
    if not is_known(t.value(x).dims[dim]):
        raise ConversionError("it splits the batch, or a length of None")
    merged = single(t.value(x), dim)[0]
    return [sliced(merged, dim, start, stop) for start, stop in itertools.pairwise(ends)]


@handles("unbind")
def _unbind(t: Translation, x: Any, dim: int) -> list[Value]:
    return [selected(t.value(x), dim, index) for index in range(len(t.result))]


@handles("cat concat concatenate")
def joined(t: Translation, parts: Sequence[Any], dim: int) -> Value:
    values = [t.value(each) for each in parts if not torch.is_tensor(each) or each.numel()]
    if len(values) == 1:
        return values[0]
    values = list(map(t.sizes.with_batch, values)) if any(x.has_batch for x in values) else values
    nodes, frame = aligned(values, apart=dim % values[0].rank - values[0].rank)
    return frame.value(ops.concatenate(nodes, frame.axes[dim][0]))


@handles("stack")
def stacked(t: Translation, parts: Sequence[Any], dim: int) -> Value:
    values = list(map(t.value, parts))
    rank, dim = values[0].rank, dim % (values[0].rank + 1)
    return joined(t, [x.picking([*range(dim), None, *range(dim, rank)]) for x in values], dim)


handles(_SPLITS, WRITERS)(lambda t, _, dim, part: joined(t, part, dim))
handles("unbind", WRITERS)(lambda t, _, dim, part: stacked(t, part, dim))


@handles("slice", WRITERS)
def _into_slice(t: Translation, given: Any, dim: int, start: Any, end: Any, step: int, part: Any) -> Value:
    x, new = t.value(given), t.value(part)
    if expression(t.example().shape[dim]) == expression(t.result.shape[dim]) and new.dims == x.dims:
        return new
    if not is_known(x.dims[dim]) or isinstance(start, Size) or isinstance(end, Size):
        raise ConversionError("it writes to a part of the batch, or of a length of None")
    sources = torch.arange(x.dims[dim])
    sources[start:end:step] = x.dims[dim] + torch.arange(new.dims[dim])
    return taken(joined(t, [x, new], dim), dim, t.value(sources))


@handles("select", WRITERS)
def _into_position(t: Translation, given: Any, dim: int, index: int, part: Any) -> Value:
    x, new = t.value(given), t.value(part)
    dim %= x.rank
    if not is_known(x.dims[dim]):
        raise ConversionError("it writes to a part of the batch, or of a length of None")
    is_there = (torch.arange(x.dims[dim]) == index % x.dims[dim]).view(-1, *[1] * (x.rank - dim - 1))
    return mapped(t, ops.where, is_there, new.picking([*range(dim), None, *range(dim, new.rank)]), x)


def padded(
    t: Translation, x: Value, dim: int, before: int, after: int, mode: str = "constant", value: Any = 0
) -> Value:
    """A negative width cuts."""
    x, before, after = sliced(x, dim, max(0, -before), min(0, after) or None), max(0, before), max(0, after)
    if not (before or after):
        return x
    if mode == "circular":
        parts = [sliced(x, dim, -before, None), x] if before else [x]
        return joined(t, [*parts, sliced(x, dim, 0, after)] if after else parts, dim)
    x, own = single(x, dim)
    widths = [(before, after) if each == own else (0, 0) for each in range(len(x.node.dims))]
    return x.on(ops.pad(x.node, widths, mode.replace("replicate", "edge"), value or 0.0))


@handles("pad constant_pad_nd")
def _pad(t: Translation, given: Any, pad: Sequence[int], value: Any, mode: str = "constant") -> Value:
    x = t.value(given)
    if any(isinstance(each, Size) for each in pad):
        raise ConversionError("its widths depend on the batch, or on a length of None")
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        x = padded(t, x, -back, before, after, mode, value)
    return x


@handles("flip")
def _flip(t: Translation, given: Any, dims: Sequence[int]) -> Value:
    x = t.value(given)
    return x.on(ops.flip(x.node, [own for dim in dims for own in x.axes[dim]]))


@handles("unfold")
def _unfold(t: Translation, given: Any, dimension: int, size: int, step: int) -> Value:
    x = t.value(given)
    if not is_known(x.dims[dimension]):
        raise ConversionError("it needs a fixed length")
    y, dim = taken(x, dimension, t.value(torch.arange(x.dims[dimension]).unfold(0, size, step))), dimension % x.rank
    return y.picking([*range(dim + 1), *range(dim + 2, y.rank), dim + 1])


# Picking by indices


def picked(x: Value, dim: int, indices: Value) -> Value:
    """As `np.take_along_axis`."""
    nodes, frame = aligned([x, indices], apart=dim % x.rank - x.rank)
    return frame.value(ops.take_along_axis(nodes[0], nodes[1], frame.axes[dim][0]))


def taken(x: Value, dim: int, indices: Value) -> Value:
    """As `np.take`."""
    dim, count = dim % x.rank, indices.rank
    table = x.picking([*range(dim), *[None] * count, *range(dim, x.rank)])
    y = picked(table, dim + count, indices.picking([*[None] * dim, *range(count), *[None] * (x.rank - dim)]))
    return y.picking([axis for axis in range(y.rank) if axis != dim + count])


@handles("index_select")
def _index_select(t: Translation, x: Any, dim: int, index: Any) -> Value:
    places = t.value(index)
    return taken(t.value(x), dim, places if places.rank else places.picking([None]))


@handles("gather")
def _gather(t: Translation, given: Any, dim: int, index: Any) -> Value:
    x, indices = t.value(given), t.value(index)
    for axis, size in enumerate(indices.dims):
        x = sliced(x, axis, 0, size) if axis != dim % x.rank and size < x.dims[axis] else x
    return picked(x, dim, indices)


@handles("index unsafe_index")
def _index(t: Translation, given: Any, indices: Sequence[Any]) -> Value:
    if any(each is not None and each.dtype == torch.bool for each in t.example("indices")):
        raise ConversionError("a mask as an index makes the shape depend on the data. Use torch.where")
    x, chosen = t.value(given), {axis: t.value(each) for axis, each in enumerate(indices) if each is not None}
    count, others = max(each.rank for each in chosen.values()), [axis for axis in range(x.rank) if axis not in chosen]
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    x = x.picking([*others[:first], *[None] * count, *others[first:], *chosen])  # the result's axes, and then the rest
    rank = len(others) + count
    for dim, index in sorted(enumerate(chosen.values(), rank), key=lambda pair: pair[1].node not in t.sizes.ranges):
        before = first + count - index.rank
        index = index.picking([*[None] * before, *range(index.rank), *[None] * (x.rank - first - count)])
        place = next((axis for axis, size in enumerate(index.dims) if size > 1), 0)
        if index.node in t.sizes.ranges and (x.dims[place], index.dims[place]) == (1, x.dims[dim]):  # every position
            x = x.picking([{place: dim, dim: place}.get(axis, axis) for axis in range(x.rank)])
        else:
            x = picked(x, dim, index)
    return x.picking(range(rank))


@handles("one_hot")
def _one_hot(t: Translation, given: Any, num_classes: int) -> Value:
    x = t.value(given)
    if num_classes < 1:
        raise ConversionError("it needs num_classes")
    return mapped(t, ops.equal, x.picking([*range(x.rank), None]), torch.arange(num_classes))
