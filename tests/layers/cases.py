"""Random layers of each registered kind, with an input shape that suits them."""

import numpy as np
from hypothesis import strategies as st

import jitnet as jn
from jitnet.layers.base import LAYERS
from tests.reference import activations
from tests.reference import layers as reference
from tests.support import assert_close, random_values, randomize

# One, primes, and just off each vector and panel width
WIDTHS = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 67, 130])
NEED_POSITIONS = ("upsample", "last_step", "pad", "instance_norm", "group_norm")
BATCHES = st.sampled_from([1, 2, 3, 5, 7, 13])


def _each_axis(draw, axes, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(axes))


def _spatial(draw, axes, smallest=None):
    extra = _each_axis(draw, axes, 0, {1: 20, 2: 6, 3: 2}[axes])
    return tuple(int(n) for n in np.maximum(smallest if smallest is not None else 1, 1) + np.array(extra))


def _convolution(draw, name, axes):
    kernel, stride = _each_axis(draw, axes, 1, 5 - axes), _each_axis(draw, axes, 1, 3)
    dilation, padding = _each_axis(draw, axes, 1, 2), _each_axis(draw, axes, 0, 2)
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, "depthwise"]))
    if groups == "depthwise":
        groups = channels = filters = draw(WIDTHS)
    else:
        channels, filters = groups * draw(WIDTHS), groups * draw(WIDTHS)
    options = {"filters": filters, "kernel_size": kernel, "stride": stride, "dilation": dilation, "groups": groups}
    options |= {
        "padding": draw(st.sampled_from([padding, padding, "same", *["causal"] * (name == "conv1d")])),
        "bias": draw(st.booleans()),
    }
    smallest = np.array(dilation) * (np.array(kernel) - 1) + 1 - 2 * np.array(padding)
    if "transpose" in name:
        smallest = 2 * np.array(padding) // stride + 2 - (np.array(padding) == 0)
        if options["padding"] != "same":
            options["output_padding"] = [
                draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
            ]
    return options, (*_spatial(draw, axes, smallest), channels)


def pooling(draw, axes):
    size = _each_axis(draw, axes, 1, 4)
    stride = draw(st.sampled_from([None, _each_axis(draw, axes, 1, 3)]))
    options = {"size": size, "stride": stride, "padding": [draw(st.integers(0, n // 2)) for n in size]}
    return options, (*_spatial(draw, axes, np.array(size)), draw(WIDTHS))


@st.composite
def cases(draw, name):
    """(options, input shape)"""
    if name[-1] == "d" and name[-2].isdigit():
        return _convolution(draw, name, int(name[-2])) if "conv" in name else pooling(draw, int(name[-2]))
    if name == "bidirectional":
        kind = draw(st.sampled_from(["rnn", "gru", "lstm", "lru"]))
        options, shape = draw(cases(kind))
        return {"layer": {"type": kind, **options}}, shape
    if name in ("rnn", "gru", "lstm", "lru"):
        options = {"units": draw(WIDTHS), "return_sequences": draw(st.booleans())}
        options |= {"nonlinearity": draw(st.sampled_from(["tanh", "relu"]))} if name == "rnn" else {}
        options |= {"timescale": draw(st.sampled_from([None, 50]))} if name in ("gru", "lstm") else {}
        return options, (draw(st.integers(1, 9)), draw(WIDTHS))
    axes = draw(st.integers(int(name in NEED_POSITIONS or name.endswith("_pool")), 3))
    shape = (*(_spatial(draw, axes) if axes else ()), draw(WIDTHS))
    if name in activations.FORMULAS:
        numbers = st.sampled_from([0.25, 1.5, 3.0])
        return {option: draw(numbers) for option in jn.create_layer(name)._options()}, shape
    options = {
        "dense": {"units": WIDTHS, "bias": st.booleans()},
        "embedding": {
            "vocabulary": st.sampled_from([1, 7, 300]),
            "size": WIDTHS,
            "sparse": st.booleans(),
            "padding_idx": st.sampled_from([None, 0, -1]),
        },
        "group_norm": {
            "groups": st.sampled_from([n for n in range(1, 9) if shape[-1] % n == 0]),
            "affine": st.booleans(),
            "eps": st.just(0.01),
        },
        "instance_norm": {"affine": st.booleans(), "eps": st.just(0.01)},
        "prelu": {"per_channel": st.booleans()},
        "pad": {
            "padding": st.just([_each_axis(draw, 2, 0, min(3, n - 1)) for n in shape[:-1]]),
            "mode": st.sampled_from(["constant", "reflect", "edge"]),
        },
        **{
            f"adaptive_{kind}_pool": {"size": st.sampled_from([1, 2, _each_axis(draw, axes, 1, 5)])}
            for kind in ("avg", "max")
        },
        "one_hot": {"sizes": st.lists(st.integers(1, 3), min_size=1, max_size=min(3, shape[-1]))},
        "standardize": {
            "mean": st.sampled_from([0.1, np.arange(shape[-1]) / 7]),
            "std": st.sampled_from([3, 1 + np.arange(shape[-1])]),
        },
        "flatten": {"channels_first": st.booleans()},
        "reshape": {"shape": st.sampled_from([(-1,), (shape[-1], -1), (1, *shape[::-1])])},
        "upsample": {
            "scale": st.sampled_from([2, _each_axis(draw, axes, 1, 3)]),
            "mode": st.sampled_from(["nearest", "linear"]),
        },
    }.get(name, {})
    return {option: draw(values) for option, values in options.items()}, shape[-2:] if name == "embedding" else shape


def inputs_for(net, batch, rng):
    (shape,), (limit,) = net._internals.input_shapes, net._internals.index_limits
    if limit:
        return rng.integers(limit, size=(batch, *shape)).astype(float)
    return activations.away_from_kinks(random_values(rng, (batch, *shape)))


def run_reference(net, weights, x, training):
    return reference.run_chain([(each.name, LAYERS.name_of(each), each) for each in net.layers], weights, x, training)


def compare_with_reference(net, batch, training, tolerance=None, expected=run_reference):
    """Check the output, every gradient, and that both passes leave what they read as it was."""
    rng = np.random.default_rng(batch)
    weights, x = randomize(net, rng), inputs_for(net, batch, rng)
    y, backward = expected(net, weights, x, training)
    dy = random_values(rng, y.shape)
    if not training:
        assert_close(net.predict(x), y, tolerance, 1.0, "prediction")
    output = net.forward(x, training=training)
    assert output.dtype == net.dtype
    assert_close(output, y, tolerance, 1.0, "output")
    dy = dy * ((output == 0) == (y == 0))  # within rounding of ReLU's kink, either slope is right
    dx, gradients = backward(dy)

    round_trip = net._internals.plans._awaiting.plan
    assert_close(net.backward(dy), dx, tolerance, np.linalg.norm(dy), "dx")
    assert net.gradients().keys() == gradients.keys()
    for key, gradient in net.gradients().items():
        assert_close(gradient, gradients[key], tolerance, np.linalg.norm(dy), key)
        np.testing.assert_array_equal(net.state_dict()[key], weights[key])
    for (held,), given in [(round_trip._inputs, x), (round_trip._outputs, output), (round_trip._output_gradients, dy)]:
        np.testing.assert_array_equal(held.array[:batch], given)
