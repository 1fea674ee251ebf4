"""Each function, and random expressions of them, against NumPy's values and PyTorch's derivatives."""

import math

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.ops.cases import CASES
from tests.ops.comparing import B, Comparison
from tests.support import guarded_memory, needs_torch

TESTED_APART = {"attention", "rotary", "dropout", "grad", "if_training", "random_normal_like", "random_uniform_like"}
TESTED_APART |= {"astype", "conv", "conv_transpose", "max_pool", "avg_pool", "scan", "while_loop"}


def test_each_function_has_a_case():
    assert set(dir(ops)) - {name.split()[0] for name in CASES} == TESTED_APART


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    with guarded_memory():
        Comparison(*CASES[name]).check_value()
    Comparison(*CASES[name], batch=19).check_value(2e-5, dtype="float32")


@pytest.mark.parametrize("function", [np.remainder, np.floor_divide])
def test_whole_division_is_exact_at_multiples_and_for_large_values(function):
    a, b = np.float32([[1.7e9, 1.0, 0.9, -1.0, 6.0, -7.5]]), np.float32([24, 0.1, 0.3, 0.1, -3, 2])
    x = jn.Input(6)
    np.testing.assert_array_equal(jn.Graph(x, getattr(ops, function.__name__)(x, b)).predict(a), function(a, b))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "order"), [((16, 32), (0, 2, 1)), ((5, 7, 19), (0, 3, 1, 2)), ((2, 33, 3, 6), (0, 1, 3, 4, 2))]
)
def test_transposes_of_large_blocks(shape, order, dtype):
    x, values = jn.Input(shape), np.random.default_rng(0).normal(size=(3, *shape)).astype(dtype)
    with guarded_memory():
        result = jn.Graph(x, ops.transpose(x, order), dtype=dtype).predict(values)
    np.testing.assert_array_equal(result, values.transpose(order))


@needs_torch
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    with guarded_memory():
        Comparison(*CASES[name]).check_derivatives()


class RandomExpression:
    """Each call makes the same choices. `shapes` follows the values, with `B` for the batch."""

    def __init__(self, seed):
        self._seed, rng = seed, np.random.default_rng(seed)
        sizes = rng.choice([1, 2, 3, 5, 17], rng.integers(1, 4), p=[0.2, 0.3, 0.2, 0.2, 0.1]).tolist()
        thinned = [[size if rng.random() < 0.6 else 1 for size in sizes] for _ in range(2)]
        self.shapes = (B, *sizes), (B, *thinned[0]), tuple(thinned[1][rng.integers(len(sizes)) :])

    def __call__(self, m, *values):
        self._rng, self._m = np.random.default_rng(self._seed), m
        self._made = list(zip(values, self.shapes, strict=True))
        x, shape = self._made[0]
        for _ in range(8):
            step = self._any([self._map, self._combine, self._combine, self._reduce, self._slice, self._rearrange])
            x, shape = step(x, shape)
            self._made.append((x, shape))
        return x

    def _any(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _axis(self, shape, first=1):
        """The same axis twice: as an index, and as a user might give it."""
        axis = int(self._rng.integers(first, len(shape)))
        return axis, axis - len(shape) * int(self._rng.integers(2))

    def _map(self, x, shape):
        m, along = self._m, self._axis(shape, 0)[1]
        choices = [
            m.tanh,
            m.sin,
            m.softplus,
            m.gelu,
            m.asinh,
            lambda x: m.softmax(x, along),
            lambda x: m.cumsum(x, along),
        ]
        return self._any(choices)(x), shape

    def _combine(self, x, shape):
        def fits(other):
            has_own_batch = B in other and len(other) != len(shape)
            pairs = zip(shape[::-1], other[::-1], strict=False)
            return (
                len(other) < len(shape) + (B in other)
                and not has_own_batch
                and all(a == b or 1 in (a, b) for a, b in pairs)
            )

        m, (y, other) = self._m, self._any([each for each in self._made if fits(each[1])])
        choices = [
            m.add,
            m.multiply,
            m.logaddexp,
            lambda a, b: a / (1 + b * b),
            lambda a, b: m.where(m.less(a, 0.123), b, a * b),
        ]
        other = (1,) * (len(shape) - len(other)) + other
        return self._any(choices)(x, y), tuple(b if a == 1 else a for a, b in zip(shape, other, strict=True))

    def _reduce(self, x, shape):
        function, (axis, given) = (
            getattr(self._m, self._any(["sum", "mean", "var", "max", "logsumexp"])),
            self._axis(shape, 0),
        )
        if axis == 0:
            return x - function(x, axis=given, keepdims=True), shape
        keeps = len(shape) == 2 or self._any([False, True])
        return function(x, axis=given, keepdims=keeps), (*shape[:axis], *[1] * keeps, *shape[axis + 1 :])

    def _slice(self, x, shape):
        axis, step = self._axis(shape)[0], self._any([1, 2, -1, -2])
        part = slice(int(self._rng.integers(-shape[axis], shape[axis])), None, step)
        size = len(range(shape[axis])[part])
        return self._m.index(x, (*[slice(None)] * axis, part)), (*shape[:axis], size, *shape[axis + 1 :])

    def _rearrange(self, x, shape):
        m, (axis, given), kind = self._m, self._axis(shape), self._rng.integers(4)
        if kind == 0:
            return m.moveaxis(x, given, -1), (*shape[:axis], *shape[axis + 1 :], shape[axis])
        if kind == 1:
            return m.concatenate([x, m.cos(x)], given), (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
        if kind == 2 and len(shape) > 2:
            return m.tanh(x @ m.swapaxes(x, -1, -2) / shape[-1]), (*shape[:-1], shape[-2])
        sizes = shape[axis], math.prod(shape[1:]) // shape[axis]
        return m.reshape(x, (-1, *sizes)), (B, *sizes)


@pytest.mark.parametrize("seed", range(80))
def test_random_expressions_have_numpys_values(seed):
    expression = RandomExpression(seed)
    Comparison(expression, *expression.shapes, batch=1 + seed % 7, seed=seed).check_value()


@needs_torch
@pytest.mark.parametrize("seed", range(80))
def test_random_expressions_have_pytorchs_derivatives(seed):
    expression = RandomExpression(seed)
    Comparison(expression, *expression.shapes, batch=1 + seed % 7, seed=seed).check_derivatives()


@pytest.mark.parametrize("unit", [1e-27, 1e-20, 1e25])
@pytest.mark.parametrize("name", ["norm", "std"])
def test_lengths_whose_squares_leave_the_range_of_float32(name, unit):
    x, values = jn.Input(4), np.array([[3, -4, 0, 12], [0, 0, 0, 0]], float)
    net = jn.Graph(x, getattr(ops, name)(x, axis=1, keepdims=True))
    row, divisor = (values[0], 1) if name == "norm" else (values[0] - values[0].mean(), 2)
    length = np.linalg.norm(row)
    np.testing.assert_allclose(net.forward(values * unit), [[unit * length / divisor], [0]], 1e-6)
    np.testing.assert_allclose(net.backward(np.ones((2, 1))), [row / length / divisor, np.zeros(4)], atol=1e-6)
