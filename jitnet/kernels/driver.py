"""The loop that replays a plan, and the parallel region around it.

A plan is a list of *stages* with a barrier after each. A stage's work is cut into *lanes*, and a lane goes through
the stage's *runs*: a run takes the lane's share of some items, a chunk at a time, through a few kernel calls.

A thread does its own lane and then any that no one has begun. So the barrier waits for work and never for a thread:
it cannot deadlock, whatever the threading layer does, and the results do not depend on how many threads turn up.
"""

from typing import NamedTuple

from numba import prange, types
from numpy import ndarray

from jitnet.core.compile import helper, kernel, parallel_kernel
from jitnet.core.entry import WHOLE_BATCH, Here
from jitnet.kernels.machine import (
    FLUSH_DENORMALS,
    atomic_increment,
    atomic_read,
    call_entry,
    call_function,
    claim,
    float_mode,
    pause,
    set_float_mode,
    ticks,
)

# Places in the array of counters. Each lane's own follows, all a cache line or two apart.
SPACING = 16
HALT, FINISHED, FIRST_LANE = 0, SPACING, 2 * SPACING
# Values of the HALT counter
RUNNING, KERNEL_RAISED, NOT_FINITE = range(3)

_SPINS_BEFORE_HELPING = 200

# By symbol: Numba's functions of these names would put this process's addresses into the cached code.
_get_num_threads = types.ExternalFunction("get_num_threads", types.intp())
_set_num_threads = types.ExternalFunction("set_num_threads", types.void(types.int32))


class Script(NamedTuple):
    stages: ndarray  # the first run of each stage, and one past the last
    runs: ndarray  # (first call, last call, items or WHOLE_BATCH, chunk)
    calls: ndarray  # (entry, record)
    counters: ndarray
    timers: ndarray  # (lanes, calls) while a profile is taken, and otherwise empty
    lanes: int
    yield_core: int  # the address of the system's function for it


@helper
def _run_lane(script: Script, stage: int, lane: int, batch: int, step: int) -> None:
    runs, calls = script.runs, script.calls
    for run in range(script.stages[stage], script.stages[stage + 1]):
        items = batch if runs[run, 2] == WHOLE_BATCH else runs[run, 2]
        start, end = items * lane // script.lanes, items * (lane + 1) // script.lanes
        while start < end:
            stop = min(start + runs[run, 3], end)
            for call in range(runs[run, 0], runs[run, 1]):
                began = ticks() if len(script.timers) else 0
                if call_entry(calls[call, 0], calls[call, 1], start, stop, lane, batch, step):
                    script.counters[HALT] = KERNEL_RAISED
                if len(script.timers):
                    script.timers[lane, call] += ticks() - began
            start = stop


@kernel
def work(here: Here, script: Script) -> None:
    """One thread's part in steps `start` to `stop`. The counters start at zero."""
    counters, lanes, stages = script.counters, script.lanes, len(script.stages) - 1
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    for turn in range((here.stop - here.start) * stages):
        if atomic_read(counters, HALT) != RUNNING:
            break
        tried = spins = 0
        while atomic_read(counters, FINISHED) < (turn + 1) * lanes and atomic_read(counters, HALT) == RUNNING:
            if tried == 0 or (tried < lanes and spins >= _SPINS_BEFORE_HELPING):
                lane = (here.lane + tried) % lanes
                tried += 1
                if claim(counters, FIRST_LANE + lane * SPACING, turn):
                    _run_lane(script, turn % stages, lane, here.batch, here.start + turn // stages)
                    atomic_increment(counters, FINISHED)
            elif spins < _SPINS_BEFORE_HELPING:
                spins += 1
                pause()
            else:
                call_function(script.yield_core)
    set_float_mode(mode)


@parallel_kernel
def work_together(here: Here, entry: int, record: int, threads: int) -> None:
    """Call `work` on each of `threads` threads."""
    start, stop, batch = here.start, here.stop, here.batch
    before = _get_num_threads()
    _set_num_threads(threads)
    for thread in prange(threads):
        call_entry(entry, record, start, stop, thread, batch, 0)
    _set_num_threads(before)
