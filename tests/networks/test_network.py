import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, assert_same_state, blobs, needs_torch, small_classifier

X, Y = blobs()


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        unaligned,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        *(lambda x, kind=kind: x.astype(kind) for kind in ("u1", "i8", "f2", "f4", ">f8", object)),
    ],
)
def test_any_array_like_gives_the_same_results(convert):
    x, nets = np.abs(X).round(), [small_classifier(), small_classifier()]
    for net, given in zip(nets, (x, convert(x)), strict=True):
        jn.Trainer(net).fit(given, Y, progress=False)
    np.testing.assert_array_equal(nets[1].predict(convert(x)), nets[0].predict(x))


def test_a_memory_mapped_file_is_read_in_place(tmp_path):
    np.save(tmp_path / "x.npy", X)
    nets = [small_classifier(), small_classifier()]
    for net, given in zip(nets, (X, np.load(tmp_path / "x.npy", mmap_mode="r")), strict=True):
        jn.Trainer(net).fit(given, Y, progress=False)
    assert_same_state(nets[1].state_dict(), nets[0].state_dict())


def test_results_are_the_callers_own():
    net = small_classifier()
    results = [
        net.predict(X),
        net.forward(X),
        net.backward(np.ones((90, 3))),
        *net.gradients().values(),
        *net.state_dict().values(),
    ]
    copies = copy.deepcopy(results)
    net.predict(-X)
    net.backward(net.forward(-X))
    jn.SGD(1.0).step(net)
    for result, before in zip(results, copies, strict=True):
        np.testing.assert_array_equal(result, before)


def test_every_batch_size_shares_a_few_plans():
    net, x = small_classifier(), blobs(600)[0]
    expected = net.predict(x)
    for count in range(1, 600, 7):
        assert_close(net.predict(x[:count]), expected[:count])
    assert len(net._internals.plans._predictions._idle) <= 9


def test_threads_predict_at_once():
    net = jn.Sequential([jn.Dense(300), "batch_norm", "relu", jn.Dense(3)], (5,))
    expected = [net.copy().predict(X + shift) for shift in range(64)]
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_array_equal(list(threads.map(lambda shift: net.predict(X + shift), range(64))), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), jn.Network.copy])
def test_a_copy_is_equal_and_independent(duplicate):
    net = small_classifier()
    before = net.forward(X)
    twin = duplicate(net)
    np.testing.assert_array_equal(twin.predict(X), before)
    jn.Trainer(twin).step(X, Y)
    np.testing.assert_array_equal(net.predict(X), before)
    assert (twin.predict(X) != before).any()


def test_backward_belongs_to_the_latest_forward():
    net, other, dy = small_classifier(), small_classifier(), np.ones((90, 3))
    with pytest.raises(jn.StateError, match="forward first"):
        net.backward(dy)
    net.forward(-X)
    net.forward(x := X.copy())
    x[:] = 0
    net.predict(2 * X)
    jn.Trainer(net).evaluate(3 * X, Y)
    with pytest.raises(jn.ShapeError, match="90 samples"):
        net.backward(dy[:5])
    other.forward(X)
    np.testing.assert_array_equal(net.backward(dy), other.backward(dy))
    assert_same_state(net.gradients(), other.gradients())
    with pytest.raises(jn.StateError, match="forward first"):
        net.backward(dy)
    net.forward(X)
    jn.SGD(0.1).step(net)
    with pytest.raises(jn.StateError, match="weights have changed"):
        net.backward(dy)


def test_gradients_accumulate_on_request():
    net = small_classifier()
    net.backward(net.forward(X))
    whole = net.gradients()
    net.backward(net.forward(X[:31]))
    net.backward(net.forward(X[31:]), accumulate=True)
    assert_same_state(net.gradients(), whole, 1e-5)


def test_predict_proba():
    net = small_classifier()
    exponentials = np.exp(net.predict(X).astype(float))
    assert_close(net.predict_proba(X), exponentials / exponentials.sum(1, keepdims=True))
    jn.Trainer(net, "binary_cross_entropy").step(X, np.eye(3)[Y])
    assert_close(net.predict_proba(X), 1 / (1 + np.exp(-net.predict(X).astype(float))))
    net = jn.Sequential([jn.Dense(3, activation="softmax")], (5,))
    np.testing.assert_array_equal(net.predict_proba(X), net.predict(X))


def test_summary_has_shapes_and_counts():
    lines = jn.Sequential([jn.Conv2D(4, 3, name="eye"), jn.Flatten(), jn.Dense(100)], (8, 8, 2)).summary().splitlines()
    assert lines[2].split() == ["eye", "Conv2D(4,", "3)", "(6,", "6,", "4)", "76"]
    assert lines[-1] == "14,576 parameters"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.weight": np.ones((16, 3))}, r"'2.weight' must have shape \(3, 16\), got \(16, 3\)"),
        ({"2.bias": [0, np.inf, 0]}, "finite"),
        ({"3.bias": [0]}, r"unknown keys \['3.bias'\]"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message):
    net = small_classifier()
    before = net.state_dict()
    with pytest.raises(jn.JitnetError, match=message):
        net.load_state_dict(small_classifier(seed=1).state_dict() | change)
    assert_same_state(net.state_dict(), before)


def test_a_partial_state_dict():
    net = small_classifier()
    skipped = net.load_state_dict({"2.bias": [1, 2, 3], "9.bias": [0]}, strict=False)
    assert skipped == (["0.weight", "0.bias", "2.weight"], ["9.bias"])
    np.testing.assert_array_equal(net.state_dict()["2.bias"], [1, 2, 3])


@needs_torch
@pytest.mark.parametrize("form", ["tensors", "views", "file"])
def test_pytorchs_weights_load_and_the_wrong_order_is_refused(form, tmp_path):
    import torch
    from safetensors.torch import save_file
    from torch import nn

    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 4))
    x, weights = torch.randn(5, 2, 6), model.state_dict()
    save_file(weights, path := tmp_path / "weights.safetensors")
    given = {"tensors": weights, "views": {key: each.numpy() for key, each in weights.items()}, "file": path}[form]
    right, wrong = (
        jn.Sequential([jn.Conv1D(3, 3), "relu", jn.Flatten(channels_first=first), jn.Dense(4)], (6, 2), seed=0)
        for first in (True, False)
    )
    right.load_state_dict(given)
    assert_close(right.predict(x.movedim(1, -1)), model(x).detach().numpy())
    before = wrong.state_dict()
    with pytest.raises(jn.ArgumentError, match="channels_first=True"):
        wrong.load_state_dict(given)
    assert_same_state(wrong.state_dict(), before)
    wrong.load_state_dict({key: weights[key] for key in ("0.weight", "0.bias")}, strict=False)  # none is behind it
    wrong.load_state_dict(given, channels_last=True)
    assert_same_state(wrong.state_dict(), right.state_dict())
    wrong.save(path)
    wrong.load_state_dict(path)


@needs_torch
def test_pytorch_flattens_a_plain_sequence_as_jitnet_does():
    import torch

    model, x = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 4)), torch.randn(5, 6, 2)
    net = jn.Sequential([jn.Flatten(), jn.Dense(4)], (6, 2))
    net.load_state_dict(model.state_dict())
    assert_close(net.predict(x), model(x).detach().numpy())


def test_a_copy_of_a_layer_has_its_weights():
    net = small_classifier()
    other = jn.Sequential(["identity", net[0].copy()], (5,))
    np.testing.assert_array_equal(other.state_dict()["1.weight"], net.state_dict()["0.weight"])


def test_fine_tuning_leaves_frozen_layers_alone():
    base = jn.Sequential([jn.Dense(8), jn.BatchNorm(), jn.ReLU(name="features"), jn.Dense(9)], (5,), seed=0)
    net = jn.Sequential([base.up_to("features"), jn.Dense(3, name="head")], (5,), seed=0).freeze("0")
    before, trainer = net.state_dict(), jn.Trainer(net, optimizer=jn.AdamW(0.01, weight_decay=0.5))
    np.testing.assert_array_equal(before["0.0.weight"], base.state_dict()["0.weight"])

    def changed():
        trainer.fit(X, Y, progress=False)
        return [key for key, value in net.state_dict().items() if (value != before[key]).any()]

    assert changed() == ["head.weight", "head.bias"]
    assert not net.gradients()["0.0.weight"].any()
    net.unfreeze("0.0")
    assert changed() == ["0.0.weight", "0.0.bias", "head.weight", "head.bias"]
    with pytest.raises(KeyError, match="Did you mean 'head'"):
        net.freeze("haed")


def test_a_nested_network_learns_with_its_parent_and_still_runs_alone():
    encoder = jn.Sequential([jn.Dense(2), jn.Tanh()], (5,), seed=0)
    before = encoder.predict(X)
    net = jn.Sequential([jn.Dense(5), encoder, jn.Dense(5)], (5,), seed=0)
    jn.Trainer(net, "mse").fit(X, X, progress=False)
    state = net.state_dict()
    assert_close(encoder.predict(X), np.tanh(X @ state["1.0.weight"].T + state["1.0.bias"]))
    assert (encoder.predict(X) != before).any()
    jn.Trainer(encoder, "mse").step(X, X[:, :2])
    assert [key for key, value in net.state_dict().items() if (value != state[key]).any()] == ["1.0.weight", "1.0.bias"]
