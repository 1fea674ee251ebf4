"""`jitnet bench layers`"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine, is_installed
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.layers.catalogue import PIECES, Piece

from jitnet.core.errors import StateError
from jitnet.engine.devices import device_named

ENGINES = {"jitnet": ("layers.with_jitnet",), "PyTorch": ("layers.with_torch", "torch")}
_TOLERANCE = 1e-3  # between two float32 engines; an optimizer's change is a thousandth of the weight it rounds with


def run(
    only: Sequence[str], threads: int, rounds: int, say: Callable[[str], None], device: str = "cpu"
) -> dict[str, Any]:
    device_named(device)
    names, results = turns.select(PIECES, only, lambda wanted, name: wanted in name), {}
    with contextlib.ExitStack() as stack:
        processes = {
            engine: stack.enter_context(Process(module, threads, device=device))
            for engine, (module, *needs) in ENGINES.items()
            if is_installed(*needs)
        }
        for name in names:
            say(f"Timing {name}")
            results[name] = _compare(name, PIECES[name], processes, rounds)
            results[name]["device"] = device
    return {
        "machine": describe_machine(threads) | {"device": device},
        "pieces": results,
        "geometric_mean": turns.geometric_mean(result["speedup"] for result in results.values()),
    }


def _compare(name: str, piece: Piece, processes: dict[str, Process], rounds: int) -> dict[str, Any]:
    contestants, expected = {}, None
    for engine, process in processes.items():
        for variant, arrays in process.call("load", piece).items():
            expected = expected or arrays
            check_agreement(
                f"{name}: {engine} {variant}", arrays, expected, is_random="dropout" in piece.layers[0]["type"]
            )
            contestants[engine, variant] = functools.partial(process.call, "time", variant)

    result: dict[str, Any] = {}
    totals: dict[str, float] = {}
    for (engine, variant), times in turns.take_turns(contestants, rounds).items():
        parts = {part: turns.summarize([each[part] for each in times]) for part in times[0]}
        total = sum(each["median"] for each in parts.values())
        if total < totals.get(engine, np.inf):
            totals[engine], result[engine] = total, {"variant": variant, **parts}
    return result | {"speedup": totals["PyTorch"] / totals["jitnet"] if "PyTorch" in totals else None}


def check_agreement(who: str, arrays: list[np.ndarray], expected: list[np.ndarray], *, is_random: bool) -> None:
    """Dropout's masks differ, so only the size of its results can be compared."""
    for array, other in zip(arrays, expected, strict=True):
        size = np.linalg.norm(other)
        error = abs(np.linalg.norm(array) - size) if is_random else np.linalg.norm(array - other)
        if not error <= (0.05 if is_random else _TOLERANCE) * size:
            raise StateError(f"{who} differs from jitnet's result by {error:.3g} in {size:.3g}. Nothing was timed.")
