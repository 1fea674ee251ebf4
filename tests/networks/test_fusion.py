"""Whole networks against the layer-by-layer reference: fused passes, chunks and reused memory change no number."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.engine.program import profiling
from jitnet.kernels import behind_pooling
from tests.layers.cases import WIDTHS, compare_with_reference
from tests.support import guarded_memory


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
    with profiling() as programs:
        jn.Sequential([jn.Conv2D(4, 3, activation="relu"), jn.MaxPool2D(2)], (20, 20, 5)).forward(
            np.ones((8, 20, 20, 5))
        )
    kernels = {call.kernel for calls, _ in programs for call in calls}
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
