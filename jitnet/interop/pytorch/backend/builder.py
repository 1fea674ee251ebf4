"""Translates a region into a jitnet graph, one ATen node at a time, and tells when a node cannot join it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor, FakeTensorMode

from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch import arithmetic, layers, segments, shapes, windows  # noqa: F401  (they register handlers)
from jitnet.interop.pytorch import recurrent as cells  # noqa: F401
from jitnet.interop.pytorch.backend.batching import RESHAPES, Batching, Layout, is_elementwise
from jitnet.interop.pytorch.backend.nodes import (
    WITH_INDICES,
    SymbolValues,
    base_of,
    evaluated,
    example,
    is_opaque,
    shape_of,
    tensors_in,
)
from jitnet.interop.pytorch.backend.weights import BorrowedWeights
from jitnet.interop.pytorch.backend.writes import draws_noise
from jitnet.interop.pytorch.reading import arguments_of, name_of
from jitnet.interop.pytorch.sizes import FixedSizes, expression
from jitnet.interop.pytorch.translation import HANDLERS, Translation, is_in_place, problems_in
from jitnet.interop.pytorch.values import Value, arranged, viewed
from jitnet.ir.nodes import Input, Node, in_order
from jitnet.ir.primitive import looks_across_batch
from jitnet.ir.sizes import BATCH, follows_batch, is_per_sample
from jitnet.networks import assembly

_SHARED_ARGUMENTS = ("weight", "bias", "running_mean", "running_var", "w_ih", "w_hh", "b_ih", "b_hh")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
# These jump, so that a rounding error before them could become a large one after them.
_STEP_FUNCTIONS = ("remainder", "fmod", "floor_divide", "floor", "ceil", "round", "trunc", "sign", "sgn")
_BY_INDICES = ("gather", "index_select", "index_add", "index_reduce", "scatter", "scatter_add", "scatter_reduce")
# Along a longer axis, PyTorch is faster at these.
_LONGEST = {"sort": 16, "argsort": 16, "topk": 256, "scatter": 256, "scatter_reduce": 256, "index_reduce": 256}
_ACROSS_BATCH = "it works across the batch"
_MOST_CHOICES = 8


def reason_to_refuse(node: fx.Node) -> str | None:
    """What keeps a node in PyTorch whatever region it meets."""
    name, results = name_of(node.target), tensors_in(example(node))
    operands = tensors_in(list(map(example, node.all_input_nodes)))
    if is_opaque(node) or not results:
        return "jitnet cannot see inside it"
    if is_in_place(node) or "out" in arguments_of(node):
        return "it writes to a tensor that is used elsewhere"
    if draws_noise(node):
        return "it draws from PyTorch's random generator"
    kinds = {x.dtype for x in (results if is_elementwise(node) else results + operands)}
    if _has_only_indices_as_integers(node):
        kinds.discard(torch.int64)
    if others := kinds - {torch.float32, torch.float64, torch.bool}:
        return f"it works on {others.pop()}"
    if name in _STEP_FUNCTIONS or arguments_of(node).get("rounding_mode"):
        return "it rounds to whole numbers"
    if (
        not isinstance(example(node), Tensor)
        and base_of(node) is None
        and not (name.endswith("_cell") or name in WITH_INDICES)
    ):
        return "it has several results"
    return None


def _has_only_indices_as_integers(node: fx.Node) -> bool:
    """A region holds integers as floats, which is exact for positions along a short axis."""
    name, given = name_of(node.target), arguments_of(node)
    if name == "getitem":
        return name_of(node.args[0].target) in WITH_INDICES
    if name not in (*_BY_INDICES, *WITH_INDICES, "argsort"):
        return False
    x = example(node.all_input_nodes[0])
    size = expression(x.shape[given.get("dim", -1)]) if x.ndim else sympy.Integer(1)
    return x.is_floating_point() and size.is_Integer and size <= _LONGEST.get(name, 1 << 24)


def _reshaped(t: "Builder", given: Any) -> Value:
    """The sizes are plain numbers here, so the batch is found by its place among the values."""
    x, dims = t.value(given), list(t.dims)
    factors = [size for axis in range(x.rank) for size in x.factors(axis)]
    if BATCH in factors:
        outer, batch = math.prod(factors[: factors.index(BATCH)]), t.batch
        for axis, size in enumerate(dims):
            if outer % math.prod(dims[:axis]) == 0 and math.prod(dims[: axis + 1]) % (outer * batch) == 0:
                dims[axis] = size // batch * BATCH
                break
        else:
            raise ConversionError(_ACROSS_BATCH)
    y = viewed(x, tuple(dims))
    keeps_channels = name_of(t.node.target) == "flatten" and x.channels == 1 and y.dims[:2] == x.dims[:2]
    return replace(y, channels=1) if keeps_channels else y


def _expanded(t: "Builder", given: Any) -> Value:
    x = t.value(given)
    own = (*[1] * (len(t.dims) - x.rank), *x.dims)
    return shapes.expanded(t, x, [old if follows_batch(old) else new for old, new in zip(own, t.dims, strict=True)])


class Builder(Translation):
    """It works with the sizes that the symbols have now, and notes which symbols the result depends on.

    `fixed_symbols` must keep their values for the result to hold. The size of the batch is free to change.
    """

    handlers = HANDLERS | {
        **dict.fromkeys(RESHAPES.split(), _reshaped),
        **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expanded),
    }
    tracing_mode = "fake"
    weights: Any

    def __init__(self, batching: Batching, values: SymbolValues, first: fx.Node) -> None:
        weights: Any = BorrowedWeights()
        super().__init__(weights, is_quiet=False)
        self.batching, self.batch = batching, evaluated(batching.count, values)
        self.dtype = tensors_in(example(first))[0].dtype
        self.nodes: list[fx.Node] = []
        self.fixed_symbols: set[sympy.Symbol] = set()
        self.inputs: dict[Node, tuple[fx.Node, Layout]] = {}
        self.expanded: dict[Node, Node] = {}  # for each node of the jitnet graph, the one that runs
        self._symbol_values, self._fake_mode = values, FakeTensorMode()
        self._results: dict[fx.Node, Any] = {}
        self._batched: dict[tuple[fx.Node, int], Value] = {}
        self._examples: dict[fx.Node, Any] = {}

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._results

    def add(self, node: fx.Node) -> str | None:
        """Returns the reason if the node cannot join."""
        if reason := reason_to_refuse(node) or self._reason_to_refuse_here(node):
            return reason
        outside = [x for x in node.all_input_nodes if x not in self]
        reasons = []
        for axes in itertools.islice(itertools.product(*(self._choices(node, x) for x in outside)), _MOST_CHOICES):
            try:
                self._add(node, dict(zip(outside, axes, strict=True)))
                return None
            except ConversionError as error:
                reasons.append(str(error))
            except Exception:  # a handler was given an operand that it was not written for
                reasons.append("jitnet has no such operation with these arguments")
        return reasons[0] if reasons else _ACROSS_BATCH

    def _reason_to_refuse_here(self, node: fx.Node) -> str | None:
        results, operands = tensors_in(example(node)), tensors_in(list(map(example, node.all_input_nodes)))
        # PyTorch gives a scalar the type of the tensor that it meets.
        if any(x.is_floating_point() and x.dtype != self.dtype for x in (*results, *(x for x in operands if x.ndim))):
            return "it mixes two floating-point types"
        return None if self.batching.allows(node) else _ACROSS_BATCH

    def _choices(self, node: fx.Node, operand: fx.Node) -> list[int | None]:
        """For an operand from outside: each axis that could hold its batch, and None for its being shared."""
        value, given = example(operand), arguments_of(node)
        if not isinstance(value, Tensor) or any(given.get(key) is operand for key in _SHARED_ARGUMENTS):
            return [None]
        if not self.nodes and operand is node.all_input_nodes[0]:
            return [self.batching.first_axis]
        axes: list[Any] = [0] if self.batch == 1 else self.batching.axes_in(shape_of(value))
        return [None, *axes] if isinstance(value, torch.nn.Parameter) else [*axes, None]

    def _add(self, node: fx.Node, batch_axes: dict[fx.Node, int | None]) -> None:
        symbols: set[sympy.Symbol] = set()
        given = {x: self._operand(node, x, axis, symbols) for x, axis in batch_axes.items()}
        given |= {x: self._results[x] for x in node.all_input_nodes if x in self}
        self._examples[node] = self._concrete(example(node), is_batched=True)
        self.sizes = FixedSizes(next(iter(self.inputs)))
        result = self._attempt(node, node, lambda: self._evaluate(node, given, node))
        if problems := problems_in(result):
            raise ConversionError(problems[0])
        values = list(result) if isinstance(result, list | tuple) else [result]
        for value, x in zip(values, tensors_in(example(node)), strict=True):
            symbols |= self._symbols_in(value, x)
        if not symbols <= self._symbol_values.keys():
            raise ConversionError("its sizes depend on the data")
        # Only a product that cannot do otherwise begins a region that is made again for each length.
        if symbols - self.fixed_symbols and self.nodes and not self.fixed_symbols:
            raise ConversionError("its sizes keep changing")
        if symbols and name_of(node.target) in ("linear", "matmul", "bmm", "scaled_dot_product_attention"):
            raise ConversionError("its sizes keep changing")
        self._expand([value.node for value in values])
        self.fixed_symbols |= symbols
        self._results[node] = result
        self.nodes.append(node)

    def _symbols_in(self, value: Any, x: Tensor) -> set[sympy.Symbol]:
        """Checks that a result has its batch where PyTorch's shape has it, and returns the other sizes' symbols."""
        if not isinstance(value, Value) or not is_per_sample(value.node.dims):
            raise ConversionError(_ACROSS_BATCH)
        if self.batch > 1 and sum(map(follows_batch, value.dims)) != 1:
            raise ConversionError(_ACROSS_BATCH)
        if self.batching.merges_axes and self.batch > 1 and value.dims[0] != BATCH:
            raise ConversionError(_ACROSS_BATCH)
        symbols = set()
        for size, wanted in zip(value.dims, self.batching.merged(shape_of(x)), strict=True):
            if follows_batch(size):
                size, wanted = sympy.Rational(size.terms[0][1]), sympy.cancel(wanted / self.batching.count)
            if size != evaluated(wanted, self._symbol_values) or (wanted.is_Rational and not wanted.is_Integer):
                raise ConversionError(_ACROSS_BATCH)
            symbols |= wanted.free_symbols
        return symbols

    def _expand(self, results: Sequence[Node]) -> None:
        new = in_order(results, self.expanded)
        assembly.make_parameters(new)
        known = {self.expanded[x] for node in new for x in node.inputs if x in self.expanded}
        if any(map(looks_across_batch, in_order(assembly.expanded(results, self.expanded), known))):
            for node in new:
                del self.expanded[node]
            raise ConversionError(_ACROSS_BATCH)

    # Operands from outside

    def _operand(self, node: fx.Node, operand: fx.Node, axis: int | None, symbols: set[sympy.Symbol]) -> Any:
        value, name = example(operand), name_of(node.target)
        if isinstance(value, Tensor):
            like = self._examples[operand] = self._concrete(value, is_batched=axis is not None)
            if axis is None:
                symbols.update(*(size.free_symbols for size in shape_of(value)))
                return self.weights.stand_in(operand, like)
            if (operand, axis) not in self._batched:
                self._batched[operand, axis] = self._input(operand, like, axis)
            symbols |= self._symbols_in(self._batched[operand, axis], value)
            return self._batched[operand, axis]
        if name in _ARITHMETIC and operand in node.args[:2]:  # a number that changes, such as a temperature
            return self.weights.stand_in(operand, torch.empty(()))
        if not isinstance(value, torch.SymInt):
            raise ConversionError("one of its options keeps changing")
        if name not in ("expand", *RESHAPES.split()):  # whose sizes show in the result
            symbols |= expression(value).free_symbols
        number = self._examples[operand] = evaluated(expression(value), self._symbol_values)
        return number

    def _input(self, operand: fx.Node, like: Tensor, batch_axis: int) -> Value:
        # Each is the tensor's axis that it belongs to, and a size. A batch of one belongs to none.
        factors: list[tuple[int | None, int]] = [(None, -1)] if self.batch == 1 else []
        for axis, size in enumerate(like.shape):
            if axis == batch_axis and self.batch > 1:
                factors, size = [*factors, (axis, -1)], size // self.batch
            if size > 1:
                factors.append((axis, size))
        layout = self._layout(factors, like)
        node = Input(layout.stored_shape(self.batch)[1:] or 1)
        self.inputs[node] = operand, layout
        places = [(axis, layout.order.index(place)) for place, (axis, _) in enumerate(factors)]
        return Value(node, tuple(tuple(own for each, own in places if each == axis) for axis in range(like.ndim)))

    def _layout(self, factors: Sequence[tuple[Any, int]], like: Tensor) -> Layout:
        is_expanded = any(size > 1 and not stride for size, stride in zip(like.shape, like.stride(), strict=True))
        strides = [0 if axis is None or is_expanded else like.stride(axis) for axis, _ in factors]
        return Layout.by_strides([size for _, size in factors], strides)

    def output(self, node: fx.Node) -> tuple[Node, Layout]:
        """The result with its axes in the order that PyTorch's own would have in memory, but for the batch."""
        value = self._results[node]
        own: list[tuple[int | None, int]] = [(None, 0)] if self.batch == 1 else []
        own += [(axis, each) for axis, group in enumerate(value.axes) for each in group]
        layout = self._layout(
            [(axis, value.node.dims[each] if each else -1) for axis, each in own], self._examples[node]
        )
        order = [own[place][1] for place in layout.order]
        result = arranged(value.node, order if len(order) > 1 else [0, None])
        self._expand([result])
        return result, layout

    def _concrete(self, value: Any, *, is_batched: bool) -> Any:
        if not isinstance(value, Tensor):
            return [self._concrete(x, is_batched=is_batched) for x in value]
        shape = self.batching.merged(shape_of(value)) if is_batched else shape_of(value)
        sizes, strides = (
            [evaluated(n, self._symbol_values) for n in each] for each in (shape, map(expression, value.stride()))
        )
        return FakeTensor(
            self._fake_mode, torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta"), value.device
        )

    # What `Translation` leaves to a subclass

    def example_of(self, node: fx.Node) -> Any:
        return self._examples.get(node, node.meta.get("val"))

    def _problem(self, where: fx.Node, cause: str) -> str:
        return cause
