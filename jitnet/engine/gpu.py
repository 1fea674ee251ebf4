"""Plans on a GPU: the same calls, each as one launch over the whole batch."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitnet.cuda import runtime
from jitnet.cuda.catalogue import counterpart
from jitnet.engine.devices import Device, Script
from jitnet.engine.memory import Lifetime, place
from jitnet.engine.operands import HERE, Borrowed, Buffer, PerLane, Scratch, Tensor
from jitnet.engine.schedule import Call, HostCall, Stage
from jitnet.kernels.driver import HALT, RUNNING

_MOST_BINDINGS = 8
_SHARE_FOR_DATA = 0.5  # of the free memory; larger data is paged in as it is used


class Gpu(Device):
    name = "cuda"

    def __init__(self) -> None:
        runtime.require_gpu()
        self._shared: dict[int, int] = {}  # the start and the end of each allocation
        self._copies: dict[int, Any] = {}

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = runtime.shared_bytes(max(size, 1))
        self._shared[memory.ctypes.data] = memory.ctypes.data + len(memory)
        owner = memory if memory.base is None else memory.base
        weakref.finalize(owner, self._shared.pop, memory.ctypes.data, None)
        return memory[:size].view(dtype).reshape(shape)

    def is_shared(self, array: np.ndarray) -> bool:
        return any(start <= array.ctypes.data < end for start, end in list(self._shared.items()))

    def adopt(self, array: np.ndarray) -> np.ndarray:
        if self.is_shared(array):
            return array
        twin = self.zeros(array.shape, array.dtype)
        twin[...] = array
        return twin

    def address_of(self, array: np.ndarray) -> int:
        """Of the array itself if it is shared, or else of a copy that lasts as long as the array does."""
        if id(array) not in self._copies:
            if self.is_shared(array):
                return array.ctypes.data
            low, high = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
            contents = runtime.bytes_at(low, high - low)
            fits = len(contents) < _SHARE_FOR_DATA * runtime.free_bytes()
            self._copies[id(array)] = runtime.DeviceBytes(len(contents), contents) if fits else self.adopt(contents)
            weakref.finalize(array, self._copies.pop, id(array))
        copy = self._copies[id(array)]
        return copy.ctypes.data if isinstance(copy, np.ndarray) else copy.address

    def lanes(self, dtype: np.dtype) -> int:
        return 1

    def panel_width(self, dtype: np.dtype) -> int:
        return runtime.TILE

    def tile(self, dtype: np.dtype) -> int:
        return 0

    def link(self, stages: list[Stage], scripts: list[Script], plan: Any) -> list[Any]:
        workspace = _Workspace(self, _calls_in(stages), plan.capacity, plan.dtype)
        return [_Program(steps, workspace, plan.counters) for _, steps in scripts]


def _calls_in(stages: list[Stage]) -> list[Call]:
    return [call for stage in stages for run in stage.runs for call in run.calls]


class _Workspace:
    def __init__(self, gpu: Gpu, calls: list[Call], capacity: int, dtype: np.dtype) -> None:
        self.gpu, self.dtype = gpu, dtype
        lifetimes: dict[Buffer | Scratch, Lifetime] = {}
        for position, call in enumerate(calls):
            for operand in call.operands():
                if isinstance(operand, Scratch):
                    size = math.prod(self._scratch_shape(call, operand)) * operand.dtype.itemsize
                    lifetimes[operand] = Lifetime(position, position, size)
                elif isinstance(operand, Tensor) and (buffer := operand.buffer).array is None:
                    first = lifetimes[buffer].first if buffer in lifetimes else position
                    lifetimes[buffer] = Lifetime(first, position, capacity * buffer.size * buffer.dtype.itemsize)
        self._offsets, size = place(lifetimes)
        self._memory = runtime.DeviceBytes(size + 1)

    def _scratch_shape(self, call: Call, scratch: Scratch) -> tuple[int, ...]:
        return (
            (runtime.MOST_BLOCKS, *scratch.shape)
            if counterpart(call.kernel, self.dtype).scratch_for_each_block
            else scratch.shape
        )

    def bind(self, call: Call, batch: int, here: Any) -> Callable[[], None]:
        sizes = [1]

        def array(address: int, shape: tuple[int, ...], dtype: np.dtype, counts: bool = True) -> Any:
            sizes.append(math.prod(shape) * counts)
            return runtime.array_at(address if math.prod(shape) else self._memory.address, shape, dtype)

        def encode(value: Any) -> Any:
            if isinstance(value, tuple):
                return getattr(type(value), "_make", tuple)(map(encode, value))
            if isinstance(value, Tensor):
                own = value.buffer.array
                address = self._memory.address + self._offsets[value.buffer] if own is None else own.ctypes.data
                return array(address, (batch, value.size), value.buffer.dtype)
            if isinstance(value, Scratch):
                return array(
                    self._memory.address + self._offsets[value], self._scratch_shape(call, value), value.dtype, False
                )
            if isinstance(value, PerLane):
                return array(value.rows.ctypes.data, value.shape, value.rows.dtype)
            if isinstance(value, Borrowed):
                assert value.array is not None
                return array(self.gpu.address_of(value.array), value.shape, value.dtype, False)
            if isinstance(value, np.ndarray):
                return array(self.gpu.address_of(value), value.shape, value.dtype)
            return self.dtype.type(value) if isinstance(value, float) else np.int64(value)

        arguments = tuple(encode(value) for value in call.arguments if value is not HERE)
        grid = min(runtime.MOST_BLOCKS, max(batch, -(-max(sizes) // runtime.THREADS)))
        return functools.partial(counterpart(call.kernel, self.dtype).launch, grid, here, arguments)


class _Launches:
    """Calls with no Python between them. They are bound anew for each batch size and data set."""

    def __init__(self, calls: list[Call], workspace: _Workspace, here: Any, ends_step: bool) -> None:
        self._calls, self._workspace, self._here, self._ends_step = calls, workspace, here, ends_step
        self._borrowed = [each for call in calls for each in call.operands() if isinstance(each, Borrowed)]
        self._bound: dict[Any, Callable[[], None]] = {}

    def run(self, batch: int, steps: int) -> None:
        gpu = self._workspace.gpu
        sources = [(gpu.address_of(each.array), each.shape) for each in self._borrowed if each.array is not None]
        key = (batch, gpu.uses_graphs, *sources)
        if key not in self._bound:
            if len(self._bound) >= _MOST_BINDINGS:
                del self._bound[next(iter(self._bound))]
            launches = [self._workspace.bind(call, batch, self._here) for call in self._calls]
            launches += [functools.partial(runtime.count_step.launch, 1, self._here, (np.int64(0),))] * self._ends_step

            def launch_all() -> None:
                for launch in launches:
                    launch()

            launch_all()  # which also compiles them, as must happen before a graph is recorded
            self._bound[key], steps = runtime.recorded(launch_all) if gpu.uses_graphs else launch_all, steps - 1
        for _ in range(steps):
            self._bound[key]()


class _Program:
    """Like `engine.program.Program`. The host waits only at the end of a replay, and for custom layers."""

    def __init__(self, steps: list[Stage | HostCall], workspace: _Workspace, counters: np.ndarray) -> None:
        self._counters = counters
        here = runtime.array_at(counters.ctypes.data, counters.shape, counters.dtype)
        self._parts: list[_Launches | HostCall] = []
        stages: list[Stage] = []
        for step in steps:
            if isinstance(step, Stage):
                stages.append(step)
                continue
            if stages:
                self._parts.append(_Launches(_calls_in(stages), workspace, here, ends_step=False))
            self._parts.append(step)
            stages = []
        self._parts.append(_Launches(_calls_in(stages), workspace, here, ends_step=True))

    def run(self, batch: int, steps: int = 1) -> bool:
        self._counters.fill(0)
        is_whole = len(self._parts) == 1
        try:
            with np.errstate(all="ignore"):
                for part in self._parts * (1 if is_whole else steps):
                    if isinstance(part, _Launches):
                        part.run(batch, steps if is_whole else 1)
                        continue
                    runtime.wait()
                    if self._counters[HALT] == RUNNING:
                        part(batch)
        finally:
            runtime.wait()
        return bool(self._counters[HALT] == RUNNING)
