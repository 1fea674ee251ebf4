"""`predict` on one plain batch, which has a plan and checks of its own."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, random_values


def batch(count, features=300, dtype="float32"):
    return random_values(np.random.default_rng(count), (count, features)).astype(dtype)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("count", "row", "column"), [(1, 0, 0), (3, 2, 299), (200, 199, 299), (200, 57, 131)])
def test_a_value_that_is_not_finite_is_named_and_harms_no_later_call(count, row, column, dtype, bad):
    jn.set_threads(2)
    net, x = jn.Sequential([jn.Dense(90, activation="relu"), jn.Dense(3)], 300, dtype=dtype), batch(count, dtype=dtype)
    expected, spoiled = net.predict(x), x.copy()
    spoiled[row, column] = bad
    with pytest.raises(jn.DataError, match=rf"x\[{row}, {column}\] is {bad}"):
        net.predict(spoiled)
    np.testing.assert_array_equal(net.predict(x), expected)
    if count > 1:  # the spoiled row is still in the plan, beyond this batch
        spoiled[-1, -1] = bad
        with pytest.raises(jn.DataError):
            net.predict(spoiled)
        assert_close(net.predict(x[:-1]), expected[:-1])


def test_the_largest_value_is_finite():
    x = np.full((2, 5), np.finfo(np.float32).max)
    np.testing.assert_array_equal(jn.Sequential([jn.ReLU()], 5).predict(x), x)


def test_a_value_too_large_for_the_networks_type_is_named():
    with pytest.raises(jn.DataError, match=r"x\[0, 0\] is 1e\+300"):
        jn.Sequential([jn.Dense(3)], 5).predict(np.full((1, 5), 1e300))


def test_the_plan_of_the_last_call_follows_the_weights_and_the_input():
    net, other = (jn.Sequential([jn.Dense(3)], 300, seed=seed) for seed in (0, 1))
    net.predict(batch(4))
    net.load_state_dict(other.state_dict())
    for x in (batch(4), batch(3), batch(3, dtype="float64"), batch(3).astype(int), batch(70), batch(4)):
        assert_close(net.predict(x), other.forward(x))
    with pytest.raises(jn.ShapeError):
        net.predict(batch(4, 299))


def test_threads_never_share_a_plan():
    net = jn.Sequential([jn.Dense(64, activation="relu"), jn.Dense(3)], 300)
    inputs = [batch(8) + shift for shift in range(4)]

    def differs(x):
        expected = net.predict(x)
        return any((net.predict(x) != expected).any() for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(differs, inputs))


def test_the_callers_array_is_not_kept():
    net, x = jn.Sequential([jn.Dense(3)], 300), batch(200)
    net.predict(x)
    given, x = weakref.ref(x), None
    gc.collect()
    assert given() is None
