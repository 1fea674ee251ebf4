"""`jitnet bench gpu`: the GPU's results against the CPU's, and then its speed beside PyTorch's."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks.cases import cases
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import WORKLOADS
from jitnet.benchmarks.layers import run as pieces
from jitnet.benchmarks.train import run as training

from jitnet.core.errors import JitnetError, StateError
from jitnet.engine.devices import device_named

ABSOLUTE, RELATIVE = 1e-5, 1e-4
_SECONDS = 400  # after which no further timing begins, so that the whole ends within eight minutes
_LAYERS_TIMED = ("dense 784", "conv2d", "max_pool2d", "batch_norm", "lstm", "adam step")


def worst_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], *, small: bool) -> float:
    """As a share of the tolerance. At full size, long sums cancel, so each cell is held to its array's largest."""
    shares = [
        np.abs(own - other) / (ABSOLUTE + RELATIVE * (np.abs(other) if small else np.abs(other).max()))
        for own, other in zip(actual, expected, strict=True)
    ]
    return float(np.nan_to_num(np.max([each.max() for each in shares]), nan=np.inf))


class Engine:
    """Compares in a process of its own, since a kernel that faults leaves the GPU useless to that process."""

    def compare(self, name: str, small: bool, uses_graphs: bool) -> float:
        gpu: Any = device_named("cuda")
        gpu.uses_graphs, case = uses_graphs, cases(small=small)[name]
        return worst_error(case("cuda"), case("cpu"), small=small)


class _Comparer(contextlib.ExitStack):
    """Starts a new process after each failure."""

    def __init__(self, small: bool, threads: int) -> None:
        super().__init__()
        self._small, self._threads = small, threads
        self._process: Process | None = None

    def compare(self, name: str, uses_graphs: bool = False) -> dict[str, Any]:
        self._process = self._process or self.enter_context(Process("gpu", self._threads, device="cuda"))
        try:
            share = self._process.call("compare", name, self._small, uses_graphs)
        except StateError as error:
            self._process = None
            return {"agrees": False, "error": str(error)}
        return {"agrees": share <= 1, "share_of_tolerance": share}


def run(
    only: Sequence[str], small: bool, threads: int, say: Callable[[str], None], keep: Callable[[Any], None]
) -> dict[str, Any]:
    """`keep` is given the results so far after each comparison and each timing."""
    device_named("cuda")
    began = time.monotonic()
    results: dict[str, Any] = {"machine": describe_machine(), "comparisons": {}, "timings": {}}
    with _Comparer(small, threads) as comparer:
        for name in turns.select(cases(small=small), only, lambda wanted, name: wanted in name):
            results["comparisons"][name] = outcome = comparer.compare(name)
            say(f"{name}: {'agrees' if outcome['agrees'] else outcome}")
            keep(results)
        if small or only:
            return results
        results["comparisons"]["fit with CUDA graphs"] = comparer.compare("fit convolutional", True)
        keep(results)
    setup = training.Setup(threads, 3, "cuda", ["graphs"])
    benchmarks = {name: functools.partial(training.run, {name: each}, setup, say) for name, each in WORKLOADS.items()}
    benchmarks["layers"] = functools.partial(pieces.run, _LAYERS_TIMED, threads, 3, say, "cuda")
    for name, benchmark in benchmarks.items():
        try:
            results["timings"][name] = benchmark() if time.monotonic() - began < _SECONDS else "no time was left"
        except JitnetError as error:
            results["timings"][name] = str(error)
        keep(results)
    return results
