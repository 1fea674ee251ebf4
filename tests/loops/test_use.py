"""What users put into a step, and the mistakes that they make there."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from jitnet.kernels.generated import Generated
from jitnet.layers.activations import Activation
from jitnet.layers.base import LAYERS
from tests.support import assert_close, assert_same_state, guarded_memory, kernels_of, randomize

RNG = np.random.default_rng(0)


def unrolled(step, state, xs):
    ys = []
    for t in range(xs.shape[0]):
        state, y = step(state, xs[:, t])
        ys.append(y)
    return state, ops.stack(ys, 1)


def assert_same_as_unrolled(model, x, dtype="float64", tolerance=1e-11):
    """`model` takes a scan function and the input."""
    found = []
    for scan in (ops.scan, unrolled):
        given = jn.Input(x.shape[1:])
        net = jn.Graph(given, model(scan, given), dtype=dtype, seed=0)
        net.load_state_dict(found[0][2]) if found else randomize(net, np.random.default_rng(1))
        with guarded_memory():
            y = net.forward(x, training=True)
            found.append(((y, net.backward(np.cos(y))), net.gradients(), net.state_dict()))
    for actual, expected in zip(found[0][0], found[1][0], strict=True):
        assert_close(actual, expected, tolerance, 1)
    assert_same_state(dict(sorted(found[0][1].items())), dict(sorted(found[1][1].items())), tolerance)


ACTIVATIONS = [name for name in LAYERS.built_in_names() if issubclass(LAYERS[name], Activation)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*ACTIVATIONS, "exp", "expm1", "log", "log1p", "sqrt", "cos", "asinh", "erf", "sign"])
def test_a_generated_kernel_computes_what_the_ordinary_one_does(name, dtype):
    values = np.r_[np.linspace(-9, 9, 37), 0, -1e-6, 1e-20, -95, 88, 1e12, -np.inf, np.inf, np.nan].astype(dtype)
    x = jn.Input((1, len(values)))
    function = jn.create_layer(name) if name in ACTIVATIONS else getattr(ops, name)
    results = []
    for y in (ops.scan(lambda _, x: (None, function(x)), None, x)[1], function(x)):
        net = jn.Graph(x, y, dtype=dtype)
        results.append((net.forward(values[None, None]), net.backward(np.ones((1, 1, len(values))))))
    tolerance = 4e-6 if dtype == "float32" else 1e-13
    np.testing.assert_allclose(results[0], results[1], tolerance, tolerance)


def test_the_elementwise_work_between_two_products_is_one_kernel():
    x, dense = jn.Input((5, 4)), jn.Dense(8)

    def step(h, x):
        gate, new = ops.split(dense(h), 2, -1)
        return ops.sigmoid(gate + x) * h + ops.tanh(new) / 2, None

    net = jn.Graph(x, ops.scan(step, np.zeros(4), x)[0])
    kernels = kernels_of(lambda: net.predict(np.ones((2, 5, 4))))
    assert sum(isinstance(each, Generated) for each in kernels) == 1
    assert not any("map" in each.name or "activate" in each.name for each in kernels)


def _convolutional(scan, x):
    gates, norm = jn.Conv2D(4, 3, padding=1, name="gates"), jn.GroupNorm(1, name="norm")

    def step(h, x):
        keep, new = ops.split(gates(ops.concatenate([h, x], -1)), 2, -1)
        h = ops.sigmoid(keep) * h + ops.tanh(norm(new))
        return h, ops.max_pool(h, 2)

    return scan(step, ops.zeros_like(x[:, 0]), x)[1]


def _decoder(scan, x):
    """It attends to the whole input, and feeds its own choice back."""
    table, out, norm = jn.Embedding(5, 2, name="table"), jn.Dense(5, name="out"), jn.LayerNorm(name="norm")
    memory = ops.reshape(x, (-1, 48, 2))

    def step(h, _):
        logits = out(norm(ops.attention(h[:, None], memory, memory)[:, 0] + h))
        return table(ops.argmax(logits, 1, keepdims=True))[:, 0] + h / 2, logits

    return scan(step, x[:, 0, 0, 0], x)[1]


def _hierarchical(scan, x):
    inner = jn.LSTM(2, name="inner")
    return scan(lambda h, x: (inner(x[:, 0] + h[:, None]),) * 2, x[:, 0, 0, 0], x)[1]


def _with_a_gradient_inside(scan, x):
    """A Hamiltonian system, whose energy is a network."""
    hidden = jn.Dense(3, activation="tanh", name="hidden")
    return scan(lambda q, x: (q - 0.1 * ops.grad(hidden(q), q) + x[:, 0, 0],) * 2, x[:, 0, 1, 1], x)[1]


def _after_batch_norm(scan, x):
    dense, normalized = jn.Dense(2, name="dense"), jn.BatchNorm(name="norm")(x[:, :, 0, 0])
    return jn.BatchNorm(name="last")(scan(lambda h, x: (ops.sin(dense(h) * x),) * 2, x[:, 0, 1, 1], normalized)[1])


def _swapping(scan, x):
    def step(state, x):
        a, b, count = state
        return (b, ops.concatenate([a[:, 1:], x[:, 0, 0, :1]], 1) * b[:, :1], count + 1), a * (count % 2)

    return scan(step, (x[:, 0, 0, 0], x[:, 1, 1, 1], ops.zeros_like(x[:, 0, 0, 0, :1] > 0)), x)[1]


@pytest.mark.parametrize(
    "model", [_convolutional, _decoder, _hierarchical, _with_a_gradient_inside, _after_batch_norm, _swapping]
)
def test_a_step_may_hold_any_layer(model):
    assert_same_as_unrolled(model, RNG.normal(size=(5, 3, 4, 4, 2)))


def test_a_sparse_table_in_a_step_learns_only_the_rows_that_it_reads():
    x, table = jn.Input((None,)), jn.Embedding(6, 2, sparse=True)
    net = jn.Graph(
        x, ops.scan(lambda h, x: (h + table(x[:, None] + 0 * h[:, :1])[:, 0], None), np.zeros(2), x)[0], seed=0
    )
    trainer = jn.Trainer(net, "mse", jn.SGD(0.1))
    for rows in ([1, 4], [2, 3]):
        (before,) = net.state_dict().values()
        trainer.step([rows], [[1.0, 1.0]])
        assert np.flatnonzero((next(iter(net.state_dict().values())) != before).any(1)).tolist() == rows


def test_noise_is_new_in_each_step_and_the_same_in_the_backward_pass():
    x = jn.Input(200)

    def step(h, _):
        return ops.dropout(h, 0.1), (ops.dropout(x, 0.5), ops.random_normal_like(x))

    last, (dropped, noise) = ops.scan(step, x, length=3)
    net, ones = jn.Graph(x, [last, dropped, noise], seed=0), np.ones((4, 200))
    last, dropped, noise = net.forward(ones, training=True)
    assert abs((last > 0).mean() - 0.9**3) < 0.05
    assert abs((dropped[:, 0] == dropped[:, 1]).mean() - 0.5) < 0.06
    assert abs(np.corrcoef(noise[:, 0].ravel(), noise[:, 2].ravel())[0, 1]) < 0.12
    assert_close(net.backward([ones, np.ones((4, 3, 200)), 0 * noise]), last + dropped.sum(1))
    np.testing.assert_array_equal(net.predict(ones)[0], ones)


def test_a_while_loop_stops_each_sample_by_itself_or_at_the_most_steps():
    n = jn.Input((1,), dtype="int64")

    def collatz(state):
        return {"n": ops.where(state["n"] % 2, 3 * state["n"] + 1, state["n"] // 2), "steps": state["steps"] + 1}

    last = ops.while_loop(lambda state: state["n"] > 1, collatz, {"n": n, "steps": 0}, max_steps=100)
    steps, left = jn.Graph(n, [last["steps"], last["n"]]).predict([[1], [6], [27], [7]])
    assert steps.tolist() == [0, 8, 100, 16]
    assert left.ravel().tolist() == [1, 1, 53, 1]


def test_what_a_finished_sample_would_compute_spoils_nothing():
    x, dense, table = jn.Input(1), jn.Dense(1), np.array([1.0, 2.0, 3.0])

    def body(state):
        left, total, place = state
        return left - 1, total + dense(ops.log(left) * ops.take(table, place, 0)), place + 1

    total = ops.while_loop(lambda state: state[0] > 0, body, (x, np.zeros(1), np.array([0])), max_steps=9)[1]
    net = jn.Graph(x, total, dtype="float64")
    with guarded_memory():
        net.backward(np.ones_like(net.forward([[3.0], [1.0], [-2.0]], training=True)))
    weight, bias = net.gradients().values()
    assert_close([weight.item(), bias.item()], [np.log(3) + 2 * np.log(2), 4], 1e-12)


def test_a_hundred_thousand_steps_train():
    x, rate = jn.Input((None, 1)), jn.Parameter((), 0.5)
    net = jn.Graph(x, ops.scan(lambda h, x: (h + rate * x, None), np.zeros(1), x)[0], dtype="float64")
    jn.Trainer(net, "mse", jn.SGD(0.25)).step(np.full((2, 100_000, 1), 1e-5), np.ones((2, 1)))
    assert rate.value == pytest.approx(0.75)


def test_a_network_with_a_loop_can_be_used_twice():
    x = jn.Input((None, 1))
    sums = jn.Graph(x, ops.scan(lambda h, x: (h + x,) * 2, np.zeros(1), x)[1])
    assert jn.Graph(x, sums(sums(x))).predict(np.ones((1, 4, 1))).ravel().tolist() == [1, 3, 6, 10]


def test_every_name_in_the_summary_can_be_read():
    x, dense, scale = jn.Input((3, 2)), jn.Dense(2, name="dense"), jn.Parameter(2, 2.0)
    last = ops.scan(lambda h, x: (ops.exp(dense(h) + x * scale), None), np.zeros(2), x)[0]
    net = jn.Graph(x, ops.while_loop(lambda y: y[:, 0] < 99, lambda y: ops.square(y + 2), last, max_steps=9), seed=0)
    net.load_state_dict({"dense.weight": np.zeros((2, 2))}, strict=False)
    rows = [line.split() for line in net.summary().splitlines()[1:-1]]
    values = {layer: net.up_to(name).predict(np.ones((1, 3, 2))) for name, layer, *_ in rows if layer != "ops.loop"}
    assert_close(values["ops.exp"], np.full((1, 3, 2), np.exp(2)))
    assert values["Dense(2)"].shape == (1, 3, 2)
    assert_close(values["ops.square"], np.full((1, 2), ((np.exp(2) + 2) ** 2 + 2) ** 2))


def _leaking(x):
    inside = []
    ops.scan(lambda h, x: (inside.append(h + x) or inside[0], None), np.zeros(2), x)
    return inside[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: ops.scan(lambda h, x: h + x, np.zeros(2), x), r"test_use.py:\d+: the step must return \(state, y\)"),
        (lambda x: ops.scan(lambda h, x: (x[:, :1], h), np.zeros(2), x), r"goes from \(batch, 2\) to \(batch, 1\)"),
        (lambda x: ops.scan(lambda h, x: ((x, x), h), np.zeros(2), x), r"init is _, but the new state is \(_, _\)"),
        (lambda x: ops.scan(lambda h, x: ((x, x), x), {"h": x[:, 0], "c": x[:, 0]}, x), "init is {'c': _, 'h': _}"),
        (lambda x: ops.scan(lambda h, x: (h + x, h), np.zeros(2, int), x), "starts as int64"),
        (lambda x: ops.scan(lambda h, x: (h, h), x), "needs xs, or the number of steps"),
        (lambda x: ops.scan(lambda h, x: (h, h), x, x, length=4), "disagree on the number of steps"),
        (lambda x: ops.scan(lambda h, x: (h, h), np.zeros(2), length=2), "must have the batch"),
        (lambda x: ops.scan(lambda h, x: (h, h), x, np.arange(3)), r"\(1, steps, ...\) if shared"),
        (lambda x: ops.scan(lambda h, x: (h - h.mean(0), h), x[:, 0], x)[0], "each sample by itself, but ops.mean"),
        (lambda x: ops.scan(lambda h, x: (jn.BatchNorm()(h), h), x[:, 0], x)[0], "use LayerNorm"),
        (lambda x: ops.while_loop(lambda h: h > 0, lambda h: h, x, max_steps=2), "one truth value for each sample"),
        (_leaking, "is used outside it"),
    ],
)
def test_mistakes_are_named(model, message):
    x = jn.Input((3, 2))
    with pytest.raises(jn.JitnetError, match=message):
        jn.Graph(x, model(x))


def test_a_step_may_return_a_number_and_share_a_value_with_what_follows():
    x, made = jn.Input((3, 2)), []

    def step(state, now):
        made.append(2 * x[:, 0])
        return (state[0] * state[1] + now + made[0], np.array([0.5])), 7.0

    (last, _), sevens = ops.scan(step, (np.ones(2), np.zeros(1)), x)
    results = jn.Graph(x, [last + made[0], sevens]).predict(np.ones((1, 3, 2)))
    assert [each.tolist() for each in results] == [[[7.25, 7.25]], [[7, 7, 7]]]
