"""Runs the small cases with each launch replaced by compiling its kernel for a real GPU, and prints the findings."""

import contextlib
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
from jitnet.benchmarks.cases import cases
from numba import cuda

import jitnet as jn
from jitnet.cuda import formulas, runtime  # noqa: F401 (formulas must see a real GPU when it is imported)

capability, compiled = tuple(map(int, sys.argv[1:])), {}


def compile_instead(kernel, grid, here, arguments):
    signature = (numba.typeof((here, arguments)),)
    if (kernel, signature) not in compiled:
        ptx, _ = cuda.compile_ptx(kernel.entry, signature, cc=capability)
        # NVIDIA's own sinf and cosf reduce a large argument with one product by this constant, π / 2⁶⁵.
        ptx = re.sub(r"mul\.f64.*0d3BF921FB54442D19;", "", ptx)
        compiled[kernel, signature] = {
            "name": f"{kernel.body.__module__.rpartition('.')[2]}.{kernel.body.__name__}",
            "target": re.search(r"\.target (\w+)", ptx)[1],
            "float64": sorted(
                set(re.findall(r"^\s*((?:add|sub|mul|div|fma|rcp|sqrt|setp)[\w.]*\.f64)", ptx, re.MULTILINE))
            ),
        }


cuda.is_available = lambda: True
runtime.IS_SIMULATED = True  # from here on, which keeps memory on the host but leaves a real GPU's geometry
runtime.wait = lambda: None
runtime.Kernel.launch = compile_instead
with mock.patch(
    "numba.cuda.dispatcher.get_current_device", return_value=SimpleNamespace(compute_capability=capability)
):
    for case in cases(small=True).values():
        with contextlib.suppress(jn.DivergenceError), np.errstate(all="ignore"):  # as nothing is computed
            case("cuda")
print(json.dumps(list(compiled.values())))
