import copy
import io
import re
import sys

import numpy as np
import pytest

import jitnet as jn
from jitnet.core import native
from jitnet.training.progress import Progress
from tests.layers.cases import run_reference
from tests.reference import losses
from tests.support import assert_same_state, blobs, small_classifier

X, Y = blobs()


def fit(trainer, x=X, y=Y, **options):
    return trainer.fit(x, y, progress=False, **options)


def still(**options):
    return jn.Trainer(small_classifier(), optimizer=jn.SGD(0.0), **options)


def with_value(array, index, value):
    changed = array.astype(float)
    changed[index] = value
    return changed


@pytest.mark.parametrize("threads", [1, 3])
def test_fit_matches_a_loop_in_numpy(threads):
    jn.set_threads(threads)
    layers = [jn.Conv2D(5, 3), "relu", jn.MaxPool2D(2), "batch_norm", "flatten", jn.Dense(3)]
    net = jn.Sequential(layers, (12, 12, 2), seed=0, dtype="float64")
    x = np.random.default_rng(0).normal(size=(90, 12, 12, 2))
    weights, total = net.state_dict(), 0.0
    for start in range(0, 90, 16):
        logits, backward = run_reference(net, weights, x[start : start + 16], True)
        loss, dy = losses.value_and_grad("cross_entropy", logits, Y[start : start + 16])
        weights |= {key: weights[key] - 0.1 * gradient for key, gradient in backward(dy)[1].items()}
        total += loss * len(dy)
    history = fit(jn.Trainer(net, optimizer=jn.SGD(0.1)), x, batch_size=16, shuffle=False)
    assert history["loss"] == pytest.approx([total / 90], rel=1e-8)
    for key in net.gradients():
        np.testing.assert_allclose(net.state_dict()[key], weights[key], atol=1e-8)


def test_it_learns():
    history = fit(jn.Trainer(small_classifier(), optimizer=jn.Adam(0.02)), epochs=20, validation=blobs(seed=1))
    assert {name: len(values) for name, values in history.items()} == dict.fromkeys(
        ["loss", "accuracy", "val_loss", "val_accuracy", "lr"], 20
    )
    assert history["val_accuracy"][-1] > 0.95


def test_step_returns_the_loss_before_the_update():
    trainer = jn.Trainer(small_classifier(), optimizer=jn.SGD(0.1))
    before = trainer.evaluate(X, Y)["loss"]
    assert trainer.step(X, Y) == pytest.approx(before)
    assert trainer.evaluate(X, Y)["loss"] < before


@pytest.mark.parametrize("weights", [None, np.arange(90) // 30])
@pytest.mark.parametrize("batch_size", [1, 7, 89, 1000])
def test_epoch_figures_count_each_sample_once(batch_size, weights):
    trainer = still()
    logits = trainer.net.predict(X).astype(float)
    loss = losses.value_and_grad("cross_entropy", logits, Y, weights)[0]
    accuracy = np.average(logits.argmax(1) == Y, weights=weights)
    history = fit(trainer, batch_size=batch_size, sample_weight=weights, validation=(X, Y, weights))
    assert [values[0] for name, values in history.items() if name != "lr"] == pytest.approx(
        [loss, accuracy] * 2, rel=1e-5
    )


def test_the_seed_fixes_the_bits_and_two_fits_equal_one():
    def train(seed, *epochs):
        net = jn.Sequential([jn.Dense(64), jn.Dropout(0.5), jn.Dense(3)], (5,), seed=0)
        trainer = jn.Trainer(net, seed=seed)
        for count in epochs:
            fit(trainer, epochs=count, validation=0.2)
        return net.state_dict()

    assert_same_state(train(1, 4), train(1, 1, 3))
    assert (train(1, 4)["0.weight"] != train(2, 4)["0.weight"]).any()


def test_a_copied_trainer_carries_on_alike():
    trainer = jn.Trainer(small_classifier())
    fit(trainer)
    twin = copy.deepcopy(trainer)
    assert fit(twin) == fit(trainer)


def test_the_split_is_stratified_and_held_out():
    y, trainer = np.repeat([0, 1, 2], [70, 19, 1]), still()
    history = fit(trainer, y=y, validation=0.2)
    held = trainer.validation_rows
    assert np.bincount(y[held], minlength=3).tolist() == [14, 4, 0]
    assert history["val_loss"][0] == pytest.approx(trainer.evaluate(X[held], y[held])["loss"])
    assert history["loss"][0] == pytest.approx(trainer.evaluate(np.delete(X, held, 0), np.delete(y, held))["loss"])


def test_splits_that_do_not_leak():
    trainer, groups = still(), np.array([f"customer {row % 10}" for row in range(90)])
    fit(trainer, validation=0.1, split="last")
    assert trainer.validation_rows.tolist() == list(range(81, 90))
    fit(trainer, validation=0.2, groups=groups)
    assert len(trainer.validation_rows) == 18
    assert len(set(groups[trainer.validation_rows])) == 2


@pytest.mark.parametrize("class_weight", ["balanced", [0.5, 1.5, 3], {0: 1 / 3, 2: 2}])
def test_class_weights_count_in_training_only(class_weight):
    y, trainer = np.repeat([0, 1, 2], [60, 20, 10]), still()
    history, plain = fit(trainer, y=y, class_weight=class_weight, validation=(X, y)), trainer.evaluate(X, y)
    assert history["loss"][0] == pytest.approx(trainer.evaluate(X, y, np.array([1, 3, 6])[y])["loss"], rel=1e-5)
    assert (history["val_loss"][0], history["accuracy"][0]) == pytest.approx((plain["loss"], plain["accuracy"]))


def test_an_iterable_of_batches_equals_arrays():
    batches = [(X[start : start + 32], Y[start : start + 32]) for start in range(0, 90, 32)]
    first, second = (jn.Trainer(small_classifier(), optimizer=jn.Adam(jn.OneCycle(0.1))) for _ in range(2))
    expected = fit(first, epochs=2, shuffle=False, validation=(X, Y))
    for name, values in fit(second, batches, None, epochs=2, validation=batches).items():
        assert values == pytest.approx(expected[name], rel=1e-5)
    assert len(fit(still(), iter(batches), None)["loss"]) == 1
    with pytest.raises(jn.ArgumentError, match="used up after one epoch"):
        fit(still(), iter(batches), None, epochs=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:, :4]}, r"x must have shape \(n, 5\), got \(90, 4\)"),
        ({"x": X[0]}, "batch axis"),
        ({"x": with_value(X, (89, 2), np.nan)}, r"finite float32 numbers, but x\[89, 2\] is nan"),
        ({"x": with_value(X, (89, 2), -np.inf)}, r"x\[89, 2\] is -inf"),
        ({"x": with_value(X, (89, 2), 1e39)}, r"x\[89, 2\] is 1e\+39"),
        ({"x": X.astype(str)}, "got text"),
        ({"x": X + 1j}, "complex"),
        ({"x": [[1, 2], [3]]}, "rectangular"),
        ({"x": np.ma.masked_greater(X, 3)}, "masked"),
        ({"x": X[:0], "y": Y[:0]}, "x is empty"),
        ({"y": None}, "y is missing"),
        ({"y": Y[:89]}, "y must have 90 samples, as x has, got 89"),
        ({"y": with_value(Y, 89, 3)}, r"from 0 to 2, but y\[89\] is 3"),
        ({"y": Y - 1}, r"y\[0\] is -1"),
        ({"y": with_value(Y, 89, 0.5)}, r"y\[89\] is 0.5"),
        ({"y": with_value(Y, 89, np.nan)}, r"y\[89\] is nan"),
        ({"y": np.eye(4)[Y]}, r"y must have shape \(n,\) for class indices"),
        ({"validation": (X, Y + 1)}, r"validation y\[2\] is 3"),
        ({"validation": (X[:, :2], Y)}, "validation x must have shape"),
        ({"validation": 1.5}, "validation must be above 0 and below 1"),
        ({"validation": X}, "validation must be a fraction"),
        ({"sample_weight": np.ones(3)}, r"sample_weight must have shape \(90,\)"),
        ({"sample_weight": -np.ones(90)}, "at least 0"),
        ({"sample_weight": np.zeros(90)}, "all are 0"),
        ({"class_weight": [1, 2]}, "classes 0 to 2"),
        ({"groups": Y}, "validation=0.1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
    ],
)
def test_bad_input_is_named_before_any_weight_changes(arguments, message):
    net = small_classifier()
    before = net.state_dict()
    with pytest.raises(jn.JitnetError, match=message) as caught:
        fit(jn.Trainer(net), **arguments)
    assert isinstance(caught.value, ValueError | TypeError)
    assert_same_state(net.state_dict(), before)


def test_divergence_names_its_step_and_makes_no_update_there():
    def diverging():
        return jn.Trainer(jn.Sequential([jn.Dense(1)], (5,), seed=0), "mse", jn.SGD(10.0))

    trainer, stepped = diverging(), diverging()
    with pytest.raises(jn.DivergenceError) as caught:
        fit(trainer, batch_size=2, shuffle=False)
    step = int(re.search(r"at step (\d+)", str(caught.value))[1])
    for rows in np.arange(2 * step - 2).reshape(-1, 2):
        stepped.step(X[rows], Y[rows])
    with pytest.raises(jn.DivergenceError, match=f"at step {step}\\."):
        stepped.step(X[2 * step - 2 : 2 * step], Y[2 * step - 2 : 2 * step])
    assert_same_state(trainer.net.state_dict(), stepped.net.state_dict())
    assert np.isfinite(trainer.net.state_dict()["0.weight"]).all()


def test_divergence_in_the_very_last_update_is_noticed():
    with pytest.raises(jn.DivergenceError, match="weights are not finite after step 1"):
        fit(jn.Trainer(jn.Sequential([jn.Dense(1)], (5,), seed=0), "mse", jn.SGD(1e38)), 100 * X, batch_size=90)


def test_progress_is_plain_lines_off_a_terminal_and_says_when_it_compiles(capsys):
    @jn.activation(lambda x: 2)
    def NeverCached(x):
        return 2 * x

    also_told = []
    with native.on_compile(lambda: also_told.append(True)):
        jn.Trainer(jn.Sequential([jn.Dense(3), NeverCached()], (5,))).fit(X, Y, epochs=2, validation=0.2)
    assert also_told
    out, err = capsys.readouterr()
    compiling, first, second = err.splitlines()
    assert not out
    assert compiling.startswith("Compiling")
    assert re.fullmatch(
        r"Epoch 1/2  loss [\d.]+ .* val_accuracy [\d.]+  lr [\d.e-]+  [\d,]+ samples/s  \d+:\d\d left", first
    )
    assert second.startswith("Epoch 2/2")
    fit(still())
    assert capsys.readouterr() == ("", "")


def test_compiling_is_left_out_of_the_time_left(capsys, monkeypatch):
    now = {"clock": 0.0, "compiling": 0.0}
    monkeypatch.setattr("time.monotonic", lambda: now["clock"])
    monkeypatch.setattr(native, "seconds_compiling", lambda: now["compiling"])
    progress = Progress(True, 11, 100)
    progress.begin_epoch(1)
    now.update(clock=12.0, compiling=10.0)
    progress.update(1, 100, 0.5)
    progress.end_epoch(1, {})
    assert capsys.readouterr().err.endswith("50 samples/s  0:20 left\n")


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    still().fit(X, Y)
    assert re.search(r"(━|---).*loss .* samples/s .* left", terminal.getvalue())
