import numpy as np
import pytest

import jitnet as jn


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jn.Dense(784, 128), TypeError, "positional"),
        (lambda: jn.Dense(0), ValueError, "units must be at least 1, got 0"),
        (lambda: jn.Dense(2.5), TypeError, "whole number"),
        (lambda: jn.Dense(2, init="xavier"), ValueError, "glorot"),
        (lambda: jn.Dense(2, activation="dense"), TypeError, "activation"),
        (lambda: jn.Dense(2, activation="rleu"), ValueError, "'relu'"),
        (lambda: jn.Conv2D(4, (3, 3, 3)), ValueError, "one for each axis"),
        (lambda: jn.Conv2D(4, 3, padding="full"), ValueError, "same"),
        (lambda: jn.Conv2D(4, 3, groups=3), ValueError, "multiple of groups"),
        (lambda: jn.ConvTranspose2D(4, 3, output_padding=1), ValueError, "less than the stride"),
        (lambda: jn.MaxPool2D(2, padding=2), ValueError, "at most half"),
        (lambda: jn.Dropout(1), ValueError, "below 1"),
        (lambda: jn.LeakyReLU(float("nan")), ValueError, "finite"),
        (lambda: jn.Softplus(0), ValueError, "above 0"),
        (lambda: jn.Reshape((-1, -1)), ValueError, "at most one"),
        (lambda: jn.create_layer("conv2", filters=2), KeyError, "Did you mean .*'conv2d'"),
        (lambda: jn.create_layer("dense", unit=2), TypeError, "Did you mean 'units'"),
        (lambda: jn.create_layer("dense"), TypeError, "missing a required argument: 'units'"),
    ],
)
def test_bad_options_name_the_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (jn.Conv2D(4, 3), (28, 28), r"Layer '0', Conv2D\(4, 3\), .* \(28, 28\): it needs \(height, width, channels\)"),
        (jn.Conv2D(4, 5), (4, 9, 1), "more than the padded input"),
        (jn.Conv1D(4, 1, groups=2), (9, 3), "3 channels"),
        (jn.MaxPool1D(4), (3, 1), "larger than"),
        (jn.Reshape((5, -1)), (12,), "12 values"),
        (jn.GlobalAvgPool(), (12,), "axis before the channels"),
    ],
)
def test_shape_errors_come_when_the_network_is_built(layer, shape, message):
    with pytest.raises(jn.ShapeError, match=message):
        jn.Sequential([layer], shape)


@pytest.mark.parametrize("kind", ["", "_uniform", "_normal"])
@pytest.mark.parametrize(("family", "variance"), [("glorot", 2 / (360 + 900)), ("he", 2 / 360), ("lecun", 1 / 360)])
def test_initializers_have_their_variance(family, variance, kind):
    weight = jn.Sequential([jn.Conv2D(100, 3, init=family + kind)], (3, 3, 40), seed=0).state_dict()["0.weight"]
    assert weight.var() == pytest.approx(variance, rel=0.03)
    assert (np.abs(weight).max() > 2 * variance**0.5) == (kind == "_normal")


@pytest.mark.parametrize("units", [4, 30])
def test_orthogonal(units):
    weight = jn.Sequential([jn.Dense(units, init="orthogonal")], (9,), dtype="float64").state_dict()["0.weight"]
    np.testing.assert_allclose(np.linalg.svd(weight, compute_uv=False), 1)


@pytest.mark.parametrize("index", [-1, 5, 1.5, np.nan])
@pytest.mark.parametrize("method", ["predict", "forward"])
def test_embedding_indices_are_checked(index, method):
    net = jn.Sequential([jn.Flatten(), jn.Embedding(5, 2)], (2,))
    with pytest.raises(jn.DataError, match=r"from 0 to 4, but x\[0, 1\]"):
        getattr(net, method)([[0, index]])


def test_an_embedding_takes_any_node_and_checks_its_values():
    x = jn.Input((2,))
    net = jn.Graph(x, jn.Embedding(5, 2)(x[:, 1] + 1))
    np.testing.assert_array_equal(net.predict([[0.5, 3]])[0], net.state_dict()["0.weight"][4])
    for bad in (4, 0.5, -2):
        with pytest.raises(jn.DataError, match=rf"layer '0' \(Embedding\) .* from 0 to 4, got {bad + 1}"):
            net.predict([[0, 1], [0, bad]])
