"""No use of the interface touches memory outside its arrays."""

import contextlib

import numba
import numpy as np
import pytest

import jitnet as jn
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels import copies
from tests.support import blobs, guarded_memory, small_classifier

# No argument can be one of these.
NONSENSE = [
    "text", [[1, 2], [3]], {"x": 1}, np.ones((4, 0)), np.ones((4, 0, 2)), np.ones((4, 4, 2, 1)),
    np.ones((4, 4), complex), [np.ones((2, 2)), np.ones((0, 2))] * 2,
]  # fmt: skip
# Nor these, except in the passes that hand on what they are given
NOT_FINITE = [np.full(4, np.nan), np.full((4, 4), np.inf)]
# Each of these suits some argument of some network, or nearly does.
STRANGE = [
    None, 3, [], [[]], np.ones(()), np.ones((0, 4)), np.ones((0, 4, 2)), np.ones(4), np.ones((4, 1)), np.ones((4, 4)),
    np.ones((3, 4, 2)), np.ones((4, 5, 2)), np.zeros(4), np.full(4, -1), np.full(4, 2**40), np.full(4, 0.5),
    np.full((4, 4), -1), np.full((4, 4), 2**63, np.uint64), np.ones((4, 4), ">f4"), np.ones((4, 4), np.float16),
    np.ones((4, 4), bool), np.ones((4, 8))[::-1, ::2], np.broadcast_to(1.0, (4, 4)),
]  # fmt: skip
NETWORKS = {
    "dense": ([{"type": "dense", "units": 3}], (4,)),
    "tokens": ([{"type": "embedding", "vocabulary": 3, "size": 2}, {"type": "gru", "units": 3}], (None,)),
    "signal": ([{"type": "conv1d", "filters": 3, "kernel_size": 2}, "batch_norm", "global_avg_pool"], (4, 2)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_strange_arguments_work_or_get_a_clear_error(name):
    layers, shape = NETWORKS[name]
    x, y, accepted = np.ones((4, 4, *shape[1:])), np.arange(4) % 3, []
    with guarded_memory():
        net = jn.Sequential(layers, shape)
        trainer = jn.Trainer(net)
        calls = [
            net.predict,
            net.load_state_dict,
            net.set_gradients,
            lambda given: (net.forward(x), net.backward(given)),
            lambda given: net.predict(x, lengths=given),
            lambda given: net.predict(x, batch_size=given),
            lambda given: net.stream().step(given),
            lambda given: trainer.step(given, y),
            lambda given: trainer.step(x, given),
            lambda given: trainer.step(x, y, given),
            lambda given: trainer.step(x, y, lengths=given),
            lambda given: trainer.evaluate(given),
            lambda given: trainer.fit(x, y, validation=given, progress=False),
            lambda given: trainer.fit(x, y, class_weight=given, progress=False),
            lambda given: trainer.fit(x, y, validation=0.5, groups=given, progress=False),
            lambda given: jn.CrossEntropy().value_and_grad(np.ones((4, 3)), given),
            lambda given: jn.OnlineLearner(net.copy(), "cross_entropy", "sgd").step(given, 0),
        ]
        handing_on = [net.forward, lambda given: jn.CrossEntropy().value_and_grad(given, y)]
        for number, call in enumerate([*calls, *handing_on]):
            for given in [*STRANGE, *NOT_FINITE]:
                with contextlib.suppress(jn.JitnetError):
                    call(given)
            for given in NONSENSE + NOT_FINITE * (call in calls):
                with contextlib.suppress(jn.JitnetError):
                    call(given)
                    accepted.append((number, given))
        assert np.isfinite(net.predict(x)).all()
    assert not accepted


@pytest.mark.parametrize("value", [-(2**30), 3, 2**30])
def test_indices_that_change_after_they_were_checked(value):
    """`fit` reads the caller's arrays where they lie, and a callback may write to them."""

    class Spoils(jn.Callback):
        def on_epoch_end(self, run):
            x[...], y[...] = value, value

    x, y = np.ones((40, 4), np.int32), np.ones(40, np.int32)
    for vocabulary in (3, 300):
        x[...] = y[...] = 1
        with guarded_memory():
            net = jn.Sequential([jn.Embedding(vocabulary, 2), "flatten", jn.Dense(3)], 4)
            with contextlib.suppress(jn.DivergenceError):
                jn.Trainer(net).fit(x, y, epochs=2, callbacks=[Spoils()], progress=False)
        assert all(np.isfinite(each).all() for each in net.state_dict().values())


class Centre(jn.CustomLayer):
    mean = jn.Parameter(2, lambda rng, shape: np.zeros(shape), learned=False)

    def make_parameters(self, shape):
        return {"mean": self.mean}

    def forward(self, x, training):
        mean = self.parameters["mean"]
        if training and not mean.frozen:
            mean.value = x.mean(0)
        return x - mean.value, None

    def backward(self, saved, dy):
        return dy, {}


def test_assigning_to_a_parameter_copies_into_its_array():
    net = jn.Sequential([Centre(), Centre()], 2)
    net.forward([[1, 2], [3, 6]], training=True)
    net.freeze().forward([[9, 9]], training=True)
    assert {key: value.tolist() for key, value in net.state_dict().items()} == {"0.mean": [2, 4], "1.mean": [0, 0]}
    with pytest.raises(jn.ShapeError, match=r"shape \(2,\)"):
        net[0].parameters["mean"].value = np.zeros(1)


@pytest.mark.parametrize(
    "members",
    [
        {"output_shape": lambda self, shape: (-2,)},
        {"output_shape": lambda self, shape: None},
        {"make_parameters": lambda self, shape: {"mean": np.zeros(2)}},
        {"make_parameters": lambda self, shape: {"mean": jn.Parameter((-2, -1), lambda rng, shape: 0)}},
        {"make_parameters": lambda self, shape: {"mean": jn.Parameter(2, np.zeros)}},
    ],
)
def test_a_custom_layer_that_declares_nonsense(members):
    with pytest.raises(jn.JitnetError):
        jn.Sequential([type("Odd", (Centre,), members)()], 2)


def test_a_name_is_fixed_within_a_network():
    layer = jn.Dense(1)
    layer.name = "head"
    assert list(jn.Sequential([layer], 1).state_dict()) == ["head.weight", "head.bias"]
    with pytest.raises(jn.StateError, match="name is fixed"):
        layer.name = "tail"


def test_optimizer_state_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("jitnet.core.memory_limit.memory_limit", lambda: 1.1e8)
    net, x = jn.Sequential([jn.Dense(3000)], 3000), np.ones((1, 3000))
    with pytest.raises(jn.TooLargeError, match="optimizer's state"):
        jn.Trainer(net, "mse", "adam").step(x, x)
    with pytest.raises(jn.TooLargeError, match="system refused"):
        aligned_zeros(2**60, np.uint8)


def test_a_node_has_no_truth_value():
    x = jn.Input(2)
    for node in (x, jn.Dense(1)(x), x + 1):
        with pytest.raises(jn.ArgumentTypeError, match="is not None"):
            bool(node)


def test_what_cannot_fit_is_refused():
    with pytest.raises(jn.TooLargeError, match="parameters"):
        jn.Sequential([jn.Dense(10**7)], 10**7)
    with pytest.raises(jn.TooLargeError, match="smaller batch"):
        jn.Sequential([jn.Upsample(10**4), "tanh", "global_avg_pool"], (1, 1000)).forward(
            np.ones((10**5, 1, 1000), np.uint8)
        )


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
def test_the_bounds_checks_catch_a_stray_index():
    plan = Plan(ParameterStore([], np.dtype("float32")), 1, 1, training=False)
    plan.each(copies.copy, plan.tensor((3,)), plan.tensor((2,)))
    with pytest.raises(jn.StateError, match="raised"):
        plan.link()[0].run(1)


def test_backward_before_forward():
    with pytest.raises(jn.StateError, match="forward first"):
        small_classifier().backward(blobs()[0][:, :3])


def test_many_categories_are_not_taken_for_a_giant_shape():
    assert jn.Sequential([jn.OneHot([100] * 40)], 40).predict(np.zeros((1, 40))).shape == (1, 4000)


def test_a_free_length_is_not_taken_for_a_giant_one():
    assert jn.Sequential(
        [jn.Conv3D(4, 3, padding=1), jn.MaxPool3D(2), jn.Dense(2)], (None, 128, 128, 3)
    ).output_shape == (None, 64, 64, 2)
