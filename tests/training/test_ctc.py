import itertools

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close, needs_torch


def test_it_sums_over_all_alignments():
    logits = np.random.default_rng(0).normal(size=(1, 5, 3))
    p = np.exp(logits[0]) / np.exp(logits[0]).sum(1, keepdims=True)
    paths = itertools.product(range(3), repeat=5)
    total = sum(p[range(5), path].prod() for path in paths if [c for c, _ in itertools.groupby(path) if c] == [2, 2, 1])
    assert jn.CTC()(logits, [[2, 2, 1]]) == pytest.approx(-np.log(total) / 3, 1e-12)


@needs_torch
@pytest.mark.parametrize(("blank", "final"), [(0, []), (4, ["softmax"])])
def test_training_on_different_lengths_agrees_with_pytorch(blank, final, watched):
    import torch

    rng = np.random.default_rng(0)
    x = [rng.normal(size=(steps, 3)) for steps in (7, 2, 30, 3, 5)]
    labels = [[1, 1, 2], [3, 2], list(rng.integers(1, 4, 11)), [], [2, 2, 2]]
    net = jn.Sequential([jn.Dense(5), *final], (None, 3), dtype="float64", seed=0)
    weight, bias = (torch.tensor(each, requires_grad=True) for each in net.state_dict().values())
    logs = (torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in x]) @ weight.T + bias).log_softmax(2)
    flat = torch.tensor([*itertools.chain(*labels)])
    expected = torch.nn.functional.ctc_loss(logs, flat, [*map(len, x)], [*map(len, labels)], blank)
    expected.backward()
    with watched():
        assert jn.Trainer(net, jn.CTC(blank), jn.SGD(0.0)).step(x, labels) == pytest.approx(expected.item(), 1e-12)
    for actual, tensor in zip(net.gradients().values(), (weight, bias), strict=True):
        assert_close(actual, tensor.grad.numpy(), 1e-9)


def test_it_serves_in_a_loss_function_and_on_arrays():
    logits, labels = np.random.default_rng(0).normal(size=(2, 6, 4)), np.array([[1, 3, -1], [2, 2, 1]])
    value, gradient = jn.CTC().value_and_grad(logits, labels)
    net = jn.Sequential([jn.Dense(4)], (6, 4), dtype="float64")
    net.load_state_dict({"0.weight": np.eye(4)}, strict=False)
    assert jn.Trainer(net, lambda y, t: jn.CTC()(y, t), jn.SGD(0.0)).step(logits, labels) == pytest.approx(value)
    assert_close(net.gradients()["0.bias"], gradient.sum((0, 1)))
    ragged = jn.CTC().value_and_grad([logits[0], logits[1, :5]], labels)[1]
    assert_close(ragged[0], gradient[0])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1], [2, 2]], r"y\[1\] need 3 steps, but the output has only 2"),
        ([[1, 0], [2]], "holds the blank"),
        ([[1], [3]], "class indices"),
        ([[1, -1, 2], [1]], "class indices"),
        ([1, 2], "a list of class indices for each sample"),
        ([[1]], "must have 2 samples"),
    ],
)
def test_bad_labels(labels, message):
    trainer = jn.Trainer(jn.Sequential([jn.Dense(3)], (None, 1)), "ctc")
    with pytest.raises(jn.JitnetError, match=message):
        trainer.step([np.ones((4, 1)), np.ones((2, 1))], labels)
