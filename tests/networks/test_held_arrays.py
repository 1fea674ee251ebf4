"""A parameter's array may be kept, and written to at any time."""

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(32, 48)).astype(np.float32)


class Product(jn.Module):
    def __init__(self):
        self.weight = jn.Parameter((48, 48), lambda rng, shape: rng.normal(size=shape))

    def forward(self, x):
        return x @ self.weight


@pytest.fixture
def made():
    module = Product()
    return jn.Sequential([module], 48, seed=0), module.weight


def test_each_write_is_noticed(made):
    net, weight = made
    trainer, held = jn.Trainer(net, "mse"), weight.value
    for factor in (1, 2, 0.5):
        held *= factor
        assert_close(net.predict(X), X @ held)
        assert trainer.evaluate(X, 0 * X)["loss"] == pytest.approx(np.mean((X @ held) ** 2), 1e-5)
    trainer.step(X, X)
    np.testing.assert_array_equal(held, net.state_dict()["0.weight"])


def test_so_is_one_through_a_view_that_is_then_dropped(made):
    net, weight = made
    columns = weight.value.T[1:]
    net.predict(X)
    columns[...] = 0
    del columns
    assert net.predict(X)[:, 0].all()
    assert not net.predict(X)[:, 1:].any()


def test_backward_refuses_weights_that_were_assigned_since_forward(made):
    net, weight = made
    y = net.forward(X)
    weight.value *= 2
    with pytest.raises(jn.StateError, match="weights have changed"):
        net.backward(y)


def test_a_write_that_would_be_lost_is_refused(made):
    net, weight = made
    held = weight.value
    outer = jn.Sequential([net, jn.Dense(2, bias=False)], 48)
    with pytest.raises(ValueError, match="read-only"):
        held[...] = 0
    weight.value[...] = 0
    assert not outer.predict(X).any()
