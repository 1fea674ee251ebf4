"""Runs one function of `(m, *values)` with `jn.ops` for m, and with NumPy and PyTorch."""

import itertools
import types

import numpy as np

import jitnet as jn
from jitnet import ops
from jitnet.ir.sizes import is_per_sample
from jitnet.networks.network import one_or_list
from tests.reference.ops import NUMPY, on_tensors
from tests.support import assert_close, random_values

B = "batch"  # first in the shape of an input. Other values are parameters.
OPS = types.SimpleNamespace(**{name: getattr(ops, name) for name in dir(ops)}, index=lambda x, key: x[key])


def _for_each_sample(m, y, x, rank, is_per_sample):
    """An output needs the batch first. Other results are weighted by place, summed, and given to each sample."""
    if is_per_sample:
        return y
    places = sum((0.3 + axis) * m.positions(y, axis) for axis in range(rank))
    total = m.sum(y * m.cos(places)) if rank else y
    return total + m.zeros_like(m.sum(x, axis=tuple(range(1, len(x.shape) + (m is OPS)))))


class Comparison:
    def __init__(self, function, *shapes, batch=5, seed=0):
        self._function, self._shapes, self._rng = function, shapes, np.random.default_rng(seed)
        self._values = [random_values(self._rng, [batch if size == B else size for size in each]) for each in shapes]
        self._is_input = [B in shape for shape in shapes]
        self.inputs = one_or_list(list(itertools.compress(self._values, self._is_input)))
        y = function(OPS, *self._nodes())
        self._form = len(y.dims), is_per_sample(y.dims)

    def _nodes(self):
        pairs = zip(self._shapes, self._values, strict=True)
        return [jn.Input(shape[1:]) if B in shape else jn.Parameter(shape, value) for shape, value in pairs]

    def _output(self, m, values):
        return _for_each_sample(m, self._function(m, *values), values[0], *self._form)

    def network(self, derivative=False, **options):
        """With an extra output for each input and parameter, so that none is unused."""
        nodes = self._nodes()
        y = self._output(OPS, nodes)
        y = ops.grad(ops.sin(y), nodes[0]) if derivative else y
        unused = sum(ops.sum(ops.zeros_like(each), axis=tuple(range(B in shape, len(shape)))) for each, shape in
                     zip(nodes, self._shapes, strict=True))  # fmt: skip
        inputs = [node for node in nodes if isinstance(node, jn.Input)]
        net = jn.Graph(inputs, [y, unused], **{"dtype": "float64", **options})
        self._parameters = [None if isinstance(node, jn.Input) else node._held for node in nodes]
        return net

    def expected(self):
        return self._output(NUMPY, self._values)

    def check_value(self, tolerance=1e-9, **options):
        assert_close(self.network(**options).predict(self.inputs)[0], self.expected(), tolerance, scale=1)

    def check_derivatives(self, tolerance=1e-9, **options):
        import torch

        for derivative in (False, True):
            tensors = [torch.tensor(value, requires_grad=True) for value in self._values]
            nothing = 0 * sum(each.sum() for each in tensors)
            expected = self._output(on_tensors(), tensors) + nothing
            if derivative:
                expected = torch.autograd.grad(expected.sin().sum(), tensors[0], create_graph=True)[0] + 0 * nothing
            net, dy = self.network(derivative, **options), random_values(self._rng, expected.shape)
            y, unused = net.forward(self.inputs)
            assert_close(y, expected.detach().numpy(), tolerance, scale=1, what="ops.grad" if derivative else "y")
            given = net.backward([dy, np.zeros_like(unused)])
            of_inputs = iter(given if sum(self._is_input) > 1 else [given])
            wanted = torch.autograd.grad(expected + 0 * sum(each.sum() for each in tensors), tensors, torch.tensor(dy))
            for place, (parameter, each) in enumerate(zip(self._parameters, wanted, strict=True)):
                found = next(of_inputs) if parameter is None else parameter.gradient
                assert_close(found, each.numpy(), tolerance, scale=1, what=f"derivative {1 + derivative} by {place}")
