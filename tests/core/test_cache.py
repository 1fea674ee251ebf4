"""The disk cache, in processes of their own on a copy of the package."""

import shutil
from pathlib import Path

import pytest

import jitnet as jn
from tests.support import run_python

PROBE = """
import jitnet as jn
from jitnet.core import native
compiled = []
with native.on_compile(lambda: compiled.append(1)):
    print(jn.Sequential([jn.Sigmoid()], ({width},)).predict([[0] * {width}])[0, 0], len(compiled))
"""


@pytest.fixture
def probe(tmp_path):
    shutil.copytree(Path(jn.__file__).parent, tmp_path / "jitnet", ignore=shutil.ignore_patterns("__pycache__"))

    def run(width=3, cache=tmp_path / "cache"):
        value, count = run_python(PROBE.format(width=width), cwd=tmp_path, NUMBA_CACHE_DIR=str(cache)).split()
        return float(value), int(count)

    return run


def test_code_is_kept_and_is_never_stale_or_damaged(probe, tmp_path):
    value, kernels = probe()
    assert (value, kernels > 0) == (0.5, True)
    assert probe(width=17) == (0.5, 0)

    damaged = next((tmp_path / "cache").rglob("activate_*"))
    damaged.write_bytes(damaged.read_bytes()[:-100] + bytes(range(100)))
    assert probe() == (0.5, 1)

    errors = tmp_path / "jitnet" / "core" / "errors.py"
    errors.write_text(errors.read_text() + "# No kernel depends on this file.")
    assert probe() == (0.5, 0)

    # A helper two files away from the kernel, which the driver does not use
    helper = tmp_path / "jitnet" / "formulas" / "math.py"
    helper.write_text(helper.read_text().replace("return 1 / (1 + exp(-x))", "return 1 / (3 + exp(-x))  "))
    assert probe() == (0.25, 1)


def test_a_cache_that_cannot_be_written_only_costs_time(probe, tmp_path):
    (tmp_path / "file").touch()
    assert probe(cache=tmp_path / "file" / "cache")[0] == 0.5


def test_turning_off_numbas_jit_leaves_the_kernels_compiled(tmp_path):
    assert run_python(PROBE.format(width=2), NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path)).startswith("0.5 ")


def test_importing_compiles_nothing_and_loads_nothing_heavy():
    code = """
import sys, jitnet
from jitnet.core import native
print(len(native._addresses), *sorted({"torch", "jax", "rich", "pydantic", "click", "sklearn"} & set(sys.modules)))
"""
    assert run_python(code) == "0"
