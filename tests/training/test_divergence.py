"""A batch that is not learned leaves no trace, and a custom layer's statistics count only real data."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state, blobs, randomize, small_classifier


def root_of_error(outputs, targets):
    """Its slope is infinite where a target is zero, though its value is not."""
    return ops.sqrt(outputs[:, 0] - ops.stop_gradient(outputs[:, 0]) + targets)


def lookup(sparse):
    return jn.Sequential([jn.Embedding(9, 4, sparse=sparse), jn.Flatten(), jn.Dense(1)], 2, seed=0)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1, "ema": 0.9}, {"accumulate": 2}, {"clip_value": 1}])
def test_no_update_is_made_from_a_gradient_that_is_not_finite(options, sparse):
    x, y = np.arange(40).reshape(20, 2) % 9, np.where(np.arange(20) == 13, 0.0, 1.0)
    spoiled, clean = (jn.Trainer(lookup(sparse), root_of_error, jn.Adam(0.1, **options)) for _ in range(2))
    with pytest.raises(jn.DivergenceError, match="gradient is not finite at step 14"):
        spoiled.fit(x, y, batch_size=1, shuffle=False, progress=False)
    with pytest.raises(jn.DivergenceError):
        spoiled.step(x[13:14], y[13:14])
    for row in range(13):
        clean.step(x[row : row + 1], y[row : row + 1])
    for trainer in (spoiled, clean):  # which shows the optimizer's state and count too
        trainer.step(x[:1], y[:1])
    assert_same_state(spoiled.net.state_dict(), clean.net.state_dict(), 1e-6)


def test_nor_in_a_loop_of_ones_own():
    net, optimizer, (x, _) = small_classifier(), jn.SGD(0.1), blobs()
    x[3, 1] = np.nan
    net.backward(np.ones_like(net.forward(x, training=True)))
    with pytest.raises(jn.DivergenceError, match="no update was made"):
        optimizer.step(net)
    assert_same_state(net.state_dict(), small_classifier().state_dict())


class Counting(jn.CustomLayer):
    """Scales its input, and keeps the number and the sum of the values that it has seen in training."""

    axes_mixed = 1

    def make_parameters(self, shape):
        return {"scale": jn.Parameter(shape[-1], 2.0), "seen": jn.Parameter(2, 0.0, learned=False)}

    def forward(self, x, training):
        if training and not self.parameters["seen"].frozen:
            self.parameters["seen"].value += [x.size, x.sum()]
        return x * self.parameters["scale"].value, x

    def backward(self, x, dy):
        return dy * self.parameters["scale"].value, {"scale": (x * dy).reshape(-1, x.shape[-1]).sum(0)}


@pytest.mark.parametrize("options", [{}, {"truncate": 2}])
@pytest.mark.parametrize("lengths", [(5, 5, 5), (1, 7, 3)])
def test_a_custom_layers_statistics_leave_out_padding(lengths, options):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(length, 2)) for length in lengths]
    net = jn.Sequential([jn.Rescale(1, 3), Counting(), jn.GRU(2)], (None, 2), dtype="float64")
    jn.Trainer(net, "mse", **options).step(x, np.ones((3, 2)))
    assert_close(net.state_dict()["1.seen"], [2 * sum(lengths), (np.concatenate(x) + 3).sum()])


def test_its_passes_on_the_real_steps_are_those_of_each_sequence_alone():
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(length, 2)) for length in (1, 7, 3)]
    net = jn.Sequential([jn.Dense(3), Counting(), jn.GRU(2)], (None, 2), dtype="float64")
    randomize(net, rng)
    outputs = net.forward(x, training=True)
    net.backward(np.ones((3, 2)))
    together = net.gradients()
    for index, each in enumerate(x):
        assert_close(net.forward([each])[0], outputs[index])
        net.backward(np.ones((1, 2)), accumulate=index > 0)
    assert_same_state(together, net.gradients(), 1e-12)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_custom_layers_statistics_leave_out_a_batch_that_diverges():
    net, x = jn.Sequential([Counting()], 1), np.array([[1.0], [2.0], [3e18], [4.0]])
    net.load_state_dict({"0.scale": [1e3]}, strict=False)
    with pytest.raises(jn.DivergenceError):
        jn.Trainer(net, "mse", jn.SGD(0.0)).fit(x, 0 * x, batch_size=1, shuffle=False, progress=False)
    with pytest.raises(jn.DivergenceError):
        jn.OnlineLearner(net, "mse", jn.SGD(0.0)).step(x[2], [0])
    assert net.state_dict()["0.seen"].tolist() == [2, 3]
    net.forward([[np.nan]], training=True)
    assert net.state_dict()["0.seen"][1] == 3


def _in_a_loop(h):
    def step(state, x):
        scaled = ops.tanh(state) * 3 + x
        return ops.sqrt(scaled) - 4, scaled

    return ops.scan(step, ops.ones_like(h[:, 0]), h * h)[1]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda h: ops.tanh(ops.log(h - 9)), r"value of ops.log at test_divergence.py:\d+, which is NaN. Keep its"),
        (lambda h: ops.sin(1 / (0 * h)), r"value of ops.divide at .*, which is infinite"),
        (lambda h: ops.sqrt(h - ops.stop_gradient(h)), "gradient of ops.sqrt at .*, which is infinite"),
        (lambda h: ops.where(h > 99, ops.log(-h * h), h) + ops.exp(200 + h * h), "value of ops.exp .* Lower the"),
        (lambda h: ops.softmax(ops.where(h > 99, h, -np.inf)), "value of ops.softmax"),
        (lambda h: h * ops.log(jn.Parameter(2, -1.0)), "value of ops.log"),
        (_in_a_loop, "value of ops.sqrt"),
        (
            lambda h: ops.scan(lambda s, x: (ops.sqrt(s + x - ops.stop_gradient(x)),) * 2, np.zeros(2), h)[1],
            "gradient of ops.sqrt",
        ),
    ],
)
@pytest.mark.parametrize("options", [{}, {"truncate": 3}])
def test_the_error_names_the_operation_that_began_it(model, cause, options):
    x = jn.Input((None, 2))
    net = jn.Graph(x, model(jn.BatchNorm()(jn.GRU(2, return_sequences=True)(x))), seed=0)
    before, data = net.state_dict(), np.random.default_rng(0).normal(size=(4, 3, 2))
    with pytest.raises(jn.DivergenceError, match=f"It begins with the {cause}"):
        jn.Trainer(net, "mse", **options).fit(data, data, progress=False)
    assert all(np.array_equal(value, before[key]) for key, value in net.state_dict().items() if "running" not in key)


@pytest.mark.parametrize("options", [{"algorithm": "rtrl"}, {"truncate": 1}])
def test_the_cause_may_lie_in_an_earlier_window(options):
    x, scale = jn.Input((None, 1)), jn.Parameter(1, 1.0)
    net = jn.Graph(x, ops.scan(lambda h, x: (h + ops.log(x), h * scale), np.zeros(1), x)[1])
    with pytest.raises(jn.DivergenceError, match=r"value of ops.log .* Keep its"):
        jn.Trainer(net, "mse", **options).step([[[1], [-1], [1]]], np.ones((1, 3, 1)))
