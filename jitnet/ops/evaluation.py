"""Turns a graph into a plan's calls, forward and back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.operands import HERE, Buffer, PerShard, Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, reductions
from jitnet.ops.calls import expanding
from jitnet.ops.dims import BATCH
from jitnet.ops.gradients import differentiable_inputs, total
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.primitives.arrangement import Reshape
from jitnet.ops.primitives.base import Primitive, by_rows
from jitnet.ops.primitives.sources import Read
from jitnet.ops.simplifying import Simplifier
from jitnet.ops.site import Place, Site, Value


def read_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[: node.layer.reads] if isinstance(node.layer, Primitive) else node.inputs


def _sums_batch(node: Node) -> bool:
    return isinstance(node.layer, Primitive) and node.layer.sums_batch(*(source._dims for source in node.inputs))


def _before_reshaping(node: Node) -> Node:
    return _before_reshaping(node.inputs[0]) if isinstance(node.layer, Reshape) else node


class Evaluation:
    """A node gets its calls when its value is first asked for, so a gradient that nothing needs costs nothing.

    If the graph looks across the batch, the plan must be replayed at its full capacity.
    """

    def __init__(self, plan: Plan, simplified: Simplifier | None = None) -> None:
        self.plan, self._simplified = plan, simplified or Simplifier(plan.training)
        self.values: dict[Node, Value] = {}
        self.needing: set[Node] = set()  # a gradient
        self._seen: set[Node] = set()
        self._shapes: dict[Node, Shape] = {}
        self._fixed: set[Node] = set()
        self._arrays: dict[Node, np.ndarray] = {}

    def bind(self, node: Node, tensor: Tensor) -> Node:
        """Give an input its value."""
        self.values[node] = tensor.reshaped(node.shape)
        self.needing.update([node] * tensor.needs_gradient)
        return node

    def given(self, tensor: Tensor, shape: Shape | None = None) -> Node:
        """A new input."""
        return self.bind(Node(None, (), tensor.shape if shape is None else shape), tensor)

    def tensor(self, node: Node) -> Tensor:
        """The value of a node whose first axis is the batch."""
        node = self._simplified(node)
        self._compute(node)
        return replace(self._as_tensor(node), needs_gradient=self.needs_gradient(node))

    def needs_gradient(self, root: Node) -> bool:
        for node in in_order([root], self._seen):
            self._seen.add(node)
            learns = node.layer and any(each.trainable for each in node.layer._parameters.values())
            if learns or self.needing.intersection(differentiable_inputs(node)):
                self.needing.add(node)
        return root in self.needing

    def _trace_layer(self, node: Node) -> Tensor:
        raise NotImplementedError

    def _through_layer(self, node: Node, dy: Tensor) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def _compute(self, root: Node) -> None:
        outer = self.plan.layer
        for node in in_order([root], self.values, read_inputs):
            is_primitive = isinstance(node.layer, Primitive)
            self.plan.layer = node._origin or outer if is_primitive else node.layer.name or ""
            self.values[node] = self._lower(node) if is_primitive else self._trace_layer(node)
        self.plan.layer = outer

    def _shape(self, root: Node) -> Shape:
        for node in in_order([root], self._shapes):
            if not isinstance(node.layer, Primitive):
                self._shapes[node] = (self.plan.capacity, *node.shape)
                continue
            try:
                shape = tuple(axis.size for axis in node.layer.axes(*(self._shapes[x] for x in node.inputs)))
                if 0 in shape or (node._dims[:1] == (BATCH,) and shape[0] != self.plan.capacity):
                    raise ShapeError(f"the result would have shape {shape}.")
            except ShapeError as error:
                raise ShapeError(f"{node._origin} cannot take a batch of {self.plan.capacity}: {error}") from None
            self._shapes[node] = shape
        return self._shapes[root]

    def _lower(self, node: Node, sums: PerShard | None = None) -> Value:
        read, rows = read_inputs(node), by_rows(node)
        if _sums_batch(node):
            place, rows = Place.SUMS, set(range(len(read)))
        elif rows is not None:
            place = Place.ROWS
        else:
            is_fixed = self._fixed.issuperset(read) and not node.layer._differs_in_training
            place, rows = Place.FIXED if is_fixed else Place.WHOLE, set()
            self._fixed.update([node] * is_fixed)
        shape, shapes = self._shape(node), list(map(self._shape, node.inputs))
        operands = [self._as_tensor(x) if position in rows else self._as_array(x) for position, x in enumerate(read)]
        parameters = [x.layer.parameter if isinstance(x.layer, Read) else None for x in read]
        return node.layer.lower(Site(self.plan, place, operands, shapes, shape, parameters, sums))

    def _as_tensor(self, node: Node) -> Tensor:
        value, shape = self.values[node], self._shape(node)[1:]
        if isinstance(value, Tensor):
            return value.reshaped(shape)
        return Tensor(Buffer(math.prod(shape), self.plan.dtype, self._as_array(node)), shape)

    def _as_array(self, node: Node) -> np.ndarray:
        value, plan = self.values[node], self.plan
        if isinstance(value, np.ndarray):
            return value
        if node not in self._arrays and isinstance(value, Tensor):
            self._arrays[node] = plan.expose(value).reshape(1, -1)
            plan.barrier()
        elif node not in self._arrays and isinstance(value, PerShard):
            array = self._arrays[node] = plan.array(value.shape)
            plan.across(copies.sum_rows, -(-array.size // copies.SUM_BLOCK), HERE, value.rows, array.reshape(-1))
        return self._arrays[node]

    def backward_from(self, gradients: Iterable[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Tensor | None]:
        """The inputs' gradients, from some nodes with theirs. The parameters' are complete after `run_deferred`."""
        parts: dict[Node, list[Node]] = defaultdict(list)
        for node, gradient in gradients:
            parts[self._simplified(node)].append(gradient)
        nodes = in_order(list(parts))
        with expanding():
            for node in reversed(nodes):
                if node.layer and node in parts and self.needs_gradient(node) and not isinstance(node.layer, Read):
                    self.plan.layer = node._origin or getattr(node.layer, "name", None) or ""
                    for source, dx in zip(differentiable_inputs(node), self._through(node, parts[node]), strict=True):
                        if dx is not None and self.needs_gradient(source) and not self._begin_sums(source, dx):
                            parts[source].append(dx)
            self.plan.layer = ""
            for node in nodes:
                if isinstance(node.layer, Read) and parts.get(node) and self.needs_gradient(node):
                    self._compute(gradient := self._simplified(total(parts[node])))
                    first_row = self.plan.gradient_sums(node.layer.parameter).rows[0, : node.layer.parameter.size]
                    self.plan.serially(reductions.add_column_sums, self._as_array(gradient), first_row)
            return [self.tensor(total(parts[x])) if x in parts and x in self.needing else None for x in inputs]

    def _through(self, node: Node, parts: Sequence[Node]) -> Sequence[Any]:
        if isinstance(node.layer, Primitive):
            return node.layer.backward(node.inputs, node, total(parts), [x in self.needing for x in node.inputs])
        gradients = zip(node.inputs, self._through_layer(node, self.tensor(total(parts))), strict=True)
        return [dx and self.given(dx, source.shape) for source, dx in gradients]

    def _begin_sums(self, source: Node, gradient: Node) -> bool:
        """Add up the samples' parts of a shared value's gradient while they are in cache.

        True if they went straight into a parameter's sums.
        """
        if source._dims[:1] == (BATCH,):
            return False
        owner, summed = _before_reshaping(source).layer, _before_reshaping(self._simplified(gradient))
        if isinstance(owner, Read) and _sums_batch(summed):
            for each in read_inputs(summed):
                self._compute(each)
            self._lower(summed, self.plan.gradient_sums(owner.parameter))
            return True
        for node in filter(_sums_batch, in_order([summed], self.values, read_inputs)):
            self._compute(node)
        return False
