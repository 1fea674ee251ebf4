"""Exported files, run in onnxruntime."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet import ops
from tests.interop.exported import assert_exports, export, run
from tests.layers.cases import cases, inputs_for
from tests.layers.test_registry import BUILT_IN, NAMES, build
from tests.ops.cases import CASES
from tests.ops.comparing import Comparison
from tests.support import randomize


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=8)
@given(data=st.data())
def test_every_layer(name, data, tmp_path_factory):
    net, rng = build(name, data.draw(cases(name))), np.random.default_rng(0)
    randomize(net, rng)
    assert_exports(net, tmp_path_factory.mktemp("onnx"), *([inputs_for(net, batch, rng)] for batch in (1, 3)))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_layers_that_need_a_graph(axes, tmp_path):
    a, b, image = jn.Input((5,) * axes + (2,)), jn.Input((5,) * axes + (2,)), jn.Input((4, 4, 1))
    pooled = jn.create_layer(f"max_pool{axes}d", size=3, stride=2, padding=1)(jn.Multiply()([a, b]))
    unpooled = jn.create_layer(f"max_unpool{axes}d")(jn.ChannelDropout(0.5)(jn.Dropout(0.5)(pooled)))
    inner = jn.Sequential([jn.Augment(shift=1), jn.Dense(2, activation="tanh")], (4, 4, 1), dtype="float64")
    net = jn.Graph([a, b, image], [jn.Concat(axis=1)([jn.Add()([unpooled, a, b]), a]), inner(image)], dtype="float64")
    rng = np.random.default_rng(0)
    assert_exports(net, tmp_path, [rng.normal(size=(3, *shape)) for shape in net._internals.input_shapes])
    assert set(BUILT_IN) - set(NAMES) == {
        "add",
        "augment",
        "concat",
        "channel_dropout",
        "dropout",
        "parameter",
        "graph",
        "multiply",
        "sequential",
        *(f"max_unpool{n}d" for n in (1, 2, 3)),
        *("multi_head_attention", "position_embedding", "transformer_block", "unembedding"),  # in test_attention.py
    }


@pytest.mark.parametrize("name", CASES)
def test_every_operation_and_its_derivative(name, tmp_path):
    for derivative in (False, True):
        comparison = Comparison(*CASES[name], batch=3)
        net, x = comparison.network(derivative), comparison.inputs
        assert_exports(net, tmp_path, x if isinstance(x, list) else [x])


def test_operations_on_sequences_of_any_length(tmp_path):
    x, table = jn.Input((None,)), jn.Parameter((9, 3), np.sin(np.arange(27.0)).reshape(9, 3))
    h = jn.Embedding(9, 3)(x) + table[ops.positions(x, 1)] * x[..., None]
    weights = ops.softmax(h @ ops.swapaxes(h, 1, 2) / 9)
    outputs = [ops.mean(weights @ h, 1), ops.cumsum(h[:, 1:], 1), ops.grad(ops.max(h**2, 1), h)]
    assert_exports(jn.Graph(x, outputs), tmp_path, [np.arange(6).reshape(2, 3)], [np.arange(9)[None]])


def test_sequences_of_any_length(tmp_path):
    layers = [
        jn.Embedding(9, 4),
        jn.Conv1D(3, 2, padding="same"),
        jn.Bidirectional(jn.LRU(3, return_sequences=True)),
        jn.LSTM(2, return_sequences=True),
    ]
    assert_exports(jn.Sequential(layers, (None,)), tmp_path, [np.arange(6).reshape(2, 3)], [np.arange(9)[None]])


_erfc = np.vectorize(math.erfc)
TAILS = {
    "erfc": (ops.erfc, _erfc, [3, 5, 8]),
    "expm1": (ops.expm1, np.expm1, [-30, -1e-5, 1e-30, 1e-9, 88]),
    "log1p": (ops.log1p, np.log1p, [-0.999, -1e-5, 1e-30, 1e-9, 1e30]),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), [-80, -20, -12, 200]),
    "elu": (jn.create_layer("elu"), np.expm1, [-1e-5, -1e-9]),
    "selu": (jn.create_layer("selu"), lambda x: 1.7580993408473766 * np.expm1(x), [-1e-5, -1e-9]),
    "hard_sigmoid": (jn.create_layer("hard_sigmoid"), lambda x: (x + 3) / 6, [-2.99999]),
    "logaddexp": (lambda x: ops.logaddexp(x, 0), lambda x: np.logaddexp(x, 0), [-60, -20]),
}


@pytest.mark.parametrize("name", TAILS)
def test_a_small_result_keeps_its_digits(name, tmp_path):
    function, reference, points = TAILS[name]
    x, values = jn.Input(len(points)), np.float32([points]).astype(float)
    (found,) = run(export(jn.Graph(x, function(x)), tmp_path), [values])
    np.testing.assert_allclose(found, reference(values), rtol=1e-5)


def test_padding_and_slicing_after_a_gated_convolution(tmp_path):
    x = jn.Input((6, 3))
    gated = jn.Conv1D(4, 3, padding="same")(x) * ops.sigmoid(jn.Conv1D(4, 3, padding="same")(x))
    net = jn.Graph(x, ops.log_softmax(ops.pad(gated, ((0, 0), (1, 1), (0, 0)))[:, 1:], axis=1), dtype="float64")
    assert_exports(net, tmp_path, [np.random.default_rng(0).normal(size=(2, 6, 3))])


LOOK_UPS = {
    "embedding": (lambda x: jn.Embedding(5, 2)(x), [-1, 5]),
    "take": (lambda x: ops.take(jn.Parameter((5, 2), 1.0), x, 0), [-6, 5]),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_an_index_that_predict_refuses_stops_the_run(name, tmp_path):
    x, (look_up, indices) = jn.Input(2), LOOK_UPS[name]
    session = export(jn.Graph(x, look_up(x)), tmp_path)
    for index in indices:
        with pytest.raises(Exception, match="out of data bounds"):
            run(session, [[[0, index]]])


def test_a_layer_of_your_own_is_named(tmp_path):
    class Own(jn.CustomLayer):
        def forward(self, x, training):
            return x, None

        def backward(self, saved, dy):
            return dy, {}

    with pytest.raises(jn.ConversionError, match=r"Layer '1', Own\(\)"):
        jn.export_onnx(jn.Sequential([jn.ReLU(), Own()], 3), tmp_path / "net.onnx")


def test_a_subclass_of_a_built_in_layer_is_exported(tmp_path):
    class Own(jn.Dense):
        pass

    assert_exports(jn.Sequential([jn.ReLU(), Own(2)], 3), tmp_path, [np.random.default_rng(0).normal(size=(2, 3))])


def test_pooling_gives_its_winners_only_to_an_unpooling(tmp_path):
    """With them, onnxruntime leaves its fast layout at each pooling."""
    jn.export_onnx(
        jn.Sequential([jn.MaxPool2D(2), jn.MaxPool2D(2), jn.MaxUnpool2D()], (8, 8, 3)), tmp_path / "net.onnx"
    )
    nodes = onnx.load(tmp_path / "net.onnx").graph.node
    assert [len(node.output) for node in nodes if node.op_type == "MaxPool"] == [1, 2]


def test_a_gradient_through_dropout(tmp_path):
    x = jn.Input(3)
    y = jn.Dense(1)(jn.Dropout(0.2)(jn.Dense(4, activation="tanh")(x)))
    assert_exports(jn.Graph(x, ops.grad(y, x)), tmp_path, [np.random.default_rng(0).normal(size=(2, 3))])
