"""The primitive and the fusion rule of CONTRIBUTING.md work as it says."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import jitnet as jn
from jitnet import ops
from jitnet.compiler import fusion as fusion_pass
from jitnet.compiler.fusion import fusion
from jitnet.core.compile import portable_kernel
from jitnet.core.errors import ShapeError
from jitnet.formulas import arithmetic
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Primitive, broadcast, kept
from jitnet.kernels.portable import own_cells
from jitnet.layers.base import Layer
from jitnet.primitives.arrangement import Slice
from jitnet.primitives.maps import Map
from tests.support import assert_close, kernels_of

X = np.random.default_rng(0).normal(size=(5, 6))
EXPECTED = (X[:, :3] - X[:, 3:]) ** 2


@portable_kernel
def square_difference(a, b, y):
    for i in own_cells(y.size):
        y.flat[i] = (a.flat[i] - b.flat[i]) ** 2


@dataclass(frozen=True)
class SquaredDifference(Primitive):
    """(a - b)², for operands of one shape."""

    def axes(self, *dims):
        if dims[0] != dims[1]:
            raise ShapeError("its operands must have one shape.")
        return broadcast(kept(dims[0]), kept(dims[1], 1))

    def lower(self, at):
        return at.result_of(square_difference, *at.operands)

    def decompose(self, inputs):
        difference = inputs[0] - inputs[1]
        return difference * difference


def subtract_into_square(node, graph):
    match node:
        case Node(Map(arithmetic.multiply), [Node(Map(arithmetic.subtract), [a, b]) as left, right]):
            if left is right and a.dims == b.dims and node.dtype is a.dtype is b.dtype is DType.FLOAT:
                return SquaredDifference()(a, b)
    return None


class Halves(Layer):
    def _forward(self, x):
        return SquaredDifference()(*ops.split(x, 2, axis=-1))


def test_the_guide_shows_this_code():
    guide = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text("utf-8")
    samples = re.findall(r"```python\n(?:@fusion\n)?(.*?)```", guide, re.DOTALL)
    assert [sample in Path(__file__).read_text("utf-8") for sample in samples] == [True, True]


def test_a_primitive_runs_its_kernel_and_takes_the_rest_from_its_decomposition(tmp_path):
    net = jn.Sequential([Halves()], (6,), dtype="float64")
    assert square_difference in kernels_of(lambda: assert_close(net.predict(X), EXPECTED))
    slope = 2 * (X[:, :3] - X[:, 3:])
    assert_close(net.backward(np.ones_like(net.forward(X))), np.c_[slope, -slope])
    jn.export_onnx(jn.Sequential([Halves()], (6,)), tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: np.float32(X)})[0], EXPECTED)


@pytest.mark.parametrize("has_rule", [False, True])
def test_a_rule_changes_the_kernels_and_not_the_results(has_rule, monkeypatch):
    monkeypatch.setattr(fusion_pass, "RULES", list(fusion_pass.RULES))
    if has_rule:
        fusion(subtract_into_square)
    net = squared_halves()
    assert (square_difference in kernels_of(lambda: assert_close(net.forward(X), EXPECTED))) == has_rule
    assert max(jn.check_gradients(net, X).values()) < 1e-6


def squared_halves():
    x = jn.Input((6,))
    difference = x[:, :3] - x[:, 3:]
    return jn.Graph(x, difference * difference, dtype="float64")


def test_without_a_kernel_a_primitive_is_decomposed_and_a_rule_does_not_apply(monkeypatch):
    monkeypatch.delattr(SquaredDifference, "lower")
    monkeypatch.setattr(fusion_pass, "RULES", [subtract_into_square])
    for net in (squared_halves(), jn.Sequential([Halves()], (6,), dtype="float64")):
        assert_close(net.predict(X), EXPECTED)


def test_a_rule_that_changes_sizes_is_named(monkeypatch):
    def drops_a_slice(node, graph):
        return node.inputs[0] if isinstance(node.op, Slice) else None

    monkeypatch.setattr(fusion_pass, "RULES", [drops_a_slice])
    with pytest.raises(AssertionError, match="drops_a_slice changed the sizes"):
        squared_halves().predict(X)
