"""Integers and truth values are exact, and mix as in NumPy."""

import pickle

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, guarded_memory

IDS = np.array([[123456789, -987654321, 2**40 + 1, 7], [2**53 + 1, 0, -5, 2**24 + 1], [3, 3, -(2**31), 1000]])
CASES = {
    "remainder": lambda m, x: x % 1000,
    "negative divisor": lambda m, x: m.stack([x // -7, x % -7], 1),
    "zero divisor": lambda m, x: x // (x % 2) + x % (x % 3),
    "hash": lambda m, x: (x % 100003 * 1000003 + 123456789) % 2147483647,
    "signs": lambda m, x: m.abs(-x) * m.sign(x) + m.floor(x),
    "power": lambda m, x: (x % 100000) ** 3,
    "choices": lambda m, x: m.where(x > 2**24, x, m.maximum(x - 1, 2**30 + 1)) + m.clip(x, -(2**25) - 1, 5),
    "truth as a number": lambda m, x: (x < 2**53 + 1) * 123456789 + m.equal(x, 2**53),
    "sums": lambda m, x: m.cumsum(x, 1) + m.sum(x, 1, keepdims=True),
    "extremes": lambda m, x: m.max(x, 1) - m.min(x, 1) + m.argmax(x, 1),
    "moving": lambda m, x: m.concatenate([m.flip(x, 1), m.pad(x, ((0, 0), (1, 0)))[:, ::2]], 1),
    "transpose": lambda m, x: m.swapaxes(m.broadcast_to(x[:, None], (-1 if m is ops else 3, 17, 4)), 1, 2),
    "take": lambda m, x: m.take_along_axis(x, x % 4, 1) + m.take(np.array([2**50, 2**50 + 1]), x % 2, 0),
    "product": lambda m, x: x @ np.array([[1, 0], [2, 1], [0, 3], [1, 1]]),
}


def graph(function, shape=4):
    x = jn.Input(shape, dtype="int64")
    return jn.Graph(x, function(ops, x), seed=0)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", CASES)
def test_exact_in_plans_files_and_onnx(name, tmp_path):
    expected = CASES[name](np, IDS)
    with guarded_memory():
        net = graph(CASES[name])
        assert net.predict(IDS).dtype == np.int64
        np.testing.assert_array_equal(net.predict(IDS), expected)
    net.save(tmp_path / "net")
    np.testing.assert_array_equal(jn.load(tmp_path / "net").predict(IDS), expected)
    runtime = pytest.importorskip("onnxruntime")
    jn.export_onnx(net, tmp_path / "net.onnx")
    np.testing.assert_array_equal(
        runtime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": IDS})[0], expected
    )


def test_floats_win_and_conversions_follow_numpy():
    x, values = jn.Input(4), np.array([[-2.7, 0.0, 0.4, 3.0]])
    whole = ops.astype(x, "int64")
    outputs = [
        whole,
        ops.astype(x, bool),
        whole / 2,
        whole * 0.5,
        ops.where(x, whole * 10**9 + 1, 0),
        ops.mean(whole, 1),
    ]
    results = jn.Graph(x, outputs).predict(values)
    expected = [
        [-2, 0, 0, 3],
        [1, 0, 1, 1],
        [-1, 0, 0, 1.5],
        [-1, 0, 0, 1.5],
        [-2 * 10**9 + 1, 0, 1, 3 * 10**9 + 1],
        0.25,
    ]
    assert [each[0].tolist() for each in results] == expected
    assert [each.dtype.kind for each in results] == list("ifffif")


@pytest.mark.parametrize(("dtype", "bad"), [("int64", 0.5), ("int64", 1e19), ("bool", 2)])
def test_an_input_must_hold_its_type(dtype, bad):
    x = jn.Input(1, dtype=dtype)
    net = jn.Graph(x, jn.Dense(1)(x))
    assert_close(net.predict([[1.0]]), net.predict([[True]]))
    for use in (net.predict, net.stream().step, lambda x: jn.Trainer(net, "mse").step(x, [0])):
        with pytest.raises(jn.DataError, match="whole numbers"):
            use([bad] if getattr(use, "__name__", "") == "step" else [[bad]])


def hashed(m, x):
    return jn.Dense(1)(jn.GRU(3)(jn.Embedding(10, 2)(x % 10)))


@pytest.mark.parametrize("way", ["fit", "windows", "online"])
def test_large_ids_train_as_their_remainders_do(way, tmp_path):
    small, results = np.random.default_rng(0).integers(10, size=(6, 5)), []
    for ids in (small, small + 10**15):
        net = graph(hashed, (None,))
        if way == "online":
            learner = jn.OnlineLearner(net, "mse", delay=1)
            learner.run(ids[0], np.ones(5))
            learner.save(tmp_path / "learner")
            results.append(jn.OnlineLearner.load(tmp_path / "learner").run(ids[1], np.ones(5)))
        else:
            x = [row[: 1 + place] for place, row in enumerate(ids[:5])]
            jn.Trainer(net, "mse", truncate=2 if way == "windows" else None).fit(x, np.ones(5), progress=False)
            results.append(pickle.loads(pickle.dumps(net)).predict(x))
    np.testing.assert_array_equal(*results)


def test_padding_does_not_count():
    net = graph(lambda m, x: m.stack([m.sum(x, 1), m.max(x, 1), x[:, -1]], 1), (None,))
    sequences = [-np.abs(row[:length]) - 1 for row, length in zip(IDS, (4, 1, 3), strict=True)]
    assert net.predict(sequences).tolist() == [[each.sum(), each.max(), each[-1]] for each in sequences]


@pytest.mark.parametrize("function", [lambda x: x & 255, lambda x: 1 | x, lambda x: ~x, np.invert])
def test_operators_on_bits_are_refused(function):
    with pytest.raises(jn.ArgumentTypeError, match="bits of an integer"):
        function(jn.Input(4, "int64"))


def test_logical_functions_and_relu_take_integers():
    x = jn.Input(4, "int64")
    both, rectified = jn.Graph(x, [ops.logical_and(x, x % 2), ops.relu(x)]).predict(IDS)
    np.testing.assert_array_equal(both, np.logical_and(IDS, IDS % 2))
    np.testing.assert_array_equal(rectified, np.maximum(IDS, 0))


def test_a_sequential_takes_the_type_of_the_network_that_it_begins_with(tmp_path):
    x = jn.Input(4, "int64")
    jn.Sequential([jn.Graph(x, x % 1000)], 4).save(tmp_path / "net.safetensors")
    np.testing.assert_array_equal(jn.load(tmp_path / "net.safetensors").predict(IDS), IDS % 1000)


@pytest.mark.parametrize("given", [np.float32([[123456789]]), np.array([[2**53 + 1]], object)])
def test_integers_that_floats_may_have_rounded_are_refused(given):
    x = jn.Input(1, "int64")
    with pytest.raises(jn.DataError, match="may have rounded"):
        jn.Graph(x, x % 1000).predict(given)
