"""Every registered layer against its float64 reference, against PyTorch, and through a file."""

import contextlib

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.layers.base import LAYERS
from tests.layers.cases import BATCHES, cases, compare_with_reference, inputs_for
from tests.reference import activations
from tests.reference import layers as reference
from tests.support import assert_close, guarded_memory, needs_torch, random_values, randomize

BUILT_IN = LAYERS.built_in_names()
TESTED_APART = {
    "add",
    "augment",
    "multiply",
    "concat",
    "channel_dropout",
    "dropout",
    "parameter",
    "multi_head_attention",
    "position_embedding",
    "transformer_block",
    "unembedding",
    "graph",
    "sequential",
    *(f"max_unpool{n}d" for n in (1, 2, 3)),
}
NAMES = [name for name in BUILT_IN if name not in TESTED_APART]


def build(name, case, dtype="float32"):
    options, shape = case
    return jn.Sequential([jn.create_layer(name, **options)], shape, dtype=dtype, seed=0)


def test_every_layer_has_a_reference():
    assert set(NAMES) == set(reference.LAYERS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_the_reference(name, dtype):
    # Numerical derivatives are good to 1e-9.
    tolerance = 1e-8 if name in activations.FORMULAS and dtype == "float64" else None

    @settings(max_examples=8 if name in activations.FORMULAS else 30)
    @given(cases(name), BATCHES, st.integers(1, 3), st.booleans(), st.booleans())
    def check(case, batch, threads, training, guarded):
        jn.set_threads(threads)
        with guarded_memory() if guarded else contextlib.nullcontext():
            compare_with_reference(build(name, case, dtype), batch, training, tolerance)

    check()


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=3)
@given(data=st.data())
def test_survives_a_file(name, data, tmp_path_factory):
    net, rng = build(name, data.draw(cases(name))), np.random.default_rng(0)
    randomize(net, rng)
    path, x = tmp_path_factory.mktemp("model") / "net.safetensors", inputs_for(net, 3, rng)
    net.save(path)
    np.testing.assert_array_equal(jn.load(path).predict(x), net.predict(x))
    assert repr(jn.load(path)[0]) == repr(net[0])


def torch_has(name):
    lacking = "arcsinh gaussian identity leaky_relu_shifted lecun_tanh relu_tanh rescale sine reshape flatten lru"
    lacking += " last_step one_hot standardize"
    return name not in lacking.split() and "unpool" not in name


@needs_torch
@pytest.mark.parametrize("name", list(filter(torch_has, NAMES)))
@settings(max_examples=8)
@given(data=st.data(), training=st.booleans())
def test_matches_pytorch(name, data, training):
    import torch
    from jitnet.benchmarks.harness import torch_models

    options, shape = data.draw(cases(name))
    assume(options.get("layer", {}).get("type") != "lru")
    assume(options.get("padding") != "causal" and not (name == "instance_norm" and np.prod(shape[:-1]) == 1))
    if options.get("padding") == "same":
        options |= {"stride": 1} if "transpose" not in name else {"padding": 0}
    net, rng = build(name, (options, shape), "float64"), np.random.default_rng(0)
    module = torch_models.equivalent(net[0], shape).double().train(training)
    torch_models.load_weights(module, {key[2:]: value for key, value in randomize(net, rng).items()})
    x, moves = inputs_for(net, 4, rng), torch_models.is_channels_first(net[0], shape)

    given = torch.tensor(x, requires_grad=True)
    y = module(given.long() if name == "embedding" else given.movedim(-1, 1) if moves else given)
    y = y.movedim(1, -1) if moves else y
    dy = random_values(rng, y.shape)
    y.backward(torch.tensor(dy))

    # PyTorch's Hardsigmoid keeps its slope in float32, and its Softplus is linear from 20 on.
    tolerance = 1e-7 if name in ("hard_sigmoid", "softplus") else 1e-11
    assert_close(net.forward(x, training=training), y.detach().numpy(), tolerance, 1.0)
    assert_close(net.backward(dy), 0 * x if given.grad is None else given.grad.numpy(), tolerance, 1.0)
    for key, parameter in module.named_parameters():
        assert_close(net.gradients()[f"0.{torch_models.own_key(key)}"], parameter.grad.numpy(), tolerance, 1.0)
    theirs = {torch_models.own_key(key): value for key, value in module.state_dict().items()}
    for key, value in net.state_dict().items():
        assert_close(value, theirs[key[2:]].numpy(), tolerance)
