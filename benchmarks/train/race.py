"""`jitnet bench race`: the time from starting a process to a test accuracy, on Fashion-MNIST or images like it."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import CLASSES, WORKLOADS
from jitnet.benchmarks.train.run import installed_engines

from jitnet.core.errors import DataError
from jitnet.data.idx import read_idx_folder

_MOST_EPOCHS = 15
_VARIANTS = {"jitnet": "fit", "PyTorch": "channels last"}


def run(folder: Path, goal: float, threads: int, rounds: int, say: Callable[[str], None]) -> dict[str, Any]:
    data, workload = read_idx_folder(folder), WORKLOADS["cnn"]
    if data.test is None or data.x.shape[1:] != workload.input_shape or data.y.max() >= CLASSES:
        raise DataError(f"{folder} must hold 28 × 28 images of up to {CLASSES} classes, for training and for testing.")
    training, test = ((x / np.float32(255), y.astype(np.int64)) for x, y in ((data.x, data.y), data.test))

    def race(engine: str, module: str, seeds: Any) -> dict[str, float]:
        weights = workload.network(seed=next(seeds)).state_dict()
        with Process(module, threads) as process:
            process.call("load", workload, weights, *training)
            epochs, accuracy = 0, 0.0
            while accuracy < goal and epochs < _MOST_EPOCHS:
                process.call("train_on", _VARIANTS[engine])
                epochs = epochs + 1
                accuracy = process.call("accuracy", _VARIANTS[engine], *test)
            seconds = time.perf_counter() - process.started
        say(f"{engine}: {accuracy:.2%} after {epochs} epochs and {seconds:.1f} s")
        return {"seconds": seconds, "epochs": epochs, "accuracy": accuracy}

    modules = {engine: module for engine, module in installed_engines().items() if engine in _VARIANTS}
    contestants = {name: functools.partial(race, name, module, iter(range(rounds))) for name, module in modules.items()}
    machine = describe_machine(threads)
    return {"machine": machine, "goal": goal, "engines": turns.take_turns(contestants, rounds)}
