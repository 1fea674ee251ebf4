"""Functions for formulas, public as `jitnet.math`.

Inside a float32 kernel each is straight-line arithmetic that the compiler vectorises, where NumPy's would be a call
for each value. They are within a few units in the last place, and pass NaN on. In float64 they are the system's, and
called from Python they are NumPy's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from jitnet.core.compile import FORMULA_FLAGS, formula

Scalar = Any  # float32 or float64 in a kernel

# ln 2 in two parts; the first is short enough that its product with an exponent is exact
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23  # adding this rounds a float32 to a whole number, and leaves that in its low bits
_SQRT_HALF_BITS = 0x3F3504F3
EXACT: dict[Any, Callable[[float], float]] = {}  # the function of `math` that each approximation stands for


def _in_float32(exact: Callable[[float], float], on_arrays: Callable[[Any], Any]) -> Callable[..., Any]:
    """Use the decorated function for float32, `exact` for other compiled types and `on_arrays` in Python."""

    def decorate(approximate: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
        @functools.wraps(approximate)
        def function(x: Scalar) -> Scalar:
            return on_arrays(x)

        def in_float64(x: Scalar) -> Scalar:
            return exact(np.float64(x))

        @overload(function, jit_options=FORMULA_FLAGS, strict=False)
        def choose(x: Any) -> Callable[[Scalar], Scalar]:
            return approximate if x == types.float32 else in_float64

        EXACT[function] = exact
        return function

    return decorate


@formula
def clip(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """x held within [low, high]. Unlike `min` and `max`, it passes NaN on."""
    x = low if x < low else x
    return high if x > high else x


@formula
def sign(x: Scalar) -> Scalar:
    return 1.0 if x > 0 else -1.0 if x < 0 else x


@_in_float32(math.sqrt, np.sqrt)
def sqrt(x: Scalar) -> Scalar:
    return math.sqrt(x)


@formula
def _expm1_near_zero(r: Scalar) -> Scalar:
    """For |r| ≤ ln 2 / 2. The polynomials in this file interpolate at Chebyshev points."""
    return r + r * r * (0.5 + r * (0.166665769 + r * (0.0416665537 + r * (0.00836319578 + r * 0.00139262777))))


@formula
def _split_exponent(x: Scalar) -> tuple[Any, Scalar]:
    """(n, r) with x = n ln 2 + r."""
    shifted = x * 1.4426950408889634 + _ROUNDER
    n = shifted - _ROUNDER
    return np.int32(np.float32(shifted).view(np.int32) - 0x4B400000), x - n * _LN2_HIGH - n * _LN2_LOW


@formula
def _power_of_two(n: Any) -> Scalar:
    return np.int32((n + 127) << 23).view(np.float32)


@_in_float32(math.exp, np.exp)
def exp(x: Scalar) -> Scalar:
    n, r = _split_exponent(clip(x, -104.0, 89.0))
    half = np.int32(n >> 1)  # two factors, so that the tails reach zero and infinity
    return (1 + _expm1_near_zero(r)) * _power_of_two(half) * _power_of_two(n - half)


@_in_float32(math.exp, np.exp)
def exp_up_to_zero(x: Scalar) -> Scalar:
    """For x ≤ 0, in fewer steps. Results below 1e-38 may be zero."""
    n, r = _split_exponent(-88.0 if x < -88 else x)
    return (1 + _expm1_near_zero(r)) * _power_of_two(n)


@_in_float32(math.expm1, np.expm1)
def expm1(x: Scalar) -> Scalar:
    """exp(x) − 1, accurate near zero."""
    return _expm1_near_zero(x) if abs(x) < 0.34 else exp(x) - 1


@_in_float32(math.tanh, np.tanh)
def tanh(x: Scalar) -> Scalar:
    """A minimax fit up to 9. From there it climbs past 1, so that the result saturates exactly."""
    x = clip(x, -11.0, 11.0)
    u = x * x
    above = 1 + u * (0.133839804 + u * (0.00349899623 + u * (2.06612651e-05 + u * 1.34198254e-08)))
    below = 1 + u * (0.467173019 + u * (0.025890207 + u * (0.000329103862 + u * 7.8047308e-07)))
    return clip(x * above / below, -1.0, 1.0)


@formula
def gate(x: Scalar) -> Scalar:
    """The sigmoid in half the time, with an error that is small next to 1 but not next to a result near 0."""
    return 0.5 + 0.5 * tanh(0.5 * x)


@formula
def sigmoid(x: Scalar) -> Scalar:
    """1 / (1 + exp(−x))"""
    return 1 / (1 + exp(-x))


@_in_float32(math.log, np.log)
def log(x: Scalar) -> Scalar:
    bits = np.int32(np.float32(x).view(np.int32) - _SQRT_HALF_BITS)
    n = np.float32(np.int32(bits >> 23))
    mantissa = np.int32((bits & 0x7FFFFF) + _SQRT_HALF_BITS).view(np.float32)  # in [√½, √2)
    s = (mantissa - 1) / (mantissa + 1)
    u = s * s
    result = n * _LN2_HIGH + (n * _LN2_LOW + 2 * s * (1 + u * (1 / 3 + u * (1 / 5 + u * (1 / 7 + u * (1 / 9))))))
    special = -math.inf if x == 0 else math.nan if x < 0 else x
    return result if (x > 0) & (x < math.inf) else special


@_in_float32(math.log1p, np.log1p)
def log1p(x: Scalar) -> Scalar:
    """log(1 + x), accurate near zero."""
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + (lost if abs(x) < 1 else 0.0)


@_in_float32(math.log1p, np.log1p)
def _log1p_up_to_one(x: Scalar) -> Scalar:
    """For x from 0 to 1, where it is 2 atanh(x / (2 + x)) and has no special cases."""
    s = x / (2 + x)
    u = s * s
    return s * (2 + u * (0.666666403 + u * (0.400075606 + u * (0.282366198 + u * 0.268514981))))


@formula
def softplus(x: Scalar) -> Scalar:
    """log(1 + exp(x)), without overflow."""
    return (x if x > 0 else 0.0) + _log1p_up_to_one(exp_up_to_zero(-abs(x)))


@_in_float32(math.asinh, np.arcsinh)
def asinh(x: Scalar) -> Scalar:
    a = abs(x)
    is_huge = a > 1e9  # where a² would overflow, the result is log 2a
    result = log1p(a if is_huge else a + a * a / (1 + sqrt(1 + a * a))) + (0.6931471805599453 if is_huge else 0.0)
    return -result if x < 0 else result


@_in_float32(math.atan, np.arctan)
def atan(x: Scalar) -> Scalar:
    a = abs(x)
    t = 1 / a if a > 1 else a
    u = t * t
    tail = 0.106183706 + u * (-0.0745685481 + u * (0.0421376235 + u * (-0.015731249 + u * 0.00276628348)))
    result = t * (1 + u * (-0.333330367 + u * (0.19991872 + u * (-0.141977978 + u * tail))))
    result = math.pi / 2 - result if a > 1 else result
    return -result if x < 0 else result


@formula
def _remainder_of_pi(x: Scalar) -> Scalar:
    """r in [−π/2, π/2] with sin r = sin x. It takes float64, which keeps r accurate up to |x| = 1e8."""
    turns = np.rint(x * (1 / math.pi))
    r = clip(x - turns * math.pi, -math.pi / 2, math.pi / 2)
    return r if 2 * np.rint(turns * 0.5) == turns else -r


@formula
def _sin_near_zero(r: Scalar) -> Scalar:
    u = r * r
    return r * (1 + u * (-0.166666579 + u * (0.00833305017 + u * (-0.000198090174 + u * 2.60510763e-06))))


@formula
def _quarter_turn_on(x: Scalar) -> Scalar:
    return x + math.pi / 2


@_in_float32(math.sin, np.sin)
def sin(x: Scalar) -> Scalar:
    return _sin_near_zero(np.float32(_remainder_of_pi(np.float64(x))))


@_in_float32(math.cos, np.cos)
def cos(x: Scalar) -> Scalar:
    return _sin_near_zero(np.float32(_remainder_of_pi(_quarter_turn_on(np.float64(x)))))


@_in_float32(math.erfc, np.vectorize(math.erfc, otypes=[float]))
def erfc(x: Scalar) -> Scalar:
    """1 − erf(x), accurate for large x."""
    t = 2 / (2 + abs(x))
    tail = -0.0337807132 + t * (0.288694131 + t * (-0.496626929 + t * (0.289165503 + t * -0.0600128052)))
    result = t * (0.28208154 + t * (0.282467166 + t * (0.242395722 + t * (0.205616343 + t * tail))))
    result = result * exp_up_to_zero(-x * x)
    return 2 - result if x < 0 else result


@_in_float32(math.erf, np.vectorize(math.erf, otypes=[float]))
def erf(x: Scalar) -> Scalar:
    u = x * x
    near_zero = x * (1.12837917 + u * (-0.37612609 + u * (0.112828314 + u * (-0.0267577327 + u * 0.00471908256))))
    return near_zero if u < 0.25 else sign(x) * (1 - erfc(abs(x)))
