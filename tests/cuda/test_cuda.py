"""The CUDA back end without a GPU: in the simulator, and with the real library on a mock of the driver."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jitnet as jn
from tests.support import run_python

ROOT = Path(__file__).parents[2]
needs_extra = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="The extra cuda is not installed")


def run_tests(file, *arguments, **environment):
    command = [sys.executable, "-m", "pytest", f"tests/cuda/{file}", "-q", "--tb=short", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    assert " passed" in done.stdout


@needs_extra
@pytest.mark.parametrize("chosen", ["layer", "not layer"])
def test_in_the_simulator(chosen):
    run_tests("in_simulator.py", "-k", chosen, NUMBA_ENABLE_CUDASIM="1")


@needs_extra
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="The mock needs Linux and a C compiler")
def test_under_a_mock_of_the_driver(tmp_path):
    source = Path(__file__).with_name("mock_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", tmp_path / "libcuda.so.1", source], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    run_tests("under_mock_driver.py", NUMBA_ENABLE_CUDASIM="0", LD_LIBRARY_PATH=str(tmp_path))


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
