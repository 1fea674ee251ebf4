"""Products that skip zeros, against NumPy. Each test also checks that the routine for them ran."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet import ops
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, RECTIFY
from jitnet.kernels.tiles.float import FloatTile
from jitnet.kernels.tiles.sparse import MOST_ROWS, SparseRoutine
from tests.support import assert_close, random_values, randomize

Signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 11)


@pytest.fixture
def calls(monkeypatch):
    """Gets an entry whenever a kernel calls the routine."""
    made, wrappers, address = [], [], SparseRoutine.address

    def wrapped(dtype):
        routine = Signature(address(dtype))
        wrappers.append(Signature(lambda *arguments: made.append(routine(*arguments))))
        return ctypes.cast(wrappers[-1], ctypes.c_void_p).value

    monkeypatch.setattr(SparseRoutine, "address", wrapped)
    return made


def with_zeros(rng, shape, density=0.2):
    return random_values(rng, shape) * (rng.random(shape) < density)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=120)
@given(
    rows=st.sampled_from([1, 5, MOST_ROWS]),
    depth=st.integers(1, 150),
    width=st.integers(1, 420),
    density=st.sampled_from([0, 0.3, 1]),
    flags=st.sampled_from([0, ADD_BIAS, ACCUMULATE, ADD_BIAS | RECTIFY, ACCUMULATE | RECTIFY]),
)
def test_the_routine_touches_only_its_block(dtype, rows, depth, width, density, flags):
    rng, panel = np.random.default_rng(width), FloatTile(np.dtype(dtype)).panel_width
    a, b, c = (
        np.full((rows, depth + 3), np.nan, dtype),
        random_values(rng, (depth, width)),
        random_values(rng, (rows + 1, width + 5)),
    )
    a[:, :depth], bias, result = (
        with_zeros(rng, (rows, depth), density),
        random_values(rng, width).astype(dtype),
        c.astype(dtype),
    )
    packed = np.ascontiguousarray(
        np.pad(b, ((0, 2), (0, -width % panel))).reshape(depth + 2, -1, panel).swapaxes(0, 1), dtype
    )
    addresses = (each.ctypes.data for each in (a, packed, bias, result))
    Signature(SparseRoutine.address(a.dtype))(
        *addresses, rows, depth, width, depth + 3, packed[0].size, width + 5, flags
    )

    expected = a[:, :depth] @ b + bias * bool(flags & ADD_BIAS) + c[:rows, :width] * bool(flags & ACCUMULATE)
    assert_close(result[:rows, :width], np.maximum(expected, 0) if flags & RECTIFY else expected, scale=1)
    c[:rows, :width] = result[:rows, :width]
    np.testing.assert_array_equal(result, c)


SIZES = {  # batch, a sample's shape, units
    "split by panels": (67, (331,), 403),
    "several blocks of rows and depths": (3, (301, 333), 131),
    "summed by each shard": (40, (77, 139), 141),
    "a wide input": (131, (1024,), 259),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("zeros_in", ["x", "dy", "some rows of both"])
@pytest.mark.parametrize("case", SIZES)
def test_a_dense_layer(case, zeros_in, threads, dtype, watched, calls):
    (batch, shape, units), rng = SIZES[case], np.random.default_rng(0)
    x, dy = (random_values(rng, (batch, *shape[:-1], size)) for size in (shape[-1], units))
    rows_x, rows_dy = x.reshape(-1, shape[-1]), dy.reshape(-1, units)
    for rows in {"x": [rows_x], "dy": [rows_dy]}.get(
        zeros_in, [rows_x[len(rows_x) // 5 :], rows_dy[: -len(rows_x) // 5]]
    ):
        rows *= rng.random(rows.shape) < 0.05
    jn.set_threads(threads)
    with watched():
        net = jn.Sequential([jn.Dense(units)], shape, dtype=dtype)
        weight, bias = randomize(net, rng).values()
        assert_close(net.predict(x), x @ weight.T + bias)
        assert_close(net.forward(x, training=True), x @ weight.T + bias)
        assert_close(net.backward(dy), dy @ weight)
    assert_close(net.gradients()["0.weight"], rows_dy.T @ rows_x)
    assert calls


def test_dense_values_stay_with_the_tile(calls):
    net, x = jn.Sequential([jn.Dense(256)], 256), random_values(np.random.default_rng(0), (128, 256))
    net.backward(net.forward(x, training=True))
    assert not calls
    net.predict(x * (x > 1))
    assert calls


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda y, x: ops.relu(y), lambda y, x: np.maximum(y, 0)),
        (lambda y, x: ops.silu(y) + x, lambda y, x: y * (1 + np.tanh(y / 2)) / 2 + x),
    ],
    ids=["relu", "swish and a residual"],
)
def test_the_epilogue_of_a_dense_layer(finish, expected, watched, calls):
    rng, node = np.random.default_rng(0), jn.Input((45, 403))
    with watched():
        net, x = jn.Graph(node, finish(jn.Dense(403)(node), node)), with_zeros(rng, (7, 45, 403))
        weight, bias = randomize(net, rng).values()
        assert_close(net.predict(x), expected(x @ weight.T + bias, x))
    assert calls


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("zeros_in", ["x", "dy"])
@pytest.mark.parametrize("fault_in", ["x", "weight", "dy"])
def test_what_is_not_finite_spreads_as_in_a_dense_product(fault_in, zeros_in, value, calls):
    rng = np.random.default_rng(0)
    arrays = {name: with_zeros(rng, (192, 192), 0.1 if name == zeros_in else 1) for name in ("x", "weight", "dy")}
    arrays[fault_in][70, 101] = value
    x, weight, dy = arrays.values()
    node, parameter = jn.Input(192), jn.Parameter((192, 192), 0.0)
    net = jn.Graph(node, node @ parameter)
    parameter.value[...] = weight
    results = net.forward(x, training=True), net.backward(dy), *net.gradients().values()
    with np.errstate(invalid="ignore"):
        for result, expected in zip(results, (x @ weight, dy @ weight.T, x.T @ dy), strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-4)
    assert calls
