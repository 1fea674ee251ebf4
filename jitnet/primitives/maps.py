"""Element-wise primitives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.engine.parameters import Parameter
from jitnet.formulas import activations, arithmetic
from jitnet.formulas import math as own_math
from jitnet.formulas.activations import ActivationFormula
from jitnet.ir.gradients import gradients_of
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Axis, KeepsType, Primitive, broadcast, kept, promoted, stored_as
from jitnet.ir.sizes import Dims, strides_of
from jitnet.kernels import elementwise, strided
from jitnet.primitives.arrangement import filled_like, summed_to
from jitnet.primitives.scalar_formulas import traced
from jitnet.primitives.site import Site, walks
from jitnet.primitives.sources import Constant


@dataclass(frozen=True)
class Map(Primitive):
    """One of the functions in `_DERIVATIVES`, with broadcasting."""

    function: Callable[..., Any]
    exact = slice(None)

    def __call__(self, *inputs: Node) -> Node:
        result = self.dtype(*(x.dtype for x in inputs))
        if self.function is arithmetic.where and inputs[0].dtype is DType.FLOAT and result is DType.INT64:
            inputs = (equal(equal(inputs[0], 0.0), 0.0), *inputs[1:])  # a conversion would drop its fraction
        is_comparison = self.function in _COMPARISONS
        return super().__call__(*(promoted(inputs) if is_comparison else (stored_as(x, result) for x in inputs)))

    def dtype(self, *dtypes: DType) -> DType:
        """As in NumPy, except that truth values add up as numbers."""
        if self.function in _COMPARISONS:
            return DType.BOOL
        if self.function not in _ON_INTEGERS:
            return DType.FLOAT
        dtypes = dtypes[1:] if self.function is arithmetic.where else dtypes
        if self.function is arithmetic.multiply and set(dtypes) == {DType.SMALL_INT}:
            return DType.INT64  # the product may be large
        return max(*dtypes, _ON_INTEGERS[self.function])

    @property
    def keeps_finite(self) -> bool:
        return self.function not in _MAY_OVERFLOW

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
        return at.result_of(
            family(self.function),
            tuple(at.operands),
            own_walks,
            at.plan.scratch(3, strided.BLOCK, dtype=at.operand_dtypes[0]),
        )

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        gradients = _DERIVATIVES[self.function](dy, y, *inputs)
        return [summed_to(each, x.dims) for each, x in zip(gradients, inputs[self.differentiable], strict=True)]


_COMPARISONS = (arithmetic.less, arithmetic.less_equal, arithmetic.equal)
# The functions that give integers for integers, each with the earliest type that it can give
_ON_INTEGERS: dict[Any, DType] = {
    **dict.fromkeys((arithmetic.multiply, arithmetic.maximum, arithmetic.minimum, arithmetic.where), DType.BOOL),
    **dict.fromkeys((arithmetic.add, arithmetic.subtract), DType.SMALL_INT),
    **dict.fromkeys((arithmetic.remainder, arithmetic.floor_divide), DType.SMALL_INT),
}
_MAY_OVERFLOW = {arithmetic.divide, arithmetic.power, arithmetic.remainder, arithmetic.floor_divide}
_MAY_OVERFLOW |= {own_math.exp, own_math.expm1, own_math.log, own_math.log1p, own_math.sqrt}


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
    def link(self) -> str | None:
        return "sigmoid" if self.formula is activations.logistic else None

    @property
    def keeps_finite(self) -> bool:
        return self.formula.function.__module__ == activations.__name__  # a user's formula may be anything

    def lower(self, at: Site) -> Any:
        y = at.empty()
        at.call(elementwise.activate(self.formula.function), at.operands[0], y, self.options)
        return y

    def decompose(self, inputs: Sequence[Node]) -> Node:
        return traced(self.formula.function, *inputs, *self.options)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        read = ({"x": inputs[0], "y": y}[letter] for letter in self.formula.reads)
        return [ActivationGradient(self.formula, self.options)(*read, dy)]


@dataclass(frozen=True)
class ActivateWithSlope(Primitive):
    """Its further output "slope" is the formula's derivative, which reads x. Only the fusion pass makes it."""

    formula: ActivationFormula

    def lower(self, at: Site) -> Any:
        slope = at.outputs["slope"] = at.empty()
        kernel = elementwise.activate_with_slope(self.formula.function, self.formula.derivative)
        return at.result_of(kernel, at.operands[0], slope)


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

    def decompose(self, inputs: Sequence[Node]) -> Node:
        return chain(inputs[-1], traced(self.formula.derivative, *inputs[:-1], *self.options))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Sequence[Node | None]:
        *read, factor = inputs
        slope = traced(self.formula.derivative, *read, *self.options)
        by_slope = summed_to(chain(dy, factor), slope.dims)
        return [*gradients_of(slope, by_slope, read), self(*read, dy)]


@dataclass(frozen=True)
class StopGradient(KeepsType):
    differentiable = slice(0)

    def lower(self, at: Site) -> Any:
        return at.operands[0]


@dataclass(frozen=True)
class IfTraining(KeepsType):
    """Its first operand in training, and otherwise its second, which has the same sizes. A plan keeps only one.

    With `unless_frozen`, training also takes the second while that parameter is frozen.
    """

    unless_frozen: Parameter | None = None
    differs_in_training = True

    def __call__(self, *inputs: Node) -> Node:
        return super().__call__(*promoted(inputs))

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(kept(dims[0]), kept(dims[1], 1))

    def dtype(self, *dtypes: DType) -> DType:
        return max(dtypes)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        zeros = filled_like(dy, 0.0)
        return [self(dy, zeros), self(zeros, dy)]
