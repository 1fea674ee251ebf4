"""A network that is called within another's graph or loss, with its weights held fixed there."""

import pickle

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state

X = np.random.default_rng(0).normal(size=(6, 3))


def pair():
    actor = jn.Sequential([jn.Dense(2, activation="tanh")], 3, dtype="float64", seed=0)
    return actor, jn.Sequential([jn.Dense(4), jn.BatchNorm(), jn.Tanh(), jn.Dense(1)], 2, dtype="float64", seed=1)


def trainer_for(actor, critic, where, optimizer):
    if where == "loss":
        return jn.Trainer(actor, lambda action: ops.mean(critic(action) ** 2), optimizer)
    x = jn.Input(3)
    both = jn.Graph(x, critic(actor(x), trainable=False), dtype="float64")
    return jn.Trainer(both, lambda value: ops.mean(value**2), optimizer)


@pytest.mark.parametrize("where", ["loss", "graph"])
def test_the_gradient_passes_through_and_each_sees_the_others_updates(where):
    actor, critic = pair()
    trainer = trainer_for(actor, critic, where, jn.Adam(0.1, decoupled_decay=0.5))
    of_critic = jn.Trainer(critic, "mse", jn.Adam(0.1))
    for _ in range(3):
        of_critic.step(X[:, :2], X[:, 2:])
        assert trainer.evaluate(X)["loss"] == pytest.approx(np.mean(critic.predict(actor.predict(X)) ** 2))
        before, copies = critic.state_dict(), (actor.copy(), critic.copy())
        value = copies[1].forward(copies[0].forward(X, training=True), training=True)
        copies[0].backward(copies[1].backward(2 * value / len(X)))
        assert trainer.step(X) == pytest.approx(np.mean(value**2))
        assert_same_state(actor.gradients(), copies[0].gradients(), 1e-12)
        assert_same_state(critic.state_dict(), before)


def test_it_stays_fixed_in_a_file_and_a_pickle(tmp_path):
    net = trainer_for(*pair(), "graph", "sgd").net
    net.save(tmp_path / "net.safetensors")
    for twin in (jn.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net))):
        assert_close(twin.predict(X), net.predict(X))
        jn.Trainer(twin, "mse", jn.SGD(0.1, weight_decay=0.1)).step(X, X[:, :1])
        changed = [key for key, value in net.state_dict().items() if (twin.state_dict()[key] != value).any()]
        assert changed == list(twin.gradients()) == ["0.0.weight", "0.0.bias"]


def test_one_network_can_be_its_own_fixed_target():
    inner, x = jn.Sequential([jn.Dense(1, bias=False)], 3, dtype="float64", seed=0), jn.Input(3)
    net = jn.Graph(x, inner(x) - inner(2 * x, trainable=False), dtype="float64")
    net.backward(np.ones_like(net.forward(X, training=True)))
    assert_close(next(iter(net.gradients().values())), X.sum(0, keepdims=True))


def test_another_type_is_refused():
    actor, critic = pair()
    with pytest.raises(jn.ArgumentError, match="calls a network of float32"):
        trainer_for(actor, critic.astype("float32"), "loss", "sgd").step(X)


def test_early_stopping_leaves_it_as_it_is():
    actor, critic = pair()

    class Changing(jn.Callback):
        def on_epoch_end(self, run):
            critic.load_state_dict({"3.bias": [10.0 * run.epoch]}, strict=False)

    trainer = trainer_for(actor, critic, "graph", "sgd")
    trainer.fit(X, epochs=3, callbacks=[Changing(), jn.EarlyStopping(monitor="loss", patience=5)], progress=False)
    assert critic.state_dict()["3.bias"] == 30
