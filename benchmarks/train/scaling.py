"""`jitnet bench threads`: the speed of training against the number of threads."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import Workload
from jitnet.benchmarks.train.run import CHECKED_STEPS, calibrate, check_losses, start, step_time


def thread_counts(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def run(workloads: Mapping[str, Workload], most: int, rounds: int, say: Callable[[str], None]) -> dict[str, Any]:
    results = {}
    for name, workload in workloads.items():
        say(f"Timing {name}")
        results[name] = _compare(workload, thread_counts(most), rounds)
    return {"machine": describe_machine(most), "workloads": results}


def _compare(workload: Workload, counts: list[int], rounds: int) -> list[dict[str, Any]]:
    task, contestants, losses = (workload, workload.network().state_dict(), *workload.data()), {}, []
    with contextlib.ExitStack() as stack:
        for threads in counts:
            process, (variant,), _ = start(stack, Process("train.with_jitnet", threads), task)
            losses.append(process.call("first_losses", variant, CHECKED_STEPS))
            check_losses(f"jitnet on {threads} threads", losses[-1], losses[0])
            epochs = calibrate(process, [variant])[variant]
            contestants[threads] = functools.partial(step_time, process, variant, epochs, workload.batches)
        times = {threads: turns.summarize(each) for threads, each in turns.take_turns(contestants, rounds).items()}
    return [
        {"threads": threads, "step_ms": each, "speedup": times[1]["median"] / each["median"]}
        for threads, each in times.items()
    ]
