"""bfloat16 products. On a processor without them, the one instruction is replaced by what its manual says it does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import ir

import jitnet as jn
from jitnet.core import cache, cpu
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.bfloat16 import PairRoutine
from jitnet.products.matmul import stacked
from tests.support import assert_close, blobs, guarded_memory, random_values, randomize, small_classifier


def dot_pairs(self, a, b, total):
    builder, bits = self.builder, ir.VectorType(ir.IntType(32), self.lanes)
    for take, operand in ((builder.and_, -0x10000), (builder.shl, 16)):
        halves = (take(builder.bitcast(each, bits), bits([operand] * self.lanes)) for each in (a, b))
        total = Routine.multiply_add(self, *(builder.bitcast(half, self.vector) for half in halves), total)
    return total


@pytest.fixture(scope="module")
def _bfloat16():
    with pytest.MonkeyPatch.context() as patch:
        if not cpu.has_bfloat16():
            patch.setattr(cpu, "has_bfloat16", lambda: True)
            patch.setattr(PairRoutine, "multiply_add", dot_pairs)
            write = cache.write
            patch.setattr(cache, "write", lambda name, code: "bfloat16" in name or write(name, code))
        yield


def rounded(values):
    """To eight significant bits."""
    fraction, exponent = np.frexp(np.asarray(values, np.float32).astype(float))
    return np.ldexp(np.sign(fraction) * np.floor(np.abs(fraction) * 256 + 0.5) / 256, exponent)


def gradients_of(net, x, y, precision):
    trainer = jn.Trainer(net.copy(), "mse", jn.SGD(1e-3), precision=precision)
    return trainer.step(x, y), trainer.net.gradients()


@pytest.mark.usefixtures("_bfloat16")
@given(st.integers(32, 400), st.integers(1, 150), st.integers(100, 330), st.integers(1, 3))
def test_factors_are_rounded_and_sums_are_not(features, units, batch, threads):
    jn.set_threads(threads)
    rng = np.random.default_rng(features)
    with guarded_memory():
        net = jn.Sequential([jn.Dense(units), jn.ReLU()], features)
        state, x, y = randomize(net, rng), random_values(rng, (batch, features)), random_values(rng, (batch, units))
        trainer = jn.Trainer(net, "mae", jn.SGD(1e-3), precision="bf16")
        loss = trainer.step(x, y)
    output = np.maximum(rounded(x) @ rounded(state["0.weight"]).T + state["0.bias"], 0)
    assert loss == pytest.approx(np.abs(output - y).mean(), 1e-6)
    slopes = np.sign(output - y) * (output > 0) / y.size
    assert_close(net.gradients()["0.weight"], rounded(slopes).T @ rounded(x))


@pytest.mark.usefixtures("_bfloat16")
@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [jn.Dense(67), "tanh", jn.Dense(301), "tanh"], (700,)),
        (lambda: [jn.Conv2D(32, 2), "tanh", jn.Conv2D(37, 3, stride=2), "tanh", jn.Conv2D(5, 2), "flatten"], (9, 9, 3)),
        (lambda: [jn.ConvTranspose1D(48, 3), "tanh", jn.Conv1D(64, 3, groups=2), "flatten"], (9, 33)),
        (lambda: [jn.GRU(45, return_sequences=True), jn.LSTM(70)], (6, 5)),
    ],
)
def test_gradients_are_near_those_of_float32(layers, shape):
    rng = np.random.default_rng(0)
    with guarded_memory():
        net = jn.Sequential([*layers(), jn.Dense(3)], shape, seed=0)
        x, y = random_values(rng, (70, *shape)), random_values(rng, (70, 3))
        (loss, gradients), (full_loss, full) = (gradients_of(net, x, y, each) for each in ("bf16", "full"))
    assert loss == pytest.approx(full_loss, 1e-2)
    for key in full:
        assert_close(gradients[key], full[key], 2e-2, what=key)
    assert max(np.linalg.norm(gradients[key] - full[key]) / np.linalg.norm(full[key]) for key in full) > 1e-3


def test_it_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    with pytest.raises(jn.ArgumentError, match="float32"):
        jn.Trainer(small_classifier(dtype="float64"), precision="bf16")
    with pytest.raises(jn.ArgumentError, match="Did you mean 'bf16'"):
        jn.Trainer(small_classifier(), precision="fp16")
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: False)
    with pytest.raises(jn.DeviceError, match="AVX512-BF16"):
        jn.Trainer(small_classifier(), precision="bf16").fit(*blobs())


@pytest.mark.usefixtures("_bfloat16")
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(40, 70, 67), (33, 150, 17), (24, 33, 130)])
def test_a_product_of_tensors_packs_pairs(sizes, transposed):
    rng, plan = (
        np.random.default_rng(0),
        Plan(ParameterStore([], np.dtype("float32")), 2, 1, training=True, precision="bf16"),
    )
    values = [random_values(rng, (2, *shape)) for shape in (sizes[:2], sizes[1:])]
    stored = [each.mT if t else each for each, t in zip(values, transposed, strict=True)]
    tensors = [plan.tensor(each.shape[1:]) for each in stored]
    for tensor, each in zip(tensors, stored, strict=True):
        plan.expose(tensor)[...] = each
    product = plan.tensor((sizes[0], sizes[2]))
    kernel, given = stacked(plan, stored[0].shape, stored[1].shape, (2, *product.shape), *transposed)
    plan.each(kernel, *given(*tensors, product))
    y = plan.expose(product)
    plan.link()[0].run(2)
    assert_close(y, rounded(values[0]) @ rounded(values[1]))
