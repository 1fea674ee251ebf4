import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitnet as jn
from jitnet.training.losses.base import LOSSES
from tests.layers.cases import BATCHES, WIDTHS
from tests.reference import losses as reference
from tests.support import assert_close, assert_same_state, blobs, guarded_memory, needs_torch, random_values

NAMES = [name for name in LOSSES.built_in_names() if name != "ctc"]  # which has a file of its own
OPTIONS = {"cross_entropy": {"label_smoothing": 0.25}, "huber": {"delta": 0.5}, "pinball": {"quantile": 0.9}}
OPTIONS |= {"focal": {"gamma": 1.5, "alpha": 0.25, "multilabel": True}, "dice": {"smooth": 0.1, "multilabel": True}}


def targets_for(name, rng, shape, as_indices):
    if name in ("cross_entropy", "kl", "dice", "focal"):
        probabilities = rng.multinomial(8, np.ones(shape[-1]) / shape[-1], shape[:-1]) / 8
        return probabilities.argmax(-1) if as_indices else probabilities
    choices = {"binary_cross_entropy": [0, 0.25, 1], "hinge": [-1, 0, 1]}.get(name)
    return rng.choice(choices, shape) if choices else random_values(rng, shape)


def test_every_loss_has_a_reference():
    assert set(NAMES) == {*reference.LOSSES, *reference.WITH_WEIGHTS}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", sorted(reference.LOSSES))
@given(
    BATCHES,
    st.sampled_from([(), (3,), (2, 4)]),
    WIDTHS,
    st.sampled_from(["none", "sample", "position"]),
    st.booleans(),
    st.booleans(),
)
def test_matches_the_reference(name, dtype, batch, positions, width, weighting, as_indices, with_options):
    rng, shape = np.random.default_rng(width), (batch, *positions, width + 1)
    z = 3 * random_values(rng, shape)
    y = targets_for(name, rng, shape, as_indices)
    options = OPTIONS.get(name, {}) if with_options else {}
    weights = {"none": None, "sample": rng.integers(3, size=batch), "position": rng.integers(3, size=shape[:-1])}[
        weighting
    ]
    if weights is not None:
        weights.flat[0] = 1
    z = z.astype(dtype)
    expected = reference.value_and_grad(name, z.astype(float), y, weights, **options)
    with guarded_memory():
        value, gradient = LOSSES[name](**options).value_and_grad(z, y, weights)
    assert gradient.dtype == dtype
    assert value == pytest.approx(
        expected[0], rel=1e-5 if dtype == "float32" else 1e-12, abs=1e-7 * (dtype == "float32")
    )
    assert_close(gradient, expected[1], scale=0.01 / batch)


@pytest.mark.parametrize("weighting", [None, (5,), (5, 2, 3)])
@pytest.mark.parametrize("form", ["indices", "probabilities", "one output", "multilabel"])
@pytest.mark.parametrize("name", reference.WITH_WEIGHTS)
def test_dice_and_focal_match_the_reference(name, form, weighting):
    rng, options = np.random.default_rng(0), OPTIONS[name] if form == "multilabel" else {}
    z, y = 3 * random_values(rng, (5, 2, 3, 4)), targets_for(name, rng, (5, 2, 3, 4), form == "indices")
    z, y = (z[..., :1], y[..., :1]) if form == "one output" else (z, y)
    weights = weighting and rng.integers(3, size=weighting)
    expected = reference.value_and_grad(name, z, y, weights, **options)
    for dtype in ("float32", "float64"):
        with guarded_memory():
            value, gradient = LOSSES[name](**options).value_and_grad(z.astype(dtype), y, weights)
        assert_close(np.array(value, dtype), expected[0])
        assert_close(gradient, expected[1])


@needs_torch
@pytest.mark.parametrize("as_indices", [False, True])
@pytest.mark.parametrize("name", sorted({*NAMES} - {"dice", "focal", "pinball"}))
def test_matches_pytorch(name, as_indices):
    import torch
    from torch.nn import functional as f

    rng = np.random.default_rng(0)
    z, y = torch.tensor(random_values(rng, (7, 5)), requires_grad=True), targets_for(name, rng, (7, 5), as_indices)
    t = torch.tensor(y)
    value = {
        "cross_entropy": lambda: f.cross_entropy(z, t, label_smoothing=0.25),
        "kl": lambda: f.kl_div(z.log_softmax(1), f.one_hot(t, 5).double() if as_indices else t, reduction="batchmean"),
        "binary_cross_entropy": lambda: f.binary_cross_entropy_with_logits(z, t),
        "mse": lambda: f.mse_loss(z, t),
        "mae": lambda: f.l1_loss(z, t),
        "poisson": lambda: f.poisson_nll_loss(z, t),
        "huber": lambda: f.huber_loss(z, t, delta=0.5),
        "hinge": lambda: f.margin_ranking_loss(z, 0 * z, 2.0 * (t > 0) - 1, margin=1),
    }[name]()
    value.backward()
    ours, gradient = LOSSES[name](**OPTIONS.get(name, {})).value_and_grad(z, y)
    assert ours == pytest.approx(value.item(), rel=1e-12)
    assert_close(gradient, z.grad.numpy())


@needs_torch
def test_ignore_index_matches_pytorch():
    import torch

    rng = np.random.default_rng(0)
    z, y = torch.tensor(random_values(rng, (7, 4, 5)), requires_grad=True), rng.choice([-100, 0, 1, 4], (7, 4))
    value = torch.nn.functional.cross_entropy(z.movedim(-1, 1), torch.tensor(y), label_smoothing=0.1)
    value.backward()
    ours, gradient = jn.CrossEntropy(label_smoothing=0.1, ignore_index=-100).value_and_grad(z, y)
    assert ours == pytest.approx(value.item(), rel=1e-12)
    assert_close(gradient, z.grad.numpy())


@pytest.mark.parametrize("kind", [jn.CrossEntropy, jn.Dice, jn.Focal])
def test_ignored_positions_count_as_weights_of_zero_in_the_loss_and_the_metrics(kind):
    rng = np.random.default_rng(0)
    x, y, net = rng.normal(size=(6, 4, 2)), rng.choice([0, 1, 2, 255], (6, 4)), jn.Sequential([jn.Dense(3)], (4, 2))
    ignoring, weighting = (jn.Trainer(net, loss, metrics=["iou"]) for loss in (kind(ignore_index=255), kind()))
    assert ignoring.evaluate(x, y) == weighting.evaluate(x, y % 255, y != 255)


def test_pinball_finds_several_quantiles():
    net, y = jn.Sequential([jn.Dense(3)], 1, seed=0), np.linspace(0, 1, 200)
    trainer = jn.Trainer(net, jn.Pinball([0.1, 0.5, 0.9]), jn.Adam(jn.CosineDecay(0.02)))
    trainer.fit(np.zeros((200, 1)), y, epochs=300, batch_size=200, progress=False)
    np.testing.assert_allclose(net.predict([[0]])[0], [0.1, 0.5, 0.9], atol=0.01)


def test_extreme_logits():
    assert jn.CrossEntropy()(np.float32([[400, -400], [400, -400]]), [0, 1]) == 400
    assert jn.BinaryCrossEntropy()(np.float32([[400], [-400]]), [1, 1]) == 200
    for z in ([[400, -400], [-400, 400]], [[400], [-400]]):
        value, gradient = jn.Focal(0.5).value_and_grad(np.float32(z), [1, 1])
        assert (value, np.abs(gradient).max()) == (200 * len(z[0]), 0.5)


@pytest.mark.parametrize(("loss", "final"), [("cross_entropy", "softmax"), ("kl", "softmax"), ("bce", "sigmoid")])
def test_a_final_softmax_or_sigmoid_is_fused_and_not_applied_twice(loss, final):
    x, y = blobs()
    nets = [jn.Sequential([jn.Dense(3, activation=activation)], (5,), seed=0) for activation in (None, final)]
    histories = [jn.Trainer(net, loss).fit(100 * x, np.eye(3)[y], epochs=2, progress=False) for net in nets]
    assert histories[0] == histories[1]
    assert_same_state(nets[0].state_dict(), nets[1].state_dict())


def test_a_column_of_targets_never_broadcasts():
    output, y = np.array([[1.0], [2.0], [3.0]]), np.array([1.0, 2.0, 6.0])
    assert jn.MSE()(output, y) == jn.MSE()(output, y[:, None]) == 3


@pytest.mark.parametrize("loss", [jn.MSE(), jn.CrossEntropy(), jn.Hinge()], ids=repr)
def test_a_target_of_zero_weight_may_be_nan(loss):
    output, y = np.array([[1.0, 2.0], [3.0, 5.0]]), np.array([[0, 1], [np.nan, np.nan]])
    value, gradient = loss.value_and_grad(output, y, [2, 0])
    assert value == pytest.approx(loss(output[:1], y[:1]))
    assert not gradient[1].any()


def test_hinge_takes_class_indices():
    assert jn.Hinge()([[0.5, -3, 2]], [2]) == 0.5


@pytest.mark.parametrize(
    ("loss", "output", "y", "message"),
    [
        (jn.CrossEntropy(), [[1.0]], [0], "binary_cross_entropy"),
        (jn.CrossEntropy(), [[1.0, 2]], [2], r"from 0 to 1, but y\[0\] is 2"),
        (jn.CrossEntropy(), [[1.0, 2]], [[1, 1]], "add up to 1"),
        (jn.CrossEntropy(), [[1.0, np.nan]], [0], r"output\[0, 1\] is nan"),
        (jn.BinaryCrossEntropy(), [[1.0]], [-1], "from 0 to 1"),
        (jn.Hinge(), [[1.0]], [0.5], "−1 or 0"),
        (jn.MSE(), [[1.0, 2]], [1], r"shape \(n, 2\), got \(1,\)"),
        (jn.MSE(), [[1.0]], [1, 2], "1 samples"),
    ],
)
def test_bad_targets_are_refused(loss, output, y, message):
    with pytest.raises(jn.DataError, match=message):
        loss(output, y)
