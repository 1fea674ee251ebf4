"""`mpiexec -n 2 jitnet bench ranks`: all the ranks beside one alone, and the costs that decide how far that scales."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.workloads import LEARNING_RATE, Workload

import jitnet as jn
from jitnet.core.ranks import Ranks
from jitnet.networks.internals import internals_of

_EPOCHS = 3
_SUMS = 20
_SMALLER = (2, 4, 8, 16, 32)  # batches by these factors, as that many ranks would have


def _timer(workload: Workload, comm: Any) -> Callable[[], float]:
    net, (x, y) = workload.network(), workload.data()
    trainer = jn.Trainer(net, "cross_entropy", jn.Adam(LEARNING_RATE), comm=comm)
    weights = net.state_dict()

    def step_ms() -> float:
        net.load_state_dict(weights)
        began = time.perf_counter()
        trainer.fit(x, y, epochs=_EPOCHS, batch_size=workload.batch, progress=False)
        return 1e3 * (time.perf_counter() - began) / (_EPOCHS * workload.batches)

    step_ms()
    return step_ms


def run(workload: Workload, ranks: Ranks, rounds: int) -> dict[str, Any]:
    comm: Any = ranks.comm

    def alone(timer: Callable[[], float]) -> float:
        result, done = timer() if ranks.rank == 0 else 0.0, comm.Ibarrier()
        while not done.Test():  # a blocking barrier would spin
            time.sleep(0.01)
        return result

    def sum_ms(gradient: np.ndarray) -> float:
        comm.Barrier()
        began = time.perf_counter()
        for _ in range(_SUMS):
            ranks.add_up(gradient)
        return 1e3 * (time.perf_counter() - began) / _SUMS

    gradient = internals_of(workload.network()).flat.gradients
    contestants: dict[str, Callable[[], float]] = {
        "all": _timer(workload, comm),
        "one": functools.partial(alone, _timer(workload, None)),
        "sum": functools.partial(sum_ms, gradient),
    }
    for batch in (workload.batch // factor for factor in _SMALLER):
        contestants[f"batch {batch}"] = functools.partial(alone, _timer(replace(workload, batch=batch), None))
    timings = turns.take_turns(contestants, rounds)
    return {
        "machine": describe_machine(),
        "ranks": ranks.size,
        "gradient_bytes": gradient.nbytes,
        "ms": {name: turns.summarize(times) for name, times in timings.items()},
        "speedup": statistics.median(timings["one"]) / statistics.median(timings["all"]),
    }
