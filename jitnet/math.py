"""Functions for formulas of your own, which the compiler can vectorise. See `jitnet.formulas.math`."""

from jitnet.formulas.math import (
    asinh,
    atan,
    clip,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    log,
    log1p,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
)

__all__ = [
    "asinh",
    "atan",
    "clip",
    "cos",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "sqrt",
    "tanh",
]
