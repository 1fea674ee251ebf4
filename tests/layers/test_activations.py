import functools

import numpy as np
import pytest

import jitnet as jn
from tests.reference import activations

POINTS = np.concatenate([np.linspace(-12, 12, 4801), np.geomspace(1e-30, 400, 500), -np.geomspace(1e-30, 400, 500)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", activations.FORMULAS)
def test_values_and_slopes_hold_from_tiny_to_400(name, dtype):
    x = POINTS.astype(np.float32).astype(float)[None]
    net = jn.Sequential([name], x.shape[1:], dtype=dtype)
    function = functools.partial(activations.FORMULAS[name], **net[0]._options())
    np.testing.assert_allclose(net.forward(x), function(x), rtol=1e-5, atol=1e-6)
    slopes, is_smooth = net.backward(np.ones_like(x)), activations.away_from_kinks(x) == x
    assert np.isfinite(slopes).all()
    np.testing.assert_allclose(slopes[is_smooth], activations.derivative(function, x)[is_smooth], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [*activations.FORMULAS, "softmax"])
def test_nan_passes(name):
    assert np.isnan(jn.Sequential([name], (37,)).forward(np.full((1, 37), np.nan))).all()


def test_softmax_is_finite_at_400():
    np.testing.assert_array_equal(jn.Sequential([jn.Softmax()], (3,)).predict([[400, -400, 400]]), [[0.5, 0, 0.5]])


@pytest.mark.parametrize(("alias", "layer"), [("Logistic", jn.Sigmoid), ("ScaledELU", jn.SELU), ("SiLU", jn.Swish)])
def test_aliases(alias, layer):
    assert getattr(jn, alias) is layer
    assert type(jn.create_layer(alias)) is layer


@pytest.mark.parametrize("given", ["elu", jn.ELU, jn.ELU(), {"type": "elu", "alpha": 1}])
def test_shorthand_equals_a_layer_of_its_own(given):
    x = np.random.default_rng(0).normal(size=(4, 5))
    short, long = (
        jn.Sequential(layers, (5,), seed=1) for layers in ([jn.Dense(3, activation=given)], [jn.Dense(3), "elu"])
    )
    np.testing.assert_array_equal(short.predict(x), long.predict(x))
    assert list(short.state_dict()) == ["0.weight", "0.bias"]
