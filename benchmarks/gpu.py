"""`jitnet bench gpu`: the GPU's results against the CPU's, and then its speed beside PyTorch's."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks import pieces, training, turns
from jitnet.benchmarks.cases import Case, cases
from jitnet.benchmarks.machine import describe_machine
from jitnet.benchmarks.workloads import WORKLOADS

from jitnet.core.errors import JitnetError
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


def _compare(case: Case, small: bool) -> dict[str, Any]:
    try:
        share = worst_error(case("cuda"), case("cpu"), small=small)
    except Exception as error:  # one kernel's failure should not hide the others'
        return {"agrees": False, "error": f"{type(error).__name__}: {error}"}
    return {"agrees": share <= 1, "share_of_tolerance": share}


def run(
    only: Sequence[str], small: bool, threads: int, say: Callable[[str], None], keep: Callable[[Any], None]
) -> dict[str, Any]:
    """`keep` is given the results so far after each part."""
    gpu = device_named("cuda")
    began = time.monotonic()
    every = cases(small=small)
    results: dict[str, Any] = {"machine": describe_machine(), "comparisons": {}, "timings": {}}
    for name in turns.select(every, only, lambda wanted, name: wanted in name):
        results["comparisons"][name] = outcome = _compare(every[name], small)
        say(f"{name}: {'agrees' if outcome['agrees'] else outcome}")
    keep(results)
    if small or only:
        return results
    gpu.uses_graphs = True
    results["comparisons"]["fit with CUDA graphs"] = _compare(every["fit convolutional"], small)
    gpu.uses_graphs, uses_graphs = False, results["comparisons"]["fit with CUDA graphs"]["agrees"]
    setup = training.Setup(threads, 3, "cuda", ["graphs"] * uses_graphs)
    benchmarks = {name: functools.partial(training.run, {name: each}, setup, say) for name, each in WORKLOADS.items()}
    benchmarks["layers"] = functools.partial(pieces.run, _LAYERS_TIMED, threads, 3, say, "cuda")
    for name, benchmark in benchmarks.items():
        try:
            results["timings"][name] = benchmark() if time.monotonic() - began < _SECONDS else "no time was left"
        except JitnetError as error:
            results["timings"][name] = str(error)
        keep(results)
    return results
