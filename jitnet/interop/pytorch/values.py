"""A PyTorch tensor as a graph node that may lie in another order.

PyTorch's code moves and merges axes freely, the batch too, while a node has the batch first and by itself. So a value
notes which of the node's axes make up each of the tensor's. Transposes and most views then change only that note,
images stay channels last, and cells move only when an operation needs them elsewhere.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import BATCH, OPEN, Dims, is_known, known_size
from jitnet.primitives.arrangement import Transpose

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Value:
    """A node's axis that is in no group has size one, or is a batch whose samples are all the same."""

    node: Node
    axes: Groups  # for each axis of the tensor, the node's axes in it, the outermost first
    channels: int | None = None  # the tensor's axis that holds them, if that is known

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def dims(self) -> Dims:
        return tuple(math.prod(self.factors(axis)) for axis in range(self.rank))

    @property
    def has_batch(self) -> bool:
        return self.node.dims[:1] == (BATCH,)

    def factors(self, axis: int) -> Dims:
        return tuple(self.node.dims[own] for own in self.axes[axis])

    def on(self, node: Node) -> "Value":
        """For a node with the same axes, whose sizes may differ."""
        return _settled(Value(node, self.axes, self.channels))

    def picking(self, axes: Sequence[int | None]) -> "Value":
        """With these axes of the tensor, and one of size one for None. Those left out must have size one."""
        channels = axes.index(self.channels) if self.channels is not None and self.channels in axes else None
        return Value(self.node, tuple(() if axis is None else self.axes[axis] for axis in axes), channels)


def whole(node: Node, order: Sequence[int] | None = None, channels: int | None = None) -> Value:
    """`order` has the node's axis for each of the tensor's."""
    return _settled(Value(node, tuple((own,) for own in (range(len(node.dims)) if order is None else order)), channels))


def _settled(x: Value) -> Value:
    dims = x.node.dims
    x = replace(x, axes=tuple(tuple(own for own in group if dims[own] > 1) for group in x.axes))
    if BATCH in dims and not x.has_batch:
        return _moved(x, sorted(range(len(dims)), key=lambda own: dims[own] != BATCH))
    return x


def arranged(node: Node, order: Sequence[int | None]) -> Node:
    """With these of its axes, and one of size one for None. Those left out must have size one."""
    present = [own if size > 1 else None for own, size in enumerate(node.dims)]
    order = [None if own is None else present[own] for own in order]
    if order == present:
        return node
    before, after = ([own for own in each if own is not None] for each in (present, order))
    node = ops.squeeze(node) if None in present else node
    node = ops.transpose(node, [before.index(own) for own in after]) if before != after else node
    return ops.expand_dims(node, [place for place, own in enumerate(order) if own is None]) if None in order else node


def _moved(x: Value, order: Sequence[int | None]) -> Value:
    return Value(arranged(x.node, order), tuple(tuple(map(order.index, group)) for group in x.axes), x.channels)


def _resized(x: Value, first: int, count: int, sizes: Dims) -> tuple[Node, list[tuple[int, ...]]]:
    """The node with `sizes` in place of some neighbouring axes, and the groups as they are numbered then."""
    dims = (*x.node.dims[:first], *sizes, *x.node.dims[first + count :])
    if BATCH in dims[1:]:
        raise ConversionError("it reshapes a tensor that pairs samples with each other")
    node = ops.reshape(x.node, [{BATCH: -1, OPEN: None}.get(size, size) for size in dims])
    return node, [tuple(own + (len(sizes) - count) * (own >= first + count) for own in group) for group in x.axes]


def single(x: Value, axis: int) -> tuple[Value, int]:
    """The same with one axis of the node for that of the tensor, and that axis."""
    axis, every = axis % x.rank, list(range(len(x.node.dims)))
    group = x.axes[axis]
    if len(group) == 1:
        return x, group[0]
    if not group:
        later = [own for each in x.axes[axis + 1 :] for own in each if own or not x.has_batch]
        place = min(later) if later and axis != x.channels else len(every)
        x = _moved(x, [*every[:place], None, *every[place:]])
        node, axes = x.node, list(x.axes)
    elif all(map(is_known, x.factors(axis))):
        place, others = min(group), [own for own in every if own not in group]
        x = _moved(x, [*others[:place], *group, *others[place:]])
        node, axes = _resized(x, place, len(group), (x.dims[axis],))
    else:
        raise ConversionError("it works along an axis that merges the batch, or a length of None, with another")
    axes[axis] = (place,)
    return Value(node, tuple(axes), x.channels), place


def viewed(x: Value, dims: Dims) -> Value:
    """As `Tensor.reshape`."""
    if [size for size in x.dims if size > 1] == [size for size in dims if size > 1]:
        own = (axis for axis, size in enumerate(x.dims) if size > 1)
        return x if dims == x.dims else replace(x.picking([next(own) if n > 1 else None for n in dims]), channels=None)
    x = Value(x.node, tuple((own,) for group in x.axes for own in group))  # from here on, one axis for each factor
    ends = [0]
    for size in dims:
        at = ends[-1]
        while size > 1:
            left = x.dims[at:]
            if left and size % left[0] == 0:
                size, at = size // left[0], at + 1
            elif left and is_known(left[0]) and left[0] % size == 0:
                (place,) = x.axes[at]
                node, axes = _resized(x, place, 1, (size, left[0] // size))
                x = Value(node, (*axes[:at], (place,), (place + 1,), *axes[at + 1 :]))
            elif len(left) > 1 and is_known(left[0] * left[1]):
                x = single(Value(x.node, (*x.axes[:at], x.axes[at] + x.axes[at + 1], *x.axes[at + 2 :])), at)[0]
            else:
                raise ConversionError("it cuts up the batch, or a length of None, or mixes it into another axis")
        ends.append(at)
    return Value(x.node, tuple(sum(x.axes[first:last], ()) for first, last in itertools.pairwise(ends)))


def _in_factors(x: Value, axis: int, factors: Dims) -> Value:
    split, last = viewed(x, (*x.dims[:axis], *factors, *x.dims[axis + 1 :])), axis + len(factors)
    for each in range(axis, last):
        split = single(split, each)[0]
    return Value(split.node, (*split.axes[:axis], sum(split.axes[axis:last], ()), *split.axes[last:]), x.channels)


class Frame(NamedTuple):
    """The leading axes that some nodes share."""

    axes: Groups
    size: int  # the number of the node's axes in it
    channels: int | None

    def value(self, node: Node, *places: int) -> Value:
        """`places` are the tensor's axes for the node's further ones, in their order."""
        own, rank = iter(self.axes), len(self.axes) + len(places)
        further = {place % rank: (self.size + index,) for index, place in enumerate(places)}
        axes = tuple(further[axis] if axis in further else next(own) for axis in range(rank))
        return _settled(Value(node, axes, None if places else self.channels))


def aligned(
    values: Sequence[Value], tails: Sequence[Sequence[int]] | None = None, apart: int | None = None
) -> tuple[list[Node], Frame]:
    """Nodes that broadcast as the tensors do, in the layout of the largest.

    Args:
        tails: For each, the tensor's axes that are left out of that, and come last in its node.
        apart: An axis, counted from the end, along which they need not agree. It gets one axis in each node.
    """
    values = list(values)
    tails = [[axis % x.rank for axis in tail] for x, tail in zip(values, tails or [()] * len(values), strict=True)]
    leading = [[axis for axis in range(x.rank) if axis not in tail] for x, tail in zip(values, tails, strict=True)]
    places = range(-max(map(len, leading)), 0)
    for place in places:
        met = {index: axes[place] for index, axes in enumerate(leading) if len(axes) >= -place and place != apart}
        finest = max((values[index].factors(axis) for index, axis in met.items()), key=len, default=())
        for index, axis in met.items():
            if values[index].factors(axis) not in ((), finest):
                values[index] = _in_factors(values[index], axis, finest)
    labels = []  # for each value, its node's axis by (place, factor)
    for index, axes in enumerate(leading):
        for axis in (*tails[index], *([] if apart is None else [axes[apart]])):
            values[index] = single(values[index], axis)[0]
        groups = zip(range(-len(axes), 0), (values[index].axes[axis] for axis in axes), strict=True)
        labels.append({(place, factor): own for place, group in groups for factor, own in enumerate(group)})
    batches = [
        next((label for label, axis in own.items() if axis == 0), None) if x.has_batch else None
        for x, own in zip(values, labels, strict=True)
    ]
    front = next(filter(None, batches), (0, 0))
    for x, own in zip(values, labels, strict=True):
        if x.has_batch and not any(0 in group for group in x.axes):
            own[front] = 0
    lead = max(range(len(values)), key=lambda index: (values[index].has_batch, len(labels[index])))
    every = sorted(set().union(*labels))
    order = sorted(every, key=labels[lead].__getitem__) if len(labels[lead]) == len(every) else every
    order.sort(key=lambda label: label != front)
    nodes = [
        arranged(x.node, [*map(own.get, order), *(x.axes[axis][0] for axis in tail)])
        if x.node.dims or tail or apart
        else x.node
        for x, own, tail in zip(values, labels, tails, strict=True)
    ]
    axes_of_frame = tuple(tuple(order.index(label) for label in every if label[0] == place) for place in places)
    known = [x.channels for x in (values[lead], *values) if x.rank == len(places) and x.channels is not None]
    return nodes, Frame(axes_of_frame, len(order), next(iter(known), None))


def channels_last(x: Value) -> Node:
    """For a layer, from (batch, channels, ...)."""
    for axis in range(1, x.rank):
        x = single(x, axis)[0] if x.axes[axis] else x
    if not x.has_batch or x.axes[0] not in ((), (0,)) or BATCH in x.node.dims[1:]:
        raise ConversionError("its first axis must be the batch and nothing else")
    return arranged(x.node, [0, *(next(iter(group), None) for group in (*x.axes[2:], x.axes[1]))])


def channels_first(node: Node, like: Value) -> Value:
    """The inverse of `channels_last`."""
    rank = len(node.dims)
    x = whole(node, (0, rank - 1, *range(1, rank - 1)), channels=1)
    return replace(x, axes=(like.axes[0], *x.axes[1:]))


def repeated(x: Value, axis: int, times: int, *, inner: bool = False) -> Value:
    """The whole axis over and over; or, if `inner`, each of its positions."""
    axis %= x.rank
    if times == 1:
        return x
    apart, own = single(x.picking([*range(axis + inner), None, *range(axis + inner, x.rank)]), axis + inner)
    y = apart.on(ops.broadcast_to(apart.node, [times if each == own else -1 for each in range(len(apart.node.dims))]))
    return Value(y.node, (*y.axes[:axis], y.axes[axis] + y.axes[axis + 1], *y.axes[axis + 2 :]), x.channels)


def cells_moved(nodes: Iterable[Node]) -> int:
    """For each sample, by the transposes among the nodes of an expanded graph."""
    return sum(known_size(node.dims) for node in nodes if isinstance(node.op, Transpose) and BATCH in node.dims)
