import collections

import numpy as np
import pytest

import jitnet as jn
from jitnet.training.optim import muon
from jitnet.training.optim.base import OPTIMIZERS
from tests.reference import optimizers as reference
from tests.support import (
    assert_close,
    assert_same_state,
    blobs,
    guarded_memory,
    needs_torch,
    random_values,
    randomize,
    small_classifier,
)

NAMES = OPTIMIZERS.built_in_names()
AS_IN_PYTORCH = [
    *((name, {}) for name in NAMES),
    *((name, {"lr": 0.02, "weight_decay": 0.1}) for name in NAMES if name != "rprop"),
    ("sgd", {"momentum": 0.9, "dampening": 0.2}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("rmsprop", {"momentum": 0.5}),
    ("rmsprop", {"centered": True, "alpha": 0.9}),
    ("adam", {"amsgrad": True, "betas": (0.5, 0.8), "eps": 0.1}),
    ("nadam", {"momentum_decay": 0.5}),
    ("muon", {"nesterov": False, "momentum": 0.5, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}),
    ("rprop", {"etas": (0.25, 2.0), "step_sizes": (0.001, 0.05)}),
]
SHARED = [
    {"l1": 0.05, "decoupled_decay": 0.5, "decay_biases": False},
    {"clip_norm": 5.0, "clip_value": 0.2, "weight_decay": 0.1},
]
X, Y = blobs()


def setting(dtype):
    """A network with arrays of awkward sizes, and 50 gradients for it."""
    rng = np.random.default_rng(0)
    net = jn.Sequential([jn.Dense(17), jn.LayerNorm(), jn.Dense(1)], (13,), dtype=dtype)
    weights = randomize(net, rng)
    return net, weights, [{key: random_values(rng, value.shape) for key, value in weights.items()} for _ in range(50)]


def run(net, optimizer, all_gradients):
    for gradients in all_gradients:
        net.set_gradients(gradients)
        optimizer.step(net)
        assert_same_state(net.gradients(), gradients)
    return net.state_dict()


def test_every_optimizer_has_a_reference():
    assert set(NAMES) == set(reference.RULES)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "options"), AS_IN_PYTORCH + [(name, each) for name in NAMES for each in SHARED], ids=str
)
def test_fifty_steps_match_the_reference(name, options, dtype):
    with guarded_memory():
        net, weights, all_gradients = setting(dtype)
        optimizer = OPTIMIZERS[name](**options)
        actual = run(net, optimizer, all_gradients)
    settings = {key: value for key, value in optimizer._options().items() if key not in ("accumulate", "per_layer")}
    states = {key: collections.defaultdict(float) for key in weights}
    for step, gradients in enumerate(all_gradients, 1):
        reference.step(
            name, weights, gradients, states, step, is_weight=lambda key: key in ("0.weight", "2.weight"), **settings
        )
    assert_same_state(actual, weights, 1e-5 if dtype == "float32" else 1e-11)


@needs_torch
@pytest.mark.parametrize(("name", "options"), AS_IN_PYTORCH, ids=str)
def test_fifty_steps_match_pytorch(name, options, monkeypatch):
    import torch

    net, weights, all_gradients = setting("float64")
    tensors = {key: torch.tensor(value, requires_grad=True) for key, value in weights.items()}
    others = [each for each in tensors.values() if name == "muon" and each.ndim != 2]
    own = [each for each in tensors.values() if name != "muon" or each.ndim == 2]
    theirs = [getattr(torch.optim, OPTIMIZERS[name].__name__)(own, **options)]
    theirs += [torch.optim.AdamW(others, options.get("lr", 1e-3), weight_decay=0.1)] if others else []
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # to which its Muon would round
    for gradients in all_gradients:
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[key])
        for each in theirs:
            each.step()
    # PyTorch keeps NAdam's product of momenta in float32.
    expected = {key: tensor.detach().numpy() for key, tensor in tensors.items()}
    tolerance = 1e-7 if name == "nadam" else 1e-11
    assert_same_state(run(net, OPTIMIZERS[name](**options), all_gradients), expected, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_that_is_always_zero_moves_nothing(name):
    net, weights, _ = setting("float32")
    options = {"weight_decay": 0, "clip_norm": 1} | ({} if name in ("sgd", "rprop", "adadelta", "muon") else {"eps": 0})
    zeros = {key: 0 * value for key, value in weights.items()}
    assert_same_state(run(net, OPTIMIZERS[name](**options), [zeros] * 3), weights)


@pytest.mark.parametrize("name", NAMES)
def test_bursts_of_steps_equal_single_ones(name):
    nets = [small_classifier(dtype="float64") for _ in range(2)]
    in_bursts, one_by_one = (
        jn.Trainer(net, optimizer={"type": name, "lr": jn.ExponentialDecay(0.01, 0.9)}) for net in nets
    )
    in_bursts.fit(X, Y, batch_size=10, shuffle=False, progress=False)
    for rows in np.arange(90).reshape(9, 10):
        one_by_one.step(X[rows], Y[rows])
    assert_same_state(nets[0].state_dict(), nets[1].state_dict(), 1e-11)


def test_clipping_copes_with_a_gradient_whose_square_overflows():
    net = jn.Sequential([jn.Dense(1, bias=False, init="zeros")], (2,))
    net.set_gradients({"0.weight": [[3e30, 4e30]]})
    jn.SGD(1.0, clip_norm=5).step(net)
    assert_close(net.state_dict()["0.weight"], [[-3, -4]])


@pytest.mark.parametrize("weights", [None, np.arange(90) % 4])
def test_accumulated_batches_equal_one_large_one(weights):
    nets = [small_classifier(dtype="float64") for _ in range(2)]
    for net, batch, count in zip(nets, (8, 32), (4, 1), strict=True):
        optimizer = jn.Adam(jn.OneCycle(0.05), accumulate=count, clip_norm=0.5)
        jn.Trainer(net, optimizer=optimizer).fit(
            X, Y, epochs=3, batch_size=batch, sample_weight=weights, progress=False
        )
    assert_same_state(nets[0].state_dict(), nets[1].state_dict(), 1e-10)


def test_layers_can_have_their_own_optimizer_or_rate():
    def final(optimizer):
        net, _, all_gradients = setting("float64")
        return run(net, optimizer, all_gradients[:5])

    mixed = final(jn.Adam(0.01, per_layer={"0": jn.SGD(0.1, 0.9), 2: 0.5}))
    for layer, optimizer in [("0", jn.SGD(0.1, 0.9)), ("1", jn.Adam(0.01)), ("2", jn.Adam(0.5))]:
        assert_close(mixed[f"{layer}.weight"], final(optimizer)[f"{layer}.weight"])


def test_an_unfrozen_layer_starts_with_its_own_bias_correction():
    net, weights, all_gradients = setting("float64")
    optimizer = jn.Adam(0.01)
    run(net.freeze("0"), optimizer, all_gradients[:20])
    moved = run(net.unfreeze("0"), optimizer, all_gradients[20:21])["0.weight"] - weights["0.weight"]
    assert_close(moved, -0.01 * np.sign(all_gradients[20]["0.weight"]), 1e-5)


def test_reset_and_a_new_rate():
    net, weights, all_gradients = setting("float64")
    optimizer = jn.Adam(0.5)
    run(net, optimizer, all_gradients)
    net.load_state_dict(weights)
    optimizer.reset()
    optimizer.lr = 0.01
    assert_same_state(run(net, optimizer, all_gradients), run(setting("float64")[0], jn.Adam(0.01), all_gradients))


def test_misuse_is_named():
    net, optimizer = small_classifier(), jn.Adam()
    with pytest.raises(jn.StateError, match="no gradients"):
        optimizer.step(net)
    with pytest.raises(jn.StateError, match="another network"):
        optimizer.step(small_classifier())
    with pytest.raises(jn.StateError, match="nothing to train"):
        jn.Trainer(net.freeze()).step(X, Y)
    with pytest.raises(TypeError, match="Did you mean 'weight_decay'"):
        jn.Adam(weightdecay=0.1)
    with pytest.raises(KeyError, match="no layer 'head'"):
        jn.Trainer(net, optimizer=jn.Adam(per_layer={"head": 0.1}))


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_muons_large_matrices(threads, monkeypatch):
    net, _, all_gradients = setting("float64")
    expected = run(net, jn.Muon(), all_gradients[:3])
    monkeypatch.setattr(muon, "_WORTH_BARRIERS", 0)
    jn.set_threads(threads)
    assert_same_state(run(setting("float64")[0], jn.Muon(), all_gradients[:3]), expected, 1e-11)
