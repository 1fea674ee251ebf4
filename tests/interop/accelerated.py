"""Helpers for the tests of `jn.accelerate`, which compare a module with a copy that is not accelerated."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import jitnet as jn
from jitnet.interop.pytorch.backend import costs


@pytest.fixture
def any_size_pays(monkeypatch):
    """Tests are small, so without this PyTorch would keep them."""
    monkeypatch.setattr(costs, "_REGION", -1e12)


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def tensors(value):
    return [x for x in tree_leaves(value) if torch.is_tensor(x)]


def assert_same(ours, theirs, tolerance=1e-7):
    """In values, types and strides. None matches only None."""
    for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if torch.is_tensor(b) and not b.is_sparse:
            assert a.requires_grad == b.requires_grad
            assert [s for s, n in zip(a.stride(), a.shape, strict=True) if n > 1] == [
                s for s, n in zip(b.stride(), b.shape, strict=True) if n > 1
            ]
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)


def step(module, *args, **kwargs):
    """The outputs, the gradients and the buffers after a forward and a backward pass."""
    module.zero_grad()
    outputs = module(*args, **kwargs)
    sum(y.sin().sum() for y in tensors(outputs) if y.requires_grad).backward()
    return copy.deepcopy(
        [
            [x.detach() for x in tensors(outputs)],
            [x.grad for x in module.parameters()],
            [x.detach() for x in module.buffers()],
        ]
    )


def compare(make, script, share=1.0, tolerance=1e-7):
    """Run the script on a float64 module with and without jitnet, which must do at least this share of the work."""
    results = []
    for wrap in (lambda module: module, jn.accelerate):
        seed()
        module = wrap(make().double())
        results.append(script(module))
    assert_same(results[1], results[0], tolerance)
    assert jn.explain(module).share >= share, jn.explain(module)
    assert "failed" not in str(jn.explain(module))
    assert "differed" not in str(jn.explain(module))
    return module


def noise(*shape, requires_grad=False):
    return torch.randn(shape, dtype=torch.float64, requires_grad=requires_grad)
