"""The loop that replays a plan, and the parallel region around it.

A plan is a list of *stages* with a barrier after each. A stage's work is cut into *shards*, and a shard goes through
the stage's *chains*: a chain takes the shard's share of some items, a chunk at a time, through a few kernel calls.

A thread does its own shards and then any that no one has begun, so a fast core helps a slow one. The barrier waits for
work and never for a thread: it cannot deadlock, whatever the threading layer does. Sums are kept for each shard, so
the results do not depend on which thread did what.
"""

from typing import NamedTuple

from numba import prange, types
from numpy import ndarray

from jitnet.core.compile import helper, kernel, parallel_kernel
from jitnet.core.entry import WHOLE_BATCH, Here
from jitnet.kernels.machine import (
    FLUSH_DENORMALS,
    atomic_add,
    atomic_read,
    call_entry,
    call_function,
    claim,
    float_mode,
    pause,
    set_float_mode,
    ticks,
)

# Places in the array of counters. Each shard's own follows, all a cache line or two apart.
SPACING = 16
HALT, FINISHED, FIRST_SHARD = 0, SPACING, 2 * SPACING
BUSY_TICKS, REGION_TICKS = FINISHED + 1, FINISHED + 2  # that all threads spent in shards, and that the region took
# Values of the HALT counter. From FIRST_FAULT on, they number the plan's `faults`.
RUNNING, KERNEL_RAISED, NOT_FINITE, FIRST_FAULT = range(4)

_SPINS_BEFORE_HELPING = 50
_SPINS_BEFORE_YIELDING = 2000

# By symbol: Numba's functions of these names would put this process's addresses into the cached code.
_get_num_threads = types.ExternalFunction("get_num_threads", types.intp())
_set_num_threads = types.ExternalFunction("set_num_threads", types.void(types.int32))


class Script(NamedTuple):
    stages: ndarray  # (first chain, last chain, shards)
    chains: ndarray  # (first call, last call, items or WHOLE_BATCH, chunk, turn)
    calls: ndarray  # (entry, record)
    set_ups: ndarray  # the same, for what tiles ask of each thread: in turns, one as it joins and one as it leaves
    counters: ndarray
    timers: ndarray  # (threads, calls) while a profile is taken, and otherwise empty
    threads: int
    yield_core: int  # the address of the system's function for it


@helper
def _run_shard(script: Script, stage: int, shard: int, thread: int, batch: int, step: int) -> None:
    chains, calls, shards = script.chains, script.calls, script.stages[stage, 2]
    for chain in range(script.stages[stage, 0], script.stages[stage, 1]):
        items = batch if chains[chain, 2] == WHOLE_BATCH else chains[chain, 2]
        # Rounded up, so that odd items go to early shards and the last ones, which others wait for, are short
        part = (shard + chains[chain, 4]) % shards if chains[chain, 4] else shard
        start = (items * part + shards - 1) // shards
        end = (items * (part + 1) + shards - 1) // shards
        while start < end:
            stop = min(start + chains[chain, 3], end)
            for call in range(chains[chain, 0], chains[chain, 1]):
                began = ticks() if len(script.timers) else 0
                if call_entry(calls[call, 0], calls[call, 1], start, stop, shard, thread, batch, step):
                    script.counters[HALT] = KERNEL_RAISED
                if len(script.timers):
                    script.timers[thread, call] += ticks() - began
            start = stop


@helper
def _for_tiles(here: Here, script: Script, first: int) -> None:
    for call in range(first, len(script.set_ups), 2):
        call_entry(script.set_ups[call, 0], script.set_ups[call, 1], 0, 1, 0, here.thread, here.batch, 0)


@kernel
def work(here: Here, script: Script) -> None:
    """One thread's part in steps `start` to `stop`. The counters start at zero. `shard` is 1 if it works alone."""
    counters, stages, goal, busy = script.counters, len(script.stages), 0, 0
    patience, mode = 0 if here.shard else _SPINS_BEFORE_HELPING, float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    _for_tiles(here, script, 0)
    for turn in range((here.stop - here.start) * stages):
        shards = script.stages[turn % stages, 2]
        first = (shards * here.thread + script.threads - 1) // script.threads
        own = (shards * (here.thread + 1) + script.threads - 1) // script.threads - first
        goal += shards
        tried = spins = 0
        while atomic_read(counters, FINISHED) < goal and atomic_read(counters, HALT) == RUNNING:
            if tried < own or (tried < shards and spins >= patience):
                # Others' shards are taken from their far end, so that each thread keeps those that are in its cache.
                shard = first + tried if tried < own else (first + own - 1 - tried) % shards
                flag = FIRST_SHARD + shard * SPACING
                tried += 1
                if atomic_read(counters, flag) <= turn and claim(counters, flag, turn):
                    began = ticks()
                    _run_shard(script, turn % stages, shard, here.thread, here.batch, here.start + turn // stages)
                    atomic_add(counters, FINISHED, 1)
                    busy += ticks() - began
            elif spins < _SPINS_BEFORE_YIELDING:
                spins += 1
                pause()
            else:
                call_function(script.yield_core)
    _for_tiles(here, script, 1)
    atomic_add(counters, BUSY_TICKS, busy)
    set_float_mode(mode)


@parallel_kernel
def work_together(here: Here, entry: int, record: int, threads: int, counters: ndarray) -> None:
    """Call `work` on each of `threads` threads."""
    start, stop, batch = here.start, here.stop, here.batch
    before, began = _get_num_threads(), ticks()
    _set_num_threads(threads)
    for thread in prange(threads):
        call_entry(entry, record, start, stop, 0, thread, batch, 0)
    _set_num_threads(before)
    counters[REGION_TICKS] = ticks() - began
