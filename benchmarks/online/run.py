"""`jitnet bench online`: one step of RTRL with Adam, for 8 inputs, 32 units and 1 output, in float32."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.online.with_jitnet import INPUTS, network

from jitnet.core.errors import StateError

CELLS = ("rnn", "lstm")
_STREAM_STEPS = 1000
_CHECKED_STEPS = 20


def run(
    only: Sequence[str], threads: int, rounds: int, memory_steps: int, say: Callable[[str], None]
) -> dict[str, Any]:
    xs = np.random.default_rng(0).standard_normal((_STREAM_STEPS, INPUTS), np.float32)
    ys = (xs[:, :1] + np.roll(xs[:, 1:2], 2, 0)) / 2
    results, memory = {}, None
    for cell in turns.select(CELLS, only, operator.eq):
        say(f"Timing {cell}")
        task = (cell, network(cell).state_dict(), xs, ys)
        with Process("online.with_jitnet", threads) as ours, Process("online.with_numpy", threads) as theirs:
            engines = {"jitnet": ours, "NumPy": theirs}
            predictions = [process.call("start", *task, _CHECKED_STEPS) for process in engines.values()]
            if not np.allclose(predictions[0], predictions[1], atol=1e-4):
                raise StateError(f"jitnet and NumPy made different predictions with {cell}. Nothing was timed.")
            timings = turns.take_turns(
                {name: functools.partial(each.call, "time") for name, each in engines.items()}, rounds
            )
            times = {name: turns.summarize(each) for name, each in timings.items()}
            results[cell] = {"step_us": times, "speedup": times["NumPy"]["median"] / times["jitnet"]["median"]}
            if memory_steps and memory is None:
                say(f"Watching memory over {memory_steps:,} steps")
                memory = {
                    "cell": cell,
                    "steps": memory_steps,
                    "resident_bytes": ours.call("watch_memory", memory_steps),
                }
    return {"machine": describe_machine(threads), "cells": results, "memory": memory}
