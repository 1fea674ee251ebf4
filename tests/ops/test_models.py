"""Modules, mistakes, noise and files."""

import copy
import pickle

import numpy as np
import pytest
from jitnet.benchmarks.written.in_jitnet import Residual, Vae

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state, needs_torch, randomize


class Gated(jn.Module):
    def __init__(self):
        super().__init__()
        self.parts = {"gate": jn.Dense(4), "rest": [jn.Dense(4, activation="tanh")]}
        self.scale = jn.Parameter(4, 0.5)

    def forward(self, x):
        return np.exp(self.scale) * ops.sigmoid(self.parts["gate"](x)) * self.parts["rest"][0](x)[:, ::-1]


def graph(function, shape=(3,), **options):
    x = jn.Input(shape)
    return jn.Graph(x, function(x), **{"seed": 0, "dtype": "float64", **options})


def test_a_module_names_its_weights_by_its_attributes():
    keys = {"scale", *(f"parts.{part}.{key}" for part in ("gate", "rest.0") for key in ("weight", "bias"))}
    assert set(graph(Gated()).state_dict()) == keys
    assert set(jn.Sequential(["relu", Gated()], 3).state_dict()) == {f"1.{key}" for key in keys}
    net = graph(Gated()).freeze("parts")
    before = net.state_dict()
    jn.Trainer(net, "mse").step(np.ones((2, 3)), np.ones((2, 4)))
    assert [key for key, value in net.state_dict().items() if (value != before[key]).any()] == ["scale"]


def test_a_parameter_can_be_read_and_set_through_its_module():
    module, x = Gated(), np.ones((1, 3))
    net = graph(module)
    before = net.predict(x)
    module.scale.value = module.scale.value + 1
    assert_close(net.predict(x), np.e * before)


@pytest.mark.parametrize(("make", "shape"), [(Gated, (3,)), (Vae, (784,)), (Residual, (6, 6, 3))])
def test_a_module_survives_files_and_copies_without_its_class(make, shape, tmp_path):
    net, x = graph(make(), shape), np.random.default_rng(0).random((3, *shape))
    net.save(tmp_path / "net.safetensors")
    assert make.__name__.encode() not in (tmp_path / "net.safetensors").read_bytes()[:20_000]
    for twin in (jn.load(tmp_path / "net.safetensors"), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_same_state(twin.state_dict(), net.state_dict())
        np.testing.assert_array_equal(np.hstack(twin.predict(x)), np.hstack(net.predict(x)))
    assert "Total" in net.summary() or "parameters" in net.summary().lower()
    jn.check_gradients(net, probes=3)


def test_a_config_calls_operations():
    layers = [{"type": "dense", "units": 3, "name": "h"}, {"op": "constant", "value": 2, "name": "two"}]
    layers += [{"op": "multiply", "from": ["h", "two"]}, {"op": "sum", "axis": 1, "keepdims": True}]
    net, x = jn.create_layer("graph", inputs={"x": [2]}, layers=layers), np.ones((1, 2))
    assert_close(net.predict(x), 2 * net.up_to("h").predict(x).sum(1, keepdims=True))


def test_numpys_functions_lead_to_ops():
    x = np.random.default_rng(0).normal(size=(4, 3))

    def function(h):
        return np.concatenate([np.sum(np.exp(h), axis=1, keepdims=True), np.where(h > 0, np.ones(3) - h, np.abs(h))], 1)

    assert_close(graph(function).predict(x), function(x))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + np.ones(4), r"ops.add at test_models.py:\d+ cannot take \(batch, 3\) and \(4,\)"),
        (lambda x: x @ np.ones((2, 2)), r"test_models.py:\d+ .* 3 columns and the second 2 rows"),
        (lambda x: x[:, :1] - x[:, 0], "pair every sample with every other"),
        (lambda x: x[:, 3], "axis 1 has 3 positions, and no 3"),
        (lambda x: ops.sum(x, axis=2), "there is no axis 2"),
        (lambda x: ops.reshape(x, (3, -1)), "batch"),
        (lambda x: x if x > 0 else -x, "ops.where"),
        (lambda x: max(x, 0), "ops.maximum"),
        (lambda x: ops.where(x == 0, 1, x), "ops.equal"),
        (lambda x: x[x > 0], "For a mask use ops.where"),
        (lambda x: np.linalg.inv(x), "jn.ops has no such function"),
        (lambda x: ops.mean(x), "An output needs the batch as its first axis"),
        (lambda x: jn.Dense(2)(x.T), r"Dense\(2\) at test_models.py:\d+ cannot take \(3, batch\)"),
        (lambda x: ops.grad(x * 2, x[:, 0]), "y is not computed from x"),
        (lambda x: ops.grad(jn.LRU(1, name="loop")(x[..., None]), x), r"cannot go through layer 'loop' \(LRU\)"),
        (lambda x: x + "one", "expected a node"),
    ],
)
def test_a_mistake_is_reported_as_the_graph_is_built(mistake, message):
    with pytest.raises(jn.JitnetError, match=message):
        graph(mistake)


def test_a_layers_output_is_equal_only_to_itself():
    x = jn.Input(3)
    y = jn.Dense(2)(x)
    assert [x, y].index(y) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.where(x > 0, ops.sqrt(x) * ops.log(x), 0.0),
        lambda x: ops.where(x > 0, ops.tanh(1 / x) + x**-1.5, x),
        lambda x: ops.sqrt(ops.relu(x)) * (x > 0),
    ],
)
def test_the_unused_side_spoils_no_gradient(function):
    net, x = graph(lambda x: [function(x), ops.grad(function(x), x)]), np.array([[-1.0, 0.0, 2.0]])
    outputs = net.forward(x)
    assert np.isfinite([*outputs, net.backward([np.ones((1, 3))] * 2)]).all()


@needs_torch
def test_a_third_derivative_through_layers():
    import torch
    from torch import nn

    layers = [jn.Dense(5, activation="gelu"), jn.LayerNorm(), jn.Dense(4), jn.Swish(), jn.Softmax(), jn.Dense(1)]
    module = nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, 4), nn.SiLU(), nn.Softmax(-1), nn.Linear(4, 1))
    module, inner, rng = module.double(), jn.Sequential(layers, 3, dtype="float64"), np.random.default_rng(0)
    w = {key: torch.tensor(value, requires_grad=True) for key, value in randomize(inner, rng).items()}
    x = torch.tensor(rng.normal(size=(6, 3)), requires_grad=True)
    h = module[1](x @ w["0.weight"].T + w["0.bias"])
    h = (h - h.mean(1, True)) / (h.var(1, False, True) + 1e-5).sqrt() * w["1.weight"] + w["1.bias"]
    y = module[3:5](h @ w["2.weight"].T + w["2.bias"]) @ w["5.weight"].T + w["5.bias"]
    for _ in range(3):
        (y,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
    y.sum().backward()

    def thrice(x):
        y = inner(x)
        for _ in range(3):
            y = ops.grad(y * y, x)
        return y

    net = graph(thrice)
    assert_close(net.forward(x.detach()), y.detach().numpy(), 1e-9)
    net.backward(np.ones((6, 3)))
    for key, gradient in inner.gradients().items():
        assert_close(gradient, w[key].grad.numpy(), 1e-9, what=key)


def test_noise_is_fresh_independent_and_seeded():
    def noises(x):
        return [
            ops.random_normal_like(x),
            ops.random_normal_like(x),
            ops.random_uniform_like(x),
            ops.if_training(x, -x),
        ]

    net, x = graph(noises, (100,), dtype="float32"), np.ones((1000, 100))
    (first, second, uniform, side), again = net.forward(x, training=True), net.forward(x, training=True)
    moments = [
        first.mean(),
        first.var() - 1,
        (first**4).mean() / 9 - 1 / 3,
        uniform.mean() - 0.5,
        12 * uniform.var() - 1,
    ]
    products = [first * second, first * again[0], first[1:] * first[:-1], first[:, 1:] * first[:, :-1]]
    assert np.abs([*moments, *(each.mean() for each in products)]).max() < 0.015
    assert (side == 1).all()
    assert (net.predict(x)[3] == -1).all()
    assert (net.predict(x)[0] != net.predict(x)[0]).mean() > 0.99
    np.testing.assert_array_equal(graph(noises, (100,), dtype="float32").forward(x, training=True)[0], first)


def test_channel_dropout_drops_whole_channels_in_training():
    net, x = jn.Sequential([jn.ChannelDropout(0.25)], (2, 3, 50), seed=0), np.ones((200, 2, 3, 50))
    y = net.forward(x, training=True)
    assert (y == y[:, :1, :1]).all()
    assert_close(np.unique(y), [0, 4 / 3])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(net.backward(x), y)
    np.testing.assert_array_equal(net.predict(x), x)


def test_a_prediction_that_looks_across_the_batch_takes_it_whole():
    x = np.random.default_rng(0).normal(size=(700, 3))
    net = graph(lambda x: x - ops.mean(x, axis=0))
    assert_close(net.predict(x), x - x.mean(0))
    assert_close(net.predict(x, batch_size=400), np.r_[x[:400] - x[:400].mean(0), x[400:] - x[400:].mean(0)])


@jn.activation
def kinked(x, slope=0.3):
    return jn.math.log1p(x) if x > 0 else slope * x * abs(x)


@jn.loss
def cauchy(output, target, width=2.0):
    return jn.math.log1p(((output - target) / width) ** 2)


def test_formulas_need_no_derivatives(tmp_path):
    net, x = jn.Sequential([jn.Dense(4, activation="kinked"), kinked(0.5)], 3, seed=0), np.array([[-3.0, 0.5, 2.0]])
    assert_close(jn.Sequential([kinked()], 3).predict(x), [[-2.7, np.log(1.5), np.log(3)]])
    assert cauchy(1.0)(x, x + 1) == pytest.approx(np.log(2))
    jn.check_gradients(net, x, np.ones((1, 4)), loss=cauchy())
    net.save(tmp_path / "net.safetensors")
    np.testing.assert_array_equal(jn.load(tmp_path / "net.safetensors").predict(x), net.predict(x))
