import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, assert_same_state, guarded_memory, random_values, randomize


def two_towers(dtype="float64"):
    left = jn.Input((4,))
    right = jn.Input((4,))
    tokens = jn.Input((2,))
    shared = jn.Dense(6, activation="tanh", name="tower")
    a, b, words = shared(left), shared(right), jn.Flatten()(jn.Embedding(5, 3, name="words")(tokens))
    joined = jn.Concat()([jn.Add()([a, b, words]), jn.Multiply()([a, a, b]), left])
    outputs = [jn.Dense(3, name="kind")(joined), jn.Dense(1, name="size")(joined)]
    return jn.Graph([left, right, tokens], outputs, seed=0, dtype=dtype)


RNG = np.random.default_rng(0)
INPUTS = [random_values(RNG, (9, 4)), random_values(RNG, (9, 4)), RNG.integers(5, size=(9, 2))]
TARGETS = [RNG.integers(3, size=9), random_values(RNG, 9)]


def test_outputs_and_gradients():
    net = two_towers()
    w = randomize(net, RNG)
    a, b = (np.tanh(x @ w["tower.weight"].T + w["tower.bias"]) for x in INPUTS[:2])
    joined = np.hstack([a + b + w["words.weight"][INPUTS[2]].reshape(9, 6), a * a * b, INPUTS[0]])
    for output, name in zip(net.predict(INPUTS), ("kind", "size"), strict=True):
        assert_close(output, joined @ w[f"{name}.weight"].T + w[f"{name}.bias"])
    assert set(jn.check_gradients(net, INPUTS)) == {*w, "input[0]", "input[1]"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [1, 2, -1])
def test_concat(axis, dtype):
    arrays = [random_values(RNG, np.where(np.arange(4) == axis % 4, size, 3)) for size in (1, 17, 2, 8, 5)]
    with guarded_memory():
        inputs = [jn.Input(x.shape[1:]) for x in arrays]
        net = jn.Graph(inputs, jn.Concat(axis=axis)(inputs), dtype=dtype)
        y = net.forward(arrays)
        np.testing.assert_array_equal(y, np.concatenate(arrays, axis))
        for dx, x in zip(net.backward(y), arrays, strict=True):
            np.testing.assert_array_equal(dx, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_add_and_multiply(dtype):
    a, b, c, dy = (random_values(RNG, (3, 37)) for _ in range(4))
    with guarded_memory():
        inputs = [jn.Input(37) for _ in range(3)]
        net = jn.Graph(inputs, [jn.Add()(inputs), jn.Multiply()(inputs)], dtype=dtype)
        assert_close(np.array(net.forward([a, b, c])), [a + b + c, a * b * c])
        assert_close(np.array(net.backward([dy, dy])), dy * (1 + np.array([b * c, a * c, a * b])))


def test_a_value_that_two_layers_use_is_not_fused_away():
    x = jn.Input((6, 6, 2))
    before = jn.Conv2D(3, 3)(x)
    after = jn.ReLU()(before)
    net = jn.Graph(x, [before, after, jn.MaxPool2D(2)(after)], seed=0)
    raw, rectified, pooled = net.predict(RNG.normal(size=(2, 6, 6, 2)))
    assert raw.min() < 0
    np.testing.assert_array_equal(rectified, np.maximum(raw, 0))
    np.testing.assert_array_equal(pooled, rectified.reshape(2, 2, 2, 2, 2, 3).max((2, 4)))
    jn.check_gradients(net)


def test_weighted_losses():
    net, twin = two_towers(), two_towers()
    trainer = jn.Trainer(
        net, ["cross_entropy", "mse"], jn.SGD(0.1), loss_weights=[1, 0.25], metrics=[["accuracy"], ["mae"]]
    )
    kind, size = twin.forward(INPUTS)
    (first, dkind) = jn.CrossEntropy().value_and_grad(kind, TARGETS[0])
    (second, dsize) = jn.MSE().value_and_grad(size, TARGETS[1])
    assert trainer.evaluate(INPUTS, TARGETS) == pytest.approx(
        {
            "loss": first + second / 4,
            "output0_loss": first,
            "output0_accuracy": (kind.argmax(1) == TARGETS[0]).mean(),
            "output1_loss": second,
            "output1_mae": np.abs(size[:, 0] - TARGETS[1]).mean(),
        }
    )
    assert trainer.step(INPUTS, TARGETS) == pytest.approx(first + second / 4)
    twin.backward([dkind, dsize / 4])
    jn.SGD(0.1).step(twin)
    assert_same_state(net.state_dict(), twin.state_dict(), 1e-12)


def test_survives_a_file_and_can_be_cut_short(tmp_path):
    net = two_towers("float32")
    net.save(tmp_path / "net")
    loaded = jn.load(tmp_path / "net")
    assert_same_state(loaded.state_dict(), net.state_dict())
    np.testing.assert_array_equal(np.hstack(loaded.predict(INPUTS)), np.hstack(net.predict(INPUTS)))
    np.testing.assert_array_equal(net.up_to("words").predict(INPUTS[2]), net.state_dict()["words.weight"][INPUTS[2]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a, b: jn.Add()([a, b]), r"shape \(3,\) and \(4,\)"),
        (lambda a, b: jn.Add()(a), "two or more"),
        (lambda a, b: jn.Concat(axis=0)([a, b]), "axis must be"),
        (lambda a, b: jn.Graph(a, jn.Concat()([a, b])), "not in inputs"),
        (lambda a, b: jn.Graph([a, b], jn.ReLU()(a)), r"inputs\[1\]"),
        (lambda a, b: jn.Graph([a, b], list(map(jn.Dense(2), (a, b)))), "this input needs"),
        (lambda a, b: jn.Graph(a, jn.ReLU(name="x")(jn.Tanh(name="x")(a))), "Two layers are named 'x'"),
        (lambda a, b: jn.Dense(2)(np.ones((1, 3))), "predict or forward"),
        (lambda a, b: jn.Graph([a, b], jn.Concat()([a, b])).predict(np.ones((2, 3))), "network's 2 inputs"),
        (lambda a, b: jn.Graph([a, b], jn.Concat()([a, b])).predict([np.ones((2, 3)), np.ones((5, 4))]), "2 samples"),
    ],
)
def test_mistakes_name_the_cause(build, message):
    with pytest.raises(jn.JitnetError, match=message):
        build(jn.Input(3), jn.Input(4))
