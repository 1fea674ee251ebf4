"""Losses that are plain functions."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from jitnet.training.losses.base import LOSSES
from tests.support import assert_close, assert_same_state, blobs, needs_torch, small_classifier
from tests.training.sequences import assert_same_gradients, gradients_of
from tests.training.test_losses import NAMES, OPTIONS, targets_for

QUIET = {"progress": False, "shuffle": False}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("as_indices", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_built_in_loss_inside_a_function_is_the_same(name, as_indices, weighted):
    rng, loss = np.random.default_rng(0), LOSSES[name](**({} if as_indices else OPTIONS.get(name, {})))
    net, x = jn.Sequential([jn.Dense(4)], (2, 3), dtype="float64", seed=0), rng.normal(size=(5, 2, 3))
    y, weights = targets_for(name, rng, (5, 2, 4), as_indices), rng.random((5, 2)) if weighted else None
    inside = gradients_of(net, x, [y, weights] if weighted else y, loss=lambda z, t: loss(z, *(t if weighted else [t])))
    assert_same_gradients(inside, gradients_of(net, x, y, weights, loss=loss))


def test_inside_a_function_a_final_softmax_is_not_applied_twice_and_metrics_follow():
    x, y = blobs()
    y[::7], loss, results = -1, jn.CrossEntropy(ignore_index=-1), []
    for given in (loss, lambda z, t: loss(z, t)):
        net = jn.Sequential([jn.Dense(3, activation="softmax")], 5, seed=0, dtype="float64")
        results.append(gradients_of(net, x, y, loss=given))
    assert_same_gradients(*results)
    net = jn.Sequential([jn.Dense(1)], 5, seed=0)
    given = ("bce", lambda z, t: jn.BinaryCrossEntropy()(z, t))
    figures = [jn.Trainer(net, each, metrics=["accuracy", "f1"]).evaluate(x, y > 0) for each in given]
    assert figures[0] == pytest.approx(figures[1])


def contrastive(m, outputs, targets):
    a, b = outputs
    scores = m.log_softmax(a @ b.T, -1)
    return -m.mean(m.diagonal(scores) * targets[0]) + m.sum(m.var(a, 0) * m.mean(targets[1] * b, 0))


@needs_torch
@pytest.mark.parametrize("batch", [8, 5, 30])
def test_a_loss_across_the_batch_trains_as_in_pytorch_with_a_short_last_batch(batch, watched):
    import torch

    from tests.reference.ops import on_tensors

    rng, given = np.random.default_rng(0), jn.Input(4)
    net = jn.Graph(given, [jn.Dense(3, name="a")(given), jn.Dense(3, name="b")(given)], dtype="float64", seed=0)
    x, targets = rng.normal(size=(19, 4)), [rng.random(19), rng.random((19, 3))]
    w, losses = {key: torch.tensor(value, requires_grad=True) for key, value in net.state_dict().items()}, []
    optimizer = torch.optim.SGD(w.values(), 0.1)
    for rows in torch.arange(19).split(batch) * 2:
        optimizer.zero_grad()
        outputs = [torch.tensor(x)[rows] @ w[f"{name}.weight"].T + w[f"{name}.bias"] for name in "ab"]
        loss = contrastive(on_tensors(), outputs, [torch.tensor(each)[rows] for each in targets])
        loss.backward()
        optimizer.step()
        losses += [loss.item()] * len(rows)
    with watched():
        trainer = jn.Trainer(net, lambda y, t: contrastive(ops, y, t), jn.SGD(0.1))
        history = trainer.fit(x, targets, epochs=2, batch_size=batch, **QUIET)
    assert_same_state(net.state_dict(), {key: value.detach().numpy() for key, value in w.items()}, 1e-11)
    assert_close(np.array(history["loss"]), np.reshape(losses, (2, -1)).mean(1))


def test_without_targets_every_form_of_data_works():
    x = blobs(40)[0]
    nets = [small_classifier(dtype="float64") for _ in range(4)]
    forms = [x, [(x[:20],), (x[20:],)], iter([x[:20], x[20:]]), [{"x": x[:20]}, {"x": x[20:]}]]
    for net, given, validation in zip(nets, forms, [x, (x,), [(x,)], {"x": x}], strict=True):
        trainer = jn.Trainer(net, lambda y: ops.sum(y**2, axis=1))
        history = trainer.fit(given, batch_size=20, validation=validation, **QUIET)
        assert_same_state(net.state_dict(), nets[0].state_dict(), 1e-12)
        assert (
            history["val_loss"][0] == pytest.approx((net.predict(x) ** 2).sum(1).mean()) == trainer.evaluate(x)["loss"]
        )
    assert len(trainer.fit(x, validation=0.25, **QUIET)["val_loss"]) == 1


def test_a_function_can_use_the_input_and_the_parameters():
    x, scale = jn.Input(2), jn.Parameter(2, [1.0, -2.0])
    net, data = jn.Graph(x, ops.sum((x * scale) ** 2, axis=1), dtype="float64"), np.array([[1.0, 2.0], [3.0, 1.0]])
    value, gradients = gradients_of(net, data, None, loss=lambda y: ops.mean(ops.grad(y, x)) + ops.sum(scale**3))
    assert value == pytest.approx((2 * data * [1, 4]).mean() - 7)
    assert_close(*gradients.values(), 2 * data.mean(0) * [1, -2] + [3, 12])


def test_sums_of_means_take_sample_weights_and_a_list_has_a_function_for_each_output():
    (x, _), given = blobs(12), jn.Input(5)
    net, weights = jn.Graph(given, [jn.Dense(2)(given), jn.Dense(3)(given)], dtype="float64", seed=0), np.arange(12.0)
    y = [x[:, :2], x[:, 2:]]
    expected = gradients_of(net, x, y, weights, loss=["mse", "mae"], loss_weights=[1, 0.5])
    for loss in (
        lambda z, t: ops.mean((z[0] - t[0]) ** 2) + jn.MAE()(z[1], t[1]) / 2,
        ["mse", lambda z, t: abs(z - t) / 2],
    ):
        assert_same_gradients(gradients_of(net, x, y, weights, loss=loss), expected)


def test_missing_targets_can_be_masked_and_are_named_otherwise():
    x, y = blobs(9)[0], np.ones((9, 3))
    y[4, 1], net = np.nan, small_classifier(dtype="float64")
    jn.check_gradients(net, x, y, loss=lambda z, t: ops.where(ops.isnan(t), 0, (z - t) ** 2))
    for method in ("fit", "evaluate"):
        with pytest.raises(jn.DataError, match=r"y\[4\] holds NaN"):
            getattr(jn.Trainer(net, lambda z, t: (z - t) ** 2), method)(x, y)


def test_a_run_resumes_and_notices_other_targets(tmp_path):
    (x, y), options = blobs(), {"checkpoint": tmp_path / "run", "resume": True, "progress": False}

    def fit(epochs, targets=y, **given):
        trainer = jn.Trainer(small_classifier(), lambda z, t: (z - t[:, None]) ** 2 + ops.random_normal_like(z) * z)
        trainer.fit(x, targets, epochs=epochs, **given)
        return trainer.net.state_dict()

    fit(1, **options)
    assert_same_state(fit(2, **options), fit(2, progress=False))
    with pytest.raises(jn.ArgumentError, match="Cannot resume"):
        fit(3, y[::-1], **options)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda z, t, more: z, {}, r"must take \(outputs, targets\)"),
        (lambda z: z, {}, "takes only the outputs"),
        (lambda z, t: z, {"y": None}, "y is missing"),
        (lambda z, t: 1.0, {}, "must return a node"),
        (lambda z, t: t * 2, {}, "does not depend on the network"),
        (lambda z, t: z - t, {}, r"ops.subtract at test_loss_functions.py:\d+ cannot take \(batch, 3\) and \(batch,\)"),
        (lambda z, t: jn.Dense(1)(z), {}, "whose weights are not the network's"),
        (lambda z, t: z + jn.Input(3), {}, "not one of this network's"),
        (lambda z, t: ops.var(z), {"sample_weight": np.ones(90)}, "needs a value for each sample"),
        (lambda z, t: z, {"y": np.ones(7)}, "must have 90 samples"),
        (lambda z, t: jn.CrossEntropy()(z, t + 1), {}, "whole numbers from 0 to 2, got 3"),
    ],
)
def test_misuse(loss, options, message):
    x, y = blobs()
    with pytest.raises(jn.JitnetError, match=message):
        jn.Trainer(small_classifier(), loss).fit(x, **{"y": y, **options}, progress=False)


def test_a_function_as_metric_gets_targets_that_are_not_classes():
    def error(targets, outputs):
        return np.abs(targets - outputs[:, 0]).mean()

    def loss(outputs, target):
        return outputs[:, 1] + (target - outputs[:, 0]) ** 2 * ops.exp(-outputs[:, 1])

    net, x = jn.Sequential([jn.Dense(2)], 3, seed=0), np.random.default_rng(0).normal(size=(20, 3))
    figures = jn.Trainer(net, loss, metrics=[error]).evaluate(x, x[:, 0])
    assert figures["error"] == pytest.approx(error(x[:, 0], net.predict(x)), 1e-5)
    with pytest.raises(jn.DataError, match="a value for each of the 2 outputs"):
        jn.Trainer(net, loss, metrics=["mae"]).evaluate(x, x[:, 0])
