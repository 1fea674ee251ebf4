"""Winograd's method must keep a raster's no-data values within their own windows."""

import numpy as np
import pytest

import jitnet as jn
from jitnet.engine.plan import Plan
from jitnet.kernels import outliers
from jitnet.products import winograd
from tests.layers.cases import run_reference
from tests.support import assert_close, guarded_memory, random_values

CONVOLUTIONS = {
    "3 x 3": (lambda: jn.Conv2D(70, 3, padding=1), (14, 17, 19), 4),
    "5 x 5": (lambda: jn.Conv2D(9, 5, padding=(0, 6), bias=False), (15, 13, 70), 2),
    "3-D": (
        lambda: jn.Conv3D(5, (2, 3, 3), stride=(2, 1, 1), dilation=(2, 1, 1), padding=(1, 2, 1)),
        (5, 12, 11, 6),
        4,
    ),
}
PLACES = {
    "one value": np.s_[..., 5, 6, 2],
    "a border": np.s_[..., :3, :],
    "all but a corner": np.s_[..., 7:, :, :],
}


@pytest.fixture(params=["fused", "by points"])
def build(request, monkeypatch):
    def built(name, *after):
        layer, shape, side = CONVOLUTIONS[name]
        monkeypatch.setattr(winograd, "best_side", lambda *_: side)
        return jn.Sequential([layer(), *after], shape, seed=0)

    monkeypatch.setattr(winograd, "_FEWEST_PATCHES", 1 if request.param == "fused" else 10**9)
    return built


def reference(net, x):
    weights = {key: value.astype(np.float64) for key, value in net.state_dict().items()}
    with np.errstate(all="ignore"):
        return run_reference(net, weights, x, False)


def assert_clean_cells_agree(actual, expected, is_clean):
    assert 0 < is_clean.mean() < 1
    assert np.abs(actual[is_clean] - expected[is_clean]).max() <= 1e-4 * np.sqrt(np.mean(expected[is_clean] ** 2))


@pytest.mark.parametrize(("no_data", "unit"), [(-32768, 1), (1e30, 1), (np.nan, 1), (-np.inf, 1), (-9, 1e-5)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_no_data_in_the_input(name, no_data, unit, build):
    rng = np.random.default_rng(0)
    with guarded_memory():
        net = build(name)
        clean = (random_values(rng, (5, *net.input_shape)) * unit).astype(np.float32).astype(np.float64)
        x = clean.copy()
        for sample, place in zip((0, 2, 3), PLACES.values(), strict=True):
            x[sample][place] = no_data
        y, backward = reference(net, x)
        is_clean = y == reference(net, clean)[0]
        output = net.forward(x)
        assert_clean_cells_agree(output, y, is_clean)
        if not np.isfinite(no_data):
            assert not np.isfinite(output[~is_clean]).any()
            return
        assert_close(output, y)
        assert_clean_cells_agree(net.predict(x), y, is_clean)
        dy = random_values(rng, y.shape) * is_clean.all(axis=-1, keepdims=True)  # as from a masked loss
        dx, gradients = backward(dy)
        assert_close(net.backward(dy), dx)
        assert_close(net.gradients()["0.weight"], gradients["0.weight"])


@pytest.mark.parametrize("no_data", [-32768, 1e30])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_no_data_in_the_gradient(name, no_data, build):
    rng, net = np.random.default_rng(0), build(name)
    x, clean = (random_values(rng, (3, *shape)) for shape in (net.input_shape, net.output_shape))
    dy, backward = clean.copy(), reference(net, x)[1]
    dy[1, ..., 5, 7, :] = no_data
    dx, gradients = backward(dy)
    net.forward(x)
    assert_clean_cells_agree(net.backward(dy), dx, dx == backward(clean)[0])
    assert_close(net.gradients()["0.weight"], gradients["0.weight"])


def test_relu_follows_the_direct_convolution(build):
    net, x = build("3 x 3", jn.ReLU()), np.zeros((2, 14, 17, 19))
    x[1, 5, 6] = 1e6
    y = reference(net, x)[0]
    np.testing.assert_allclose(net.predict(x), y, rtol=1e-4)
    x[1, 5, 6] = np.nan
    assert np.isnan(net.forward(x)).sum() == 9 * 70


def test_ordinary_data_keeps_the_fast_method(build, monkeypatch):
    def each(plan, kernel, *arguments, **options):
        if kernel in (outliers.mark_inputs, outliers.mark_gradients):
            marks.append(plan.expose(arguments[-1]))
        plain_each(plan, kernel, *arguments, **options)

    marks, plain_each, rng, net = [], Plan.each, np.random.default_rng(0), build("3 x 3")
    monkeypatch.setattr(Plan, "each", each)
    x = np.abs(random_values(rng, (6, *net.input_shape)))
    x[0, 4:], x[1, 4:] = 0, 1e-4  # backgrounds
    x[2], x[3], x[4] = x[2] * 1e4, x[3] * 1e-6, 0
    x[5, 3, 3] = -9999
    net.backward(rng.lognormal(-12, 3, net.forward(x).shape))
    assert [each[:6, 0].tolist() for each in marks] == [[0, 0, 0, 0, 0, 1]] * 2


def test_without_winograd_a_black_background_gives_exact_zeros():
    net, x = jn.Sequential([jn.Conv2D(32, 3, padding=1, bias=False)], (16, 16, 32), seed=0), np.zeros((8, 16, 16, 32))
    x[:, 5, 6] = random_values(np.random.default_rng(0), (8, 32))
    assert np.count_nonzero(net.predict(x)) > 8 * 9 * 32
    jn.set_winograd(False)
    try:
        assert np.count_nonzero(net.predict(x)) == 8 * 9 * 32
    finally:
        jn.set_winograd(True)
