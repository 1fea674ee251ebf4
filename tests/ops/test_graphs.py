"""Graph networks, whose nodes and edges are sequences of lengths of their own; and sorting's corner cases."""

import numpy as np
import onnxruntime
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state, guarded_memory, randomize

SIZES = [(5, 9), (2, 1), (3, 40), (7, 4)]


def network(nodes=None, edges=None, **options):
    x, pairs = jn.Input((nodes, 3)), jn.Input((edges, 2), dtype="int64")
    h, targets = jn.Dense(4, name="first")(x), pairs[..., 1]
    messages = ops.tanh(jn.Dense(4, name="edge")(ops.take_along_axis(h, pairs[..., :1], 1)))
    gathered = ops.segment_sum(messages, targets, h, axis=1) + ops.segment_max(messages, targets, h, axis=1)
    y = jn.Dense(2, name="last")(h * gathered)
    net = jn.Graph([x, pairs], y + ops.grad(ops.sin(y), h)[..., :2], **{"dtype": "float64", **options})
    randomize(net, np.random.default_rng(0))
    return net


def graphs():
    rng = np.random.default_rng(1)
    return [[rng.normal(size=(n, 3)) for n, _ in SIZES], [rng.integers(n, size=(e, 2)) for n, e in SIZES]]


def test_each_graph_of_a_batch_gives_what_it_gives_alone():
    net, (nodes, edges), summed = network(), graphs(), {}
    with guarded_memory():
        y = net.forward([nodes, edges], training=True)
        dx = net.backward([np.cos(each) for each in y])[0]
    for index, size in enumerate(SIZES):
        alone = network(*size)
        expected = alone.forward([nodes[index][None], edges[index][None]], training=True)
        assert_close(y[index], expected[0])
        assert_close(dx[index], alone.backward(np.cos(expected))[0][0])
        summed = {key: summed.get(key, 0) + value for key, value in alone.gradients().items()}
    assert_same_state(net.gradients(), summed, 1e-11)


def test_nodes_are_not_padded_to_the_number_of_edges():
    net = network()
    assert net._internals.check_inputs(graphs()).steps(net._internals.timeline) == (8, 40)


@pytest.mark.parametrize("column", [0, 1])
def test_an_edge_to_a_node_that_only_a_larger_graph_has_is_refused(column):
    nodes, edges = graphs()
    edges[1][0, column] = 2
    with pytest.raises(jn.DataError, match="within each sample's own length"):
        network().predict([nodes, edges])


def test_onnx(tmp_path):
    net, given = network(dtype="float32"), graphs()
    jn.export_onnx(net, tmp_path / "net.onnx")
    feed = {}
    for index, (members, dtype) in enumerate(zip(given, (np.float32, np.int64), strict=True)):
        feed[f"lengths{index}"] = lengths = np.array([len(each) for each in members])
        feed[f"input{index}"] = np.array([np.pad(x, ((0, lengths.max() - len(x)), (0, 0))) for x in members], dtype)
    (y,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, feed)
    for actual, expected in zip(y, net.predict(given), strict=True):
        assert_close(actual[: len(expected)], expected, 2e-5)


@pytest.mark.parametrize("length", [5, 200])
def test_sorting_puts_nan_last_and_is_exact_for_integers(length):
    x, whole = jn.Input(length), jn.Input(length, dtype="int64")
    net = jn.Graph([x, whole], [ops.argsort(x), ops.top_k(x, 2)[1], ops.sort(whole)])
    values, large = np.resize([np.nan, 1, -np.inf, np.nan, 1], (1, length)), 2**60 - np.arange(length)[None]
    order, top, integers = net.forward([values, large])
    np.testing.assert_array_equal(order, values.argsort(kind="stable"))
    assert (top.tolist(), integers.tolist()) == ([[0, 3]], large[:, ::-1].tolist())
