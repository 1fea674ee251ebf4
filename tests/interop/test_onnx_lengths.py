"""Exported networks on padded sequences."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.faults.test_random_graphs import random_graph
from tests.interop.exported import assert_same_outputs, export, predictions, run
from tests.ops.test_sequences import OVER_TIME
from tests.support import randomize

LENGTHS = np.array([9, 4, 7, 5])
CELLS = [jn.RNN, jn.GRU, jn.LSTM, jn.LRU]


def each_way(cell):
    return lambda h: [
        layer(h)
        for every_step in (False, True)
        for layer in (cell(3, return_sequences=every_step), jn.Bidirectional(cell(9, return_sequences=every_step)))
    ]


MODELS = {
    **OVER_TIME,
    **{cell.__name__: each_way(cell) for cell in CELLS},
    "attention": lambda h: [jn.MultiHeadAttention(2, rotary=True)(h), jn.TransformerBlock(2, 5, causal=True)(h)],
    "positions": lambda h: jn.LastStep()(jn.PositionEmbedding(9)(h)),
    "strides": lambda h: jn.LastStep()(jn.Conv1D(3, 3, stride=2, padding=2)(jn.Conv1D(3, 2, padding="same")(h))),
    "pooling": lambda h: [jn.MaxPool1D(2)(h), jn.GRU(2)(jn.AvgPool1D(3, stride=2)(h))],
    "frames": lambda h: jn.GlobalAvgPool()(jn.Conv2D(2, (3, 2), padding=1)(h[..., None])),
    "padded": lambda h: jn.LSTM(2)(ops.pad(h, ((0, 0), (1, 2), (0, 0)), constant_values=1)[:, 2:]),
    "norms": lambda h: jn.InstanceNorm()(jn.LayerNorm()(jn.BatchNorm()(h))),
    "across the batch": lambda h: h - ops.mean(h, (0, 1)),
}


def graph(inputs, outputs):
    randomize(net := jn.Graph(inputs, outputs, dtype="float64"), np.random.default_rng(0))
    return net


def padded(lengths, shape, fill):
    """Without padding, and with it."""
    x = np.random.default_rng(1).normal(size=(len(lengths), *shape))
    return x, np.where(np.arange(shape[0])[:, None] < np.reshape(lengths, (-1, 1, 1)), x, fill)


def assert_exports_with_lengths(net, folder):
    session, (whole, short) = export(net, folder), padded(LENGTHS, (9, net.input_shape[-1]), np.nan)
    assert_same_outputs(run(session, [short], lengths=LENGTHS), predictions(net, [short], LENGTHS))
    assert_same_outputs(run(session, [whole]), predictions(net, [whole]))


@pytest.mark.parametrize("name", MODELS)
def test_padding_is_never_read(name, tmp_path):
    x = jn.Input((None, 3))
    net = graph(x, MODELS[name](jn.Dense(4, activation="tanh")(x)))
    assert_exports_with_lengths(net, tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed, tmp_path):
    net = random_graph(np.random.default_rng(seed), is_causal=seed % 2)
    assert_exports_with_lengths(net, tmp_path)


def test_tokens_of_a_fixed_length_may_be_padded_with_any_number(tmp_path):
    x = jn.Input((4,))
    net = graph(x, jn.GlobalAvgPool()(jn.Conv1D(2, 2)(jn.Embedding(5, 3)(x))))
    tokens, lengths = np.array([[1, 2, -100, 99], [4, 0, 3, 3]]), [2, 4]
    assert_same_outputs(run(export(net, tmp_path), [tokens], lengths=lengths), predictions(net, [tokens], lengths))


def test_each_input_has_its_own_lengths(tmp_path):
    query, flat, context = jn.Input((None, 4)), jn.Input(2), jn.Input((None, 3))
    attended = jn.MultiHeadAttention(2)([query, context])
    net = graph([query, flat, context], [attended, jn.Concat()([jn.GRU(2)(attended), flat])])
    session, others = export(net, tmp_path), np.array([2, 6, 1, 3])
    assert [each.name for each in session.get_inputs()] == ["input0", "input1", "input2", "lengths0", "lengths2"]
    inputs = [padded(LENGTHS, (9, 4), 50)[1], np.ones((4, 2)), padded(others, (6, 3), 50)[1]]
    found = run(session, inputs, lengths0=LENGTHS, lengths2=others)
    assert_same_outputs(found, predictions(net, inputs, [LENGTHS, None, others]))
    assert_same_outputs(run(session, inputs, lengths2=others), predictions(net, inputs, [None, None, others]))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([0, 5], [0, 5], "must have one entry for each sample, from 1 to the number of steps"),
        ([4, 6], [4, 6], "must have one entry for each sample, from 1 to the number of steps"),
        ([4], [4], "must have one entry for each sample"),
        ([4, 5], [5, 5], r"sequences that meet in layer 'sum' \(Add\) must have the same lengths"),
        ([2, 5], [2, 5], r"too short for layer 'filter' \(Conv1D\)"),
    ],
)
def test_lengths_that_predict_refuses_stop_the_run(first, second, message, tmp_path):
    a, b = jn.Input((None, 1)), jn.Input((None, 1))
    session = export(graph([a, b], jn.Conv1D(1, 3, name="filter")(jn.Add(name="sum")([a, b]))), tmp_path)
    with pytest.raises(Exception, match=message):
        run(session, np.ones((2, 2, 5, 1)), lengths0=first, lengths1=second)


def test_the_file_loads_in_silence_and_holds_each_weight_once(tmp_path, capfd):
    layers = [jn.Embedding(9, 32), jn.LSTM(128, return_sequences=True), jn.MultiHeadAttention(2)]
    net = jn.Sequential(layers, (None,))
    assert [each.name for each in export(net, tmp_path).get_inputs()] == ["input", "lengths"]
    assert capfd.readouterr().err == ""
    assert (tmp_path / "net.onnx").stat().st_size < 1.1 * sum(each.nbytes for each in net.state_dict().values())


@pytest.mark.parametrize(
    ("layers", "shape"),
    [([jn.Conv2D(2, 3), jn.GlobalAvgPool()], (5, 5, 1)), ([jn.GRU(2, return_sequences=True), jn.Flatten()], (5, 1))],
)
def test_images_and_networks_that_need_every_step_take_no_lengths(layers, shape, tmp_path):
    assert [each.name for each in export(jn.Sequential(layers, shape), tmp_path).get_inputs()] == ["input"]
