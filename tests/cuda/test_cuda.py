"""The CUDA back end without a GPU: in the simulator, and through the compiler."""

import ast
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jitnet as jn
from tests.support import run_python

ROOT = Path(__file__).parents[2]
needs_extra = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="The extra cuda is not installed")
# Sums over a whole batch, and a few figures for each channel or step
MEANT_IN_FLOAT64 = {
    "losses.add_total", "losses.record_loss", "lru.fill_table", "norms.add_moments", "norms.use_batch_statistics",
    "norms.use_running_statistics", "updates.add_squares",
}  # fmt: skip


def run(*arguments, simulated):
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(simulated))}
    done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@needs_extra
@pytest.mark.parametrize("chosen", ["layer", "not layer"])
def test_in_the_simulator(chosen):
    assert " passed" in run("pytest", "tests/cuda/in_simulator.py", "-q", "--tb=short", "-k", chosen, simulated=True)


def all_kernels():
    files = (path for path in (ROOT / "jitnet/cuda").glob("*.py"))
    return {
        f"{path.stem}.{node.name}"
        for path in files
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(each).startswith("kernel") for each in node.decorator_list)
    }


@needs_extra
@pytest.mark.parametrize("major", [8, 9])
def test_every_kernel_compiles_and_stays_in_float32(major):
    compiled = json.loads(run("tests.cuda.compile_ptx", str(major), "0", simulated=False))
    assert {each["name"] for each in compiled} == all_kernels()
    assert {each["target"] for each in compiled} == {f"sm_{major}0"}
    for each in compiled:
        each["float64"] = set(each["float64"])
        if each["name"] == "updates.update":
            each["float64"].discard("sqrt.rn.f64")  # of the gradient's squared norm
    assert {
        each["name"]: each["float64"] for each in compiled if each["float64"] and each["name"] not in MEANT_IN_FLOAT64
    } == {}


@pytest.mark.parametrize(
    ("hidden", "message"), [("", "needs an NVIDIA GPU"), ("numba_cuda", "pip install 'jitnet[cuda]'")]
)
def test_asking_for_what_is_missing_says_what_it_is(hidden, message):
    if not hidden and not importlib.util.find_spec("numba_cuda"):
        pytest.skip("The extra cuda is not installed")
    code = f"""
import sys, jitnet as jn
sys.modules[{hidden!r}] = None
try:
    jn.Sequential([jn.Dense(1)], 1, device="cuda")
except jn.JitnetError as error:
    print(error)
"""
    assert message in run_python(code, CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="0")


def test_an_unknown_device():
    with pytest.raises(jn.ArgumentError, match="device cannot be 'tpu'"):
        jn.Sequential([jn.Dense(1)], 1).to("tpu")
