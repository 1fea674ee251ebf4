"""Plans on a GPU: the same calls, each as one launch over the whole batch."""

import contextlib
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitnet.core.errors import DeviceError
from jitnet.cuda import card, launches, runtime
from jitnet.cuda.catalogue import counterpart, has_counterpart
from jitnet.cuda.launches import DeviceArray, map_members
from jitnet.engine.device import Device, Script
from jitnet.engine.memory import Lifetime, place
from jitnet.engine.mirrors import GPU_LOCK, Mirror, mirror_of
from jitnet.engine.operands import HERE, Borrowed, Buffer, PerShard, Scratch, Tensor
from jitnet.engine.program import Faults, is_running
from jitnet.engine.schedule import Call, HostCall, LoopCall, Stage, flattened, spans_of_use
from jitnet.kernels.driver import HALT, RUNNING
from jitnet.kernels.tiles.float import FloatTile

_MOST_BINDINGS = 8
_SHARE_FOR_DATA = 0.5  # of the free memory; larger data goes over a batch at a time


class _BlockTile(FloatTile):
    """The GPU's products have their inner loop written in them, and take only its sizes from here."""

    allows_skipping = False

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.lanes, self.panel_width = 1, runtime.TILE

    def address(self) -> int:
        return 0

    def routines(self, *_: Any, **__: Any) -> Any:
        return 0


class Gpu(Device):
    name, has_shards = "cuda", False

    def __init__(self) -> None:
        card.require_gpu()
        self._copies: dict[int, card.Memory | None] = {}  # of arrays that stay as they are, for as long as they last

    @functools.cached_property
    def uses_graphs(self) -> bool:
        """Whether a CUDA graph does here what its single launches do. That is tried on first use."""
        if runtime.IS_SIMULATED:
            return False
        counters = self.zeros(runtime.STEP + 1, np.int64)
        here, mirror = DeviceArray(self.address_of(counters), counters.shape, counters.dtype), mirror_of(counters)
        bound = [launches.bind(runtime.append_digit, 1, here, (np.int64(digit),)) for digit in (1, 2, 3)]

        def result_of(replay: Callable[[], None]) -> int:
            assert mirror
            counters.fill(0)
            for action in (mirror.send, replay, replay, mirror.fetch):
                action()
            return int(counters[runtime.STEP])

        expected = result_of(launch := functools.partial(_launch_all, bound))
        with contextlib.suppress(DeviceError):
            if result_of(card.recorded(launch)) == expected:
                return True
        warnings.warn("CUDA graphs failed their check on this GPU, so kernels are launched one by one.", stacklevel=2)
        return False

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike, *, resident: bool = False) -> np.ndarray:
        memory = card.Memory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return np.asarray(Mirror(memory, resident)).view(dtype).reshape(shape)

    def address_of(self, array: np.ndarray, *, is_data: bool = False) -> int:
        """Of its mirror, or else of a copy. Zero for data that is too large for one."""
        if mirror := mirror_of(array):
            return mirror.address_of(array)
        if id(array) not in self._copies:
            low, high = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
            copy = None
            if not is_data or high - low < _SHARE_FOR_DATA * card.free_bytes():
                copy = card.Memory(high - low)
                copy.upload(low, high - low)
            self._copies[id(array)] = copy
            weakref.finalize(array, self._copies.pop, id(array))
        copy = self._copies[id(array)]
        return copy.address if copy else 0

    def can_run(self, kernel: object) -> bool:
        return has_counterpart(kernel)

    def float_tile(self, dtype: np.dtype) -> FloatTile:
        return _BlockTile(dtype)

    def link(self, stages: list[Stage], scripts: list[Script], plan: Any) -> tuple[list[Any], int]:
        workspace = _Workspace(self, _calls_in(stages), plan.capacity, plan.dtype, plan.counters)
        return [_Program(steps, workspace, plan.faults) for _, steps in scripts], workspace.memory.size


def _calls_in(stages: list[Any]) -> list[Call]:
    return [call for stage in stages for chain in stage.chains for call in chain.calls]


def _array_of(operand: Any) -> Any:
    """The host's array behind an operand, if it has one."""
    if isinstance(operand, Tensor):
        return operand.buffer.array
    return (
        operand.rows if isinstance(operand, PerShard) else operand.array if isinstance(operand, Borrowed) else operand
    )


class _Workspace:
    def __init__(self, gpu: Gpu, calls: list[Call], capacity: int, dtype: np.dtype, counters: np.ndarray) -> None:
        self.gpu, self.dtype, self.counters = gpu, dtype, counters
        self.here = DeviceArray(gpu.address_of(counters), counters.shape, counters.dtype)
        lifetimes: dict[Buffer | Scratch, Lifetime] = {}
        every = list(flattened(calls))
        for owner, (first, last) in spans_of_use(calls).items():
            shape = self._scratch_shape(every[first], owner) if isinstance(owner, Scratch) else (capacity, owner.size)
            lifetimes[owner] = Lifetime(first, last, math.prod(shape) * owner.dtype.itemsize)
        self._offsets, size = place(lifetimes)
        self.memory = card.Memory(size)

    def _scratch_shape(self, call: Call, scratch: Scratch) -> tuple[int, ...]:
        for_each_block = counterpart(call.kernel, self.dtype).scratch_for_each_block
        return (runtime.MOST_BLOCKS, *scratch.shape) if for_each_block else scratch.shape

    def _address_of(self, owner: Buffer | Scratch) -> int:
        if isinstance(owner, Buffer) and owner.array is not None:
            return self.gpu.address_of(owner.array)
        return self.memory.address + self._offsets[owner]

    def bind(self, call: Call, batch: int) -> Callable[[], None]:
        if isinstance(call, LoopCall):
            return functools.partial(self._repeat, call, [self.bind(each, batch) for each in call.calls], batch)
        sizes = [1]  # of the arrays that may have a thread for each cell

        def encode(value: Any) -> Any:
            if isinstance(value, Scratch):
                return DeviceArray(self._address_of(value), self._scratch_shape(call, value), value.dtype)
            if isinstance(value, Borrowed):
                return DeviceArray(self.gpu.address_of(_array_of(value)), value.shape, value.dtype)
            if isinstance(value, Tensor):
                array = DeviceArray(self._address_of(value.buffer), (batch, value.size), value.buffer.dtype)
            elif isinstance(value, PerShard | np.ndarray):
                array = DeviceArray(self.gpu.address_of(_array_of(value)), value.shape, _array_of(value).dtype)
            else:
                return self.dtype.type(value) if isinstance(value, float) else np.int64(value)
            sizes.append(math.prod(array.shape))
            return array

        arguments = map_members(encode, tuple(value for value in call.arguments if value is not HERE))
        grid = min(runtime.MOST_BLOCKS, max(batch, -(-max(sizes) // runtime.THREADS)))
        return launches.bind(counterpart(call.kernel, self.dtype), grid, self.here, arguments)

    def _repeat(self, loop: LoopCall, bound: list[Callable[[], None]], batch: int) -> None:
        """A step that no sample takes changes nothing, so the host waits to look only where many may be saved."""
        steps, active = loop.arguments
        for _ in range(steps):
            _launch_all(bound[: loop.head])
            if loop.has_condition and not self._download(active, batch).any():
                return
            _launch_all(bound[loop.head :])

    def _download(self, tensor: Tensor, batch: int) -> np.ndarray:
        values, mirror = np.empty((batch, tensor.size), tensor.buffer.dtype), mirror_of(tensor.buffer.array)
        memory = mirror.twin if mirror else self.memory
        memory.download(values.ctypes.data, values.nbytes, self._address_of(tensor.buffer) - memory.address)
        return values

    def upload(self, tensor: Tensor, values: np.ndarray) -> None:
        values, mirror = np.ascontiguousarray(values, tensor.buffer.dtype), mirror_of(tensor.buffer.array)
        memory = mirror.twin if mirror else self.memory
        memory.upload(values.ctypes.data, values.nbytes, self._address_of(tensor.buffer) - memory.address)


class _Feed:
    """A call that fills a batch from the caller's data, as `take_samples` and `take_steps` do."""

    def __init__(self, call: Call, workspace: _Workspace) -> None:
        self.call, self._workspace = call, workspace
        _, self.source, self._picks, *self._tensors = call.arguments

    def place(self, batch: int) -> tuple[int, tuple[int, int]] | None:
        """The data's address and shape on the GPU. None if it is too large to go there, or too little to pay."""
        data = self.source.array
        if not mirror_of(data) and data.size <= batch * self._tensors[0].size:
            return None
        address = self._workspace.gpu.address_of(data, is_data=True)
        return (address, self.source.shape) if address else None

    def send_batch(self, batch: int, step: int) -> None:
        """The same on the host."""
        data, picks = self.source.array, self._picks[step * batch : (step + 1) * batch]
        if picks.ndim == 1:
            self._workspace.upload(self._tensors[0], data[picks])
            return
        padded = np.zeros((batch, self._tensors[0].size), self._tensors[0].buffer.dtype)
        for sample, (first, count) in zip(padded, picks, strict=True):
            sample[: count * data.shape[1]] = data[first : first + count].reshape(-1)
        self._workspace.upload(self._tensors[0], padded)
        self._workspace.upload(self._tensors[1], picks[:, 1])


def _remembered(known: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    if key not in known:
        if len(known) >= _MOST_BINDINGS:
            del known[next(iter(known))]
        known[key] = make()
    return known[key]


def _launch_all(bound: list[Callable[[], None]]) -> None:
    for launch in bound:
        launch()


class _Launches:
    """Calls with no Python between them. They are bound once for each batch size, and feeds also for each data set."""

    def __init__(self, calls: list[Call], workspace: _Workspace, ends_step: bool) -> None:
        self._calls, self._workspace, self._ends_step = calls, workspace, ends_step
        self._feeds = {
            position: _Feed(call, workspace)
            for position, call in enumerate(calls)
            if any(isinstance(each, Borrowed) for each in call.operands())
        }
        arrays = [workspace.counters, *(_array_of(each) for call in calls for each in call.operands())]
        self._mirrors = set(filter(None, map(mirror_of, arrays)))
        self._for_batch: dict[int, list[Any]] = {}
        self._for_data: dict[Any, list[Callable[..., None]]] = {}

    def run(self, batch: int, steps: range) -> None:
        mirrors = self._mirrors.union(filter(None, (mirror_of(feed.source.array) for feed in self._feeds.values())))
        places = {position: feed.place(batch) for position, feed in self._feeds.items()}
        key = (batch, self._workspace.gpu.uses_graphs, *places.values())
        parts = _remembered(self._for_data, key, lambda: self._bind(batch, places))
        try:
            for mirror in mirrors:
                mirror.send()
            for step in steps:
                for part in parts:
                    part(step)
        finally:
            for mirror in mirrors:
                if not mirror.is_resident:
                    mirror.fetch()

    def _bind_all_but_feeds(self, batch: int) -> list[Any]:
        workspace = self._workspace
        bound = [self._feeds.get(position) or workspace.bind(call, batch) for position, call in enumerate(self._calls)]
        if self._ends_step:
            bound.append(launches.bind(runtime.count_step, 1, workspace.here, (np.int64(0),)))
        return bound

    def _bind(self, batch: int, places: dict[int, Any]) -> list[Callable[..., None]]:
        """Functions of the step: stretches of launches, and between them the feeds that the host does."""
        bound = list(_remembered(self._for_batch, batch, lambda: self._bind_all_but_feeds(batch)))
        for position, feed in self._feeds.items():
            bound[position] = self._workspace.bind(feed.call, batch) if places[position] else feed
        parts: list[Callable[..., None]] = []
        # A graph cannot hold a loop at whose steps the host looks whether to go on.
        looks = [any(isinstance(x, LoopCall) and x.has_condition for x in flattened([call])) for call in self._calls]
        kinds = [
            "feed" if isinstance(each, _Feed) else "loop" if is_loop else "launch"
            for each, is_loop in itertools.zip_longest(bound, looks)
        ]
        for kind, pairs in itertools.groupby(zip(kinds, bound, strict=True), lambda pair: pair[0]):
            group = [each for _, each in pairs]
            if kind == "feed":
                parts += [functools.partial(feed.send_batch, batch) for feed in group]
                continue
            launch = functools.partial(_launch_all, group)
            replay = card.recorded(launch) if kind == "launch" and self._workspace.gpu.uses_graphs else launch
            parts.append(lambda _, replay=replay: replay())
        return parts


class _Program:
    """Like `engine.program.Program`. The host waits only at the end of a replay, and for custom layers."""

    def __init__(self, steps: list[Stage | HostCall], workspace: _Workspace, faults: Faults) -> None:
        self._counters, self._faults = workspace.counters, faults
        self._parts: list[_Launches | HostCall] = []
        stages: list[Stage] = []
        for step in steps:
            if isinstance(step, Stage):
                stages.append(step)
                continue
            if stages:
                self._parts.append(_Launches(_calls_in(stages), workspace, ends_step=False))
            self._parts.append(step)
            stages = []
        self._parts.append(_Launches(_calls_in(stages), workspace, ends_step=True))

    def run(self, batch: int, steps: int = 1) -> bool:
        self._counters.fill(0)
        turns = [range(steps)] if len(self._parts) == 1 else [range(step, step + 1) for step in range(steps)]
        with GPU_LOCK, np.errstate(all="ignore"):
            card.enter()
            for turn, part in itertools.product(turns, self._parts):
                if self._counters[HALT] != RUNNING:
                    break
                if isinstance(part, _Launches):
                    part.run(batch, turn)
                else:
                    part(batch)
        return is_running(int(self._counters[HALT]), self._faults)
