"""`jitnet bench memory`: resident memory in training, with a fresh process for each engine and layout."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine, resident_bytes
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import WORKLOADS
from jitnet.benchmarks.train.run import installed_engines

from jitnet.core.errors import StateError

EPOCHS = 20


def run(only: Sequence[str], threads: int, say: Callable[[str], None]) -> dict[str, Any]:
    if resident_bytes() is None:
        raise StateError("Resident memory can be measured only on Linux.")
    results: dict[str, dict[str, Any]] = {}
    for name in turns.select(WORKLOADS, only, operator.eq):
        say(f"Measuring {name}")
        workload = WORKLOADS[name]
        task = (workload, workload.network().state_dict(), *workload.data())
        modules = {engine: module for engine, module in installed_engines().items() if engine != "JAX"}
        results[name] = {engine: _leanest(module, threads, task) for engine, module in modules.items()}
    return {"machine": describe_machine(threads), "epochs": EPOCHS, "workloads": results}


def _leanest(module: str, threads: int, task: tuple[Any, ...]) -> dict[str, int]:
    with Process(module, threads) as process:
        variants = process.call("load", *task)
        process.call("train_on", variants[0])  # so that the kernels are in the cache
    return min((_measure(module, variant, threads, task) for variant in variants), key=operator.itemgetter("peak"))


def _measure(module: str, variant: str, threads: int, task: tuple[Any, ...]) -> dict[str, int]:
    """Bytes: once the libraries, the data and the model are loaded; at the peak; after two epochs and after all."""
    with Process(module, threads) as process:
        process.call("load", *task)
        loaded, after = process.restart_peak(), []
        for _ in range(EPOCHS):
            process.call("train_on", variant)
            after.append(process.resident_bytes())
        return {"loaded": loaded, "peak": process.resident_bytes("VmHWM"), "early": after[1], "late": after[-1]}
