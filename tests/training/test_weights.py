"""Sample and class weights in `fit`, where each step estimates the weighted mean of the whole set."""

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, assert_same_state, blobs, small_classifier

RARE = (np.arange(200) % 10 == 0).astype(int)
NO_SIGNAL = np.zeros((200, 1))


def share_learnt(x=NO_SIGNAL, y=RARE, **options):
    net = jn.Sequential([jn.Dense(2)], 1, seed=0)
    jn.Trainer(net, optimizer=jn.SGD(jn.CosineDecay(0.02))).fit(x, y, epochs=30, progress=False, **options)
    return net.predict_proba([[0]])[0, 1]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("weights", [{"class_weight": "balanced"}, {"sample_weight": 1 + 8 * RARE}])
def test_weights_count_at_any_batch_size(batch_size, weights):
    assert share_learnt(batch_size=batch_size, **weights) == pytest.approx(0.5, abs=0.01)


def test_class_weights_count_in_an_iterable_of_single_samples():
    batches = [(NO_SIGNAL[:1], [label]) for label in RARE[:50]]
    assert share_learnt(batches, None, class_weight=[1, 9]) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"truncate": 9}, {"algorithm": "rtrl"}])
def test_the_steps_of_an_epoch_add_up_to_the_gradient_of_the_whole_set(options):
    rng, gradients = np.random.default_rng(0), []
    x, y, weights = rng.normal(size=(6, 3, 2)), rng.normal(size=(6, 3, 1)), rng.uniform(0, 5, (6, 3))
    net = jn.Sequential([jn.GRU(2, return_sequences=True), jn.Dense(1)], (None, 2), seed=0, dtype="float64")
    net.backward(jn.MSE().value_and_grad(net.forward(x), y, weights)[1])
    expected = net.gradients()["0.weight_ih"]

    class Gather(jn.Callback):
        def on_step_end(self, run):
            gradients.append(run.net.gradients()["0.weight_ih"])

    trainer = jn.Trainer(net, "mse", jn.SGD(0), **options)
    history = trainer.fit(x, y, sample_weight=weights, batch_size=2, callbacks=[Gather()], progress=False)
    assert_close(np.mean(gradients, 0), expected, 1e-10)
    assert history["loss"][0] == pytest.approx(jn.MSE()(net.predict(x), y, weights))


def test_accumulated_batches_equal_a_larger_one():
    (x, y), nets = blobs(24), [small_classifier(dtype="float64") for _ in range(2)]
    for net, count in zip(nets, (1, 3), strict=True):
        trainer = jn.Trainer(net, optimizer=jn.SGD(0.1, accumulate=count))
        trainer.fit(x, y, batch_size=6 // count, class_weight=[1, 2, 7], progress=False)
    assert_same_state(nets[0].state_dict(), nets[1].state_dict(), 1e-10)


@pytest.mark.parametrize("as_batches", [False, True])
def test_early_stopping_watches_a_loss_with_the_class_weights(as_batches):
    """The weights pull the answer from 0.1 towards 0.5, which makes the plain loss worse at each epoch."""
    net = jn.Sequential([jn.Dense(2)], 1)
    net.load_state_dict({"0.bias": np.log([0.9, 0.1])}, strict=False)
    validation = [(NO_SIGNAL, RARE)] if as_batches else (NO_SIGNAL, RARE)
    options = {"class_weight": "balanced", "validation": validation, "callbacks": [jn.EarlyStopping(1)]}
    history = jn.Trainer(net, optimizer=jn.SGD(0.5)).fit(NO_SIGNAL, RARE, epochs=4, batch_size=200, **options)
    assert len(history["loss"]) == 4
    assert (np.diff(history["val_loss"]) > 0).all()
    expected = jn.CrossEntropy()(net.predict(NO_SIGNAL), RARE, 1 + 8 * RARE)
    assert history["val_weighted_loss"][-1] == pytest.approx(expected, 1e-5)
