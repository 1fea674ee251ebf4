"""Sizes that reach the blocked, split and unpacked paths, which the small random layers do not."""

import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding

import jitnet as jn
from jitnet.core import cpu
from jitnet.kernels.tiles.bfloat16 import PairRoutine
from jitnet.kernels.tiles.float import FloatRoutine
from jitnet.products import winograd
from tests.layers.cases import compare_with_reference
from tests.support import assert_close, assert_same_state, guarded_memory, random_values

POOL = {"type": "max_pool2d", "size": 2}
CASES = {
    "several depth blocks": (lambda: [jn.Dense(37), jn.ReLU()], (1031,), 50),
    "several row blocks": (lambda: [jn.Dense(19), jn.ReLU()], (23,), 523),
    "several groups of gradient panels": (lambda: [jn.Dense(1031)], (67,), 200),
    "split by panels": (lambda: [jn.Dense(259), jn.ReLU()], (263,), 7),
    "long rows, split by panels": (lambda: [jn.Dense(531), jn.ReLU()], (581,), 21),
    "lines that crowd the cache": (lambda: [jn.Dense(37)], (1024,), 43),
    "the same in groups": (lambda: [jn.Conv1D(18, 1, groups=2)], (23, 1024), 3),
    "the same in overlapping windows": (lambda: [jn.Conv1D(5, 2)], (70, 512), 2),
    "unpacked": (lambda: [jn.Dense(259), jn.ReLU()], (263,), 3),
    "one large image": (lambda: [jn.Conv2D(5, 3, padding=1), jn.ReLU()], (31, 29, 3), 1),
    "large kernel on one image": (lambda: [jn.Conv2D(67, 3, padding=1), jn.ReLU()], (4, 5, 65), 1),
    "windows edge to edge": (lambda: [jn.ConvTranspose2D(90, 2, stride=2)], (2, 2, 90), 1),
    "pooled as it is made": (lambda: [jn.Conv2D(37, 3, padding=1), jn.ReLU(), jn.MaxPool2D(2)], (15, 19, 1), 9),
    "pooled in groups": (lambda: [jn.Conv1D(10, 4, groups=2, bias=False), jn.MaxPool1D(4)], (71, 6), 5),
    "many filters behind pooling": (lambda: [jn.Conv2D(131, (2, 4)), jn.MaxPool2D(2)], (13, 15, 51), 9),
    "depthwise": (lambda: [jn.Conv2D(19, 3, groups=19), jn.ReLU()], (13, 12, 19), 2),
    "depthwise, with strides and edges": (
        lambda: [jn.Conv2D(67, (3, 5), groups=67, stride=(2, 3), dilation=(2, 1), padding=(5, 1))],
        (23, 28, 67),
        3,
    ),
    "depthwise, transposed": (lambda: [jn.ConvTranspose2D(35, 3, groups=35, stride=2, padding=1)], (5, 6, 35), 2),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case, threads, dtype, watched):
    layers, shape, batch = CASES[case]
    jn.set_threads(threads)
    with watched():
        compare_with_reference(jn.Sequential(layers(), shape, dtype=dtype), batch, False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_transposed_operand_that_crowds_the_cache(dtype, watched):
    left, right = jn.Input((45, 1024)), jn.Input((45, 19))
    a, b = (random_values(np.random.default_rng(0), (3, *node.shape)) for node in (left, right))
    with watched():
        net = jn.Graph([left, right], jn.ops.swapaxes(left, 1, 2) @ right, dtype=dtype)
        assert_close(net.predict([a, b]), a.swapaxes(1, 2) @ b)


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("batch", [1, 7])
def test_more_threads_than_samples(batch, threads):
    jn.set_threads(threads)
    layers = [jn.Conv2D(40, 2, bias=False), "batch_norm", "relu", jn.Conv2D(40, 3), jn.Conv2D(700, 1), jn.Dense(70)]
    with guarded_memory():
        net = jn.Sequential([*layers, "flatten", jn.Dense(3)], (11, 10, 3), dtype="float64")
        compare_with_reference(net, batch, True)
        x = random_values(np.random.default_rng(0), (batch, 11, 10, 3))
        assert_close(net.predict(x), net.forward(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(("kernel", "side"), [(3, 2), (3, 4), (5, 2)])
@settings(max_examples=12)
@given(data=st.data(), threads=st.integers(1, 3), after=st.sampled_from([[], ["relu"], ["relu", POOL]]))
def test_winograd(kernel, side, is_fused, dtype, watched, data, threads, after):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    jn.set_threads(threads)
    conv = jn.Conv2D(draw(1, 70), kernel, padding=(draw(0, 3), draw(0, 2)), bias=bool(draw(0, 1)))
    with (
        mock.patch.object(winograd, "best_side", return_value=side),
        mock.patch.object(winograd, "_FEWEST_PATCHES", 1 if is_fused else 10**9),
        watched(),
    ):
        net = jn.Sequential([conv, *after], (draw(6, 23), draw(6, 23), draw(1, 70)), dtype=dtype)
        compare_with_reference(net, draw(1, 7), False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_fused", [True, False])
@settings(max_examples=15)
@given(data=st.data(), threads=st.integers(1, 3), after=st.sampled_from([[], [{"type": "max_pool3d", "size": 2}]]))
def test_winograd_in_three_dimensions(is_fused, dtype, watched, data, threads, after):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    jn.set_threads(threads)
    options = {"stride": (draw(1, 2), 1, 1), "dilation": (draw(1, 2), 1, 1), "padding": (draw(0, 3), draw(0, 2), 1)}
    conv = jn.Conv3D(draw(1, 40), (draw(1, 3), 3, 3), **options)
    with (
        mock.patch.object(winograd, "best_side", return_value=2 * draw(1, 2)),
        mock.patch.object(winograd, "_FEWEST_PATCHES", 1 if is_fused else 10**9),
        watched(),
    ):
        net = jn.Sequential([conv, *after], (draw(7, 9), draw(4, 9), draw(4, 9), draw(1, 40)), dtype=dtype)
        compare_with_reference(net, draw(1, 4), False)


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
@pytest.mark.parametrize(("conv", "shape"), [(jn.Conv2D, (11, 9, 3)), (jn.Conv3D, (6, 7, 9, 3))])
def test_winograd_does_only_the_gradients_that_are_needed(conv, shape, frozen, is_fused, monkeypatch):
    def trained(side):
        monkeypatch.setattr(winograd, "best_side", lambda *_: side)
        net = jn.Sequential([conv(9, 3), conv(5, 3)], shape, seed=0, dtype="float64")
        net = net.freeze(*frozen) if frozen else net
        jn.Trainer(net, "mse", jn.SGD(0.01)).fit(
            x, x[..., 4:, 4:, :1].repeat(5, -1)[:, -net.output_shape[0] :], batch_size=7, progress=False
        )
        return net.state_dict()

    x = random_values(np.random.default_rng(0), (10, *shape))
    monkeypatch.setattr(winograd, "_FEWEST_PATCHES", 1 if is_fused else 10**9)
    assert_same_state(trained(4), trained(None), 1e-12)


@pytest.mark.parametrize("batch", [1, 9])
def test_fused_relu_passes_nan_on(batch):
    assert np.isnan(jn.Sequential([jn.Dense(19), jn.ReLU()], (3,)).forward(np.full((batch, 3), np.nan))).all()


@pytest.mark.parametrize(
    ("unit", "triple", "processor", "multiply_add", "vector_spill"),
    [
        (cpu.AVX512, "x86_64-unknown-linux-gnu", "skylake-avx512", r"vfmadd.*zmm", r"zmm.*\(%r[sb]p\)|\(%rsp\).*zmm"),
        (cpu.AVX512, "x86_64-unknown-linux-gnu", "znver4", r"vdpbf16ps.*zmm", r"zmm.*\(%r[sb]p\)|\(%rsp\).*zmm"),
        (cpu.AVX2, "x86_64-unknown-linux-gnu", "haswell", r"vfmadd.*ymm", r"ymm.*\(%rsp\)|\(%rsp\).*ymm"),
        (cpu.NEON, "aarch64-unknown-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s", r"\bq\d+.*\[sp"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_tile_fits_the_registers(unit, triple, processor, multiply_add, vector_spill, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=3)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    monkeypatch.setattr(cpu, "vector_unit", lambda: unit)
    kind = PairRoutine if "bf16" in multiply_add else FloatRoutine
    assembly = machine.emit_assembly(kind("tile", np.dtype(np.float32), unit).module)
    loops = re.findall(r"^(\.LBB\w+):[^\n]*\n((?:\t[^\n]*\n)*?)\t(?:j\w+|b\.\w+)\s+\1$", assembly, re.MULTILINE)
    inner_loop = max((body for _, body in loops), key=lambda body: len(re.findall(multiply_add, body)))
    assert len(re.findall(multiply_add, inner_loop)) == 4 * unit.tile_rows(unit.tile_vectors) * unit.tile_vectors
    assert not any(re.search(vector_spill, body) for _, body in loops if re.search(multiply_add, body))
