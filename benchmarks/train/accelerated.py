"""`jitnet bench accelerate`: PyTorch's loop from `bench train`, with `jn.accelerate` and without."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.workloads import Spec, Workload, dense_layers
from jitnet.benchmarks.train.run import CHECKED_STEPS, Setup, calibrate, check_losses, start, step_time
from jitnet.benchmarks.written.workloads import Written

from jitnet.core.extras import require

USUAL = ("lenet", "cnn", "vgg", "gru", "gpt", "policy", "autoencoder")
_TANH_LAYER: list[Spec] = [{"type": "dense", "units": 64}, {"type": "tanh"}]
# Two on which there is little to gain, and nothing may be lost
HARD_CASES = {
    "policy": Workload(2 * _TANH_LAYER + dense_layers(), (8,), 64, 256),
    "autoencoder": Written([], (784,), 128, 16, "Autoencoder", "784 → 2,048 → 64 → 2,048 → 784", (2048, 64)),
}


def run(workloads: Mapping[str, Workload], setup: Setup, say: Callable[[str], None]) -> dict[str, Any]:
    require("torch", "peers", "This benchmark")
    results = {}
    for name, workload in workloads.items():
        say(f"Timing {name}")
        results[name] = _compare(workload, setup)
    return {
        "machine": describe_machine() | {"threads": str(setup.threads)},
        "workloads": results,
        "geometric_mean": turns.geometric_mean(result["speedup"] for result in results.values()),
    }


def _compare(workload: Workload, setup: Setup) -> dict[str, Any]:
    task, contestants, losses = (workload, workload.network().state_dict(), *workload.data()), {}, []
    with contextlib.ExitStack() as stack:
        for engine, also in {"accelerated": ["accelerate"], "PyTorch": []}.items():
            process, variants, _ = start(stack, setup.process("train.with_torch"), (*task, also))
            losses.append(process.call("first_losses", variants[0], CHECKED_STEPS))
            for variant, epochs in calibrate(process, variants).items():
                contestants[engine, variant] = functools.partial(step_time, process, variant, epochs, workload.batches)
        check_losses("The accelerated module", *losses)
        timings = turns.take_turns(contestants, setup.rounds)
    best = {
        engine: min(
            (turns.summarize(each) for key, each in timings.items() if key[0] == engine),
            key=lambda each: each["median"],
        )
        for engine, _ in timings
    }
    return {"step_ms": best, "speedup": best["PyTorch"]["median"] / best["accelerated"]["median"]}
