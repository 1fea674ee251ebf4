"""The last pass, which turns primitives into a plan's kernel calls."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.operands import Buffer, Tensor
from jitnet.engine.parameters import Computed, Parameter
from jitnet.engine.plan import Plan
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.primitive import SAVED, Output, before_reshaping, by_rows, read_inputs
from jitnet.kernels import reductions
from jitnet.primitives.site import MAIN, Place, Site


def storage_of(dtype: DType, floats: np.dtype) -> np.dtype:
    """The NumPy type that holds such values in a network of these floats."""
    return np.dtype(np.int64) if dtype is DType.INT64 else floats


def _sums_batch(node: Node) -> bool:
    return node.op is not None and node.op.sums_batch(*(source.dims for source in node.inputs))


class Lowering:
    """A node gets its calls when its value is first asked for.

    A value is a `Tensor` if it has a row for each sample, and otherwise a matrix of one row or a `Parameter`. If the
    graph looks across the batch, the plan must be replayed at its full capacity.

    Args:
        roots: All that will be asked for, so that a primitive with several results can skip those that are not used.
        gradients: Each term of a parameter's gradient, with the parameter.
    """

    def __init__(self, plan: Plan, roots: Sequence[Node], gradients: Sequence[tuple[Node, Parameter]] = ()) -> None:
        self.plan = plan
        self._values: dict[Node, Any] = {}
        self._outputs: dict[Node, Mapping[Any, Any]] = {}
        self._feeds: dict[Node, Callable[[], Tensor | np.ndarray]] = {}
        self._shapes: dict[Node, Shape] = {}
        self._fixed: set[Node] = set()  # the nodes that follow from parameters and constants alone
        self._arrays: dict[Node, np.ndarray] = {}
        self._weights: dict[Node, Parameter] = {}
        self._used: dict[Node, dict[Any, None]] = defaultdict(dict)  # the names of each node's results, in order
        self.expect(roots)
        self._destinations: dict[Node, dict[str, Parameter]] = defaultdict(dict)
        terms = [(before_reshaping(term), parameter) for term, parameter in gradients]
        # A sum can go straight into a parameter's gradient only if nothing else needs it.
        uses = Counter(term for term, _ in terms)
        for node in in_order(roots, (), read_inputs):
            uses.update(map(before_reshaping, read_inputs(node) if before_reshaping(node) is node else ()))
        for term, parameter in terms:
            if isinstance(term.op, Output) and not term.has_batch and uses[term] == 1:
                self._destinations[term.inputs[0]][term.op.name] = parameter

    def expect(self, roots: Sequence[Node]) -> None:
        """Add to the roots."""
        for root in roots:
            self._used[root][MAIN] = None
        for node in in_order(roots, self._values, read_inputs):
            for source in read_inputs(node):
                self._used[source][node.op.name if isinstance(node.op, Output) else MAIN] = None

    def bind(self, node: Node, value: Tensor | np.ndarray | Callable[[], Tensor]) -> None:
        """Give an input its value; or a function that adds the calls which fetch it, when it is first needed."""
        self._feeds[node] = value if callable(value) else lambda: value

    def tensor(self, node: Node) -> Tensor:
        """The value of a node whose first axis is the batch."""
        self.compute(node)
        return self._as_tensor(node)

    def operand(self, node: Node) -> Any:
        """A node's value as kernels take it: a tensor, or without a batch a matrix of one row."""
        self.compute(node)
        return self._as_tensor(node) if node.has_batch else self._as_array(node)

    def has_value(self, node: Node) -> bool:
        return node in self._values

    def set_value(self, node: Node, value: Tensor) -> None:
        """For a node whose calls have been added in another way."""
        self._values[node] = value

    def share(self, node: Node, other: "Lowering", variable: Node) -> None:
        """Make a node's value that of an input in another graph of the same plan."""
        value = self.operand(node)
        is_stored = isinstance(self._values[node], Parameter) and not isinstance(self._values[node], Computed)
        other._values[variable] = self._values[node] if is_stored else value
        if node in self._fixed:
            other._fixed.add(variable)

    def saved(self, node: Node) -> Any:
        """What a node's primitive keeps for its backward pass."""
        self.compute(node)
        return self._outputs[node][SAVED]

    def begin_sums(self, term: Node, parameter: Parameter | None) -> bool:
        """Add up the samples' shares of a term of a gradient now, while they are in cache.

        Returns whether they went straight into the parameter's gradient.
        """
        term = before_reshaping(term)
        if parameter and isinstance(term.op, Output) and term.op.name in self._destinations[term.inputs[0]]:
            self.compute(term)
            return True
        if parameter and _sums_batch(term):
            self.compute(*read_inputs(term))
            self._lower(term, {MAIN: parameter})
            return True
        pending = in_order([term], self._values, self._needed_first)
        self.compute(*(node for node in pending if _sums_batch(node) or node.has_batch))
        return False

    def add_to_gradient(self, term: Node, parameter: Parameter) -> None:
        """For a term that is computed once for the whole batch."""
        self.compute(term)
        first_row = self.plan.gradient_sums(parameter).rows[0, : parameter.size]
        self.plan.serially(reductions.add_column_sums, self._as_array(term), first_row)

    def _needed_first(self, node: Node) -> Sequence[Node]:
        return read_inputs(node)

    def compute(self, *roots: Node) -> None:
        """Add the calls for these nodes, and for all that they need."""
        for node in in_order(roots, self._values, self._needed_first):
            if node in self._values:  # a loop has asked for it in the meantime
                continue
            if node.op is None:
                self._values[node] = self._feeds[node]()
            elif isinstance(node.op, Output):
                self._values[node] = self._outputs[node.inputs[0]][node.op.name]
                if node.inputs[0] in self._fixed:
                    self._fixed.add(node)
            else:
                self._values[node] = self._lower(node, self._destinations.get(node, {}))

    def _shape(self, root: Node) -> Shape:
        """The sizes with the plan's capacity as the batch."""
        for node in in_order([root], self._shapes):
            if node.op is None:
                self._shapes[node] = (self.plan.capacity, *node.shape) if node.has_batch else node.dims
                continue
            try:
                shape = tuple(axis.size for axis in node.op.axes(*(self._shapes[x] for x in node.inputs)))
                if 0 in shape or (node.has_batch and shape[0] != self.plan.capacity):
                    raise ShapeError(f"the result would have shape {shape}.")
            except ShapeError as error:
                raise ShapeError(f"{node.origin} cannot take a batch of {self.plan.capacity}: {error}") from None
            self._shapes[node] = shape
        return self._shapes[root]

    def _place(self, node: Node) -> tuple[Place, set[int]]:
        """Where its kernels run, and which operands they take a few samples at a time."""
        read = read_inputs(node)
        if _sums_batch(node):
            return Place.SUMS, set(range(len(read)))
        if (rows := by_rows(node)) is not None:
            return Place.ROWS, rows
        if self._fixed.issuperset(read) and not node.op.differs_in_training:
            self._fixed.add(node)
            return Place.FIXED, set()
        return Place.WHOLE, set()

    def _lower(self, node: Node, destinations: Mapping[str, Parameter]) -> Any:
        plan, (place, rows), read = self.plan, self._place(node), read_inputs(node)
        plan.layer = node.origin or ""
        site = Site(
            plan,
            place,
            [self._as_tensor(x) if position in rows else self._as_array(x) for position, x in enumerate(read)],
            list(map(self._shape, node.inputs)),
            self._shape(node),
            [storage_of(x.dtype, plan.dtype) for x in read],
            storage_of(node.dtype, plan.dtype),
            functools.partial(self._as_weight, read),
            self._used.get(node, (MAIN,)),
            destinations,
        )
        result = node.op.lower(site)
        if plan.watch and place is not Place.SUMS:
            plan.watch.check(node, result, site.call)
        self._outputs[node], plan.layer = site.outputs, ""
        return site.outputs[MAIN] if place is Place.SUMS else result

    def _as_tensor(self, node: Node) -> Any:
        value, shape = self._values[node], self._shape(node)[1:]
        if node.op == Output(SAVED):
            return value
        if isinstance(value, Tensor):
            return value.reshaped(shape)
        array = self._as_array(node)
        return Tensor(Buffer(math.prod(shape), array.dtype, array), shape)

    def _as_array(self, node: Node) -> np.ndarray:
        if node not in self._arrays:
            value = self._values[node]
            if isinstance(value, Tensor):
                value = self.plan.expose(value)
                self.plan.barrier()
            elif isinstance(value, Computed):  # a sum over the batch, whose shards are still to be added up
                self.plan.run_deferred(is_final=False)
            self._arrays[node] = (value.value if isinstance(value, Parameter) else value).reshape(1, -1)
        return self._arrays[node]

    def _as_weight(self, operands: Sequence[Node], position: int) -> Parameter:
        node = operands[position]
        if node not in self._weights:
            value, array = self._values[node], self._as_array(node).reshape(self._shape(node))
            is_stored = isinstance(value, Parameter) and not isinstance(value, Computed)
            self._weights[node] = value if is_stored else Computed(array, is_fixed=node in self._fixed)
        return self._weights[node]
