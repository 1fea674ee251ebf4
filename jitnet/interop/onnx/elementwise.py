"""Element-wise functions in ONNX's operations. Truth is 1 or 0 there too.

Runtimes make ONNX's Sigmoid, Elu, Selu and HardSigmoid, and any sum such as 1 + Erf, accurate only next to 1. A small
result would lose its digits, so those are avoided. GELU and SiLU are the exceptions: runtimes fuse their usual forms,
and exact tails would make a transformer about twice as slow.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from jitnet.formulas import activations, arithmetic
from jitnet.formulas import math as own_math
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ir.nodes import DType, Node
from jitnet.primitives.maps import Activate, Map
from jitnet.primitives.scalar_formulas import traced


def _named(kind: str) -> Callable[..., str]:
    return lambda g, *operands: g(kind, *operands)


def _truth(kind: str) -> Callable[..., str]:
    return lambda g, *operands: g.truth(g(kind, *operands))


def _truncated_remainder(g: OnnxGraph, a: str, b: str) -> tuple[str, str]:
    """ONNX's remainder, which has the sign of a; and where NumPy's, which has that of b, differs from it."""
    rest = g("Mod", a, b, fmod=1)
    return rest, g("Less", g("Mul", g("Sign", rest), b), 0.0)


def _remainder(g: OnnxGraph, a: str, b: str) -> str:
    rest, differs = _truncated_remainder(g, a, b)
    return g("Where", differs, g("Add", rest, b), rest)


def _floor_divide(g: OnnxGraph, a: str, b: str) -> str:
    """As in NumPy, a quotient that rounding has left between two whole numbers goes to the nearer, or else down."""
    rest, differs = _truncated_remainder(g, a, b)
    quotient = g("Sub", g("Div", g("Sub", a, rest), b), g.truth(differs))
    below = g("Floor", quotient)
    nearest = g("Add", below, g.truth(g("Greater", g("Sub", quotient, below), 0.5)))
    return g("Where", g("Equal", b, 0.0), g("Div", a, b), nearest)


def sigmoid(g: OnnxGraph, x: str) -> str:
    return g("Reciprocal", g("Add", g("Exp", g("Neg", x)), 1.0))


def _expm1(g: OnnxGraph, x: str) -> str:
    return g("Mul", g("Tanh", g("Mul", x, 0.5)), g("Add", g("Exp", x), 1.0))


def _elu(g: OnnxGraph, x: str, alpha: float) -> str:
    return g("Add", g("Relu", x), g("Mul", _expm1(g, g("Min", x, 0.0)), alpha))


def _gelu(g: OnnxGraph, x: str) -> str:
    return g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0)), 0.5)


def _hard_sigmoid(g: OnnxGraph, x: str) -> str:
    return g("Div", g("Clip", g("Add", x, 3.0), 0.0, 6.0), 6.0)


_MAPS: dict[Any, Callable[..., str]] = {
    arithmetic.add: _named("Add"),
    arithmetic.subtract: _named("Sub"),
    arithmetic.multiply: _named("Mul"),
    arithmetic.divide: _named("Div"),
    arithmetic.chain: lambda g, a, b: g("Where", g("Or", g("Equal", a, 0.0), g("Equal", b, 0.0)), 0.0, g("Mul", a, b)),
    arithmetic.power: _named("Pow"),
    arithmetic.maximum: _named("Max"),
    arithmetic.minimum: _named("Min"),
    arithmetic.less: _truth("Less"),
    arithmetic.less_equal: _truth("LessOrEqual"),
    arithmetic.equal: _truth("Equal"),
    arithmetic.where: lambda g, condition, a, b: g("Where", g.as_booleans(condition), a, b),
    arithmetic.floor: _named("Floor"),
    arithmetic.floor_divide: _floor_divide,
    arithmetic.remainder: _remainder,
    own_math.expm1: _expm1,
    **{getattr(own_math, name.lower()): _named(name) for name in ("Asinh", "Cos", "Erf", "Exp", "Log", "Sign", "Sqrt")},
}
_ACTIVATIONS: dict[Any, Callable[..., str]] = {
    activations.absolute: _named("Abs"),
    activations.arctan: _named("Atan"),
    activations.elu: _elu,
    activations.gelu: _gelu,
    activations.hard_sigmoid: _hard_sigmoid,
    activations.hard_swish: lambda g, x: g("Mul", x, _hard_sigmoid(g, x)),
    activations.hard_tanh: lambda g, x: g("Clip", x, -1.0, 1.0),
    activations.hyperbolic_tangent: _named("Tanh"),
    activations.leaky_relu: lambda g, x, slope: g("LeakyRelu", x, alpha=slope),
    activations.logistic: sigmoid,
    activations.relu: _named("Relu"),
    activations.relu6: lambda g, x: g("Clip", x, 0.0, 6.0),
    activations.scaled_softplus: lambda g, x, beta: g("Div", g("Softplus", g("Mul", x, beta)), beta),
    activations.swish: lambda g, x: g("Mul", x, g("Sigmoid", x)),
    activations.sine: lambda g, x, frequency: g("Sin", g("Mul", x, frequency)),
}


def decomposition(node: Node) -> Node | None:
    """A primitive in terms of others, or None if it is written directly."""
    match node.op:
        case Map(function) if function not in _MAPS:
            return traced(inspect.unwrap(function), *node.inputs)  # the formula that jitnet's float32 kernels use
        case Activate(formula) if formula in _ACTIVATIONS:
            return None
    return node.op.decompose(node.inputs)


def _on_integers(g: OnnxGraph, function: Any, a: str, b: str) -> str:
    """The remainder or the quotient. As in NumPy, both are zero where b is."""
    is_zero = g("Equal", b, 0)
    rest = g("Mod", a, divisor := g("Where", is_zero, 1, b))
    return rest if function is arithmetic.remainder else g("Where", is_zero, 0, g("Div", g("Sub", a, rest), divisor))


def write_elementwise(g: OnnxGraph, node: Node, *inputs: str) -> str:
    if isinstance(primitive := node.op, Map):
        if node.dtype is DType.INT64 and primitive.function in (arithmetic.remainder, arithmetic.floor_divide):
            return _on_integers(g, primitive.function, *inputs)
        return _MAPS[primitive.function](g, *inputs)
    return _ACTIVATIONS[primitive.formula](g, *inputs, *primitive.options)
