"""Networks that share layers."""

import copy
import pickle

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)), RNG.normal(size=(12, 2))
F64 = {"dtype": "float64", "seed": 0}


def three_layers():
    x = jn.Input((4,))
    first = jn.Dense(5, activation="tanh")(x)
    return x, first, jn.Graph(x, jn.Dense(2)(jn.Dense(6, activation="tanh")(first)), **F64)


def with_a_gap():
    """A network whose parameters have those of another between them, and that other."""
    x, first, other = three_layers()
    net = jn.Graph(x, jn.Dense(2)(first), **F64)
    assert len(net._internals.flat.parts) == 2
    return net, other


def separate(net, tmp_path):
    net.save(tmp_path / "net.safetensors")
    return jn.load(tmp_path / "net.safetensors")


def test_a_second_graph_reads_an_inner_value_as_training_goes_on():
    x, first, net = three_layers()
    probe, trainer = jn.Graph(x, first, **F64), jn.Trainer(net, loss="mse")
    for _ in range(2):
        weights = net.state_dict()
        assert_close(probe.predict(X), np.tanh(X @ weights["0.weight"].T + weights["0.bias"]))
        trainer.step(X, Y)
    assert not np.array_equal(weights["0.weight"], probe.state_dict()["0.weight"])


def test_a_generator_is_trained_through_a_critic_as_in_pytorch():
    torch = pytest.importorskip("torch")
    make, judge = jn.Dense(4, activation="tanh", name="make"), [jn.Dense(3, activation="tanh"), jn.Dense(1)]
    generator, critic = jn.Sequential([make], (2,), **F64), jn.Sequential(judge, (4,), **F64)
    both = jn.Sequential([make, *judge], (2,), **F64)
    theirs = [torch.tensor(each, requires_grad=True) for each in both.state_dict().values()]
    their_optimizers = torch.optim.Adam(theirs[2:], 0.05), torch.optim.Adam(theirs[:2], 0.05)
    of_critic, of_both = (jn.Trainer(net, loss="mse", optimizer=jn.Adam(0.05)) for net in (critic, both))
    labels = np.repeat([[1.0], [0.0]], 12, axis=0)

    def fake():
        return torch.tanh(torch.tensor(Y) @ theirs[0].T + theirs[1])

    def their_step(optimizer, x, targets):
        optimizer.zero_grad()
        scores = torch.tanh(x @ theirs[2].T + theirs[3]) @ theirs[4].T + theirs[5]
        ((scores - torch.tensor(targets)) ** 2).mean().backward()
        optimizer.step()

    for _ in range(4):
        of_critic.step(np.r_[X, generator.predict(Y)], labels)
        critic.freeze()
        of_both.step(Y, labels[:12])
        critic.unfreeze()
        their_step(their_optimizers[0], torch.cat([torch.tensor(X), fake().detach()]), labels)
        their_step(their_optimizers[1], fake(), labels[:12])
    for ours, expected in zip(both.state_dict().values(), theirs, strict=True):
        assert_close(ours, expected.detach().numpy())
    assert list(both.state_dict())[2] == "1.weight"
    assert next(iter(critic.state_dict())) == "0.weight"


@pytest.mark.parametrize("optimizer", [lambda: jn.Adam(0.01, ema=0.9), lambda: jn.Muon(0.01, accumulate=2, ema=0.5)])
def test_an_optimizer_keeps_its_state_when_its_network_joins_others(optimizer, tmp_path):
    net, other = with_a_gap()
    untouched = other.state_dict()["1.weight"]
    trainers = [jn.Trainer(each, loss="mse", optimizer=optimizer()) for each in (net, separate(net, tmp_path))]
    for turn in range(6):
        for trainer in trainers:
            trainer.step(X, Y)
        if turn == 1:
            outer = jn.Sequential([jn.Dense(4), net, jn.Dense(3)], (7,), **F64)
        if turn == 3:
            assert_same_state(outer["1"].state_dict(), trainers[1].net.state_dict())
            trainers[0] = pickle.loads(pickle.dumps(trainers[0]))
    assert_same_state(*(each.net.state_dict() for each in trainers))
    assert_same_state(*(each.optimizer.averaged().state_dict() for each in trainers))
    assert np.array_equal(other.state_dict()["1.weight"], untouched)


def test_the_weights_and_gradients_of_another_network_are_left_alone(tmp_path):
    net, other = with_a_gap()
    other.backward(other.forward(X))
    weights, gradients, source = other.state_dict(), other.gradients(), separate(net, tmp_path)
    net.backward(net.forward(X), accumulate=True)
    learner = jn.OnlineLearner(net, loss="mse", update_every=2)
    for x, y in zip(X[:4], Y, strict=False):
        learner.step(x, y)
    net.blend(source, 1)
    assert_same_state(net.state_dict(), source.state_dict())
    assert np.array_equal(other.state_dict()["1.weight"], weights["1.weight"])
    assert np.array_equal(other._internals.parameters["1.weight"].gradient.T, gradients["1.weight"])


def test_networks_that_are_copied_together_still_share():
    originals = with_a_gap()
    net, other = copy.deepcopy(originals)
    assert_close(other.predict(X), originals[1].predict(X))
    jn.Trainer(net, loss="mse").step(X, Y)
    assert np.array_equal(net.state_dict()["0.weight"], other.state_dict()["0.weight"])
    assert not np.array_equal(net.state_dict()["0.weight"], originals[0].state_dict()["0.weight"])


def test_a_layer_in_two_nested_networks_is_trained_once_and_stays_shared_in_a_file(tmp_path):
    net, other = with_a_gap()
    x = jn.Input((4,))
    outer = jn.Graph(x, net(x) + other(x), **F64)
    loaded = separate(outer, tmp_path)
    before = outer.state_dict()["0.0.weight"]
    for each in (outer, loaded):
        jn.Trainer(each, loss="mse", optimizer=jn.SGD(0.1)).step(X, Y)
    assert_close(outer.state_dict()["1.0.weight"], before - 0.1 * outer.gradients()["0.0.weight"])
    assert max(jn.check_gradients(loaded, X).values()) < 1e-6
    assert_same_state(loaded.state_dict(), outer.state_dict())


def test_a_file_names_partners_and_reused_layers_as_its_own_network_does(tmp_path):
    pool, unpool, dense = jn.MaxPool1D(2), jn.MaxUnpool1D(), jn.Dense(3)
    jn.Sequential([pool, dense, unpool], (4, 3))
    net, x = jn.Sequential([jn.Dense(3), dense, pool, dense, unpool], (4, 3)), RNG.normal(size=(2, 4, 3))
    assert np.array_equal(separate(net, tmp_path).predict(x), net.predict(x))


def test_a_modules_paths_and_parameters_serve_a_second_graph():
    class Model(jn.Module):
        def __init__(self):
            self.encoder, self.scale = jn.Dense(2), jn.Parameter(2, 3.0)

        def forward(self, x):
            self.code = self.encoder(x) * self.scale
            return ops.tanh(self.code)

    model, x = Model(), jn.Input((4,))
    net = jn.Graph(x, model(x))
    probe = jn.Graph(x, model.code)
    assert list(probe.state_dict()) == list(net.state_dict()) == ["encoder.weight", "encoder.bias", "scale"]
    model.scale.value = np.zeros(2)
    assert not probe.predict(X).any()


def test_a_shared_layer_cannot_have_two_dtypes():
    x, first, _net = three_layers()
    with pytest.raises(jn.ArgumentError, match='same dtype="float64"'):
        jn.Graph(x, first)


def test_gradients_that_another_network_has_partly_replaced_are_refused():
    net, other = with_a_gap()
    net.backward(net.forward(X))
    own = net.gradients()
    other.backward(other.forward(X))
    others = other.gradients()
    for use in (net.gradients, lambda: jn.SGD(0.1).step(net)):
        with pytest.raises(jn.StateError, match="replaced the gradients"):
            use()
    net.backward(net.forward(X))
    other.backward(other.forward(X), accumulate=True)
    shared = next(iter(own))
    assert_close(net.gradients()[shared], own[shared] + others[shared])


def test_a_nested_network_steps_with_the_gradients_of_the_outer_one():
    inner = jn.Sequential([jn.Dense(3)], 4, **F64)
    outer = jn.Sequential([inner, jn.Dense(2)], 4, **F64)
    outer.backward(outer.forward(X))
    expected = inner.state_dict()["0.bias"] - 0.1 * outer.gradients()["0.0.bias"]
    jn.SGD(0.1).step(inner)
    assert_close(inner.state_dict()["0.bias"], expected)
