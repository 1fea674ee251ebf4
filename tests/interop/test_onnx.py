"""Exported files, run in onnxruntime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet import ops
from tests.cli.support import NAMES as COLUMNS
from tests.cli.support import jitnet, sales, write
from tests.cli.test_tables import two_series
from tests.layers.cases import cases, inputs_for
from tests.layers.test_registry import BUILT_IN, NAMES, build
from tests.ops.cases import CASES
from tests.ops.comparing import Comparison
from tests.support import assert_close, randomize


def session_for(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def assert_exports(net, folder, *batches):
    jn.export_onnx(net, folder / "net.onnx")
    session = session_for(folder / "net.onnx")
    for inputs in batches:
        given = {
            each.name: x.astype(np.int64 if "int" in each.type else np.float32)
            for each, x in zip(session.get_inputs(), inputs, strict=True)
        }
        expected = net.predict(inputs if len(inputs) > 1 else inputs[0])
        for actual, own in zip(
            session.run(None, given), expected if len(net._internals.links) > 1 else [expected], strict=True
        ):
            assert_close(actual, own, 1e-5, 1.0)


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


def test_a_layer_of_your_own_is_named(tmp_path):
    class Own(jn.Dense):
        pass

    with pytest.raises(jn.ConversionError, match=r"Layer '1', Own\(2\)"):
        jn.export_onnx(jn.Sequential([jn.ReLU(), Own(2)], 3), tmp_path / "net.onnx")


def exported(tmp_path, rows, *arguments):
    jitnet("train", "--data", write(tmp_path / "data.csv", rows), "--out", tmp_path / "run", "--epochs", 3, *arguments)
    jitnet("export", tmp_path / "run/model.safetensors", tmp_path / "model.onnx")
    session = session_for(tmp_path / "model.onnx")
    return session, {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.parametrize("target", ["price", "grade"])
def test_a_table_model_needs_only_its_metadata(target, tmp_path):
    session, metadata = exported(tmp_path, [COLUMNS, *sales()], "--target", target)
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in sales(20, 1)]
    rows[3]["shop"] = "unseen"
    categories = {each["column"]: each["values"] for each in metadata["recipe"]["inputs"]["categories"]}

    def cell(row, column):
        name, _, part = column.partition(":")
        if name in categories:
            return categories[name].index(row[name]) if row[name] in categories[name] else -1
        if not part:
            return float(row[name].replace("NA", "nan"))
        days, (period, _, wave) = np.datetime64(row[name]).astype(float), part.partition("_")
        return getattr(np, wave)(2 * np.pi * days / {"year": 365.2425, "week": 7}[period]) if wave else days

    outputs = session.run(
        None, {"input": np.array([[cell(row, column) for column in metadata["columns"]] for row in rows], np.float32)}
    )
    predictor = jn.load_predictor(tmp_path / "run")
    assert metadata["classes"] == predictor.classes
    assert_close(outputs[-1], predictor.predict_proba(rows) if predictor.classes else predictor.predict(rows)[:, None])


def test_a_forecast(tmp_path):
    levels = [row[2:] for row in two_series()[1::2]]
    session, _ = exported(tmp_path, levels, "--target", 0, "--window", 5)
    (forecast,) = session.run(None, {"input": np.array([levels[-5:]], np.float32)})
    assert_close(forecast[0], jn.load_predictor(tmp_path / "run").predict(levels)[-1:])


def test_pooling_gives_its_winners_only_to_an_unpooling(tmp_path):
    """With them, onnxruntime leaves its fast layout at each pooling."""
    jn.export_onnx(
        jn.Sequential([jn.MaxPool2D(2), jn.MaxPool2D(2), jn.MaxUnpool2D()], (8, 8, 3)), tmp_path / "net.onnx"
    )
    nodes = onnx.load(tmp_path / "net.onnx").graph.node
    assert [len(node.output) for node in nodes if node.op_type == "MaxPool"] == [1, 2]
