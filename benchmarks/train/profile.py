"""Where the time of a step goes: `jitnet bench train --profile`."""

import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from jitnet.core.errors import DeviceError
from jitnet.engine.operands import PerShard, Tensor
from jitnet.engine.program import profiling
from jitnet.engine.schedule import Call
from jitnet.kernels.machine import ticks

_SECONDS = 1.0


def _bytes_touched(call: Call, batch: int) -> int:
    """Each array of values once, whichever cache it lies in."""
    total = 0
    for operand in call.operands():
        array = operand.rows if isinstance(operand, PerShard) else operand
        if isinstance(array, Tensor):
            total += batch * array.size * array.buffer.dtype.itemsize
        elif isinstance(array, np.ndarray) and array.dtype != np.int64:
            total += array.nbytes
    return total


def profile(run: Callable[[], object], steps: int, batch: int) -> list[dict[str, Any]]:
    """A row for each call of the plans that `run` makes and then replays `steps` times. Times are the threads' mean."""
    read_ticks = numba.njit(lambda: ticks())
    with profiling() as programs:
        run()
    for _, timers in programs:
        timers.fill(0)
    first_tick, began, done = read_ticks(), time.perf_counter(), 0
    while time.perf_counter() - began < _SECONDS:
        run()
        done += steps
    step_seconds = (time.perf_counter() - began) / done
    if read_ticks() == first_tick:
        raise DeviceError("--profile needs a counter of time that this processor does not offer.")
    tick_seconds = step_seconds / (read_ticks() - first_tick)
    rows = [
        {
            "layer": call.layer,
            "kernel": f"{call.kernel.body.__module__.rpartition('.')[2]}.{call.kernel.body.__name__}",
            "us": 1e6 * seconds,
            "gflops": 2e-9 * call.multiply_adds / seconds,
            "gb_per_s": 1e-9 * _bytes_touched(call, batch) / seconds,
        }
        for calls, timers in programs
        for call, seconds in zip(calls, (timers.mean(0) * tick_seconds).tolist(), strict=False)
        if seconds
    ]
    rest = 1e6 * step_seconds - sum(row["us"] for row in rows)
    return [*rows, {"layer": "", "kernel": "waiting and Python", "us": rest, "gflops": 0, "gb_per_s": 0}]
