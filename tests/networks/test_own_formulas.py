import pickle
import subprocess
import sys

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, assert_same_state, blobs, run_python, small_classifier

X, Y = blobs()


@jn.activation(lambda x, bend: 1 if x > 0 else bend * jn.math.exp(x) + 0.1)
def Bent(x, bend=0.5):
    return x if x > 0 else bend * (jn.math.exp(x) - 1) + 0.1 * x


@jn.loss(lambda output, target, scale: jn.math.tanh(scale * (output - target)) * scale)
def LogCosh(output, target, scale=1.0):
    error = abs(scale * (output - target))
    return error + jn.math.log1p(jn.math.exp(-2 * error)) - 0.6931471805599453


@jn.update_rule
def PlainAdam(w, g, m, v, lr, step, beta=0.9):
    m, v = beta * m + (1 - beta) * g, 0.999 * v + 0.001 * g * g
    return w - lr * m / (1 - beta**step) / (jn.math.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v


@jn.register_layer("squared_gain")
class SquaredGain(jn.CustomLayer):
    def __init__(self, error=0.0, *, name=None):
        super().__init__(name=name)
        self.error = error

    def make_parameters(self, shape):
        return {"gain": jn.Parameter(shape, lambda rng, shape: rng.uniform(0.5, 1, shape))}

    def forward(self, x, training):
        return self.parameters["gain"].value * x * x, x

    def backward(self, x, dy):
        return 2 * self.parameters["gain"].value * x * dy, {"gain": (x * x * dy).sum(0) * (1 + self.error)}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_activation(dtype):
    net = jn.Sequential([{"type": "bent", "bend": 2}], (5,), dtype=dtype)
    assert_close(net.predict(X), np.where(X > 0, X, 2 * np.expm1(X) + 0.1 * X))
    assert jn.check_gradients(net)["input"] < 1e-5
    assert pickle.loads(pickle.dumps(Bent(3))).bend == 3


def test_a_loss():
    net, targets = small_classifier(), X[:, :3]
    expected = np.log(np.cosh(2 * (net.predict(X) - targets))).mean()
    assert jn.Trainer(net, LogCosh(scale=2)).step(X, targets) == pytest.approx(expected, rel=1e-5)
    jn.check_gradients(net, X[:4], targets[:4], loss=LogCosh(2))


def test_an_update_rule_gets_the_shared_options():
    nets = [small_classifier(dtype="float64") for _ in range(2)]
    shared = {"weight_decay": 0.1, "clip_norm": 0.5}
    optimizers = [{"type": "plain_adam", "lr": 0.01, "beta": 0.8, **shared}, jn.Adam(0.01, (0.8, 0.999), **shared)]
    for net, optimizer in zip(nets, optimizers, strict=True):
        jn.Trainer(net, optimizer=optimizer).fit(X, Y, epochs=3, batch_size=8, progress=False)
    assert_same_state(nets[0].state_dict(), nets[1].state_dict(), 1e-10)


def test_a_layer_in_numpy_trains_between_compiled_ones():
    def build():
        twice = SquaredGain()
        return jn.Sequential([jn.Dense(8), twice, jn.Tanh(), twice, jn.Dense(3)], (5,), seed=0, dtype="float64")

    net, by_hand, optimizer = build(), build(), jn.Adam()
    jn.check_gradients(net)
    jn.Trainer(net).fit(X, Y, batch_size=10, shuffle=False, progress=False)
    for rows in np.arange(90).reshape(9, 10):
        by_hand.backward(jn.CrossEntropy().value_and_grad(by_hand.forward(X[rows], training=True), Y[rows])[1])
        optimizer.step(by_hand)
    assert_same_state(net.state_dict(), by_hand.state_dict(), 1e-10)


def test_check_gradients_finds_each_kind_of_mistake():
    @jn.activation(lambda y: 1.001 * y)
    def WrongExp(x):
        return jn.math.exp(x)

    @jn.loss(lambda output, target: output - target)
    def WrongSquare(output, target):
        return (output - target) ** 2

    with pytest.raises(jn.GradientError, match=r"0\.weight.*0\.bias \([^)]*\), input"):
        jn.check_gradients(jn.Sequential([jn.Dense(4), WrongExp(), jn.Dense(2)], (3,), seed=0))
    with pytest.raises(jn.GradientError, match=r": 0\.gain \([^)]*\)\. "):
        jn.check_gradients(jn.Sequential([SquaredGain(error=1e-3)], (3,), seed=0))
    with pytest.raises(jn.GradientError):
        jn.check_gradients(small_classifier(), X[:3], X[:3, :3], loss=WrongSquare())


def test_check_gradients_accepts_kinks_dropout_and_batch_norm():
    net = jn.Sequential(
        [jn.Conv2D(3, 3), "batch_norm", "relu", jn.MaxPool2D(2), jn.Dropout(0.5), "abs"], (6, 6, 1), seed=0
    )
    before = net.state_dict()
    jn.check_gradients(net)
    assert_same_state(net.state_dict(), before)


def test_loading_says_what_to_import(tmp_path):
    net = jn.Sequential([jn.Dense(4, activation=Bent(2)), SquaredGain()], (5,))
    net.save(tmp_path / "net")
    np.testing.assert_array_equal(jn.load(tmp_path / "net").predict(X), net.predict(X))
    code = "import jitnet as jn\ntry: jn.load('net')\nexcept jn.JitnetError as error: print(error)"
    assert f"'Bent' is not part of jitnet. Import the module {__name__}" in run_python(code, cwd=tmp_path)


def test_a_custom_layer_of_the_wrong_shape_is_named():
    class Narrow(SquaredGain):
        def forward(self, x, training):
            return x[:, :1], None

    with pytest.raises(jn.ShapeError, match=r"output of Narrow must have shape \(90, 5\), got \(90, 1\)"):
        jn.Sequential([Narrow()], (5,)).predict(X)


def test_a_formula_that_does_not_compile_is_named():
    @jn.activation(lambda x: 1)
    def Wordy(x):
        return "positive" if x > 0 else x

    with pytest.raises(jn.JitnetError, match="Wordy"):
        jn.Sequential([Wordy()], (5,)).predict(X)


def test_files_keep_a_built_in_class_and_its_namesake_apart(tmp_path):
    jn.OnlineLearner(jn.Sequential([jn.Dense(1), jn.Swish()], 1, seed=0), "mae").save(tmp_path / "built in")
    code = """
import jitnet as jn

@jn.activation(lambda x: 0)
def swish(x):
    return 7

@jn.loss(lambda output, target: 0)
def mae(output, target):
    return 7

learner = jn.OnlineLearner.load("built in")
print(learner.step(0, 2)[0], learner.last_loss)
net = jn.Sequential([jn.Dense(1, activation="swish")], 1)
net.save("own layer")
jn.OnlineLearner(jn.Sequential([jn.Dense(1)], 1), "mae").save("own loss")
print(jn.load("own layer").predict([[0]])[0, 0])
"""
    assert run_python(code, cwd=tmp_path).split() == ["0.0", "2.0", "7.0"]
    for load, name in ((jn.load, "own layer"), (jn.OnlineLearner.load, "own loss")):
        with pytest.raises(jn.UnknownNameError, match="Import the script"):
            load(tmp_path / name)


@jn.register_layer("shift")
class Shift(jn.CustomLayer):
    def __init__(self, by=0.0, name=None):
        self.by, self.name = by, name  # without the base's constructor

    def make_parameters(self, shape):
        return {"offset": jn.Parameter(shape, lambda rng, shape: 1)}

    def forward(self, x, training):
        return x + self.by + self.parameters["offset"].value, None

    def backward(self, saved, dy):
        return dy, {"offset": dy.sum(0)}


@jn.register_layer("passes_on")
class PassesOn(Shift):
    def __init__(self, *values, **named):
        super().__init__(*values, **named)


def test_options_survive_a_file_and_pickle(tmp_path):
    net = jn.Sequential([PassesOn(by=np.float32(2), name="first"), Shift(np.int64(4))], 1)
    net.save(tmp_path / "model")
    for twin in (jn.load(tmp_path / "model"), pickle.loads(pickle.dumps(net))):
        assert (twin.predict([[0]]).item(), twin[0].name) == (8, "first")


def test_a_layer_that_takes_no_name_is_saved_in_a_graph_and_goes_with_other_bases(tmp_path):
    class Tagged:
        def __init_subclass__(cls, tag):
            cls.tag = tag

    @jn.register_layer("nameless")
    class Nameless(Shift, Tagged, tag="mine"):
        def __init__(self, by):
            self.by = by

    x = jn.Input(1)
    jn.Graph(x, Nameless(2)(x)).save(tmp_path / "model")
    assert (jn.load(tmp_path / "model").predict([[0]]).item(), Nameless.tag) == (3, "mine")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PassesOn(2), "have no name"),
        (lambda: Shift(np.ones(1)), "option 'by' of Shift"),
        (lambda: Shift({1: 2}), "option 'by' of Shift"),
        (lambda: jn.register_layer(Shift), "takes the name"),
    ],
)
def test_what_a_file_would_lose_is_refused(make, message, tmp_path):
    with pytest.raises(jn.ArgumentTypeError, match=message):
        jn.Sequential([make()], 1).save(tmp_path / "model")


MODULE = """
import jitnet as jn

@jn.activation(lambda x: 2)
def doubled(x):
    return 2 * x

@jn.loss(lambda output, target: 0)
def mse(output, target):
    return 777
"""


def test_a_command_imports_a_module_when_asked(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    np.savez(tmp_path / "data.npz", x=X, y=X[:, 0])
    train = ["train", "--data", "data.npz", "--epochs", "1", "--set", "loss=mse", "--out"]

    def command(*arguments, fails=False):
        done = subprocess.run(
            [sys.executable, "-P", "-m", "jitnet", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    command("--import", "mine", *train, "own", "--set", "model=[doubled, {type: dense, units: 1}]")
    assert "777" in command("--import", "mine.py", "evaluate", "own", "data.npz")
    assert "--import MODULE" in command("evaluate", "own", "data.npz", fails=True)
    command(*train, "plain")
    figures = command("evaluate", "plain", "data.npz")
    assert "loss" in figures
    assert command("--import", "mine", "evaluate", "plain", "data.npz") == figures
    assert "No module named 'yours'" in command("--import", "yours", "info", fails=True)
    assert "not a module's name" in command("--import", "./mine.py", "info", fails=True)
