"""A layer that is nothing but `matmul`, and its reference."""

import numpy as np

import jitnet as jn
from jitnet.engine.parameters import Parameter
from jitnet.layers.base import Layer
from jitnet.products.matmul import matmul
from tests.support import assert_close, random_values

SHAPES = [
    ((1, 1), (1, 1)),
    ((5, 3), (3, 7)),
    ((37, 70), (70, 67)),
    ((2, 3, 9, 17), (2, 3, 17, 5)),
    ((2, 1, 4, 6), (3, 6, 19)),
    ((3, 7, 33), (33, 18)),
]


class Matmul(Layer):
    def __init__(self, kinds, shapes, transposed):
        super().__init__()
        self.kinds, self.shapes, self.transposed = kinds, shapes, transposed

    @property
    def _input_count(self):
        return self.kinds.count("tensor")

    def _output_shape(self, *_):
        a, b = (
            shape[:-2] + shape[-2:][:: -1 if t else 1] for shape, t in zip(self.shapes, self.transposed, strict=True)
        )
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])

    def _make_parameters(self, *_):
        shapes = [shape for kind, shape in zip(self.kinds, self.shapes, strict=True) if kind == "parameter"]
        return {"weight": Parameter(shapes[0], random_values)} if shapes else {}

    def _trace(self, plan, *inputs):
        tensors = iter(inputs)
        operands = [next(tensors) if kind == "tensor" else self._parameters["weight"] for kind in self.kinds]
        y, backward = matmul(plan, *operands, transpose_a=self.transposed[0], transpose_b=self.transposed[1])
        return y, lambda dy: [each for each, kind in zip(backward(dy), self.kinds, strict=True) if kind == "tensor"]


def summed_to(gradient, shape):
    gradient = gradient.sum(tuple(range(1, gradient.ndim - len(shape))))
    return gradient.sum(tuple(axis + 1 for axis, size in enumerate(shape) if size == 1), keepdims=True)


def compare_with_numpy(kinds, shapes, transposed, batch=5, **options):
    kinds, rng = kinds.split(), np.random.default_rng(0)
    stored = [shape[:-2] + shape[-2:][:: -1 if t else 1] for shape, t in zip(shapes, transposed, strict=True)]
    inputs = [jn.Input(shape) for kind, shape in zip(kinds, stored, strict=True) if kind == "tensor"]
    net = jn.Graph(inputs, Matmul(kinds, stored, transposed)(inputs), seed=0, **options)
    values = [
        random_values(rng, (batch, *shape)) if kind == "tensor" else net.state_dict()["0.weight"][None]
        for kind, shape in zip(kinds, stored, strict=True)
    ]
    given = [value for kind, value in zip(kinds, values, strict=True) if kind == "tensor"]
    y = net.forward(given if len(given) > 1 else given[0])
    dy = random_values(rng, y.shape)
    by_inputs = net.backward(dy)
    by_inputs = iter(by_inputs if len(given) > 1 else [by_inputs])

    a, b = (
        np.expand_dims(v.mT if t else v, tuple(range(1, 1 + y.ndim - v.ndim)))
        for v, t in zip(values, transposed, strict=True)
    )
    assert_close(y, a.astype(float) @ b)
    for kind, shape, t, gradient in zip(kinds, shapes, transposed, (dy @ b.mT, a.mT @ dy), strict=True):
        expected = summed_to(gradient, shape).mT if t else summed_to(gradient, shape)
        actual = next(by_inputs) if kind == "tensor" else net.gradients()["0.weight"]
        assert_close(actual, expected if kind == "tensor" else expected.sum(0))
