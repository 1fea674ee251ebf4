"""Element-wise primitives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.formulas import activations, arithmetic
from jitnet.formulas import math as own_math
from jitnet.formulas.activations import ActivationFormula
from jitnet.kernels import elementwise, strided
from jitnet.ops.dims import Dims, strides_of
from jitnet.ops.nodes import Node
from jitnet.ops.operators import FUNCTIONS
from jitnet.ops.primitives.arrangement import summed_to
from jitnet.ops.primitives.base import Axis, Primitive, broadcast, kept
from jitnet.ops.primitives.sources import Constant
from jitnet.ops.site import Site, walks


@dataclass(frozen=True)
class Map(Primitive):
    """One of the functions in `_DERIVATIVES`, with broadcasting."""

    function: Callable[..., Any]

    @property
    def differentiable(self) -> slice:  # type: ignore[override]
        return slice(0) if not _DERIVATIVES[self.function] else slice(self.function is arithmetic.where, None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(*(kept(own, operand) for operand, own in enumerate(dims)))

    def lower(self, at: Site) -> Any:
        if len(at.operands) == 1:
            y = at.empty()
            at.call(elementwise.activate(self.function), at.operands[0], y, ())
            return y
        strides = (strides_of((1,) * (len(at.shape) - len(shape)) + shape) for shape in at.shapes)
        own_walks = tuple(walks(at.shape, each)[0] for each in strides)
        family = strided.map_two if len(at.operands) == 2 else strided.map_three
        return at.result_of(family(self.function), tuple(at.operands), own_walks, at.plan.scratch(3, strided.BLOCK))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        gradients = _DERIVATIVES[self.function](dy, y, *inputs)
        return [summed_to(each, x._dims) for each, x in zip(gradients, inputs[self.differentiable], strict=True)]


def mapping(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda *given: Map(function)(*(x if isinstance(x, Node) else Constant(x)() for x in given))


chain, equal, where = mapping(arithmetic.chain), mapping(arithmetic.equal), mapping(arithmetic.where)
exp, log, cos = map(mapping, (own_math.exp, own_math.log, own_math.cos))


def _of_power(dy: Node, y: Node, a: Node, b: Node) -> list[Node]:
    return [chain(dy, chain(b, a ** (b - 1))), chain(dy, chain(y, log(where(equal(a, 0.0), 1.0, a))))]


def _of_choice(dy: Node, first_wins: Node, tie: Node) -> list[Node]:
    share = first_wins + 0.5 * tie
    return [chain(dy, share), chain(dy, 1 - share)]


_ERF_SLOPE = 2 / math.sqrt(math.pi)
# From the result's gradient, the result and the operands. None where a function is constant between its jumps.
_DERIVATIVES: dict[Callable[..., Any], Any] = {
    arithmetic.add: lambda dy, y, a, b: [dy, dy],
    arithmetic.subtract: lambda dy, y, a, b: [dy, -dy],
    arithmetic.multiply: lambda dy, y, a, b: [chain(dy, b), chain(dy, a)],
    arithmetic.chain: lambda dy, y, a, b: [chain(dy, b), chain(dy, a)],
    arithmetic.divide: lambda dy, y, a, b: [chain(dy, 1 / b), chain(chain(dy, y), -1 / b)],
    arithmetic.remainder: lambda dy, y, a, b: [dy, chain(dy, -(a // b))],
    arithmetic.power: _of_power,
    arithmetic.maximum: lambda dy, y, a, b: _of_choice(dy, a > b, equal(a, b)),
    arithmetic.minimum: lambda dy, y, a, b: _of_choice(dy, a < b, equal(a, b)),
    arithmetic.where: lambda dy, y, condition, a, b: [where(condition, dy, 0.0), where(condition, 0.0, dy)],
    own_math.exp: lambda dy, y, x: [chain(dy, y)],
    own_math.expm1: lambda dy, y, x: [chain(dy, exp(x))],
    own_math.log: lambda dy, y, x: [chain(dy, 1 / x)],
    own_math.log1p: lambda dy, y, x: [chain(dy, 1 / (1 + x))],
    own_math.sqrt: lambda dy, y, x: [chain(dy, 0.5 / y)],
    own_math.cos: lambda dy, y, x: [chain(dy, -Activate(activations.sine, (1.0,))(x))],
    own_math.asinh: lambda dy, y, x: [chain(dy, (1 + x * x) ** -0.5)],
    own_math.erf: lambda dy, y, x: [chain(dy, _ERF_SLOPE * exp(-x * x))],
    own_math.erfc: lambda dy, y, x: [chain(dy, -_ERF_SLOPE * exp(-x * x))],
    **dict.fromkeys((arithmetic.less, arithmetic.less_equal, arithmetic.equal)),
    **dict.fromkeys((arithmetic.floor, arithmetic.floor_divide, own_math.sign)),
}


@dataclass(frozen=True)
class Activate(Primitive):
    """A formula that comes with its derivative. It shares its kernels with the layer of that formula."""

    formula: ActivationFormula
    options: tuple[float, ...] = ()

    @property
    def _link(self) -> str | None:
        return "sigmoid" if self.formula is activations.logistic else None

    def lower(self, at: Site) -> Any:
        y = at.empty()
        at.call(elementwise.activate(self.formula.function), at.operands[0], y, self.options)
        return y

    def _in_ops(self, inputs: Sequence[Node]) -> Node:
        return FUNCTIONS["traced"](self.formula.function, *inputs, *self.options)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        read = ({"x": inputs[0], "y": y}[letter] for letter in self.formula.reads)
        return [ActivationGradient(self.formula, self.options)(*read, dy)]


@dataclass(frozen=True)
class ActivationGradient(Primitive):
    """Its last operand times the formula's derivative at the others."""

    formula: ActivationFormula
    options: tuple[float, ...]

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(*(kept(own, operand) for operand, own in enumerate(dims)))

    def lower(self, at: Site) -> Any:
        family, dx = elementwise.chain_one if len(at.operands) == 2 else elementwise.chain_two, at.empty()
        at.call(family(self.formula.function, self.formula.derivative), *at.operands, dx, self.options)
        return dx

    def _in_ops(self, inputs: Sequence[Node]) -> Node:
        return chain(inputs[-1], FUNCTIONS["traced"](self.formula.derivative, *inputs[:-1], *self.options))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Sequence[Node | None]:
        *read, factor = inputs
        slope = FUNCTIONS["traced"](self.formula.derivative, *read, *self.options)
        by_slope = summed_to(chain(dy, factor), slope._dims)
        return [*FUNCTIONS["pulled_back"](slope, by_slope, read), self(*read, dy)]


@dataclass(frozen=True)
class StopGradient(Primitive):
    differentiable = slice(0)

    def lower(self, at: Site) -> Any:
        return at.operands[0]


@dataclass(frozen=True)
class Shortcut(Primitive):
    """Its first operand, which `layer` makes faster from the second where it can run (see `networks.fusion`)."""

    layer: Any
    reads, differentiable = 1, slice(1)

    def lower(self, at: Site) -> Any:
        return at.operands[0]

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [dy]


@dataclass(frozen=True)
class IfTraining(Primitive):
    """Its first operand in training, and otherwise its second, which has the same sizes. A plan keeps only one."""

    _differs_in_training = True

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(kept(dims[0]), kept(dims[1], 1))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        zeros = FUNCTIONS["zeros_like"](dy)
        return [self(dy, zeros), self(zeros, dy)]
