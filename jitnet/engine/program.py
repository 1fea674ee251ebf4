"""Linked stages that can be replayed, on one thread or many."""

import contextlib
import ctypes
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import numba
import numpy as np

from jitnet.core.compile import Kernel
from jitnet.core.entry import CallableEntry
from jitnet.core.errors import StateError
from jitnet.engine.linker import Workspace
from jitnet.engine.operands import HERE
from jitnet.engine.relocation import Relocation
from jitnet.engine.schedule import Call, Exchange, HostCall, Stage
from jitnet.engine.team import TEAM, Trials, threading_layer
from jitnet.kernels import driver

# Below this much in a step, cores that lie far apart can lose more in passing the weights than they gain.
_SURELY_WORTH_THREADS = 32_000_000
_STEPS_TO_COMPARE = 16
Faults = Sequence[Callable[[], Exception]]


_profiles: list[tuple[list[Call], np.ndarray]] | None = None


@contextlib.contextmanager
def profiling() -> Iterator[list[tuple[list[Call], np.ndarray]]]:
    """Programs linked within the block time their calls. Yields their calls, and the ticks of each on each thread."""
    global _profiles
    _profiles = []
    try:
        yield _profiles
    finally:
        _profiles = None


@functools.cache
def _yield_core() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def is_running(halt: int, faults: Faults) -> bool:
    """Given the HALT counter after a replay. Raises if that tells of an error."""
    if halt == driver.KERNEL_RAISED:
        raise StateError("A compiled formula or kernel raised an exception. Call it from Python to see which.")
    if halt >= driver.FIRST_FAULT:
        raise faults[halt - driver.FIRST_FAULT]()
    return halt == driver.RUNNING


def _spans(groups: Iterable[Sized]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(map(len, groups), initial=0))


class _Compiled:
    """Stages with no Python between them."""

    def __init__(
        self, stages: list[Stage], workspace: Workspace, counters: np.ndarray, threads: int, set_ups: list[Kernel]
    ) -> None:
        chains = [chain for stage in stages for chain in stage.chains]
        self.bindings = [
            workspace.bind_call(call, chain.items == driver.WHOLE_BATCH) for chain in chains for call in chain.calls
        ]
        for_each_thread = [workspace.bind(kernel, (HERE,), False) for kernel in set_ups]
        limits = _spans(chain.calls for chain in chains)
        timers = np.zeros((threads * (_profiles is not None), len(self.bindings) + 16), np.int64)  # rows a line apart
        if _profiles is not None:
            _profiles.append(([call for chain in chains for call in chain.calls], timers))
        self.calls = np.array([(entry, record.ctypes.data) for entry, record, _ in self.bindings], np.int64)
        script = driver.Script(
            np.array(
                [(*span, stage.shards) for span, stage in zip(_spans(s.chains for s in stages), stages, strict=True)],
                np.int64,
            ),
            np.array(
                [
                    (*limit, chain.items, chain.chunk, chain.calls[0].turn)
                    for limit, chain in zip(limits, chains, strict=True)
                ],
                np.int64,
            ),
            self.calls,
            np.array([(entry, record.ctypes.data) for entry, record, _ in for_each_thread], np.int64).reshape(-1, 2),
            counters,
            timers,
            threads,
            _yield_core(),
        )
        entry, record, _ = workspace.bind(driver.work, (HERE, script), False)
        self._alive = [stages, workspace, for_each_thread, script, record]  # all that the tables point to
        self.alone = self.together = functools.partial(CallableEntry(entry), record.ctypes.data)
        running = min(threads, numba.config.NUMBA_NUM_THREADS)
        if running > 1:
            threading_layer()  # the region's code calls into it
            arguments = (HERE, entry, record.ctypes.data, running, counters)
            entry, record, _ = workspace.bind(driver.work_together, arguments, False)
            self._alive.append(record)
            self.together = functools.partial(CallableEntry(entry), record.ctypes.data)


class Program:
    """One section of a plan, ready to replay."""

    def __init__(
        self,
        steps: list[Stage | HostCall],
        workspace: Workspace,
        counters: np.ndarray,
        faults: Faults,
        threads: int,
        work: int,
        set_ups: list[Kernel],
    ) -> None:
        self.workspace, self._counters, self._faults = workspace, counters, faults
        self._fewest_parallel_steps = TEAM.worthwhile_work / max(work, 1) if threads > 1 else np.inf
        self._trials = Trials() if threads > 1 and work < _SURELY_WORTH_THREADS and _profiles is None else None
        self._parts: list[_Compiled | HostCall] = []
        for on_host, group in itertools.groupby(steps, lambda step: isinstance(step, HostCall)):
            if on_host:
                self._parts.extend(step for step in group if isinstance(step, HostCall))
            else:
                self._parts.append(
                    _Compiled([s for s in group if isinstance(s, Stage)], workspace, counters, threads, set_ups)
                )

    def relocation(self) -> Relocation:
        """The means to replay it on other memory. The program must not call Python."""
        (part,) = self._parts
        assert isinstance(part, _Compiled)
        return Relocation(part.bindings, part.calls)

    def run(self, batch: int, steps: int = 1) -> bool:
        """Replay `steps` times on `batch` samples. False if a kernel found a loss that is not finite, and stopped."""
        if len(self._parts) == 1:
            return self._run_part(self._parts[0], batch, 0, steps)
        return all(self._run_part(part, batch, step, step + 1) for step in range(steps) for part in self._parts)

    def _run_part(self, part: _Compiled | HostCall, batch: int, first: int, last: int) -> bool:
        if isinstance(part, HostCall):
            if isinstance(part, Exchange):
                return part.function(batch, first) is not False
            part(batch)
            return True
        self._counters.fill(0)
        if last - first >= self._fewest_parallel_steps:
            self._run_shared(part, batch, first, last)
        else:
            part.alone(first, last, 1, 0, batch, 0)
        halt = self._counters.item(driver.HALT)
        return halt == driver.RUNNING or is_running(halt, self._faults)

    def _run_shared(self, part: _Compiled, batch: int, first: int, last: int) -> None:
        """Among the threads, if they are free and have lately paid."""
        trials = self._trials if last - first >= _STEPS_TO_COMPARE else None
        began = time.perf_counter()
        wants_threads = not trials or trials.favour_threads()
        if is_together := wants_threads and began >= TEAM.rests_until and TEAM.lock.acquire(blocking=False):
            try:
                part.together(first, last, 0, 0, batch, 0)
                if region := self._counters.item(driver.REGION_TICKS):
                    TEAM.note_speed_up(self._counters.item(driver.BUSY_TICKS) / region, began)
            finally:
                TEAM.lock.release()
        else:
            part.alone(first, last, 1, 0, batch, 0)
        if trials:
            trials.step_seconds[is_together] = (time.perf_counter() - began) / (last - first)
