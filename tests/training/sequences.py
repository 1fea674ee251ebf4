"""Recurrent networks and data that several test files share."""

import numpy as np

import jitnet as jn
from tests.support import randomize

CELLS = {
    "tanh": jn.RNN,
    "relu": lambda units, **options: jn.RNN(units, nonlinearity="relu", **options),
    "gru": jn.GRU,
    "lstm": jn.LSTM,
    "lru": jn.LRU,
}
FEATURES, OUTPUTS = 3, 2
LENGTHS = np.array([7, 1, 19, 4, 19, 9])


def network(layers, input_shape=(None, FEATURES), dtype="float64"):
    return randomized(jn.Sequential(layers, input_shape, dtype=dtype, seed=0))


def randomized(net):
    randomize(net, np.random.default_rng(1))
    net.load_state_dict({key: value / 2 for key, value in net.state_dict().items()})
    return net


def stack(cell, sequences=True, dtype="float64"):
    make = CELLS[cell]
    layers = [jn.Dense(4, activation="tanh"), make(5, return_sequences=True), jn.LayerNorm()]
    return network([*layers, make(9, return_sequences=sequences), jn.Dense(OUTPUTS)], dtype=dtype)


def data(net, lengths=LENGTHS, seed=0):
    """Padded inputs, targets and weights. Padding and a third of the targets, the last ones among them, are NaN."""
    rng, (limit,) = np.random.default_rng(seed), net._internals.index_limits
    size, is_data = (len(lengths), max(lengths)), np.arange(max(lengths)) < np.array(lengths)[:, None]
    x = rng.integers(limit, size=size).astype(float) if limit else rng.normal(size=(*size, net.input_shape[-1]))
    x[~is_data] = np.nan
    if len(net._internals.output_shapes[0]) == 1:
        return x, rng.normal(size=(len(lengths), OUTPUTS)), rng.random(len(lengths))
    y, weights = rng.normal(size=(*size, OUTPUTS)), rng.random(size) * (np.arange(size[1]) % 3 != 1)
    y[(weights == 0) | ~is_data] = np.nan
    return x, y, weights


def gradients_of(net, x, y, weights=None, lengths=None, loss="mse", **options):
    """The loss and the gradients of one step that holds the weights still."""
    value = jn.Trainer(net, loss, jn.SGD(0.0), **options).step(x, y, weights, lengths=lengths)
    return value, net.gradients()


def assert_same_gradients(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual[0], expected[0], rtol=tolerance)
    assert actual[1].keys() == expected[1].keys()
    scale = max(np.abs(each).max() for each in expected[1].values())
    assert scale > 1e-4
    for key, gradient in expected[1].items():
        np.testing.assert_allclose(actual[1][key], gradient, rtol=0, atol=tolerance * min(scale, 1), err_msg=key)
