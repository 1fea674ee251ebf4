import math

import numba
import numpy as np
import pytest

import jitnet as jn

EXACT = {
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "cos": np.cos,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sign": np.sign,
    "sin": np.sin,
    "softplus": lambda x: np.logaddexp(0, x),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 110, 20001), [np.inf, np.nan]])


def compiled(function):
    @numba.njit(error_model="numpy")
    def apply(x):
        return np.array([function(value) for value in x])

    return apply


def test_every_function_is_tested():
    assert {*EXACT, "clip"} == set(jn.math.__all__)


@pytest.mark.parametrize("name", EXACT)
def test_float32_is_within_a_few_units_in_the_last_place(name):
    x = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype(np.float32)
    if name in ("sin", "cos"):
        x = x[~(np.abs(x) > 1e7)]
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(float)).astype(np.float32)
    actual = compiled(getattr(jn.math, name))(x)
    assert actual.dtype == np.float32
    # erfc inherits the rounding of x², up to 87 where it is not yet denormal; cos adds π/2 before it reduces.
    np.testing.assert_allclose(
        actual, expected, rtol=1e-5 if name == "erfc" else 5e-7, atol=1e-8 if name == "cos" else 1e-37
    )


@pytest.mark.parametrize("name", EXACT)
def test_float64_and_plain_python_are_exact(name):
    x, function = np.array([0.001, 0.3, 2.0, 9.0]), getattr(jn.math, name)
    np.testing.assert_allclose(compiled(function)(x), EXACT[name](x), rtol=1e-14)
    np.testing.assert_allclose([function(value) for value in x], EXACT[name](x), rtol=1e-14)


@jn.formula
def with_plain_numbers(x):
    for power in range(1, 3):
        x = x + x**power / 7
    return 0 if x < 0 else 2 * math.pi * x + 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants_do_not_change_a_formulas_precision(dtype):
    actual = compiled(with_plain_numbers)(np.array([-1, 2], dtype))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, [0, with_plain_numbers(2.0)], rtol=4 * np.finfo(dtype).eps)
