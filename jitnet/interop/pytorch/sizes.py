"""Sizes that are symbols in PyTorch's graph: the batch, and the lengths of sequences."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.reading import is_symbolic, name_of
from jitnet.interop.pytorch.values import Value, aligned
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import BATCH, OPEN, Dims
from jitnet.ops.calls import as_node
from jitnet.ops.functions.arrangement import zeros_along

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    "sym_float": operator.pos,
    "sym_sqrt": ops.sqrt,
    "sym_max": ops.maximum,
    "sym_min": ops.minimum,
}


@dataclass(frozen=True)
class Size:
    symbol: Any  # PyTorch's
    value: Callable[[], Value]  # for when it is used as a number


def expression(size: Any) -> Any:
    size = size.symbol if isinstance(size, Size) else size
    return size.node.expr if hasattr(size, "node") else sympy.Integer(size)


class Sizes:
    def __init__(self, inputs: Sequence[fx.Node], values: Sequence[Value]) -> None:
        self._seen: dict[Any, tuple[Node, int]] = {}  # for each symbolic size, a node's axis that has it
        self._first = values[0].node
        self.ranges: set[Node] = set()  # that count 0, 1, 2, ...
        self.causal: dict[Node, tuple[int, int]] = {}  # masks of key ≤ query, with the axes of the query and the key
        for node, value in zip(inputs, values, strict=True):
            self.note(node.meta["val"], value)
        self._batches = {size for size, (node, axis) in self._seen.items() if node.dims[axis] == BATCH}
        self._one_batch = dict.fromkeys(self._batches, min(self._batches, key=str))  # each input has its own symbol

    def note(self, example: Any, x: Value) -> None:
        for size, group in zip(example.shape, x.axes, strict=True):
            if is_symbolic(size) and len(group) == 1 and x.has_batch:
                self._seen.setdefault(expression(size), (x.node, group[0]))

    def _factors(self, size: Any) -> tuple[int, list[Any]]:
        number, rest = sympy.factor_terms(expression(size).xreplace(self._one_batch)).as_coeff_Mul()
        powers = (each.as_base_exp() for each in sympy.Mul.make_args(rest) if each != 1)
        return int(number), [base for base, power in powers for _ in range(int(power))]

    def dims(self, shape: Sequence[Any]) -> Dims:
        def stand_in(size: Any) -> int:
            if not is_symbolic(size):
                return int(size)
            number, factors = self._factors(size)
            return number * math.prod(BATCH if each.free_symbols & self._batches else OPEN for each in factors)

        return tuple(map(stand_in, shape))

    def _line(self, size: Any, function: Callable[[Node, int], Node]) -> Value:
        if size not in self._seen:
            raise ConversionError("it needs a size that is no tensor's so far")
        node, axis = self._seen[size]
        return Value(function(node, axis), ((axis,),))

    def range(self, size: Any) -> Value:
        x = self._line(expression(size), ops.positions)
        self.ranges.add(x.node)
        return x

    def zeros(self, size: Any) -> Value:
        """Of one axis. In a product, the batch is taken to be the outermost factor and a number the innermost."""
        number, factors = self._factors(size)
        parts = [self._line(each, zeros_along) for each in sorted(factors, key=lambda each: each not in self._batches)]
        parts += [Value(as_node([0] * number), ((0,),))] if number > 1 else []
        apart = [x.picking([0 if place == own else None for place in range(len(parts))]) for own, x in enumerate(parts)]
        nodes, frame = aligned(apart)
        result = frame.value(functools.reduce(operator.add, nodes))
        return Value(result.node, (sum(result.axes, ()),))

    def with_batch(self, x: Value) -> Value:
        """The same tensor, on a node that has it for each sample."""
        if x.has_batch:
            return x
        nodes, frame = aligned([x, Value(zeros_along(self._first, 0), ())])
        return frame.value(nodes[0] + nodes[1])

    def number(self, node: fx.Node, given: Sequence[Any], translation: Any) -> Any:
        """The result of an operation that gives one."""
        symbol, name = node.meta["val"], name_of(node.target)
        if not is_symbolic(symbol):
            return symbol if not hasattr(symbol, "node") else symbol.node.hint

        def value() -> Value:
            if name == "sym_size":
                line = self.zeros(symbol)
                return Value(ops.sum(line.node + 1, line.axes[0], keepdims=True), ())
            if name in ("item", "local_scalar_dense"):
                return translation.value(given[0]).picking([])
            if name not in _ARITHMETIC:
                raise ConversionError(f"it uses a size's {name} as a number")
            nodes, frame = aligned(list(map(translation.value, given)))
            return frame.value(_ARITHMETIC[name](*nodes))

        return Size(symbol, functools.cache(value))


class FixedSizes(Sizes):
    """For a graph whose sizes are all numbers. `first` is an input, which gives the batch."""

    def __init__(self, first: Node) -> None:
        self._seen, self._first, self.ranges, self.causal = {}, first, set(), {}
