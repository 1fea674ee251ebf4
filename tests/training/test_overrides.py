"""Methods that a subclass replaces are used in training, or else training refuses them."""

import numpy as np
import pytest

import jitnet as jn
from jitnet.kernels import reductions
from jitnet.training.optim import saving
from tests.support import assert_same_state, blobs, small_classifier

X, Y = blobs(20)


def tripled(base):
    class Tripled(base):
        def value_and_grad(self, output, y, sample_weight=None):
            value, gradient = super().value_and_grad(output, y, sample_weight)
            return 3 * value, 3 * gradient

    return Tripled()


def assert_trains_like_a_loss_weight(make_net, base, x, y, fit, **options):
    trainers = [
        jn.Trainer(make_net(), loss, jn.SGD(0.01), loss_weights=[weight], **options)
        for loss, weight in ((tripled(base), 1), (base(), 3))
    ]
    own, expected = (each.fit(x, y, epochs=2, batch_size=3, progress=False, **fit) for each in trainers)
    assert own["loss"] == pytest.approx(expected["loss"])
    assert trainers[0].evaluate(x, y) == pytest.approx(trainers[1].evaluate(x, y))
    assert_same_state(trainers[0].net.state_dict(), trainers[1].net.state_dict(), 1e-10)


@pytest.mark.parametrize("fit", [{}, {"sample_weight": np.arange(20) // 7}])
@pytest.mark.parametrize(("base", "y"), [(jn.CrossEntropy, Y), (jn.MSE, X[:, :3])])
def test_a_loss_with_its_own_value_and_grad(base, y, fit):
    assert_trains_like_a_loss_weight(lambda: small_classifier(dtype="float64"), base, X, y, fit)


def recurrent():
    return jn.Sequential([jn.GRU(2, return_sequences=True), jn.Dense(3)], (None, 5), seed=0, dtype="float64")


@pytest.mark.parametrize("options", [{}, {"truncate": 2}, {"algorithm": "rtrl"}])
def test_such_a_loss_on_sequences_of_different_lengths(options):
    x, y = (np.split(each, [3, 8, 9, 15]) for each in (X, Y))
    assert_trains_like_a_loss_weight(recurrent, jn.CrossEntropy, x, y, {}, **options)


def test_such_a_loss_online():
    own = jn.OnlineLearner(recurrent(), tripled(jn.MSE), jn.SGD(0.01))
    expected = jn.OnlineLearner(recurrent(), "mse", jn.SGD(0.03))
    np.testing.assert_allclose(own.run(X, X[:, :3]), expected.run(X, X[:, :3]), 1e-9)


def test_such_a_loss_diverges_like_any_other():
    with pytest.raises(jn.DivergenceError):
        jn.Trainer(jn.Sequential([jn.Dense(5)], 5), tripled(jn.MSE), jn.SGD(1e9)).fit(X, X, epochs=9, progress=False)


def test_a_schedule_with_its_own_call():
    class Late(jn.Constant):
        def __call__(self, step):
            return super().__call__(step) * (step >= 20)

    trainer = jn.Trainer(small_classifier(), optimizer=jn.SGD(Late(0.1)))
    trainer.fit(X, Y, batch_size=1, progress=False)
    assert_same_state(trainer.net.state_dict(), small_classifier().state_dict())


def test_methods_that_training_cannot_call_are_refused():
    class Doubling(jn.Sequential):
        def forward(self, x, training=False):
            return 2 * super().forward(x, training)

    class Idle(jn.SGD):
        def step(self, net):
            pass

    for net in (Doubling([jn.Dense(3)], 5), jn.Sequential([Doubling([jn.Dense(3)], 5)], 5)):
        with pytest.raises(jn.ArgumentError, match="Doubling replaces forward"):
            jn.Trainer(net)
    with pytest.raises(jn.ArgumentError, match="Idle replaces step"):
        jn.OnlineLearner(small_classifier(), optimizer=Idle())
    with pytest.raises(jn.ArgumentError, match="Idle replaces step"):
        jn.SGD(per_layer={"0": Idle()})


class SGDThatSumsItsRows(jn.SGD):
    def _trace(self, plan, group):
        super()._trace(plan, group)
        gradient = group.parameters["0.weight"].gradient
        plan.defer(reductions.add_column_sums, 1, gradient, group.state.array(plan, "sums", gradient.shape[1:]))


def test_an_optimizer_traces_its_own_calls_and_its_shaped_state_is_saved():
    def trainer():
        return jn.Trainer(jn.Sequential([jn.Dense(3)], 5, seed=0), optimizer=SGDThatSumsItsRows(0.1))

    first, second, expected = trainer(), trainer(), 0
    for _ in range(2):
        first.step(*blobs())
        expected += first.net.gradients()["0.weight"].sum(1)
    arrays, contents = saving.optimizer_state(first.optimizer, first.net)
    saving.restore_optimizer(second.optimizer, second.net, arrays, contents)
    second.step(*blobs())
    np.testing.assert_allclose(
        second.optimizer._state.shaped["sums"], expected + second.net.gradients()["0.weight"].sum(1), 1e-4
    )
