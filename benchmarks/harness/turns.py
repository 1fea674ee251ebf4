"""Timing by turns, which is the only fair way on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from jitnet.benchmarks.harness.processes import SETTLING_SECONDS

from jitnet.core.errors import UnknownNameError
from jitnet.core.registry import suggest

Key = TypeVar("Key", bound=Hashable)


def take_turns(contestants: Mapping[Key, Callable[[], Any]], rounds: int) -> dict[Key, list[Any]]:
    """Each contestant's results. A different one goes first in each round."""
    keys = list(contestants)
    results = {key: list[Any]() for key in contestants}
    for first in range(rounds):
        for key in keys[first % len(keys) :] + keys[: first % len(keys)]:
            time.sleep(SETTLING_SECONDS)
            results[key].append(contestants[key]())
    return results


def microseconds(function: Callable[[], object], least_seconds: float = 0.015) -> float:
    """The mean time of a call, after one that wakes the threads and fills the caches."""
    function()
    calls, began = 0, time.perf_counter()
    while not calls or time.perf_counter() - began < least_seconds:
        function()
        calls += 1
    return 1e6 * (time.perf_counter() - began) / calls


def summarize(times: list[float]) -> dict[str, Any]:
    low, median, high = map(float, np.percentile(times, (25, 50, 75)))
    return {"median": median, "quartiles": [low, high], "rounds": times}


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def select(names: Iterable[str], only: Iterable[str], matches: Callable[[str, str], bool]) -> list[str]:
    names, only = list(names), list(only)
    for wanted in only:
        if not any(matches(wanted, name) for name in names):
            raise UnknownNameError(f"There is no benchmark {wanted!r}. {suggest(wanted, names)}")
    return [name for name in names if not only or any(matches(wanted, name) for wanted in only)]
