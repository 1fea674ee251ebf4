"""Whole networks against the layer-by-layer reference: fused passes, chunks and reused memory change no number."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.kernels import behind_pooling, copies, elementwise, group_norm, norms
from jitnet.products import matmul
from tests.layers.cases import WIDTHS, compare_with_reference
from tests.support import assert_close, guarded_memory, kernels_of, random_values, randomize


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axes", [1, 2, 3])
@given(data=st.data(), channels=WIDTHS, filters=WIDTHS, threads=st.integers(1, 3))
def test_convolution_behind_max_pooling(axes, dtype, data, channels, filters, threads):
    def numbers(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(axes)]

    jn.set_threads(threads)
    options = {"kernel_size": numbers(1, 3), "stride": numbers(1, 2), "padding": "same", "dilation": numbers(1, 2)}
    pool = jn.create_layer(f"max_pool{axes}d", size=numbers(4, 5) if axes == 1 else numbers(2, 4 - axes // 2))
    shape = (*numbers(*{1: (100, 300), 2: (11, 20), 3: (6, 8)}[axes]), channels)
    with guarded_memory():
        net = jn.Sequential(
            [jn.create_layer(f"conv{axes}d", filters=filters, **options), "relu", pool], shape, dtype=dtype
        )
        compare_with_reference(net, 11, True)


def test_the_backward_pass_behind_max_pooling_skips_the_zeros():
    net = jn.Sequential([jn.Conv2D(4, 3, activation="relu"), jn.MaxPool2D(2)], (20, 20, 5))
    kernels = kernels_of(lambda: net.forward(np.ones((8, 20, 20, 5))))
    assert {behind_pooling.add_weight_gradient, behind_pooling.add_input_gradient} <= kernels


IMAGE_LAYERS = st.sampled_from(
    [
        {"type": "conv2d", "filters": 9, "kernel_size": 3, "padding": 1},
        {"type": "conv2d", "filters": 32, "kernel_size": 2, "padding": "same", "bias": False},
        {"type": "conv_transpose2d", "filters": 5, "kernel_size": 2},
        {"type": "max_pool2d", "size": 2, "padding": 1},
        {"type": "avg_pool2d", "size": 3, "stride": 1, "padding": 1},
        *["relu", "relu", "batch_norm", "tanh", "identity"],
    ]
)
VECTOR_LAYERS = st.sampled_from(
    [{"type": "dense", "units": 67}, "relu", "batch_norm", "layer_norm", "swish", "softmax"]
)


@settings(max_examples=60)
@given(
    st.lists(IMAGE_LAYERS, max_size=6),
    st.lists(VECTOR_LAYERS, max_size=4),
    st.sampled_from([3, 5, 37]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_random_networks(image_layers, vector_layers, batch, threads, training, guarded):
    jn.set_threads(threads)
    with guarded_memory() if guarded else contextlib.nullcontext():
        layers = [*image_layers, "flatten", {"type": "dense", "units": 19}, *vector_layers]
        compare_with_reference(
            jn.Sequential(layers, (13, 11, 3), dtype="float64"), batch, training, 1e-6
        )  # the reference's slopes of tanh and swish are numerical


@pytest.mark.parametrize("make", [lambda: jn.Dense(6), lambda: jn.Conv2D(6, 3, padding=1), jn.BatchNorm, jn.LayerNorm])
def test_a_layer_used_twice_adds_up_its_gradients(make):
    layer = make()
    net = jn.Sequential([layer, "relu", jn.MaxPool2D(2), layer], (16, 16, 6), dtype="float64")
    compare_with_reference(net, 9, False)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"groups": 32}, {"stride": 2}])
def test_prediction_folds_batch_norm_into_the_weights(options, batch):
    rng, conv = np.random.default_rng(0), jn.Conv2D(32, 3, **options)
    layers = [conv, "batch_norm", "relu", jn.MaxPool2D(2), "flatten", jn.Dense(7), "batch_norm"]
    net, x = jn.Sequential(layers, (11, 12, 32)), random_values(rng, (batch, 11, 12, 32))
    assert norms.scale_channels not in kernels_of(lambda: net.predict(x))
    for _ in range(2):  # new weights and new statistics are each folded again
        randomize(net, rng)
        assert_close(net.predict(x), net.forward(x))
        net.forward(random_values(rng, (5, 11, 12, 32)), training=True)
        assert_close(net.predict(x), net.forward(x))


def test_one_weight_is_folded_with_each_of_its_norms():
    rng, x, dense = np.random.default_rng(0), jn.Input(5), jn.Dense(6)
    net = jn.Graph(x, [jn.BatchNorm()(dense(x)), jn.BatchNorm()(dense(x)), dense(x)])
    randomize(net, rng)
    values = random_values(rng, (9, 5))
    assert_close(np.array(net.predict(values)), np.array(net.forward(values)))


@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_keeps_its_accuracy_far_from_zero(affine):
    rng, net = np.random.default_rng(0), jn.Sequential([jn.GroupNorm(5, affine=affine), "relu"], (9, 15, 35))
    randomize(net, rng)
    x, dy = np.float32(1000 + random_values(rng, (3, 9, 15, 35))), random_values(rng, (3, 9, 15, 35))
    assert group_norm.group_norm in kernels_of(lambda: net.forward(x))
    exact = net.astype("float64")
    assert_close(net.forward(x), exact.forward(x))
    assert_close(net.backward(dy), exact.backward(dy))
    compare_with_reference(exact, 3, True)


def test_a_pooling_keeps_its_winners_behind_batch_norm_and_relu():
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(4, 6, 6, 2))
    net = jn.Sequential([jn.BatchNorm(), jn.ReLU(), jn.MaxPool2D(2), jn.MaxUnpool2D()], (6, 6, 2), dtype="float64")
    functions = torch.nn.functional
    normalized = functions.batch_norm(torch.tensor(x).movedim(-1, 1), None, None, training=True)
    expected = functions.max_unpool2d(*functions.max_pool2d(normalized.relu(), 2, return_indices=True), 2)
    assert_close(net.forward(x, training=True), expected.movedim(1, -1).numpy())


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(("batch", "dtype"), [(1, "float32"), (3, "float64"), (70, "float32")])
def test_prediction_finishes_a_dense_product_in_place(activation, batch, dtype, watched, monkeypatch):
    monkeypatch.setattr(matmul, "_CACHED_BYTES", 0)  # so that a few rows leave the weight unpacked
    rng, x = np.random.default_rng(0), jn.Input((67,))
    with watched():
        y = jn.LayerNorm()(x + jn.Dense(67)(jn.Dense(333, activation=activation)(x)))
        net, given = jn.Graph(x, y, dtype=dtype), random_values(rng, (batch, 67))
        randomize(net, rng)
        kernels = kernels_of(lambda: net.predict(given))
        assert_close(net.predict(given), net.astype("float64").forward(given))
    names = " ".join(kernel.name for kernel in kernels)
    assert "multiply" in names
    assert not any(name in names for name in ("activate", "map_two"))


@pytest.mark.parametrize(
    ("parts", "is_joined"),
    [([(3, 7), (0, 2), (2, 3)], True), ([(0, 3), (4, 7)], False), ([(0, 4), (3, 6)], False), ([(0, 3), (3, 6)], False)],
)
def test_gradients_of_slices_are_joined_only_if_they_fill_the_whole(parts, is_joined):
    x, expected = jn.Input((2, 7)), np.zeros((3, 2, 7))
    net = jn.Graph(x, [x[..., start:stop] * 2 for start, stop in parts])
    gradients = [random_values(np.random.default_rng(start), (3, 2, stop - start)) for start, stop in parts]
    assert (copies.clear not in kernels_of(lambda: net.forward(expected))) == is_joined
    for (start, stop), dy in zip(parts, gradients, strict=True):
        expected[..., start:stop] += 2 * dy
    assert_close(net.backward(gradients), expected)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "swish"])
def test_a_costly_activation_works_out_its_slope_with_its_value(name):
    net = jn.Sequential([name], 4)
    families = {each.family for each in kernels_of(lambda: net.forward([[-1e30, -200, 200, 1e30]]))}
    assert elementwise.activate_with_slope in families
    assert elementwise.chain_one not in families
    np.testing.assert_array_equal(net.backward(np.ones((1, 4))), [[0, 0, 1, 1]])
