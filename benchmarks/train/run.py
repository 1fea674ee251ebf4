"""`jitnet bench train` and `jitnet bench shapes`"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine, is_installed
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import Workload
from jitnet.benchmarks.train import startup

import jitnet as jn
from jitnet.core.errors import StateError
from jitnet.core.extras import require
from jitnet.engine.devices import device_named

ENGINES = {
    "jitnet": ("train.with_jitnet",),
    "PyTorch": ("train.with_torch", "torch"),
    "JAX": ("train.with_jax", "jax", "optax"),
}
# Variants that do other work than the workload's, and so are shown beside the contest
ASIDES = ("bf16", "from-torch", "one-thread", "denormals")
CHECKED_STEPS = 3
_LOSS_TOLERANCE = 1e-3  # Adam's first steps magnify rounding: a gradient near zero moves its weight a whole step
_BF16_LOSS_TOLERANCE = 3e-2  # its factors have eight bits
_TURN_SECONDS = 0.5
_HOPELESS = 2.0  # a variant this many times slower than its engine's best, at its best of three, is not timed further
_HELD_TO_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


@dataclass(frozen=True)
class Setup:
    threads: int
    rounds: int
    device: str = "cpu"
    also: Sequence[str] = ()  # PyTorch's "compile" or "graphs", or any of the `ASIDES`
    cold: bool = False
    profile: bool = False
    avx2: bool = False

    def process(self, module: str, **environment: str) -> Process:
        return Process(module, self.threads, (_HELD_TO_AVX2 if self.avx2 else {}) | environment, self.device)


def installed_engines(device: str = "cpu") -> dict[str, str]:
    return {
        engine: module
        for engine, (module, *needs) in ENGINES.items()
        if is_installed(*needs) and (device == "cpu" or engine != "JAX")
    }


def run(workloads: Mapping[str, Workload], setup: Setup, say: Callable[[str], None]) -> dict[str, Any]:
    device_named(setup.device)
    if "bf16" in setup.also:
        jn.Trainer(jn.Sequential([jn.Dense(2)], 1, device=setup.device), precision="bf16")  # which may refuse it
    if "from-torch" in setup.also:
        require("torch", "peers", "--also from-torch")
    modules, results = installed_engines(setup.device), {}
    if "compile" in setup.also and "PyTorch" in modules:  # apart, since eager PyTorch is slower in a process with it
        modules["torch.compile"] = modules["PyTorch"]
    for name, workload in workloads.items():
        say(f"Timing {name} with {', '.join(modules)}")
        results[name] = _compare(workload, modules, setup)
    machine = describe_machine()
    if setup.avx2:
        with setup.process("train.with_jitnet") as process:
            machine = process.call("describe_machine")
    return {
        "machine": machine | {"threads": str(setup.threads), "device": setup.device},
        "workloads": results,
        "geometric_mean": turns.geometric_mean(result["speedup"] for result in results.values()),
    }


def _compare(workload: Workload, modules: dict[str, str], setup: Setup) -> dict[str, Any]:
    net, (x, y) = workload.network(), workload.data()
    task = (workload, net.state_dict(), x, y, [each for each in setup.also if each != "compile"])
    exact = workload.trainer(net.astype("float64"))
    batches = np.arange(CHECKED_STEPS * workload.batch).reshape(-1, workload.batch)
    expected = [exact.step(x[rows], y[rows]) for rows in batches]

    engines: dict[str, dict[str, Any]] = {}
    result: dict[str, Any] = {"batch": workload.batch, "model": workload.describe(), "engines": engines}
    contestants: dict[tuple[str, str], Callable[[], float]] = {}
    with contextlib.ExitStack() as stack:
        for engine, module in modules.items():
            own_task = (*task[:-1], ["compile"]) if engine == "torch.compile" else task
            process, variants, seconds = start(stack, setup.process(module), own_task)
            if not variants:  # it cannot run this workload, or PyTorch was built without CUDA
                continue
            if engine == "jitnet":
                if process.call("compiled"):
                    process, variants, seconds = start(stack, setup.process(module), task)
                own_process = process
            engines[engine] = {"startup_seconds": seconds}
            for variant in variants:
                losses = process.call("first_losses", variant, CHECKED_STEPS)
                if variant != "denormals":
                    check_losses(f"{engine} ({variant})", losses, expected, is_bf16="bf16" in variant)
            for variant, epochs in calibrate(process, variants).items():
                contestants[engine, variant] = functools.partial(step_time, process, variant, epochs, workload.batches)
        if setup.device == "cpu":
            contestants["", "peak"] = functools.partial(own_process.call, "peak_gflops")
        timings = turns.take_turns(contestants, setup.rounds)
        if setup.profile:
            result["profile"] = own_process.call("profile")
        if setup.cold:
            with startup.empty_cache() as environment:
                *_, seconds = start(stack, setup.process(modules["jitnet"], **environment), task)
            engines["jitnet"] |= {"cold_startup_seconds": seconds, "numba_startup_seconds": startup.bare_numba()}

    for engine, outcome in engines.items():
        own = {variant: turns.summarize(times) for (owner, variant), times in timings.items() if owner == engine}
        best = min((variant for variant in own if not _is_aside(variant)), key=lambda variant: own[variant]["median"])
        outcome.update(variant=best, step_ms=own[best], variants=own)
    medians = {engine: outcome["step_ms"]["median"] for engine, outcome in engines.items()}
    result["speedup"], result["gflops"] = speedup(medians), 2e-6 * workload.multiply_adds() / medians["jitnet"]
    result["peak_gflops"] = turns.summarize(timings["", "peak"])["median"] if setup.device == "cpu" else None
    return result


def speedup(times: Mapping[str, float]) -> float | None:
    """Over the fastest rival, if there is one."""
    return min((time / times["jitnet"] for engine, time in times.items() if engine != "jitnet"), default=None)


def _is_aside(variant: str) -> bool:
    return variant.endswith(ASIDES)


def start(stack: contextlib.ExitStack, process: Process, task: tuple[Any, ...]) -> tuple[Process, list[str], float]:
    """A loaded engine, its variants, and the seconds from starting its process to the end of its first step."""
    variants = stack.enter_context(process).call("load", *task)
    for variant in variants[:1]:
        process.call("first_losses", variant, 1)
    return process, variants, time.perf_counter() - process.started


def check_losses(who: str, losses: Sequence[float], expected: Sequence[float], *, is_bf16: bool = False) -> None:
    if not np.allclose(losses, expected, rtol=_BF16_LOSS_TOLERANCE if is_bf16 else _LOSS_TOLERANCE, atol=0):
        raise StateError(f"{who} gave the losses {losses}, where the reference gives {expected}. Nothing was timed.")


def calibrate(process: Process, variants: list[str]) -> dict[str, int]:
    """The epochs that fill a turn, for each variant that is an aside or might be the engine's best."""
    seconds = {variant: min(process.call("time_epochs", variant, 1) for _ in range(3)) for variant in variants}
    limit = _HOPELESS * min(each for variant, each in seconds.items() if not _is_aside(variant))
    return {name: math.ceil(_TURN_SECONDS / each) for name, each in seconds.items() if each <= limit or _is_aside(name)}


def step_time(process: Process, variant: str, epochs: int, batches: int) -> float:
    return 1e3 * process.call("time_epochs", variant, epochs) / (epochs * batches)
