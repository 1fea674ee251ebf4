"""Operations on padded sequences, in windows and in streams."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close
from tests.training.sequences import LENGTHS, assert_same_gradients, data, gradients_of, randomized

OVER_TIME = {
    **{
        name: lambda h, name=name: getattr(ops, name)(h, axis=1)
        for name in ("sum", "mean", "var", "max", "min", "logsumexp")
    },
    "softmax": lambda h: ops.sum(ops.softmax(h, axis=1) * h, axis=1),
    "log_softmax": lambda h: ops.mean(ops.log_softmax(h, axis=1) * h, axis=1),
    "ends": lambda h: h[:, 0] * h[:, -1],
    "pairs of steps": lambda h: ops.softmax(h @ ops.swapaxes(h, 1, 2)) @ h,
    "cumsum": lambda h: ops.cumsum(h, axis=1) / (1 + ops.positions(h, 1)),
    "centred": lambda h: jn.GRU(3, return_sequences=True)(h - ops.mean(h, axis=1, keepdims=True)),
    "shifted": lambda h: h - ops.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1],
    "derivative": lambda h: ops.grad(ops.max(ops.softmax(h, axis=1) * ops.cumsum(h, 1), axis=1) ** 2, h),
    "derivative of the ends": lambda h: jn.Conv1D(3, 3, padding=1)(ops.grad(ops.sin(h[:, 0] * h[:, -1]), h)),
    "group norm": lambda h: jn.GroupNorm(2)(h),
    "global max": lambda h: jn.GlobalMaxPool()(h),
    "causal": lambda h: jn.Conv1D(3, 3, padding="causal", dilation=2)(h),
}


def network(function):
    x = jn.Input((None, 3))
    return randomized(jn.Graph(x, jn.Dense(2)(function(jn.Dense(4, activation="tanh")(x))), dtype="float64", seed=0))


@pytest.mark.parametrize("name", OVER_TIME)
def test_each_sequence_gives_what_it_would_alone(name, watched):
    net, rng = network(OVER_TIME[name]), np.random.default_rng(0)
    sequences = [rng.normal(size=(length, 3)) for length in LENGTHS]
    with watched():
        together = net.forward(sequences)
        slopes = [rng.normal(size=each.shape) for each in together]
        dx, gradients = net.backward(slopes if net.output_shape[0] is None else np.array(slopes)), net.gradients()
    alone = network(OVER_TIME[name])
    for index, x in enumerate(sequences):
        assert_close(together[index], alone.forward(x[None])[0], 1e-11)
        assert_close(dx[index], alone.backward(slopes[index][None], accumulate=index > 0)[0], 1e-11, 1)
    for key, gradient in alone.gradients().items():
        assert_close(gradients[key], gradient, 1e-11, 1, key)


def test_padding_is_left_out_against_numpy():
    x, sequences = jn.Input((None, 2)), [np.arange(2.0 * n).reshape(n, 2) - 9 for n in (3, 1, 5)]
    net = jn.Graph(x, [ops.mean(x, axis=1), ops.max(x, axis=(1, 2)), ops.var(x, axis=1), x[:, -1]], dtype="float64")
    for found, reduce in zip(
        net.predict(sequences), (lambda s: s.mean(0), np.max, lambda s: s.var(0), lambda s: s[-1]), strict=True
    ):
        assert_close(found, list(map(reduce, sequences)))


def per_step(h):
    h = jn.GRU(4, return_sequences=True)(h * ops.sigmoid(h[..., ::-1]))
    return jn.LSTM(3, return_sequences=True)(
        ops.concatenate([ops.softmax(h), h / ops.norm(h, axis=-1, keepdims=True)], -1)
    )


def smooth_l1(output, target):
    return ops.mean(ops.sqrt(1 + (output - target) ** 2))


@pytest.mark.parametrize("options", [{"algorithm": "rtrl"}, {"truncate": 19}], ids=str)
def test_per_step_operations_and_losses_work_in_windows(options):
    net = network(per_step)
    x, y, weights = data(net)
    expected = gradients_of(net, x, y, weights, LENGTHS, smooth_l1)
    assert_same_gradients(gradients_of(net, x, y, weights, LENGTHS, smooth_l1, **options), expected)


def test_per_step_operations_work_in_streams():
    net, rng = network(per_step), np.random.default_rng(0)
    (x, y), stream = (rng.normal(size=(9, size)) for size in (3, 2)), net.stream()
    assert_close(np.array([stream.step(each) for each in x]), net.predict(x[None])[0])
    learnt = [jn.OnlineLearner(net.copy(), loss, jn.SGD(0.1)).run(x, y) for loss in ("mse", lambda a, b: (a - b) ** 2)]
    assert_close(*learnt)


@pytest.mark.parametrize("name", ["mean", "cumsum", "shifted", "causal"])
def test_others_are_refused_by_name(name):
    net = network(OVER_TIME[name])
    for use in (
        net.stream,
        lambda: jn.Trainer(net, "mse", truncate=3),
        lambda: jn.Trainer(net, "mse", algorithm="rtrl"),
    ):
        with pytest.raises(
            jn.ArgumentError, match=r"cannot go with (ops.\w+ at test_sequences.py:\d+|layer '1' \(Conv1D)"
        ):
            use()


def test_a_loss_over_time_leaves_padding_out_and_is_refused_in_windows():
    def loss(output, target):
        return ops.max((output - target) ** 2, axis=(1, 2))

    net, rng = network(per_step), np.random.default_rng(0)
    x, y = ([rng.normal(size=(length, size)) for length in LENGTHS] for size in (3, 2))
    expected = np.mean([((output - target) ** 2).max() for output, target in zip(net.predict(x), y, strict=True)])
    assert jn.Trainer(net, loss).evaluate(x, y)["loss"] == pytest.approx(expected, 1e-12)
    with pytest.raises(jn.ArgumentError, match=r"Truncation or RTRL cannot go with ops.max at test_sequences"):
        jn.Trainer(net, loss, truncate=4).step(x, y)
