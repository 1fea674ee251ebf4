"""A step that works on whole sequences, each with a length of its own, gives what it gives for each sample alone."""

import numpy as np
import onnxruntime
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state, guarded_memory, randomize

SIZES = [(5, 9), (2, 1), (3, 18), (7, 4)]


def decoder(source, target):
    memory, mix = jn.Dense(3, activation="tanh", name="encode")(source), jn.Dense(3, name="mix")

    def step(h, x):
        weights = ops.softmax(ops.sum(memory * h[:, None], -1), 1)
        context = ops.sum(weights[..., None] * memory, 1) + ops.attention(h[:, None], memory, memory)[:, 0]
        return (ops.tanh(mix(ops.concatenate([context, x], 1)) + h),) * 2

    return ops.scan(step, memory.mean(1), target)[1]


def _messages(nodes, pairs, dense):
    places = ops.astype(pairs > 0, "int64")  # every graph has two nodes
    sent = ops.take_along_axis(dense(nodes), places[..., :1], 1)
    return ops.tanh(ops.segment_sum(sent, places[..., 1], nodes, axis=1) + nodes - nodes.mean(1, keepdims=True))


def message_passing(nodes, pairs):
    dense = jn.Dense(3, name="edge")
    last, means = ops.scan(lambda h, _: (_messages(h, pairs, dense), h.mean(1)), nodes, length=3)
    return last + means.sum(1, keepdims=True)


def until_large(nodes, pairs):
    dense = jn.Dense(3, name="edge")
    grown = lambda h: 1.5 * h + _messages(h, pairs, dense) / 9  # noqa: E731
    return ops.while_loop(lambda h: ops.sum(h * h, (1, 2)) < 60, grown, nodes, max_steps=5)


def network(model, sizes=(None, None), dtype="float64"):
    inputs = [jn.Input((sizes[0], 3)), jn.Input((sizes[1], 2))]
    net = jn.Graph(inputs, model(*inputs), dtype=dtype)
    randomize(net, np.random.default_rng(0))
    return net


def samples():
    rng = np.random.default_rng(1)
    return [[rng.normal(size=(sizes[place], 3 - place)) for sizes in SIZES] for place in range(2)]


@pytest.mark.parametrize("model", [decoder, message_passing, until_large])
def test_values_and_gradients(model):
    net, given, summed = network(model), samples(), {}
    with guarded_memory():
        y = net.forward(given, training=True)
        dx = net.backward([np.cos(each) for each in y])[0]
    for index, sizes in enumerate(SIZES):
        alone = network(model, sizes)
        expected = alone.forward([each[index][None] for each in given], training=True)
        assert_close(y[index], expected[0])
        assert_close(dx[index], alone.backward(np.cos(expected))[0][0], 1e-11)
        summed = {key: summed.get(key, 0) + value for key, value in alone.gradients().items()}
    assert_same_state(net.gradients(), summed, 1e-11)


@pytest.mark.parametrize("model", [decoder, message_passing, until_large])
def test_onnx(model, tmp_path):
    net, given, feed = network(model, dtype="float32"), samples(), {}
    jn.export_onnx(net, tmp_path / "net.onnx")
    for index, members in enumerate(given):
        feed[f"lengths{index}"] = lengths = np.array([len(each) for each in members])
        feed[f"input{index}"] = np.float32([np.pad(x, ((0, lengths.max() - len(x)), (0, 0))) for x in members])
    (y,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, feed)
    for actual, expected in zip(y, net.predict(given), strict=True):
        assert_close(actual[: len(expected)], expected, 2e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda a, b: ops.scan(lambda h, x: (h, a[..., 0] * x[:, :1]), None, b)[1].sum(2),
        lambda a, b: ops.grad(decoder(a, b), a),
    ],
)
def test_what_would_stack_such_sequences_is_refused(model):
    with pytest.raises(jn.ArgumentError, match=r"ops.(loop|grad).*fixed length"):
        network(model)


def test_sequences_that_meet_in_a_step_must_be_equally_long():
    net = network(lambda a, b: ops.scan(lambda h, _: (h + b[..., :1], None), a, length=2)[0])
    with pytest.raises(jn.ShapeError, match="brings 5 and 9 steps"):
        net.predict(samples())
