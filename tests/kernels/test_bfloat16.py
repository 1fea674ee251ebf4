"""bfloat16 products, with each tile. Instructions that this processor lacks are emulated."""

import re
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.core import cache, cpu
from jitnet.engine import rounding
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels.tiles import matrix_unit
from jitnet.kernels.tiles import rounding as pairs
from jitnet.kernels.tiles.bfloat16 import Bfloat16Tile, PairRoutine
from jitnet.products.matmul import stacked
from tests.kernels import emulation
from tests.support import assert_close, blobs, guarded_memory, random_values, randomize, run_python, small_classifier

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # the emulation's faults


@pytest.fixture(params=[Bfloat16Tile, matrix_unit.MatrixTile], ids=["pairs", "matrix unit"])
def tile(request, monkeypatch):
    if not cpu.has_matrix_unit():
        monkeypatch.setattr(matrix_unit, "instruction", emulation.matrix_instruction)
    if not cpu.has_bfloat16():
        monkeypatch.setattr(PairRoutine, "multiply_add", emulation.dot_pairs)
    write = cache.write
    monkeypatch.setattr(
        cache, "write", lambda name, code: re.match("pair|matrix|configure|release", name) or write(name, code)
    )
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    monkeypatch.setattr(cpu, "is_amd", lambda: True)
    monkeypatch.setattr(cpu, "has_matrix_unit", lambda: request.param is matrix_unit.MatrixTile)
    rounding.rounding_tile.cache_clear()
    assert type(rounding.rounding_tile()) is request.param
    emulation.units.clear()  # as another library might
    yield request.param
    rounding.rounding_tile.cache_clear()


@pytest.fixture
def _rounding_small_products(tile, monkeypatch):
    monkeypatch.setattr(pairs, "_FEWEST_CELLS", 1)
    monkeypatch.setattr(pairs, "_FEWEST_MULTIPLY_ADDS", 1)


def rounded(values):
    """To eight significant bits."""
    fraction, exponent = np.frexp(np.asarray(values, np.float32).astype(float))
    return np.ldexp(np.sign(fraction) * np.floor(np.abs(fraction) * 256 + 0.5) / 256, exponent)


def gradients_of(net, x, y, precision):
    trainer = jn.Trainer(net.copy(), "mse", jn.SGD(1e-3), precision=precision)
    return trainer.step(x, y), trainer.net.gradients()


@pytest.mark.usefixtures("_rounding_small_products")
@settings(max_examples=12)
@given(st.integers(1, 600), st.integers(1, 100), st.integers(5, 240), st.integers(1, 3))
@example(300, 531, 70, 2)  # long rows, whose panels are packed in turns
def test_factors_are_rounded_and_sums_are_not(features, units, batch, threads):
    jn.set_threads(threads)
    rng = np.random.default_rng(features)
    with guarded_memory():
        net = jn.Sequential([jn.Dense(units), jn.ReLU()], features)
        state, x, y = randomize(net, rng), random_values(rng, (batch, features)), random_values(rng, (batch, units))
        predicted = net.predict(x, precision="bf16")
        trainer = jn.Trainer(net, "mae", jn.SGD(1e-3), precision="bf16")
        loss = trainer.step(x, y)
    output = np.maximum(rounded(x) @ rounded(state["0.weight"]).T + state["0.bias"], 0)
    assert_close(predicted, output)
    assert loss == pytest.approx(np.abs(output - y).mean(), 1e-6)
    slopes = np.sign(output - y) * (output > 0) / y.size
    assert_close(net.gradients()["0.weight"], rounded(slopes).T @ rounded(x))


@pytest.mark.usefixtures("_rounding_small_products")
@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [jn.Dense(67), "tanh", jn.Dense(301), "tanh"], (700,)),
        (lambda: [jn.Conv2D(32, 2), "tanh", jn.Conv2D(37, 3, stride=2), "tanh", jn.Conv2D(5, 2), "flatten"], (9, 9, 3)),
        (lambda: [jn.ConvTranspose1D(48, 3), "tanh", jn.Conv1D(64, 3, groups=2), "flatten"], (9, 33)),
        (lambda: [jn.Conv2D(24, 3, padding=1), "tanh", "flatten"], (4, 4, 16)),
        (lambda: [jn.GRU(45, return_sequences=True), jn.LSTM(70)], (6, 5)),
    ],
)
def test_gradients_are_near_those_of_float32(layers, shape):
    rng = np.random.default_rng(0)
    with guarded_memory():
        net = jn.Sequential([*layers(), jn.Dense(3)], shape, seed=0)
        x, y = random_values(rng, (37, *shape)), random_values(rng, (37, 3))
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
    with pytest.raises(jn.DeviceError, match="AVX512-BF16"):
        small_classifier().predict_proba(blobs()[0], precision="bf16")


@pytest.mark.usefixtures("_rounding_small_products")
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


def test_only_products_that_gain_are_rounded(tile):
    def differs(features, units, batch, precision="bf16"):
        net, x = jn.Sequential([jn.Dense(units)], features), random_values(np.random.default_rng(0), (batch, features))
        return not np.array_equal(net.predict(x, precision=precision), net.predict(x))

    assert differs(128, 128, 64)
    assert not any(hasattr(unit, "registers") for unit in emulation.units.values())  # they have been released
    assert not any(differs(*sizes) for sizes in [(64, 64, 32), (2000, 10, 64), (8, 2000, 64), (2000, 200, 8)])


def test_intel_without_its_matrix_unit_stays_in_float32(monkeypatch):
    monkeypatch.setattr(cpu, "name", lambda: "cooperlake")
    monkeypatch.setattr(cpu, "features", lambda: "+avx512f,+avx512bf16,-sse4a,-amx-bf16")
    monkeypatch.setattr(cpu, "vector_unit", lambda: cpu.AVX512)
    assert cpu.has_bfloat16()
    assert rounding.rounding_tile.__wrapped__() is None


@pytest.mark.skipif(sys.platform != "linux" or cpu.architecture() != "x86_64", reason="It makes Linux's system call")
def test_a_refused_matrix_unit_is_reported(monkeypatch):
    monkeypatch.setattr(cpu, "features", lambda: "+avx512f,+avx512bf16,+amx-tile,+amx-bf16")
    monkeypatch.setattr(cpu, "vector_unit", lambda: cpu.AVX512)
    monkeypatch.setattr(cpu, "_REQUEST_PERMISSION", -1)
    with pytest.warns(UserWarning, match="computes in float32"):
        assert not cpu.has_matrix_unit()


@pytest.mark.usefixtures("_rounding_small_products")
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001])
def test_every_nan_stays_nan(bits):
    plan = Plan(ParameterStore([], np.dtype("float32")), 1, 1, training=True, precision="bf16")
    tensors = [plan.tensor((32, 32)) for _ in range(3)]
    left, right, result = map(plan.expose, tensors)
    left.view(np.uint32)[0, 1, 2] = right.view(np.uint32)[0, 20, 4] = bits
    kernel, given = stacked(plan, *[(1, 32, 32)] * 3, False, False)
    plan.each(kernel, *given(*tensors))
    plan.link()[0].run(1)
    np.testing.assert_array_equal(np.isnan(result[0]), (np.arange(32) == 1)[:, None] | (np.arange(32) == 4))


def test_a_tile_that_fails_its_check_is_not_used(tile, monkeypatch):
    routines = tile.routines
    monkeypatch.setattr(rounding, "_TILES", [tile])
    monkeypatch.setattr(
        tile, "routines", lambda *given: (right := routines(*given))._replace(rows=np.zeros_like(right.rows))
    )
    with pytest.warns(UserWarning, match="wrong product"):
        assert rounding.rounding_tile.__wrapped__() is None


@pytest.mark.skipif(cpu.architecture() != "x86_64", reason="Numba compiles only for its own architecture")
def test_the_matrix_unit_compiles_for_its_processor(tmp_path, monkeypatch):
    """In a process that compiles as a Sapphire Rapids would, and runs nothing."""
    monkeypatch.setenv("NUMBA_CPU_NAME", "sapphirerapids")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx512f,+avx512bf16,+amx-tile,+amx-bf16")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = """
import numpy as np
from jitnet.core import cpu, entry, native
from jitnet.kernels.tiles.matrix_unit import MatrixRoutine, MatrixTile

tile = MatrixTile(np.dtype(np.float32))
assert all(tile.routines(lambda *_: None, 9, 9, transposed).copy_left for transposed in (False, True))
around = (kernel._build("a", (entry.HERE_TYPE,)) for kernel in tile.around_replay)
for module in MatrixRoutine("tile", tile.dtype, cpu.AVX512).module, *around:
    print(native._target_machine().emit_assembly(module), "=====")
"""
    routine, configuration, release, _ = run_python(code).split("=====")
    loops = re.findall(r"^(\.LBB\w+):[^\n]*\n((?:\t[^\n]*\n)*?)\tj\w+\s+\1$", routine, re.MULTILINE)
    counts = {(body.count("tileloadd"), body.count("tdpbf16ps")) for _, body in loops if "tmm" in body}
    assert counts == {(4, 4), (3, 2), (2, 1)}
    assert "ldtilecfg" in configuration
    assert "ldtilecfg" not in routine
    assert "tilerelease" in release


@pytest.mark.usefixtures("_rounding_small_products")
def test_products_in_a_loop_are_rounded_too():
    x, dense, rng = jn.Input((3, 32)), jn.Dense(32), np.random.default_rng(0)
    net = jn.Graph(x, jn.ops.scan(lambda h, x: (jn.ops.tanh(dense(h) + x), None), np.zeros(32), x)[0], seed=0)
    data, gradients = random_values(rng, (4, 3, 32)), []
    for precision in ("full", "bf16"):
        jn.Trainer(net, "mse", jn.SGD(0.0), precision=precision).step(data, data[:, 0])
        gradients.append(next(iter(net.gradients().values())))
    assert 1e-4 < np.linalg.norm(gradients[1] - gradients[0]) / np.linalg.norm(gradients[0]) < 2e-2
