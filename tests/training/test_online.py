"""OnlineLearner and streams."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitnet as jn
from jitnet.training.optim.base import OPTIMIZERS
from tests.support import assert_close, assert_same_state, blobs, small_classifier
from tests.training.sequences import CELLS, FEATURES, OUTPUTS, assert_same_gradients, data, gradients_of, network, stack

STEPS = 26
BUILT_IN = OPTIMIZERS.built_in_names()
SETTINGS = [{}, {"delay": 2}, {"update_every": 3}, {"algorithm": "bptt", "truncate": 4, "delay": 1, "update_every": 2}]


def stream_for(net):
    x, y, _ = data(net, [STEPS])
    return x[0], y[0]


def target(y):
    return None if np.isnan(y).all() else y


@pytest.mark.parametrize("options", [{}, {"algorithm": "bptt", "truncate": STEPS}])
@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("cell", CELLS)
def test_a_sequence_gives_bptts_gradient(cell, delay, options):
    net = stack(cell)
    xs, ys = stream_for(net)
    ys[STEPS - delay :] = np.nan
    loss, expected = gradients_of(net, xs[None], ys[None], ~np.isnan(ys[None, :, 0]))
    learner = jn.OnlineLearner(net, "mse", jn.SGD(0.0), delay=delay, update_every="sequence", **options)
    for _ in range(2):
        assert_close(learner.run(xs, np.roll(ys, delay, 0)), net.predict(xs[None])[0])
        steps_before = learner.optimizer._state.steps
        learner.end_sequence()
        assert learner.optimizer._state.steps == steps_before + 1
        assert_same_gradients((loss, net.gradients()), (loss, expected))


def test_truncation_goes_back_k_steps_from_each_target():
    net = network([jn.GRU(4), jn.Dense(OUTPUTS)])
    xs, y = stream_for(stack("gru"))[0], np.ones(OUTPUTS)
    expected = gradients_of(net, xs[None], y[None], truncate=4)
    learner = jn.OnlineLearner(net, "mse", jn.SGD(0.0), "bptt", truncate=4)
    learner.run(xs)
    assert_same_gradients((learner.learn(y), net.gradients()), expected)


def test_updates_at_each_step_match_a_plain_rtrl():
    net, (xs, ys) = network([jn.RNN(OUTPUTS)]), stream_for(stack("gru"))
    w, learner = net.state_dict(), jn.OnlineLearner(net, "mse", jn.SGD(0.1))
    w = np.column_stack(list(w.values()))
    h, s = np.zeros(OUTPUTS), np.zeros((OUTPUTS, *w.shape))
    for x, y in zip(xs, ys, strict=True):
        given = np.r_[x, h, 1, 1]
        h = np.tanh(w @ given)
        s = (1 - h**2)[:, None, None] * (np.tensordot(w[:, FEATURES:-2], s, 1) + np.eye(OUTPUTS)[..., None] * given)
        assert_close(learner.step(x, target(y)), h)
        if target(y) is not None:
            w = w - 0.1 * np.tensordot(2 * (h - y) / OUTPUTS, s, 1)
            assert learner.last_loss == pytest.approx(np.mean((h - y) ** 2))
    assert_close(np.column_stack(list(net.state_dict().values())), w)


@pytest.mark.parametrize("options", SETTINGS)
def test_step_learn_and_run_are_the_same(options):
    learners = [jn.OnlineLearner(stack("lstm", dtype="float32"), "huber", jn.Adam(0.01), **options) for _ in range(3)]
    xs, ys = stream_for(learners[0].net)
    expected = learners[0].run(xs, ys)
    for x, y, prediction in zip(xs, ys, expected, strict=True):
        np.testing.assert_array_equal(learners[1].step(x, target(y)), prediction)
        np.testing.assert_array_equal(learners[2].step(list(x)), prediction)
        if target(y) is not None:
            np.testing.assert_equal(learners[2].learn(y), learners[1].last_loss)
    for learner in learners[1:]:
        assert_same_state(learner.net.state_dict(), learners[0].net.state_dict())


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_feed_forward_network_learns_as_in_a_trainer(name, every, tmp_path):
    (x, y), nets = blobs(12), [small_classifier(dtype="float64") for _ in range(2)]
    jn.Trainer(nets[0], optimizer=name).fit(x, y, batch_size=every, shuffle=False, progress=False)
    learner = jn.OnlineLearner(nets[1], "cross_entropy", name, update_every=every)
    learner.run(x[:5], y[:5])
    learner.save(tmp_path / "learner")
    learner = jn.OnlineLearner.load(tmp_path / "learner")
    for sample, label in zip(x[5:], y[5:], strict=True):
        expected = learner.net.predict(sample[None])[0]
        assert_close(learner.step(sample, label), expected)
    assert_same_state(learner.net.state_dict(), nets[0].state_dict(), 1e-10)


def test_predictions_come_without_dropout_and_with_the_final_softmax():
    net = network(
        [jn.Embedding(5, 4), jn.Dropout(0.5), jn.GRU(4, return_sequences=True), jn.Dense(5), jn.Softmax()], (None,)
    )
    tokens = np.arange(STEPS) % 5
    learner = jn.OnlineLearner(net, "cross_entropy", jn.SGD(0.0))
    assert_close(np.array([learner.step(token, 1) for token in tokens]), net.predict(tokens[None])[0])


@pytest.mark.parametrize("how", ["file", "pickle", "deepcopy"])
@pytest.mark.parametrize("options", SETTINGS)
def test_resumes_exactly(options, how, tmp_path):
    layers = [jn.LRU(5, return_sequences=True), jn.Dropout(0.2), jn.LSTM(6), jn.Dense(OUTPUTS)]
    optimizer = jn.AdamW(jn.CosineDecay(0.01, 20), clip_norm=1, per_layer={-1: jn.SGD(0.1, 0.9)})
    learner = jn.OnlineLearner(network(layers, dtype="float32"), jn.Huber(0.5), optimizer, **options)
    xs, ys = stream_for(stack("gru"))
    learner.run(xs[:11], ys[:11])
    learner.save(tmp_path / "learner")
    assert_same_state(jn.load(tmp_path / "learner").state_dict(), learner.net.state_dict())
    twin = {
        "file": lambda: jn.OnlineLearner.load(tmp_path / "learner"),
        "pickle": lambda: pickle.loads(pickle.dumps(learner)),
        "deepcopy": lambda: copy.deepcopy(learner),
    }[how]()
    assert twin.learn([1, 2]) == learner.learn([1, 2])
    np.testing.assert_array_equal(twin.run(xs[11:], ys[11:]), learner.run(xs[11:], ys[11:]))
    assert_same_state(twin.net.state_dict(), learner.net.state_dict())


def test_a_rate_that_is_a_function_must_be_given_again(tmp_path):
    jn.OnlineLearner(stack("gru"), "mse", jn.SGD(lambda step: 0.1)).save(tmp_path / "learner")
    with pytest.raises(jn.FileFormatError, match="Pass one as optimizer="):
        jn.OnlineLearner.load(tmp_path / "learner")
    assert jn.OnlineLearner.load(tmp_path / "learner", jn.SGD(lambda step: 0.1)).steps == 0


@pytest.mark.parametrize("options", SETTINGS)
def test_a_bad_sample_changes_nothing(options):
    clean, troubled = (jn.OnlineLearner(stack("gru", dtype="float32"), **options) for _ in range(2))
    xs, ys = stream_for(clean.net)
    for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
        calls = [
            (x * np.nan, None),
            (x * 1e300, None),
            (x[:2], None),
            (x[None], None),
            ("a", None),
            (x, [1, np.inf]),
            (x, 1),
        ]
        for call in calls + [(x, [1e30, 0])] * (index > 2):
            with pytest.raises(jn.JitnetError):
                troubled.step(*call)
        with pytest.raises(jn.DataError, match="pass None"):
            troubled.step(xs[0], [np.nan, np.nan])
        with pytest.raises(jn.DataError, match=r"ys\[1, 0\] is nan"):
            troubled.run(xs[:2], [[0, 0], [np.nan, 0]])
        np.testing.assert_array_equal(troubled.step(x, target(y)), clean.step(x, target(y)))
    assert_same_state(troubled.net.state_dict(), clean.net.state_dict())
    assert troubled.steps == STEPS


def test_an_input_that_would_overflow_the_state_is_refused():
    net = jn.Sequential([jn.RNN(2, nonlinearity="relu")], (None, 3))
    net.load_state_dict({"0.weight_ih": np.ones((2, 3))}, strict=False)
    learner = jn.OnlineLearner(net)
    with pytest.raises(jn.DataError, match="overflow"):
        learner.step([3e38] * 3)
    assert learner.step([1, 1, 1]).tolist() == [3, 3]


@pytest.mark.parametrize("every", [1, 2])
def test_exploding_sensitivities_leave_the_weights_intact(every):
    net = jn.Sequential([jn.RNN(2)], (None, 1))
    net.load_state_dict({"0.weight_hh": 3 * np.eye(2)}, strict=False)  # an unstable rest at zero
    learner, before = jn.OnlineLearner(net, update_every=every), net.state_dict()
    learner.run(np.zeros(100))
    with pytest.raises(jn.DivergenceError, match="sensitivities"):
        learner.run([0, 0], np.ones((2, 2)))
    assert_same_state(net.state_dict(), before)
    learner.run([0, 0], np.ones((2, 2)))
    assert np.isfinite(net.predict([[[1]]])).all()


def test_freezing_in_mid_stream_leaves_the_other_gradients_exact():
    net = stack("gru")
    xs, y = stream_for(net)[0], np.ones(OUTPUTS)
    learner, last = jn.OnlineLearner(net, "mse", jn.SGD(0.0)), np.arange(STEPS) == STEPS - 1
    learner.run(xs[:13])
    net.freeze(0, 1, 2)
    learner.run(xs[13:])
    actual = learner.learn(y), net.gradients()
    assert_same_gradients(actual, gradients_of(net, xs[None], np.ones((1, STEPS, OUTPUTS)), last[None]))


def test_a_huge_truncation_goes_all_the_way_back():
    net, xs, y = network([jn.LRU(OUTPUTS)]), np.random.default_rng(0).normal(size=(150, FEATURES)), np.ones(OUTPUTS)
    expected = gradients_of(net, xs[None], y[None])
    learner = jn.OnlineLearner(net, "mse", jn.SGD(0.0), "bptt", truncate=10**9)
    assert_same_gradients(gradients_of(net, xs[None], y[None], truncate=10**9), expected)
    learner.run(xs)
    assert_same_gradients((learner.learn(y), net.gradients()), expected)


def test_one_output_may_go_without_a_target():
    x = jn.Input((None, 1))
    net = jn.Graph(x, [jn.Dense(1, name=name)(jn.GRU(2)(x)) for name in "ab"], seed=0)
    learner = jn.OnlineLearner(net, "mse", jn.SGD(0.0))
    learner.step(1, [5, None])
    assert net.gradients()["a.bias"].any() > net.gradients()["b.bias"].any()
    learner.run([1], [[np.nan], [5]])
    assert net.gradients()["a.bias"].any() < net.gradients()["b.bias"].any()


def test_reset_and_a_new_thread_count():
    learner = jn.OnlineLearner(stack("lstm"))
    xs, ys = stream_for(learner.net)
    learner.run(xs, ys)
    learner.reset()
    with pytest.raises(jn.StateError, match="Call step"):
        learner.learn(ys[0])
    fresh = jn.OnlineLearner(learner.net.copy())
    learner.optimizer.reset()
    expected, first = fresh.run(xs, ys), learner.run(xs[:6], ys[:6])
    jn.set_threads(jn.get_threads() + 1)
    assert_close(np.vstack([first, learner.run(xs[6:], ys[6:])]), expected)


def test_refusals():
    with pytest.raises(jn.ArgumentError, match="needs truncate"):
        jn.OnlineLearner(stack("gru"), algorithm="bptt")
    with pytest.raises(jn.ArgumentError, match="looks ahead"):
        network([jn.Bidirectional(jn.GRU(2))]).stream()


@pytest.mark.parametrize("cell", CELLS)
def test_streams_are_independent_on_any_thread(cell):
    net, xs = stack(cell), np.random.default_rng(0).normal(size=(8, 100, FEATURES))

    def follow(sequence):
        stream = net.stream()
        stream.step(sequence[0])
        stream.reset()
        first, fork = stream.step(sequence[0]), stream.copy()
        stream.step(sequence[0])
        return [first, *map(fork.step, sequence[1:])]

    with ThreadPoolExecutor(8) as pool:
        assert_close(np.array(list(pool.map(follow, xs))), net.predict(xs))
