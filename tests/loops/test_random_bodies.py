import numpy as np
import pytest

from tests.loops.bodies import in_torch, network_of, random_inputs, random_model, random_weights
from tests.support import assert_close, needs_torch

pytestmark = needs_torch
LENGTHS = [5, 1, 7, 3, 7]


def with_second_derivatives(model):
    def penalized(xp, w, x, given):
        last, ys = model(xp, w, x, given)
        energy = (last * last).sum(1) + xp.sin(ys).sum((1, 2))
        return xp.grad(energy, given), xp.grad(energy, x)

    return penalized


def compare_with_pytorch(model, seed, lengths, dtype="float64"):
    """The outputs, and the gradients of the sum of their sines. PyTorch takes each sample by itself."""
    import torch

    values, (sequences, given) = random_weights(seed), random_inputs(seed, lengths)
    is_padded = len(set(lengths)) > 1
    net = network_of(model, values, None if is_padded else lengths[0], dtype=dtype)
    outputs = net.forward([sequences if is_padded else np.array(sequences), given], training=True)
    slopes = net.backward([[np.cos(y) for y in each] if isinstance(each, list) else np.cos(each) for each in outputs])
    predicted = net.predict([sequences, given])

    tolerance = 1e-9 if dtype == "float64" else 2e-5
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    for sample in range(len(lengths)):
        inputs = [torch.tensor(each[sample][None], requires_grad=True) for each in (sequences, given)]
        expected = model(in_torch(), weights, *inputs)
        sum(y.sin().sum() for y in expected).backward()
        for own, in_prediction, y in zip(outputs, predicted, expected, strict=True):
            assert_close(own[sample], y[0].detach().numpy(), tolerance, 1)
            assert_close(in_prediction[sample], y[0].detach().numpy(), tolerance, 1)
        for own, x in zip(slopes, inputs, strict=True):
            assert_close(own[sample], x.grad[0].numpy(), tolerance, 1)
    gradients = net.gradients()
    for name, weight in weights.items():
        expected = np.zeros(weight.shape) if weight.grad is None else weight.grad.numpy()
        assert_close(gradients.get(f"w.{name}", 0 * expected), expected, tolerance, 1, name)


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients(seed):
    model = random_model(seed, reverse=seed % 3 == 1, nested=seed % 4 == 3)
    compare_with_pytorch(model, seed, LENGTHS if seed % 2 else [4] * 3)


@pytest.mark.parametrize("seed", range(100, 112))
def test_second_derivatives(seed):
    model = random_model(seed, reverse=seed % 3 == 1, nested=seed % 4 >= 2)
    compare_with_pytorch(with_second_derivatives(model), seed, LENGTHS if seed % 2 else [4] * 3)


@pytest.mark.parametrize("seed", range(200, 204))
def test_float32_in_watched_memory(seed, watched):
    with watched():
        compare_with_pytorch(random_model(seed, reverse=seed == 201, nested=seed >= 202), seed, LENGTHS * 4, "float32")
