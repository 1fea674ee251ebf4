"""A user's cell has what the built-in ones have: streams, truncation, RTRL and online learning."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.loops.bodies import FEATURES, WIDTH, Weights, random_model, random_weights
from tests.support import assert_close, assert_same_state, randomize

LENGTHS = [11, 3, 19, 8]


class Gated(jn.Module):
    """With a learned first state, a norm, and a y that is no part of the state."""

    def __init__(self, units=4):
        self.inputs, self.gate, self.norm, self.out = jn.Dense(2 * units), jn.Dense(units), jn.LayerNorm(), jn.Dense(3)
        self.first = jn.Parameter(units, 0.3)

    def forward(self, x):
        def step(h, x):
            for_gate, candidate = ops.split(self.inputs(x), 2, axis=-1)
            f = ops.sigmoid(for_gate + self.norm(self.gate(h)))
            return (1 - f) * h + f * ops.tanh(candidate), ops.tanh(self.out(h) * x[:, :1])

        return ops.scan(step, self.first, x)[1]


def leaky(x):
    """Its first state takes its shape from a step of the sequence."""
    return ops.scan(lambda h, x: (0.5 * h + x,) * 2, ops.zeros_like(x[:, 0]), x)[1]


def with_random_body(seed):
    def model(xp, w, x):
        return random_model(seed)(xp, w, x, xp.zeros_like(x[:, 0, :1]) + w["bias"])[1]

    return Weights(model, random_weights(seed))


MODELS = {
    "gated": lambda x: Gated()(x),
    "after dense": lambda x: leaky(jn.Dense(4, activation="tanh")(x)),
    "below a GRU": lambda x: jn.GRU(3, return_sequences=True)(Gated()(x)),
    "above an LSTM": lambda x: Gated()(jn.LSTM(3, return_sequences=True)(x)),
    "above an LRU": lambda x: Gated()(jn.LRU(3, return_sequences=True)(x)),
    "two cells": lambda x: Gated()(leaky(Gated()(x))),
    **{f"random {seed}": lambda x, seed=seed: with_random_body(seed)(x) for seed in range(8)},
}


def network(name):
    x = jn.Input((None, FEATURES))
    net = jn.Graph(x, jn.Dense(2)(MODELS[name](x)), dtype="float64", seed=0)
    if not name.startswith("random"):
        randomize(net, np.random.default_rng(1))
    return net


def sequences(width, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(length, width)) for length in LENGTHS]


def gradients_after_a_step(net, x, y, **options):
    """It is the second one, which must find nothing left of the first."""
    net = net.copy()
    trainer = jn.Trainer(net, "mse", jn.SGD(0.0), **options)
    for _ in range(2):
        trainer.step(x, y)
    return np.concatenate([each.ravel() for each in net.gradients().values()])


@pytest.mark.parametrize("name", MODELS)
def test_rtrl_equals_bptt(name):
    net, x, y = network(name), sequences(FEATURES), sequences(2, 1)
    assert_close(gradients_after_a_step(net, x, y, algorithm="rtrl"), gradients_after_a_step(net, x, y), 1e-10)


def test_rtrl_with_one_target_for_each_sequence_and_an_input_without_time():
    x, given = jn.Input((None, FEATURES)), jn.Input((WIDTH,))
    last = Weights(random_model(3), random_weights(3))(x, jn.Dense(WIDTH)(given))[0]
    net, rng = jn.Graph([x, given], last, dtype="float64", seed=0), np.random.default_rng(0)
    inputs, y = [sequences(FEATURES), rng.normal(size=(4, WIDTH))], rng.normal(size=(4, WIDTH))
    expected = gradients_after_a_step(net, inputs, y)
    assert_close(gradients_after_a_step(net, inputs, y, algorithm="rtrl"), expected, 1e-10)
    assert_close(gradients_after_a_step(net, inputs, y, truncate=20), expected, 1e-10)


@pytest.mark.parametrize("name", ["gated", "above an LSTM", "two cells", "random 1"])
def test_a_stream_gives_what_predict_does(name):
    net, (x, *_) = network(name), sequences(FEATURES)
    stream = net.stream()
    for _ in range(2):
        assert_close([stream.step(step) for step in x], net.predict(x[None])[0], 1e-12)
        stream.reset()


def test_a_stream_carries_integers_and_truth_values_exactly():
    x = jn.Input((None, 1), dtype="int64")

    def step(state, x):
        total, is_odd = state
        return (total + x, ~is_odd), total + x + is_odd

    net = jn.Graph(x, ops.scan(step, (np.array([-(2**61)]), np.array([False])), x)[1])
    stream, values = net.stream(), np.array([2**60 + 1, 3, 2**61 + 5, -7])
    expected = values.cumsum() - 2**61 + [0, 1, 0, 1]
    assert [stream.step([value]).item() for value in values] == expected.tolist()


def test_truncation_stops_the_gradient_and_carries_the_state():
    decay = jn.Parameter((), 0.5)
    x = jn.Input((None, 1))
    net = jn.Graph(x, ops.scan(lambda h, x: (decay * h + x,) * 2, np.ones(1), x)[1], dtype="float64")
    h, slope, expected, values = 1.0, 0.0, 0.0, np.arange(7.0)
    for t, value in enumerate(values):
        slope = h + (0.5 * slope if t % 3 else 0)
        h = 0.5 * h + value
        expected += 2 * h * slope / len(values)
    assert_close(gradients_after_a_step(net, [values[:, None]], [np.zeros((7, 1))], truncate=3), [expected])


@pytest.mark.parametrize("name", ["gated", "random 2"])
def test_an_online_learner_goes_on_from_its_file(name, tmp_path):
    learner, (x, y) = jn.OnlineLearner(network(name), "mse", jn.Adam(0.01)), (sequences(FEATURES)[2], sequences(2)[2])
    for step in range(11):
        learner.step(x[step], y[step])
    learner.save(tmp_path / "learner.safetensors")
    loaded = jn.OnlineLearner.load(tmp_path / "learner.safetensors")
    for step in range(11, len(x)):
        np.testing.assert_array_equal(loaded.step(x[step], y[step]), learner.step(x[step], y[step]))
    assert_same_state(loaded.net.state_dict(), learner.net.state_dict())


@pytest.mark.parametrize(
    "model",
    [
        lambda x: ops.scan(lambda h, x: (h + x,) * 2, np.zeros(3), x, reverse=True)[1],
        lambda x: ops.scan(lambda h, x: (h + x,) * 2, x[:, -1], x)[1],
        lambda x: ops.scan(lambda h, x: (h + x,) * 2, jn.GRU(3)(x), x)[1],
        lambda x: x + jn.GRU(3)(x)[:, None],
    ],
)
def test_a_stream_refuses_what_depends_on_later_steps(model):
    x = jn.Input((None, 3))
    with pytest.raises(jn.ArgumentError, match="looks ahead in time"):
        jn.Graph(x, model(x)).stream()


def test_rtrl_names_what_it_cannot_follow():
    x, inner = jn.Input((None, 3)), jn.Dense(3)

    def step(h, x):
        return (ops.scan(lambda y, _: (inner(y), None), h + x, length=2)[0],) * 2

    with pytest.raises(jn.ArgumentError, match=r"test_streams.py:\d+, a loop within one step"):
        jn.Trainer(jn.Graph(x, ops.scan(step, np.zeros(3), x)[1]), "mse", algorithm="rtrl")


@pytest.mark.parametrize("noise", [ops.random_normal_like, lambda x: ops.dropout(x, 0.5)])
def test_noise_for_a_whole_sequence_is_refused_in_windows(noise):
    x, given = jn.Input((None, 3)), jn.Input(3)
    mask = noise(given)
    net = jn.Graph([x, given], ops.scan(lambda h, x: (h * mask + x,) * 2, np.zeros(3), x)[1])
    with pytest.raises(jn.ArgumentError, match="whose one draw serves all the steps"):
        net.stream() if noise is ops.random_normal_like else jn.Trainer(net, "mse", truncate=2)


def test_an_input_without_time_may_serve_two_loops_of_a_fixed_length():
    x, given = jn.Input((4, 2)), jn.Input(2)
    y = x
    for _ in range(2):
        y = ops.scan(lambda h, x: (h * given + x,) * 2, given, y)[1]
    net, signal = jn.Graph([x, given], y), np.arange(8.0).reshape(4, 2)
    stream = net.stream()
    assert_close([stream.step([each, [0.5, 2]]) for each in signal], net.predict([signal[None], [[0.5, 2]]])[0])
