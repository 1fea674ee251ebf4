"""Sizes that reach the blocked, split and unpacked paths, which the small random layers do not."""

import re

import numpy as np
import pytest
from llvmlite import binding

import jitnet as jn
from jitnet.core import cpu
from jitnet.kernels.tile import Tile
from tests.layers.cases import compare_with_reference
from tests.support import guarded_memory

CASES = {
    "several depth blocks": (lambda: [jn.Dense(37), jn.ReLU()], (1031,), 50),
    "several row blocks": (lambda: [jn.Dense(19), jn.ReLU()], (23,), 523),
    "several groups of gradient panels": (lambda: [jn.Dense(1031)], (67,), 200),
    "split by panels": (lambda: [jn.Dense(259), jn.ReLU()], (263,), 7),
    "unpacked": (lambda: [jn.Dense(259), jn.ReLU()], (263,), 3),
    "one large image": (lambda: [jn.Conv2D(5, 3, padding=1), jn.ReLU()], (31, 29, 3), 1),
    "large kernel on one image": (lambda: [jn.Conv2D(67, 3, padding=1), jn.ReLU()], (4, 5, 65), 1),
    "windows edge to edge": (lambda: [jn.ConvTranspose2D(90, 2, stride=2)], (2, 2, 90), 1),
    "Winograd": (lambda: [jn.Conv2D(37, 3, padding=(1, 2)), jn.ReLU()], (10, 6, 33), 7),
    "Winograd with large filters": (lambda: [jn.Conv2D(67, 3, bias=False)], (6, 4, 65), 35),
    "Winograd before pooling": (lambda: [jn.Conv2D(32, 3), jn.ReLU(), jn.MaxPool2D(2)], (14, 14, 32), 9),
    "depthwise": (lambda: [jn.Conv2D(19, 3, groups=19), jn.ReLU()], (13, 12, 19), 2),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case, threads, dtype):
    layers, shape, batch = CASES[case]
    jn.set_threads(threads)
    with guarded_memory():
        compare_with_reference(jn.Sequential(layers(), shape, dtype=dtype), batch, False)


@pytest.mark.parametrize("batch", [1, 9])
def test_fused_relu_passes_nan_on(batch):
    assert np.isnan(jn.Sequential([jn.Dense(19), jn.ReLU()], (3,)).forward(np.full((batch, 3), np.nan))).all()


@pytest.mark.parametrize(
    ("unit", "triple", "processor", "multiply_add", "vector_spill"),
    [
        (cpu.AVX512, "x86_64-unknown-linux-gnu", "skylake-avx512", r"vfmadd.*zmm", r"zmm.*\(%r[sb]p\)|\(%rsp\).*zmm"),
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
    assembly = machine.emit_assembly(Tile("tile", np.dtype(np.float32), unit).module)
    loops = re.findall(r"^(\.LBB\w+):[^\n]*\n((?:\t[^\n]*\n)*?)\t(?:j\w+|b\.\w+)\s+\1$", assembly, re.MULTILINE)
    inner_loop = max((body for _, body in loops), key=lambda body: len(re.findall(multiply_add, body)))
    assert len(re.findall(multiply_add, inner_loop)) == 4 * unit.tile_rows(unit.tile_vectors) * unit.tile_vectors
    assert not any(re.search(vector_spill, body) for _, body in loops if re.search(multiply_add, body))
