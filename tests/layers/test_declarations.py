"""What the rest of jitnet does with a layer that it knows only by what it declares."""

import numpy as np
import pytest

import jitnet as jn
from jitnet.core.compile import kernel
from jitnet.kernels import copies
from jitnet.layers.base import Layer
from jitnet.ops.nodes import TimeUse
from tests.support import assert_close, random_values


@kernel
def keep_last_step(x, lengths, before, after):
    for sample in range(len(x)):
        last = (lengths[sample, 0] - 1) * after.shape[1]
        for i in range(after.shape[1]):
            after[sample, i] = x[sample, last + i] if last >= 0 else before[sample, i]


class Delay(Layer):
    """Gives the step before. CONTRIBUTING.md walks through it."""

    def _time_use(self, *shapes):
        return TimeUse.PAST

    def _output_shape(self, *shapes):
        self._features = shapes[0][-1]
        return shapes[0]

    @property
    def _state_shape(self):
        return 1, self._features

    def _trace(self, plan, x):
        steps, features = x.shape
        y, rows, first = plan.zeros(x.shape), np.arange(steps) * features, np.zeros(1, np.int64)
        plan.each(copies.copy_rows, x, rows[:-1], y, rows[1:], features)
        if plan.carry:
            before, after = plan.carry.take(features)
            plan.each(copies.copy_rows, before, first, y, first, features)
            plan.each(keep_last_step, x, x.lengths, before, after)

        def backward(dy):
            dx = plan.zeros(x.shape)
            plan.each(copies.copy_rows, dy, rows[1:], dx, rows[:-1], features)
            return [dx]

        return y, backward


class Forgetful(Delay):
    _state_shape = None


def test_a_layer_with_a_declared_state_streams():
    net = jn.Sequential([jn.Dense(3), Delay(), jn.GRU(4, return_sequences=True), Delay()], (None, 2), seed=0)
    x, stream = random_values(np.random.default_rng(0), (7, 2)), net.stream()
    assert_close(np.array([stream.step(each) for each in x]), net.predict(x[None])[0])
    jn.check_gradients(net)


def test_it_can_be_trained_in_windows():
    net, rng = jn.Sequential([jn.Dense(3), Delay(), jn.GRU(1)], (None, 2), seed=0), np.random.default_rng(0)
    x, y = [random_values(rng, (steps, 2)) for steps in (2, 7, 9)], np.ones((3, 1))
    assert jn.Trainer(net, "mse", truncate=3).evaluate(x, y) == pytest.approx(jn.Trainer(net, "mse").evaluate(x, y))


@pytest.mark.parametrize(
    "use",
    [
        lambda net: net.stream(),
        lambda net: jn.Trainer(net, "mse", truncate=2),
        lambda net: jn.OnlineLearner(net, "mse", "sgd"),
    ],
)
def test_one_that_looks_at_the_past_without_a_state_is_refused(use):
    with pytest.raises(jn.ArgumentError, match=r"\(Forgetful\), which looks at past steps but carries no state"):
        use(jn.Sequential([Forgetful(), jn.Dense(1)], (None, 2)))


def test_rtrl_refuses_a_state_without_derivatives():
    with pytest.raises(jn.ArgumentError, match="no derivatives for the state of layer '1'"):
        jn.Trainer(jn.Sequential([jn.Dense(2), Delay()], (None, 2)), "mse", algorithm="rtrl")
