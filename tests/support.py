"""Helpers that several test files share."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import jitnet as jn
from jitnet.engine import memory
from jitnet.engine.operands import PerShard
from jitnet.engine.plan import Plan
from jitnet.engine.program import profiling
from jitnet.engine.schedule import flattened

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
GUARD_BYTES = 512


def assert_close(actual, expected, tolerance=None, scale=0.0, what=""):
    """In norm. `scale` is the size of the terms, for results in which they cancel."""
    assert np.shape(actual) == np.shape(expected), what
    tolerance = tolerance or TOLERANCE[np.asarray(actual).dtype.name]
    error, size = np.linalg.norm(np.asarray(actual, float) - expected), max(np.linalg.norm(expected), scale)
    assert error <= tolerance * size, f"{what} is off by {error:.3g} in {size:.3g}"


def assert_same_state(actual, expected, tolerance=0):
    assert list(actual) == list(expected)
    for key in expected:
        if tolerance:
            assert_close(actual[key], expected[key], tolerance, what=key)
        else:
            np.testing.assert_array_equal(actual[key], expected[key], key)


def random_values(rng, shape):
    """Normal numbers that float32 holds exactly, so that a float64 reference starts from the same ones."""
    return rng.standard_normal(shape, np.float32).astype(np.float64)


def randomize(net, rng):
    """Leave no bias at zero and no scale at one, where a mistake could hide."""
    state = {key: random_values(rng, value.shape) for key, value in net.state_dict().items()}
    # Large recurrent weights would make the layer chaotic, and magnify rounding at each step.
    state |= {key: state[key] / state[key].shape[1] ** 0.5 for key in state if "weight_hh" in key or "weight_ih" in key}
    net.load_state_dict({key: np.abs(value) + 0.5 if "_var" in key else value for key, value in state.items()})
    return {key: value.astype(np.float64) for key, value in net.state_dict().items()}


@contextlib.contextmanager
def guarded_memory():
    """Give every array, tensor and scratch space its own memory, between bytes that read as NaN.

    Tensors start as NaN too, so a cell that is read early, or never written, spoils the result. On leaving, the
    guards must be as they were.
    """
    allocations, plain_zeros, plain_tensor = [], memory.aligned_zeros, Plan.tensor

    def zeros(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = plain_zeros(size + 2 * GUARD_BYTES, np.uint8)
        raw[:GUARD_BYTES] = raw[-GUARD_BYTES:] = 0xFF
        allocations.append(raw)
        return raw[GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(shape)

    def tensor(plan, *arguments):
        made = plain_tensor(plan, *arguments)
        plan.expose(made).reshape(-1).view(np.uint8)[:] = 0xFF
        return made

    def scratch(plan, *shape, dtype=None):
        return PerShard(zeros((plan.shards, int(np.prod(shape))), dtype or plan.dtype), shape)

    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("jitnet.") and hasattr(module, "aligned_zeros"):
                stack.enter_context(mock.patch.object(module, "aligned_zeros", zeros))
        stack.enter_context(mock.patch.multiple(Plan, tensor=tensor, scratch=scratch))
        yield
    assert allocations
    for raw in allocations:
        assert (raw[:GUARD_BYTES] == 0xFF).all(), "written before an array"
        assert (raw[-GUARD_BYTES:] == 0xFF).all(), "written after an array"


def kernels_of(call):
    with profiling() as programs:
        call()
    return {call.kernel for calls, _ in programs for call in flattened(calls)}


def small_classifier(**options):
    return jn.Sequential([jn.Dense(16), jn.Tanh(), jn.Dense(3)], (5,), **{"seed": 0, **options})


def blobs(count=90, seed=0):
    """Three classes in five dimensions that a small network can tell apart."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    return random_values(rng, (count, 5)) + 4 * np.eye(3, 5)[y], y


def run_python(code, *, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
