import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, guarded_memory


@pytest.mark.parametrize(("layer", "shape"), [(jn.LayerNorm, (1, 4)), (jn.BatchNorm, (4, 1))])
@pytest.mark.parametrize("steps", [[0, 1, 2, 3], [0, 0.25, 2, 3.00390625]])
def test_a_large_mean_costs_no_accuracy(layer, shape, steps):
    y = jn.Sequential([layer()], shape[1:]).forward(np.reshape(steps, shape) + 40000.0, training=True)
    np.testing.assert_allclose(y.ravel(), (steps - np.mean(steps)) / np.sqrt(np.var(steps) + 1e-5), rtol=1e-5)


def test_running_statistics_move_in_training_only():
    net, x = jn.Sequential([jn.BatchNorm(momentum=0.25)], (50, 3)), np.random.default_rng(0).normal(5, 2, (9, 50, 3))
    net.predict(x)
    net.forward(x)
    net.forward(x, training=True)
    state = net.state_dict()
    assert_close(state["0.running_mean"], 0.25 * x.mean((0, 1)))
    assert_close(state["0.running_var"], 0.75 + 0.25 * x.var((0, 1), ddof=1))
    assert_close(net.predict(x), (x - state["0.running_mean"]) / np.sqrt(state["0.running_var"] + 1e-5))


def test_a_last_batch_of_one_trains_without_touching_the_statistics():
    x, y = np.random.default_rng(0).normal(size=(9, 3)), np.arange(9) % 2
    nets = [jn.Sequential([jn.BatchNorm(), jn.Dense(2)], (3,), seed=0) for _ in range(2)]
    for net, count in zip(nets, (8, 9), strict=True):
        jn.Trainer(net).fit(x[:count], y[:count], batch_size=4, shuffle=False, progress=False)
    shorter, longer = (net.state_dict() for net in nets)
    np.testing.assert_array_equal(longer["0.running_var"], shorter["0.running_var"])
    assert np.isfinite(longer["0.weight"]).all()
    assert (longer["0.weight"] != shorter["0.weight"]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_the_same_values_backward(rate, dtype):
    with guarded_memory():
        net, x = jn.Sequential([jn.Dropout(rate)], (1001,), seed=0, dtype=dtype), np.ones((100, 1001))
        y = net.forward(x, training=True)
        np.testing.assert_array_equal(net.backward(x), y)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - rate)], rtol=1e-6)
    assert (y == 0).mean() == pytest.approx(rate, abs=0.005)
    np.testing.assert_array_equal(net.predict(x), x)
    np.testing.assert_array_equal(net.forward(x), x)


def test_dropout_is_independent_between_values_samples_steps_and_layers():
    x = jn.Input((2000,))
    net = jn.Graph(x, [jn.Dropout(0.5)(x), jn.Dropout(0.5)(x)], seed=0)
    (first, other_layer), (next_step, _) = (net.forward(np.ones((50, 2000)), training=True) for _ in range(2))
    for other in (np.roll(first, 1, 0), np.roll(first, 1, 1), other_layer, next_step):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


def test_dropout_depends_on_the_seed_and_not_on_the_threads():
    def mask(seed, threads):
        jn.set_threads(threads)
        return jn.Sequential([jn.Dropout(0.5)], (99,), seed=seed).forward(np.ones((7, 99)), training=True)

    np.testing.assert_array_equal(mask(0, 1), mask(0, 3))
    assert (mask(0, 1) != mask(1, 1)).any()


def test_outside_training_a_nan_stays_out_of_the_input_gradients():
    net, x = jn.Sequential([jn.BatchNorm()], 2), np.array([[1, 2], [np.nan, 3], [4, np.inf]])
    net.forward(x)
    np.testing.assert_allclose(net.backward(np.ones((3, 2))), np.full((3, 2), (1 + 1e-5) ** -0.5), 1e-6)
