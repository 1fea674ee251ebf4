"""The scalar functions behind element-wise operations, beyond those of `formulas.math`. Truth is 1 or 0."""

import math

from jitnet.core.compile import formula
from jitnet.formulas.math import Scalar


@formula
def add(a: Scalar, b: Scalar) -> Scalar:
    return a + b


@formula
def subtract(a: Scalar, b: Scalar) -> Scalar:
    return a - b


@formula
def multiply(a: Scalar, b: Scalar) -> Scalar:
    return a * b


@formula
def divide(a: Scalar, b: Scalar) -> Scalar:
    return a / b


@formula
def chain(a: Scalar, b: Scalar) -> Scalar:
    """The product in the chain rule. Zero wins over infinity and NaN, so an unused value cannot spoil a gradient."""
    return 0.0 if (a == 0) | (b == 0) else a * b


@formula
def power(a: Scalar, b: Scalar) -> Scalar:
    return a**b


@formula
def maximum(a: Scalar, b: Scalar) -> Scalar:
    return a if (a > b) | (a != a) else b


@formula
def minimum(a: Scalar, b: Scalar) -> Scalar:
    return a if (a < b) | (a != a) else b


@formula
def less(a: Scalar, b: Scalar) -> Scalar:
    return 1.0 if a < b else 0.0


@formula
def less_equal(a: Scalar, b: Scalar) -> Scalar:
    return 1.0 if a <= b else 0.0


@formula
def equal(a: Scalar, b: Scalar) -> Scalar:
    return 1.0 if a == b else 0.0


@formula
def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return a if condition != 0 else b


@formula
def floor(x: Scalar) -> Scalar:
    return x // 1.0 if abs(x) < math.inf else x


@formula
def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """Unlike floor(a / b), it is right where the quotient rounds up to a whole number."""
    return a // b


@formula
def remainder(a: Scalar, b: Scalar) -> Scalar:
    return a % b
