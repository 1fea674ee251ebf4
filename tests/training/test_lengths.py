"""Sequences of different lengths."""

import contextlib
import itertools

import numpy as np
import pytest

import jitnet as jn
from jitnet.engine.plan_cache import steps_for
from tests.support import assert_close, assert_same_state, guarded_memory, needs_torch
from tests.training.sequences import (
    CELLS,
    FEATURES,
    LENGTHS,
    OUTPUTS,
    assert_same_gradients,
    data,
    gradients_of,
    network,
    stack,
)  # fmt: skip

MODELS = {
    **{f"{cell} stack": lambda cell=cell: stack(cell).layers for cell in CELLS},
    **{
        f"{cell} both ways": lambda make=make: [jn.Bidirectional(make(5)), jn.Dense(OUTPUTS)]
        for cell, make in CELLS.items()
    },
    "both ways, each step": lambda: [jn.Bidirectional(jn.LSTM(5, return_sequences=True)), jn.Dense(OUTPUTS)],
    "mean over time": lambda: [jn.GRU(4, return_sequences=True), jn.GlobalAvgPool(), jn.Dense(OUTPUTS)],
    "convolution": lambda: [
        jn.Dense(4),
        jn.Conv1D(5, 3, padding=2, activation="relu"),
        jn.MaxPool1D(2),
        jn.LSTM(OUTPUTS),
    ],
    "same convolution": lambda: [jn.Dense(4), jn.Conv1D(5, 4, padding="same"), jn.Conv1D(OUTPUTS, 3, padding=1)],
}


def build(name, steps=None):
    return network([layer.copy() for layer in MODELS[name]()], (steps, FEATURES))


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_padding_changes_no_output_and_no_gradient(name, guarded):
    """The reference is a network of fixed length for each sequence, which knows nothing of padding."""
    jn.set_threads(1 + guarded)
    net = build(name)
    x, y, weights = data(net)
    is_timed, outputs, parts = y.ndim == 3, [], []
    for index, length in enumerate(LENGTHS):
        alone, own = build(name, int(length)), (slice(index, index + 1), slice(length))[: 1 + is_timed]
        outputs.append(alone.predict(x[None, index, :length])[0])
        parts.append((weights[own].sum(), *gradients_of(alone, x[None, index, :length], y[own], weights[own])))
    shares = np.array([part[0] for part in parts]) / sum(part[0] for part in parts)
    expected = (
        shares @ [part[1] for part in parts],
        {key: sum(share * part[2][key] for share, part in zip(shares, parts, strict=True)) for key in parts[0][2]},
    )
    with guarded_memory() if guarded else contextlib.nullcontext():
        assert_same_gradients(gradients_of(net, x, y, weights, LENGTHS), expected, 1e-11)
        padded = net.predict(x, lengths=LENGTHS)
        listed = net.predict([each[:n] for each, n in zip(x, LENGTHS, strict=True)], batch_size=4)
    for index, length in enumerate(LENGTHS):
        assert_close(listed[index], outputs[index], scale=1)
        assert_close(padded[index, : len(outputs[index])], outputs[index], scale=1)
        assert not is_timed or not padded[index, length:].any()
    np.testing.assert_allclose(jn.Trainer(net, "mse").evaluate(x, y, weights, lengths=LENGTHS)["loss"], expected[0])


@needs_torch
@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
def test_matches_pytorchs_packed_sequences(cell):
    import torch
    from torch.nn.utils import rnn

    net = network([jn.Bidirectional(getattr(jn, cell)(units, return_sequences=True)) for units in (1, 1)])
    module = getattr(torch.nn, cell)(FEATURES, 1, 2, batch_first=True, bidirectional=True).double()

    def own_key(key):
        name, rest = key.split("_l")
        return f"{rest[0]}.{name}{rest[1:]}"

    module.load_state_dict({key: torch.tensor(net.state_dict()[own_key(key)]) for key in module.state_dict()})
    x, y, weights = data(net)
    packed = rnn.pack_padded_sequence(torch.tensor(x), LENGTHS, batch_first=True, enforce_sorted=False)
    errors = rnn.pad_packed_sequence(module(packed)[0], batch_first=True)[0] - torch.tensor(np.nan_to_num(y))
    counted = torch.tensor(weights * ~np.isnan(y[..., 0]))
    loss = (errors.square().mean(2) * counted).sum() / counted.sum()
    loss.backward()
    expected = loss.item(), {own_key(key): each.grad.numpy() for key, each in module.named_parameters()}
    assert_same_gradients(gradients_of(net, x, y, weights, LENGTHS), expected, 1e-11)


def test_batch_norm_counts_only_real_steps():
    layers = [jn.Dense(4), jn.BatchNorm(), jn.ReLU(), jn.Dense(OUTPUTS)]
    net, flat = network([each.copy() for each in layers]), network(layers, (FEATURES,))
    (x, y, weights), is_data = data(net), np.arange(LENGTHS.max()) < LENGTHS[:, None]
    expected = gradients_of(flat, x[is_data], y[is_data], weights[is_data])
    with guarded_memory():
        assert_same_gradients(gradients_of(net, x, y, weights, LENGTHS), expected, 1e-11)
    assert_same_state(net.state_dict(), flat.state_dict(), 1e-12)


def test_forward_and_backward_take_lengths():
    net = network([jn.Dense(4), jn.BatchNorm(), jn.Dropout(0.3), jn.Bidirectional(jn.LRU(3, return_sequences=True))])
    x = np.nan_to_num(data(stack("gru"))[0])
    assert max(jn.check_gradients(net, x, lengths=LENGTHS).values()) < 1e-6
    listed = net.forward([each[:n] for each, n in zip(x, LENGTHS, strict=True)])
    assert [each.shape for each in net.backward(listed)] == [(n, FEATURES) for n in LENGTHS]


@pytest.mark.parametrize("steps", [None, 30])
def test_a_list_and_a_padded_array_train_alike(steps):
    rng = np.random.default_rng(0)
    lengths, x = rng.integers(1, 31, 60), rng.integers(4, size=(60, 30))
    y = np.roll(x, 1, 1) * (np.arange(30) > 0)
    nets = [
        jn.Sequential([jn.Embedding(4, 8), jn.GRU(16, return_sequences=True), jn.Dense(4)], (steps,), seed=0)
        for _ in range(2)
    ]
    options = {"epochs": 25, "batch_size": 8, "progress": False, "validation": 0.2, "class_weight": "balanced"}
    padded = jn.Trainer(nets[0], optimizer=jn.Adam(0.02)).fit(
        np.where(np.arange(30) < lengths[:, None], x, -1), y, lengths=lengths, **options
    )
    listed = jn.Trainer(nets[1], optimizer=jn.Adam(0.02)).fit(
        *([row[:n] for row, n in zip(each, lengths, strict=True)] for each in (x, y)), **options
    )
    assert padded == listed
    assert listed["val_accuracy"][-1] == 1
    np.testing.assert_allclose(nets[0].predict_proba(x, lengths=lengths).sum((1, 2)), lengths, rtol=1e-5)


def test_validation_and_batches_carry_their_own_lengths():
    net = stack("gru")
    trainer, (x, y, weights) = jn.Trainer(net, "mse", jn.SGD(0.0), metrics="mae"), data(net)
    expected = trainer.evaluate(x, y, weights, lengths=LENGTHS)
    errors, counted = np.abs(net.predict(x, lengths=LENGTHS) - y).mean(2), ~np.isnan(y[..., 0])
    assert expected["mae"] == pytest.approx(np.average(errors[counted], weights=weights[counted]))
    as_tuple = (x, y, weights, LENGTHS)
    for given in (as_tuple, dict(zip(("x", "y", "sample_weight", "lengths"), as_tuple, strict=True)), [as_tuple]):
        history = trainer.fit([as_tuple], validation=given, progress=False)
        assert history["val_mae"] == history["mae"] == [pytest.approx(expected["mae"])]
    bare = np.nan_to_num(x), np.nan_to_num(y)
    arrays = {"x": x, "y": y, "sample_weight": weights, "lengths": LENGTHS}
    for training, given in itertools.product((arrays, {"x": [as_tuple]}), (bare, [bare])):
        with pytest.raises(jn.ArgumentError, match="validation data have none"):
            trainer.fit(**training, validation=given, progress=False)


def test_inputs_with_lengths_of_their_own_beside_one_that_is_no_sequence(tmp_path):
    first, second, fixed = jn.Input((None, 2)), jn.Input((None, 2)), jn.Input(3)
    encoder = jn.Sequential([jn.GRU(4)], (None, 2))
    jn.Graph([first, second, fixed], jn.Concat()([encoder(first), encoder(second), fixed])).save(tmp_path / "net")
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(2, 5, 2)), rng.normal(size=(2, 9, 2)), rng.normal(size=(2, 3))
    expected = np.hstack([encoder.predict([a[0], a[1, :2]]), encoder.predict([b[0, :1], b[1]]), c])
    assert_close(jn.load(tmp_path / "net").predict([a, b, c], lengths=[[5, 2], [1, 9], None]), expected)


def test_every_way_to_list_short_sequences():
    net, short = build("gru both ways", 5), np.random.default_rng(0).normal(size=(2, 3, FEATURES))
    objects = np.empty(2, object)
    objects[:] = list(short)
    for given in (list(short), objects):
        assert_close(net.predict(given), build("gru both ways").predict(short))


def test_a_few_plans_serve_every_length():
    lengths = np.arange(1, 5000)
    assert (lengths <= steps_for(lengths)).all()
    assert (steps_for(lengths) <= np.maximum(lengths * 1.25, lengths + 3)).all()
    assert len(set(steps_for(lengths))) < 40


ONES = np.ones((2, 4, FEATURES))


@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        (ONES, [4, 5], r"x\[1\] has 4 steps, but lengths\[1\] is 5"),
        (ONES, [4, 0], r"lengths\[1\] is 0"),
        (ONES, [4, 1.5], r"lengths\[1\] is 1.5"),
        (ONES, [4], r"shape \(2,\)"),
        (ONES[0], None, "add the batch axis"),
        ([ONES[0], ONES[0, :0]], None, r"x\[1\] has shape \(0, 3\)"),
        ([ONES[0], ONES[0, :, :2]], None, r"x\[1\] has shape \(4, 2\)"),
        ([ONES[0], ONES[0, :2] * [1, np.nan, 1]], None, r"x\[1\]\[0, 1\] is nan"),
    ],
)
def test_bad_sequences(x, lengths, message):
    with pytest.raises(jn.DataError, match=message):
        stack("gru").predict(x, lengths=lengths)


def test_what_cannot_take_lengths_is_named():
    with pytest.raises(jn.ShapeError, match=r"Flatten.*needs a fixed length"):
        network([jn.GRU(2, return_sequences=True), jn.Flatten()])
    with pytest.raises(jn.ArgumentError, match=r"layer '1' \(Flatten\)"):
        network([jn.GRU(2, return_sequences=True), jn.Flatten()], (4, FEATURES)).predict(ONES, lengths=[4, 2])
    with pytest.raises(jn.ShapeError, match="Sequence 1 is too short"):
        network([jn.Conv1D(2, 3), jn.GRU(2)]).predict(ONES, lengths=[4, 2])
    with pytest.raises(jn.ShapeError, match=r"y\[0\] must have 4 steps"):
        jn.Trainer(stack("gru"), "mse").step(ONES, np.ones((2, 3, OUTPUTS)))
