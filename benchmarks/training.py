"""`jitnet bench train`"""

import contextlib
import functools
import math
import operator
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks import turns
from jitnet.benchmarks.machine import describe_machine, is_installed
from jitnet.benchmarks.processes import Process
from jitnet.benchmarks.workloads import LEARNING_RATE, WORKLOADS, Workload

import jitnet as jn
from jitnet.core.errors import StateError
from jitnet.engine.devices import device_named

ENGINES = {"jitnet": ("train_jitnet",), "PyTorch": ("train_torch", "torch"), "JAX": ("train_jax", "jax", "optax")}
_CHECKED_STEPS = 3
_LOSS_TOLERANCE = 1e-3  # Adam's first steps magnify rounding: a gradient near zero moves its weight a whole step
_TURN_SECONDS = 0.5
_HOPELESS = 2.0  # a variant this many times slower than its engine's best, at its best of three, is not timed further


def run(
    only: Sequence[str],
    threads: int,
    rounds: int,
    cold: bool,
    say: Callable[[str], None],
    device: str = "cpu",
    graphs: bool = False,
) -> dict[str, Any]:
    """With `graphs`, jitnet is timed with CUDA graphs too."""
    device_named(device)
    names = turns.select(WORKLOADS, only, operator.eq)
    modules = {
        engine: module
        for engine, (module, *needs) in ENGINES.items()
        if is_installed(*needs) and (device == "cpu" or engine != "JAX")
    }
    results = {}
    for name in names:
        say(f"Timing {name} with {', '.join(modules)}")
        results[name] = _compare(WORKLOADS[name], modules, threads, rounds, cold, device, graphs)
    return {
        "machine": describe_machine() | {"threads": str(threads), "device": device},
        "workloads": results,
        "geometric_mean": turns.geometric_mean(result["speedup"] for result in results.values()),
    }


def _compare(
    workload: Workload, modules: dict[str, str], threads: int, rounds: int, cold: bool, device: str, graphs: bool
) -> dict[str, Any]:
    net, (x, y) = jn.Sequential(workload.layers, workload.input_shape, seed=0), workload.data()
    task = (workload, net.state_dict(), x, y)
    exact = jn.Trainer(net.astype("float64"), "cross_entropy", jn.Adam(LEARNING_RATE))
    expected = [
        exact.step(x[rows], y[rows]) for rows in np.arange(_CHECKED_STEPS * workload.batch).reshape(-1, workload.batch)
    ]

    engines: dict[str, dict[str, Any]] = {}
    contestants = {}
    with contextlib.ExitStack() as stack:
        for engine, module in modules.items():
            process, variants, seconds = _start(stack, module, threads, device, task)
            if not variants:  # PyTorch was built without CUDA
                continue
            if engine == "jitnet" and process.call("compiled"):
                process, variants, seconds = _start(stack, module, threads, device, task)
            variants += ["graphs"] * (graphs and engine == "jitnet")
            engines[engine] = {"startup_seconds": seconds}
            for variant in variants:
                check_losses(f"{engine} ({variant})", process.call("first_losses", variant, _CHECKED_STEPS), expected)
            for variant, epochs in _calibrate(process, variants).items():
                contestants[engine, variant] = functools.partial(_step_time, process, variant, epochs, workload.batches)
        timings = turns.take_turns(contestants, rounds)
        if cold:
            empty = {"NUMBA_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
            *_, seconds = _start(stack, modules["jitnet"], threads, device, task, empty)
            engines["jitnet"]["cold_startup_seconds"] = seconds

    for engine, result in engines.items():
        own = {variant: turns.summarize(times) for (owner, variant), times in timings.items() if owner == engine}
        best = min(own, key=lambda variant: own[variant]["median"])
        result.update(variant=best, step_ms=own[best], variants=own)
    medians = {engine: result["step_ms"]["median"] for engine, result in engines.items()}
    ours = medians.pop("jitnet")
    return {"batch": workload.batch, "engines": engines, "speedup": min(medians.values()) / ours if medians else None}


def _start(
    stack: contextlib.ExitStack, module: str, threads: int, device: str, task: tuple[Any, ...], environment: Any = None
) -> tuple[Process, list[str], float]:
    """A loaded engine, its variants, and the seconds from starting its process to the end of its first step."""
    process = stack.enter_context(Process(module, threads, environment, device))
    variants = process.call("load", *task)
    for variant in variants[:1]:
        process.call("first_losses", variant, 1)
    return process, variants, time.perf_counter() - process.started


def check_losses(who: str, losses: Sequence[float], expected: Sequence[float]) -> None:
    if not np.allclose(losses, expected, rtol=_LOSS_TOLERANCE, atol=0):
        raise StateError(
            f"{who} gave the losses {losses}, where jitnet in float64 gives {expected}. Nothing was timed."
        )


def _calibrate(process: Process, variants: list[str]) -> dict[str, int]:
    """The epochs that fill a turn, for each variant that might be the engine's best."""
    seconds = {variant: min(process.call("time_epochs", variant, 1) for _ in range(3)) for variant in variants}
    limit = _HOPELESS * min(seconds.values())
    return {variant: math.ceil(_TURN_SECONDS / each) for variant, each in seconds.items() if each <= limit}


def _step_time(process: Process, variant: str, epochs: int, batches: int) -> float:
    return 1e3 * process.call("time_epochs", variant, epochs) / (epochs * batches)
