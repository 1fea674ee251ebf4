"""int8 products, with each tile. Instructions that this processor lacks are emulated."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llvmlite import binding

import jitnet as jn
from jitnet import ops
from jitnet.core import cpu
from jitnet.kernels import int8, product
from jitnet.kernels.tiles.int8 import BytePairTile, DotProductTile, VnniTile
from jitnet.products import int8 as products
from tests.kernels import emulation
from tests.support import assert_close, guarded_memory, kernels_of, random_values, randomize

F32 = np.float32


class EmulatedVnni(VnniTile):
    add_products, runs_here = emulation.vpdpbusd, staticmethod(lambda: True)


class EmulatedDotProduct(DotProductTile):
    add_products, runs_here = emulation.sdot, staticmethod(lambda: True)


class EmulatedBytePairs(BytePairTile):
    add_products, runs_here = emulation.vpmaddubsw_then_vpmaddwd, staticmethod(lambda: True)


EMULATED = {VnniTile: EmulatedVnni, DotProductTile: EmulatedDotProduct, BytePairTile: EmulatedBytePairs}


@pytest.fixture
def choose(monkeypatch):
    def choose(*tiles):
        monkeypatch.setattr(products, "TILES", tiles)
        products.int8_tile.cache_clear()

    yield choose
    products.int8_tile.cache_clear()


@pytest.fixture(params=EMULATED, ids=lambda tile: tile.__name__)
def tile(request, choose):
    is_native = request.param.runs_here() and not request.config.getoption("--vector-unit")
    choose(chosen := request.param if is_native else EMULATED[request.param])
    assert products.int8_tile() is chosen


def rounded_inputs(x, factors):
    """Each row on 254 steps over its range, as values."""
    x = (x.astype(F32) * factors).astype(float)
    scales = (x.max(-1, keepdims=True, initial=0) - x.min(-1, keepdims=True, initial=0)) / 254
    return np.rint(x / scales) * scales


def rounded_weight(weight, factors):
    """(outputs, depth), where each value and the sum of each pair fits 127 steps."""
    weight = weight / factors
    pairs = np.pad(weight, ((0, 0), (0, weight.shape[1] % 2))).reshape(len(weight), -1, 2).sum(-1)
    scales = np.maximum(np.abs(weight).max(1), np.abs(pairs).max(1))[:, None] / 127
    return np.rint(weight / scales) * scales


def factors_of(weight, axes):
    return (np.square(weight).sum(axes) ** 0.25).astype(F32)


# A value on the border between two codes may go either way. That is a hundredth of the error of rounding at all.
BORDER = 5e-4


@pytest.mark.usefixtures("tile")
@settings(max_examples=8)
@given(st.integers(64, 300), st.integers(32, 150), st.integers(1, 60), st.integers(1, 3), st.integers(1, 3))
@example(67, 33, 230, 1, 2)
def test_a_dense_layer_is_the_exact_product_of_the_rounded_factors(features, units, batch, steps, threads):
    jn.set_threads(threads)
    rng = np.random.default_rng(features)
    with guarded_memory():
        net = jn.Sequential([jn.Dense(units, activation="relu")], (steps, features))
        state, x = randomize(net, rng), random_values(rng, (batch, steps, features)) + 0.5
        y = net.predict(x, precision="int8")
    factors = factors_of(state["0.weight"], 0)
    expected = rounded_inputs(x, factors) @ rounded_weight(state["0.weight"], factors).T + state["0.bias"]
    assert_close(y, np.maximum(expected, 0), BORDER)


@pytest.mark.usefixtures("tile")
@pytest.mark.parametrize(("channels", "size", "stride", "groups"), [(8, 4, 1, 1), (24, 3, 2, 2), (66, 1, 2, 1)])
def test_a_convolution_has_one_scale_for_each_sample(channels, size, stride, groups):
    rng, options = np.random.default_rng(0), {"stride": stride, "padding": size // 2, "groups": groups}
    with guarded_memory():
        net = jn.Sequential([jn.Conv2D(70, size, **options), jn.MaxPool2D(2)], (9, 7, channels))
        state, x = randomize(net, rng), random_values(rng, (5, 9, 7, channels))
        y = net.predict(x, precision="int8")
    weights = np.split(state["0.weight"].transpose(0, 2, 3, 1), groups)
    factors = [factors_of(each, (0, 1, 2)) for each in weights]
    rounded = [
        rounded_weight(w.reshape(len(w), -1), np.tile(f, size**2)).reshape(w.shape)
        for w, f in zip(weights, factors, strict=True)
    ]
    exact = net.astype("float64")
    exact.load_state_dict(state | {"0.weight": np.concatenate(rounded).transpose(0, 3, 1, 2)})
    inputs = rounded_inputs(x.reshape(5, -1), np.tile(np.concatenate(factors), 63)).reshape(x.shape)
    assert_close(y, exact.predict(inputs), BORDER)


@pytest.mark.usefixtures("tile")
def test_the_largest_codes_do_not_saturate():
    net = jn.Sequential([jn.Dense(32, bias=False)], 1024)
    net.load_state_dict({"0.weight": np.repeat([1.0, -1.0], 16)[:, None] * np.ones(1024)})
    assert_close(net.predict(np.ones((1, 1024)), precision="int8")[0], np.repeat([1024.0, -1024], 16), 0.01)


def test_all_tiles_give_the_same_bits(choose):
    net, results = jn.Sequential([jn.Dense(40, activation="gelu")], 99, seed=0), []
    for each in EMULATED.values():
        choose(each)
        results.append(net.copy().predict(np.sin(np.arange(990.0)).reshape(10, 99), precision="int8"))
    np.testing.assert_array_equal(results[1:], results[:-1])


@pytest.mark.parametrize(
    ("tile", "unit", "triple", "features", "instruction"),
    [
        (VnniTile, cpu.AVX512, "x86_64", "+avx512f,+avx512vnni,+evex512", "vpdpbusd"),
        (VnniTile, cpu.AVX2, "x86_64", "+avx2,+fma,+avxvnni", "vpdpbusd"),
        (BytePairTile, cpu.AVX512, "x86_64", "+avx512f,+avx512bw,+evex512", "vpmaddubsw"),
        (BytePairTile, cpu.BASELINE, "x86_64", "+ssse3", "pmaddubsw"),
        (DotProductTile, cpu.NEON, "aarch64", "+neon,+dotprod", "sdot"),
    ],
)
def test_the_real_instructions_compile(tile, unit, triple, features, instruction, monkeypatch):
    monkeypatch.setattr(cpu, "vector_unit", lambda: unit)
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(f"{triple}-unknown-linux-gnu").create_target_machine(features=features)
    assert instruction in machine.emit_assembly(tile("tile", np.dtype(F32), unit).module)


def test_a_wrong_tile_is_not_used(choose):
    class Wrong(EmulatedVnni):
        add_products = emulation.sdot

    choose(Wrong)
    net, x = jn.Sequential([jn.Dense(32)], 64, seed=0), np.cos(np.arange(64.0))[None]
    with pytest.warns(UserWarning, match="Wrong gave a wrong product"):
        assert_close(net.predict(x, precision="int8"), net.predict(x))


@pytest.fixture
def _any_tile(choose):
    choose(EmulatedBytePairs)


def small_cnn():
    convolutions = [jn.Conv2D(32, 3, padding=1), "relu", jn.Conv2D(64, 3, padding=1), jn.BatchNorm(), "relu"]
    rest = [jn.Conv2D(32, 3, stride=2), "flatten", jn.Dense(64, activation="gelu"), jn.Dense(5)]
    return jn.Sequential([*convolutions, *rest], (14, 14, 1), seed=0)


@pytest.mark.usefixtures("_any_tile")
def test_a_result_depends_on_neither_the_batch_nor_the_threads():
    net, x = small_cnn(), random_values(np.random.default_rng(0), (19, 14, 14, 1))
    x[4] *= 1e4
    whole = net.predict(x, precision="int8")
    assert_close(np.delete(whole, 4, 0), np.delete(net.predict(x), 4, 0), 0.03)
    for threads, size in ((1, 1), (2, 2), (3, 7)):
        jn.set_threads(threads)
        np.testing.assert_array_equal(net.predict(x, batch_size=size, precision="int8"), whole)


@pytest.mark.usefixtures("_any_tile")
def test_only_products_that_gain_are_in_int8_and_only_when_asked():
    def kernels(make, precision="int8"):
        net = jn.Graph(x := jn.Input((64, 64)), make(x))
        return kernels_of(lambda: net.predict(np.ones((2, 64, 64)), precision=precision))

    assert int8.quantize in kernels(jn.Dense(32))
    assert int8.quantize not in kernels(jn.Dense(32), "full") | kernels(jn.Dense(31)) | kernels(lambda x: x @ x)
    assert not {product.multiply, product.multiply_panels} & kernels(jn.Dense(32))


@pytest.mark.usefixtures("_any_tile")
def test_a_transposed_weight_and_new_weights():
    x, weight = jn.Input((70,)), jn.Parameter((40, 70), np.random.default_rng(0).normal(size=(40, 70)))
    net, given = jn.Graph(x, x @ weight.T), np.sin(np.arange(210.0)).reshape(3, 70)
    for _ in range(2):
        assert int8.quantize in kernels_of(lambda: net.copy().predict(given, precision="int8"))
        assert_close(net.predict(given, precision="int8"), net.predict(given), 0.02)
        net.load_state_dict({key: value[::-1] for key, value in net.state_dict().items()})


@pytest.mark.usefixtures("_any_tile")
def test_zeros_stay_exact_and_nan_stays_in_its_own_row():
    x = jn.Input((64,))
    net, given = jn.Graph(x, jn.Dense(32)(ops.log(x)), seed=0), np.ones((4, 64))
    given[1, 60], given[2, 3], given[3] = -1, 0, 2
    y = net.predict(given, precision="int8")
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    assert_close(y[3], net.predict(given)[3], 0.02)


def test_int8_is_for_float32_prediction():
    with pytest.raises(jn.ArgumentError, match="is for prediction"):
        jn.Trainer(small_cnn(), precision="int8")
    with pytest.raises(jn.ArgumentError, match="needs a float32 network"):
        small_cnn().astype("float64").predict(np.ones((1, 14, 14, 1)), precision="int8")


def test_a_file_in_int8_is_a_quarter_of_the_size(tmp_path):
    net = jn.Sequential([jn.Embedding(500, 256), jn.Conv1D(256, 3), "flatten", jn.Dense(300)], 6, seed=0)
    for precision in ("full", "int8"):
        net.save(tmp_path / precision, precision=precision)
    assert (tmp_path / "int8").stat().st_size < 0.265 * (tmp_path / "full").stat().st_size
    loaded, x = jn.load(tmp_path / "int8"), np.arange(12).reshape(2, 6)
    assert_close(loaded.predict(x), net.predict(x), 0.02)
    net.load_state_dict(tmp_path / "int8")
    np.testing.assert_array_equal(net.predict(x), loaded.predict(x))
