"""Functions of each value by itself. Operands broadcast as in NumPy, and truth is 1 or 0."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentTypeError
from jitnet.formulas import activations, arithmetic
from jitnet.formulas import math as own_math
from jitnet.ir.nodes import DType, Node, dtype_named
from jitnet.ir.primitive import Cast, Primitive
from jitnet.ops.calls import Operand, as_node, operation, shorthand
from jitnet.primitives.arrangement import Broadcast, filled_like
from jitnet.primitives.maps import Activate, IfTraining, Map, StopGradient
from jitnet.primitives.preparing import Dropout
from jitnet.primitives.sources import Uniform, number_in

_MOST_SQUARINGS = 64  # as a power


def _of_one(
    name: str, primitive: Primitive, *numpy_names: str, on_integers: Callable[[Node], Node] | None = None
) -> Callable[[Any], Node]:
    def body(x: Operand) -> Node:
        return on_integers(x) if on_integers and x.dtype is not DType.FLOAT else primitive(x)

    body.__name__ = body.__qualname__ = name
    return operation(*numpy_names)(body)


def _of_two(function: Callable[..., Any]) -> Callable[[Any, Any], Node]:
    def body(a: Operand, b: Operand) -> Node:
        return Map(function)(a, b)

    body.__name__ = body.__qualname__ = function.__name__
    return operation(broadcasts=True)(body)


add, subtract, multiply, divide = map(
    _of_two, (arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide)
)
maximum, minimum, less, less_equal, equal = map(
    _of_two, (arithmetic.maximum, arithmetic.minimum, arithmetic.less, arithmetic.less_equal, arithmetic.equal)
)
abs = _of_one("abs", Activate(activations.absolute), "absolute", "fabs", on_integers=lambda x: maximum(x, -x))
asinh = _of_one("asinh", Map(own_math.asinh), "arcsinh")
atan = _of_one("atan", Activate(activations.arctan), "arctan")
cos = _of_one("cos", Map(own_math.cos))
erf = _of_one("erf", Map(own_math.erf))
erfc = _of_one("erfc", Map(own_math.erfc))
exp = _of_one("exp", Map(own_math.exp))
expm1 = _of_one("expm1", Map(own_math.expm1))
floor = _of_one("floor", Map(arithmetic.floor), on_integers=lambda x: x)
gelu = _of_one("gelu", Activate(activations.gelu))
log = _of_one("log", Map(own_math.log))
log1p = _of_one("log1p", Map(own_math.log1p))
relu = _of_one("relu", Activate(activations.relu), on_integers=lambda x: maximum(x, 0))
sigmoid = _of_one("sigmoid", Activate(activations.logistic))
sign = _of_one("sign", Map(own_math.sign), on_integers=lambda x: (x > 0) - (x < 0))
silu = _of_one("silu", Activate(activations.swish))
sin = _of_one("sin", Activate(activations.sine, (1.0,)))
softplus = _of_one("softplus", Activate(activations.scaled_softplus, (1.0,)))
sqrt = _of_one("sqrt", Map(own_math.sqrt))
tanh = _of_one("tanh", Activate(activations.hyperbolic_tangent))
stop_gradient = _of_one("stop_gradient", StopGradient())
arcsinh, arctan = asinh, atan


@operation()
def negative(x: Operand) -> Node:
    return x * -1.0 if x.dtype is DType.FLOAT else 0 - x


@operation()
def square(x: Operand) -> Node:
    return x * x


@operation("pow", broadcasts=True)
def power(a: Operand, b: Operand) -> Node:
    exponent = number_in(b)
    if exponent in (0.5, -0.5):
        return sqrt(a) if exponent > 0 else 1 / sqrt(a)
    if not (exponent and exponent.is_integer() and -_MOST_SQUARINGS <= exponent <= _MOST_SQUARINGS):
        return Map(arithmetic.power)(a, b)
    a = Cast(DType.FLOAT)(a) if b.dtype is DType.FLOAT and a.dtype is not DType.FLOAT else a
    exponent = int(exponent)
    if exponent < 0:
        return 1 / a**-exponent
    return a if exponent == 1 else a * a ** (exponent - 1) if exponent % 2 else square(a ** (exponent // 2))


@operation(broadcasts=True)
def floor_divide(a: Operand, b: Operand) -> Node:
    return Map(arithmetic.floor_divide)(a, b)


@operation("mod", broadcasts=True)
def remainder(a: Operand, b: Operand) -> Node:
    return Map(arithmetic.remainder)(a, b)


@operation(broadcasts=True)
def logaddexp(a: Operand, b: Operand) -> Node:
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    shift = stop_gradient(finite_or_zero(larger))
    return shift + log1p(expm1(larger - shift) + exp(smaller - shift))


def finite_or_zero(x: Node) -> Node:
    return where(abs(x) < math.inf, x, 0.0)


@shorthand()
def greater(a: Any, b: Any) -> Node:
    return less(b, a)


@shorthand()
def greater_equal(a: Any, b: Any) -> Node:
    return less_equal(b, a)


@operation(broadcasts=True)
def not_equal(a: Operand, b: Operand) -> Node:
    return logical_not(equal(a, b))


@operation()
def isnan(x: Operand) -> Node:
    return not_equal(x, x)


@operation()
def logical_not(x: Operand) -> Node:
    return equal(x, 0)


@operation(broadcasts=True)
def logical_and(a: Operand, b: Operand) -> Node:
    return ~maximum(logical_not(a), logical_not(b))


@operation(broadcasts=True)
def logical_or(a: Operand, b: Operand) -> Node:
    return ~(logical_not(a) * logical_not(b))


def _as_operator(function: Callable[..., Node], name: str) -> None:
    """Register &, | or ~. NumPy applies them to an integer's bits, so they must not take it as a truth value."""

    def operator(*operands: Any) -> Node:
        if any(as_node(each).dtype is DType.INT64 for each in operands):
            raise ArgumentTypeError(
                f"jn.ops has no operations on the bits of an integer. Use % and //, or ops.{function.__name__}."
            )
        return function(*operands)

    operator.__name__ = name
    shorthand()(operator)


_as_operator(logical_and, "bitwise_and")
_as_operator(logical_or, "bitwise_or")
_as_operator(logical_not, "invert")


@operation(broadcasts=True)
def _where(condition: Operand, a: Operand, b: Operand) -> Node:
    return Map(arithmetic.where)(condition, a, b)


@shorthand()
def where(condition: Any, a: Any, b: Any) -> Node:
    """a where the condition is not zero, and elsewhere b. The side that is not taken gets a gradient of zero."""
    if isinstance(condition, bool | np.bool_):
        raise ArgumentTypeError(
            f"ops.where was given the Python bool {condition} as its condition. On nodes == and != tell whether they "
            "are the same node: compare values with ops.equal or ops.not_equal."
        )
    return _where(condition, a, b)


@shorthand()
def clip(x: Any, low: Any = None, high: Any = None) -> Node:
    """x held within the bounds that are given. At a bound, the gradient goes to x."""
    x = as_node(x) if low is None else where(less(x, low), low, x)
    return x if high is None else where(less(high, x), high, x)


@shorthand()
def astype(x: Any, dtype: Any) -> Node:
    """x as "int64", as "bool", or in the network's float type, for which any float type or None stands.

    A float loses its fraction on becoming an integer, and all but zero become true.
    """
    return _convert(x, dtype_named(dtype).name.lower())


@operation()
def _convert(x: Operand, dtype: str) -> Node:
    wanted = dtype_named(dtype)
    return x if x.dtype is wanted else not_equal(x, 0) if wanted is DType.BOOL else Cast(wanted)(x)


@operation()
def zeros_like(x: Operand) -> Node:
    return filled_like(x, 0.0 if x.dtype is DType.FLOAT else 0)


@operation()
def ones_like(x: Operand) -> Node:
    return filled_like(x, 1.0 if x.dtype is DType.FLOAT else 1)


@operation(broadcasts=True)
def if_training(a: Operand, b: Operand) -> Node:
    """a in training, and b in prediction and evaluation. Only that side is computed."""
    return IfTraining()(*((a, b) if a.dims == b.dims else (Broadcast()(a, b), Broadcast()(b, a))))


@operation()
def random_uniform_like(x: Operand) -> Node:
    """Between 0 and 1. It is drawn anew in each pass, also in prediction."""
    return Uniform()(x)


@operation()
def random_normal_like(x: Operand) -> Node:
    """Standard normal. It is drawn anew in each pass, also in prediction."""
    return sqrt(-2 * log(Uniform()(x))) * cos(2 * math.pi * Uniform()(x))  # Box and Muller


@operation()
def dropout(x: Operand, rate: float) -> Node:
    """As the layer, for any node."""
    rate = checks.number("rate", rate, minimum=0, below=1)
    return IfTraining()(Dropout(rate)(x), x) if rate else x
