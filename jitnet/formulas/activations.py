"""Activations: each is a function of x and its options, with its derivative.

A derivative takes `x` (the input), `y` (the output) or both, and then the same options. Whichever it does not take
need not be kept for the backward pass. Comparisons are written so that NaN passes.
"""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass

from jitnet.core.compile import formula
from jitnet.core.errors import ArgumentTypeError
from jitnet.formulas.math import (
    Scalar,
    asinh,
    atan,
    clip,
    cos,
    erfc,
    exp,
    exp_up_to_zero,
    expm1,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
)

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_ARCSINH_SCALE = 1.2567348023993685
_GELU_SCALE = 1.5957691216057308  # 2 √(2 / π)


@dataclass(frozen=True)
class ActivationFormula:
    function: Callable[..., Scalar]
    derivative: Callable[..., Scalar]
    reads: str  # "x", "y" or "xy": what the derivative takes

    def __deepcopy__(self, memo: object) -> "ActivationFormula":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _defined_as, (self.function.__module__, self.function.__name__)


def _defined_as(module: str, name: str) -> ActivationFormula:
    """Where the function stood, there is now the formula, or a layer class that has it."""
    found = getattr(importlib.import_module(module), name)
    return getattr(found, "_formula", found)


def with_derivative(derivative: Callable[..., Scalar]) -> Callable[[Callable[..., Scalar]], ActivationFormula]:
    def pair(function: Callable[..., Scalar]) -> ActivationFormula:
        options = list(inspect.signature(function).parameters)[1:]
        names = list(inspect.signature(derivative).parameters)
        values = names[: len(names) - len(options)]
        if len(values) not in (1, 2) or names[len(values) :] != options:
            wanted = ", ".join(["x, y or both", *options])
            raise ArgumentTypeError(f"The derivative of {function.__name__} must take ({wanted}), but takes {names}.")
        reads = "xy" if len(values) == 2 else "y" if values == ["y"] else "x"
        return ActivationFormula(formula(function), formula(derivative), reads)

    return pair


@with_derivative(lambda y: 1.0 if y > 0 else 0.0)
def relu(x: Scalar) -> Scalar:
    """max(x, 0)"""
    return 0.0 if x < 0 else x


@with_derivative(lambda x, slope: 1.0 if x > 0 else slope)
def leaky_relu(x: Scalar, slope: Scalar = 0.01) -> Scalar:
    """x if x > 0, else slope × x"""
    return x if x > 0 else slope * x


@with_derivative(lambda y: 1 - y * y)
def hyperbolic_tangent(x: Scalar) -> Scalar:
    """tanh x"""
    return tanh(x)


@with_derivative(lambda y: y * (1 - y))
def logistic(x: Scalar) -> Scalar:
    """σ(x) = 1 / (1 + exp(−x))"""
    return sigmoid(x)


@with_derivative(lambda x, beta: sigmoid(beta * x))
def scaled_softplus(x: Scalar, beta: Scalar = 1.0) -> Scalar:
    """log(1 + exp(beta × x)) / beta"""
    return softplus(beta * x) / beta


@with_derivative(lambda x, alpha: 1.0 if x > 0 else alpha * exp(x))
def elu(x: Scalar, alpha: Scalar = 1.0) -> Scalar:
    """x if x > 0, else alpha × (exp(x) − 1)"""
    return x if x > 0 else alpha * expm1(x)


@with_derivative(lambda x: _SELU_SCALE * (1.0 if x > 0 else _SELU_ALPHA * exp(x)))
def selu(x: Scalar) -> Scalar:
    """1.0507 × ELU(x) with alpha = 1.6733"""
    return _SELU_SCALE * (x if x > 0 else _SELU_ALPHA * expm1(x))


@formula
def _swish_slope(x: Scalar) -> Scalar:
    small = exp_up_to_zero(x if x < 0 else -x)  # abs would have no slope at zero, for the second derivative
    near_one = 1 / (1 + small)
    return (small * near_one if x < 0 else near_one) + x * small * near_one * near_one


@with_derivative(lambda x: _swish_slope(x))
def swish(x: Scalar) -> Scalar:
    """x σ(x)"""
    small = exp_up_to_zero(x if x < 0 else -x)  # as the slope has it, so that it is computed once
    near_one = 1 / (1 + small)
    return x * (small * near_one if x < 0 else near_one)


@formula
def _gelu_slope(x: Scalar) -> Scalar:
    z = -0.7071067811865476 * x
    bell = exp_up_to_zero(-z * z)  # as erfc has it, so that it is computed once
    return 0.5 * erfc(z) + 0.3989422804014327 * x * bell


@with_derivative(lambda x: _gelu_slope(x))
def gelu(x: Scalar) -> Scalar:
    """x Φ(x), where Φ is the normal distribution function (not its tanh approximation)"""
    return 0.5 * x * erfc(-0.7071067811865476 * x)


@formula
def _gelu_tanh_slope(x: Scalar) -> Scalar:
    held = clip(x, -20.0, 20.0)
    gate = sigmoid(_GELU_SCALE * x * (1 + 0.044715 * x * x))  # as the function has it, so that it is computed once
    return gate + held * gate * (1 - gate) * _GELU_SCALE * (1 + 3 * 0.044715 * held * held)


@with_derivative(lambda x: _gelu_tanh_slope(x))
def gelu_tanh(x: Scalar) -> Scalar:
    """x (1 + tanh(√(2 / π) (x + 0.044715 x³))) / 2"""
    return x * sigmoid(_GELU_SCALE * x * (1 + 0.044715 * x * x))


@with_derivative(lambda y: 1.0 if (y > 0) & (y < 6) else 0.0)
def relu6(x: Scalar) -> Scalar:
    """x held within [0, 6]"""
    return clip(x, 0.0, 6.0)


@with_derivative(lambda x: x / 3 + 0.5 if abs(x) < 3 else 1.0 if x > 0 else 0.0)
def hard_swish(x: Scalar) -> Scalar:
    """x times x / 6 + 1 / 2 held within [0, 1]"""
    return x * (clip(x + 3, 0.0, 6.0) / 6)


def _mish_slope(x: Scalar) -> Scalar:
    held = clip(x, -1000.0, 20.0)
    e = exp(held)
    inverse = 1 / (e * (e + 2) + 2)
    return e * (e + 2) * inverse + 4 * held * (e * inverse) * ((e + 1) * inverse)


@with_derivative(_mish_slope)
def mish(x: Scalar) -> Scalar:
    """x tanh(softplus x)"""
    e = exp(clip(x, -1000.0, 20.0))
    return x * (e * (e + 2) / (e * (e + 2) + 2))


@with_derivative(lambda x: 1 / ((1 + abs(x)) * (1 + abs(x))))
def softsign(x: Scalar) -> Scalar:
    """x / (1 + |x|)"""
    return x / (1 + abs(x))


@with_derivative(lambda y: 1.0 if abs(y) < 1 else 0.0)
def hard_tanh(x: Scalar) -> Scalar:
    """x held within [−1, 1]"""
    return clip(x, -1.0, 1.0)


@with_derivative(lambda x: 1 / 6 if abs(x) < 3 else 0.0)
def hard_sigmoid(x: Scalar) -> Scalar:
    """x / 6 + 1 / 2 held within [0, 1]"""
    return clip(x + 3, 0.0, 6.0) / 6


@with_derivative(lambda x: sign(x))
def absolute(x: Scalar) -> Scalar:
    """|x|"""
    return abs(x)


@with_derivative(lambda x: 1 / (1 + x * x))
def arctan(x: Scalar) -> Scalar:
    """atan x"""
    return atan(x)


@with_derivative(lambda y: (2 / 3) * (1.7159 - y * y / 1.7159))
def lecun_tanh(x: Scalar) -> Scalar:
    """1.7159 × tanh(2x / 3)"""
    return 1.7159 * tanh((2 / 3) * x)


@with_derivative(lambda x, y: -2 * (x * y))
def gaussian(x: Scalar) -> Scalar:
    """exp(−x²)"""
    return exp(-x * x)


@with_derivative(lambda x: 0.5 * _ARCSINH_SCALE / sqrt(1 + x * x))
def arcsinh(x: Scalar) -> Scalar:
    """1.2567348023993685 × (asinh x + 1) / 2"""
    return 0.5 * _ARCSINH_SCALE * (asinh(x) + 1)


@with_derivative(lambda y: 1.0 if y > 0 else 0.001)
def leaky_relu_shifted(x: Scalar) -> Scalar:
    """u if u > 0, else 0.001 u, where u = x + 0.5"""
    u = x + 0.5
    return u if u > 0 else 0.001 * u


@with_derivative(lambda y: 1.0 if y > -1 else 0.0)
def max_minus_one(x: Scalar) -> Scalar:
    """max(x, −1)"""
    return -1.0 if x < -1 else x


@with_derivative(lambda x, frequency: frequency * cos(frequency * x))
def sine(x: Scalar, frequency: Scalar = 2.0) -> Scalar:
    """sin(frequency × x)"""
    return sin(frequency * x)


@with_derivative(lambda x, slope: _swish_slope(x) * (slope if x < 0 else 1.0))
def relu_tanh(x: Scalar, slope: Scalar = 0.2) -> Scalar:
    """x σ(x), times slope where x < 0. Despite its name, it has no tanh."""
    return x * sigmoid(x) * (slope if x < 0 else 1.0)


@with_derivative(lambda y, scale, offset: scale)
def rescale(x: Scalar, scale: Scalar = 1.0, offset: Scalar = 0.0) -> Scalar:
    """scale × x + offset"""
    return scale * x + offset
