"""Settings that could be ignored or misread without a word."""

import copy

import numpy as np
import pytest

import jitnet as jn
from jitnet.training.optim.base import OPTIMIZERS
from tests.support import assert_same_state, blobs, small_classifier

X, Y = blobs()


def fit(trainer, y=Y, **options):
    return trainer.fit(X, y, progress=False, **options)


@pytest.mark.parametrize(("final", "loss", "shape"), [("sigmoid", "bce", (3, 1)), ("softmax", "cross_entropy", (1, 3))])
def test_a_final_activation_is_found_behind_a_change_of_shape(final, loss, shape):
    nets = [jn.Sequential([jn.Dense(3, activation=each), jn.Reshape(shape)], (5,), seed=0) for each in (None, final)]
    histories = [fit(jn.Trainer(net, loss), np.eye(3)[Y].reshape(-1, *shape)) for net in nets]
    assert histories[0] == histories[1]
    np.testing.assert_allclose(nets[0].predict_proba(X), nets[1].predict_proba(X), rtol=1e-5)


def test_a_softmax_over_other_values_than_the_classes_is_refused():
    with pytest.raises(jn.ArgumentError, match="over 3 values"):
        jn.Trainer(jn.Sequential(["softmax", "flatten"], (2, 3)))


def test_the_sigmoid_of_a_multi_label_model_survives_nesting_and_cutting():
    net = small_classifier()
    fit(jn.Trainer(net, "bce"), np.eye(3)[Y])
    for other in (net.up_to(2), jn.Sequential(["identity", net.copy()], (5,))):
        np.testing.assert_array_equal(other.predict_proba(X), net.predict_proba(X))


@pytest.mark.parametrize(
    ("made", "option"), [(jn.LeakyReLU(), "slope"), (jn.Dropout(0.1), "rate"), (jn.Huber(), "delta")]
)
def test_options_are_fixed(made, option):
    with pytest.raises(jn.StateError, match=f"{option} is fixed"):
        setattr(made, option, 0.5)


@pytest.mark.parametrize(
    "made",
    [*(OPTIMIZERS[name]() for name in OPTIMIZERS.built_in_names()), jn.CosineDecay(1), jn.StepDecay(1, 1)],
    ids=repr,
)
def test_an_option_that_is_set_later_is_checked_too(made):
    for option, value in made._options().items():
        if option != "per_layer":
            with pytest.raises(jn.JitnetError, match=option):
                setattr(made, option, -1)
            assert getattr(made, option) == value


def test_the_optimizer_of_one_layer_can_be_changed_between_steps():
    inner, outer = jn.SGD(0.1), jn.SGD(0.1)
    trainers = [
        jn.Trainer(small_classifier(), optimizer=each) for each in (jn.SGD(per_layer={0: inner, 2: inner}), outer)
    ]
    for momentum in (0, 0.9, 0.5, 0):
        inner.momentum = outer.momentum = momentum
        for trainer in trainers * 2:
            trainer.step(X, Y)
    assert_same_state(trainers[0].net.state_dict(), trainers[1].net.state_dict())
    inner.clip_norm = 1
    with pytest.raises(jn.ArgumentError, match="outer optimizer"):
        trainers[0].step(X, Y)


def test_a_shallow_copy_leaves_the_original_whole():
    net, untouched = small_classifier(), small_classifier()
    twin, loose = copy.copy(net), net[0].copy()
    for each in (net, untouched):
        fit(jn.Trainer(each), epochs=2)
    assert_same_state(net.state_dict(), untouched.state_dict())
    assert_same_state(twin.state_dict(), small_classifier().state_dict())
    first, second = (jn.Sequential([layer], 5) for layer in (loose, copy.copy(loose)))
    fit(jn.Trainer(first))
    assert (first.state_dict()["0.bias"].all(), second.state_dict()["0.bias"].any()) == (True, False)


def test_the_rate_is_in_the_history_and_on_the_run():
    rates = []

    class Watch(jn.Callback):
        def on_fit_begin(self, run):
            rates.append(run.lr)

        on_step_end = on_fit_begin

    trainer = jn.Trainer(small_classifier(), optimizer=jn.SGD(jn.ExponentialDecay(1, 0.5)))
    assert fit(trainer, epochs=2, batch_size=45, callbacks=[Watch()])["lr"] == [0.5, 0.125]
    assert rates == [1, 1, 0.5, 0.25, 0.125]


def test_accumulation_refuses_weights_that_differ_between_outputs():
    x = jn.Input(5)
    trainer = jn.Trainer(jn.Graph(x, [jn.Dense(1)(x), jn.Dense(1)(x)]), "mse", jn.SGD(accumulate=2))
    fit(trainer, [Y, Y], sample_weight=Y)
    with pytest.raises(jn.ArgumentError, match="differ between the outputs"):
        fit(trainer, [Y, Y], sample_weight=[Y, 2 - Y])


def test_a_plateau_is_forgotten_on_reset_and_by_a_new_optimizer():
    schedule = jn.ReduceOnPlateau(0.1, patience=0, threshold=0.99)
    trainer = jn.Trainer(small_classifier(), optimizer=jn.SGD(schedule))
    first = fit(trainer, epochs=4)
    assert schedule(0) < 0.1
    assert fit(jn.Trainer(small_classifier(), optimizer=jn.SGD(schedule)), epochs=4) == first
    trainer.optimizer.reset()
    assert schedule(0) == 0.1
    for loss in (1.0, 1.0):
        schedule.observe(loss)
    assert schedule(0) == pytest.approx(0.01)


def test_a_layers_own_rate_wins_over_that_of_its_network():
    states = []
    for rates in ({"0.2": 0.1, "0": 0.0}, {"0": 0.0, "0.2": 0.1}):
        net = jn.Sequential([small_classifier()], (5,), seed=0)
        fit(jn.Trainer(net, optimizer=jn.SGD(per_layer=rates)))
        states.append(net.state_dict())
    assert_same_state(*states)
    assert states[0]["0.2.bias"].all()


def test_nested_networks_can_be_chained_by_hand():
    first, second = small_classifier(), jn.Sequential([jn.BatchNorm(), jn.Dense(2)], (3,), seed=0)
    both = jn.Sequential([first, second], (5,))
    both.backward(both.forward(X, training=True))
    expected, before = both.gradients(), both.predict(X)
    first.backward(second.backward(second.forward(first.forward(X, training=True), training=True)))
    np.testing.assert_allclose(both.gradients()["0.0.weight"], expected["0.0.weight"], rtol=1e-4, atol=1e-4)
    assert (both.predict(X) != before).any()  # the running statistics have moved
    jn.SGD().step(first)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: fit(jn.Trainer(net), validation=0.1, split="last", sample_weight=np.arange(90) < 50), "all 0"),
        (lambda net: fit(jn.Trainer(net), class_weight=[0, 0, 0]), "all 0"),
        (lambda net: jn.Trainer(net, metrics=[lambda y, p: 1, lambda y, p: 2]), "same name"),
        (lambda net: net.freeze(["0"]), "one name or position"),
        (jn.Adam, "first argument is its rate"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(jn.JitnetError, match=message):
        mistake(small_classifier())


def test_check_gradients_takes_a_loss_by_name():
    assert "input" in jn.check_gradients(small_classifier(), X[:3], Y[:3], loss="cross_entropy")
