import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitnet as jn
from tests.layers.cases import BATCHES, pooling
from tests.reference import layers as reference
from tests.support import assert_close, guarded_memory, needs_torch, random_values


def pool_1d(values, **options):
    net = jn.Sequential([jn.MaxPool1D(**options)], (len(values), 1))
    y = net.forward(np.reshape(values, (1, -1, 1)))
    return y.ravel(), net.backward(np.ones_like(y)).ravel()


@pytest.mark.parametrize("kind", [jn.MaxPool2D, jn.AvgPool2D])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("cells", [5, 7, 11])
def test_leftover_cells_are_dropped(kind, size, cells):
    x, count = np.random.default_rng(0).random((2, cells, cells, 3), np.float32), cells // size
    blocks = x[:, : count * size, : count * size].astype(float).reshape(2, count, size, count, size, 3)
    expected = blocks.max((2, 4)) if kind is jn.MaxPool2D else blocks.mean((2, 4))
    np.testing.assert_allclose(jn.Sequential([kind(size)], x.shape[1:]).predict(x), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("place", range(3))
def test_max_pooling_passes_nan_on(place):
    y, dx = pool_1d(np.where(np.arange(3) == place, np.nan, [1.0, 3.0, 2.0]), size=3)
    assert np.isnan(y).all()
    np.testing.assert_array_equal(dx, np.eye(3)[place])


def test_a_tie_gives_its_gradient_to_the_first_cell():
    np.testing.assert_array_equal(pool_1d([1, 5, 5, 5], size=4)[1], [0, 1, 0, 0])


def test_a_window_of_minus_infinity_keeps_its_gradient_out_of_the_padding():
    y, dx = pool_1d([-np.inf] * 4, size=3, stride=2, padding=1)
    np.testing.assert_array_equal(y, [-np.inf] * 2)
    np.testing.assert_array_equal(dx, [1, 1, 0, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("axes", [1, 2, 3])
@given(data=st.data(), batch=BATCHES)
def test_unpooling_is_the_adjoint_of_its_pooling(axes, kind, dtype, data, batch):
    options, shape = pooling(data.draw, axes)
    rng, pool = np.random.default_rng(0), jn.create_layer(f"{kind}_pool{axes}d", **options)
    x = random_values(rng, (batch, *shape))
    shrink, grow = (reference.max_selection if kind == "max" else reference.mean_selection)(pool, x)
    with guarded_memory():
        net = jn.Sequential([pool, jn.Rescale(-2), f"{kind}_unpool{axes}d"], shape, dtype=dtype)
        assert_close(net.forward(x), grow(-2 * shrink(x)), scale=1)
        dy = random_values(rng, x.shape)
        assert_close(net.backward(dy), grow(-2 * shrink(dy)), scale=1)


@needs_torch
def test_max_unpooling_after_relu_matches_pytorch():
    import torch
    from torch.nn import functional

    x = np.random.default_rng(0).normal(-1, size=(2, 7, 9, 3))
    net = jn.Sequential([jn.ReLU(), jn.MaxPool2D(2), jn.Rescale(1, 1), jn.MaxUnpool2D()], x.shape[1:], dtype="float64")
    pooled, places = functional.max_pool2d(torch.tensor(x).movedim(-1, 1).relu(), 2, return_indices=True)
    expected = functional.max_unpool2d(pooled + 1, places, 2, output_size=(7, 9)).movedim(1, -1)
    np.testing.assert_array_equal(net.predict(x), expected)


@pytest.mark.parametrize("pairing", ["layer", "name", "nesting", "size"])
def test_pairs_by_layer_name_or_nesting_and_survives_a_file(pairing, tmp_path):
    outer, inner = jn.MaxPool2D(2, name="outer"), jn.MaxPool2D(3)
    first, second = {"layer": (inner, outer), "name": ("1", "outer"), "nesting": (None, None), "size": (3, 2)}[pairing]
    net = jn.Sequential([outer, inner, jn.MaxUnpool2D(first), jn.MaxUnpool2D(second)], (15, 13, 2))
    x = np.random.default_rng(0).random((2, 15, 13, 2), np.float32)
    y = net.predict(x)
    assert np.count_nonzero(y) == 2 * 2 * 2 * 2
    np.testing.assert_array_equal(y[y != 0], x[y != 0])
    net.save(tmp_path / "net")
    np.testing.assert_array_equal(jn.load(tmp_path / "net").predict(x), y)


def test_average_unpooling_restores_an_odd_size():
    net = jn.Sequential([jn.AvgUnpool1D(2, output_size=5)], (2, 1))
    np.testing.assert_array_equal(net.predict([[[2], [4]]]).ravel(), [1, 1, 2, 2, 0])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [jn.MaxUnpool2D()], "needs a MaxPool2D before it"),
        (lambda: [jn.MaxPool2D(2), jn.MaxUnpool2D("pool")], "named 'pool'"),
        (lambda: [jn.MaxPool2D(2), jn.Conv2D(5, 1), jn.MaxUnpool2D()], r"gives \(4, 4, 2\)"),
        (lambda: [pool := jn.MaxPool2D(2), pool, jn.MaxUnpool2D(pool)], "used once"),
        (lambda: [jn.AvgUnpool2D(2, output_size=19)], "would give"),
    ],
)
def test_bad_pairs_are_refused(layers, message):
    with pytest.raises(jn.ShapeError, match=message):
        jn.Sequential(layers(), (8, 8, 2))
