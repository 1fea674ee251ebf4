"""All that touches `numba.cuda`: memory, launches, and what a kernel knows of its place in the grid.

Kernels reach `cuda` only through these helpers, because its simulator looks for it in the launched function's module.
"""

import contextlib
import ctypes
import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import config, cuda, int64

from jitnet.core.errors import DeviceError, DeviceMemoryError
from jitnet.core.memory_limit import describe_bytes
from jitnet.kernels.driver import FINISHED, HALT

IS_SIMULATED = bool(config.ENABLE_CUDASIM)
# A block is SIDE × SIDE threads. The simulator runs each as a Python thread, so it gets few.
SIDE, MOST_BLOCKS = (2, 2) if IS_SIMULATED else (16, 1024)
THREADS = SIDE * SIDE
CELLS = 4  # along each side of one thread's part of a product
TILE = CELLS * SIDE
_PADDED_TILE = TILE + 1  # so that a column's cells lie in different banks of shared memory
STEP = FINISHED  # the place in a plan's counters, which are a kernel's `here`, of the step under way

helper: Callable[[Any], Any] = cuda.jit(device=True)


@helper
def first_item() -> int:
    """Kernels go through `range(first_item(), count, all_threads())`, so any grid does all the work."""
    return cuda.grid(1)


@helper
def all_threads() -> int:
    return cuda.gridsize(1)


@helper
def thread() -> int:
    return int64(cuda.threadIdx.x)


@helper
def block() -> int:
    return int64(cuda.blockIdx.x)


@helper
def all_blocks() -> int:
    return int64(cuda.gridDim.x)


@helper
def barrier() -> None:
    cuda.syncthreads()


@helper
def add_at(array: Any, index: Any, value: Any) -> None:
    cuda.atomic.add(array, index, value)


@helper
def add_flat(matrix: Any, offset: int, value: Any) -> None:
    cuda.atomic.add(matrix, (offset // matrix.shape[1], offset % matrix.shape[1]), value)


class Kernel:
    """A function that every thread of a grid runs, unless the replay has been halted.

    One whose first argument is `room` is given a product's two shared tiles, and a thread's own sums and offsets; its
    third argument tells their type. With `scratch_for_each_block`, scratch arrays get a first axis for the blocks.
    """

    def __init__(self, body: Callable[..., None], scratch_for_each_block: bool = False) -> None:
        self.body, self.scratch_for_each_block = body, scratch_for_each_block
        self.first_parameter = next(iter(inspect.signature(body).parameters))

    @functools.cached_property
    def entry(self) -> Callable[..., None]:
        body = helper(self.body)

        def plain(given: tuple) -> None:
            here, arguments = given
            if here[HALT] == 0:
                body(*arguments)

        def with_here(given: tuple) -> None:
            here, arguments = given
            if here[HALT] == 0:
                body(here, *arguments)

        def with_room(given: tuple) -> None:
            here, arguments = given
            left = cuda.shared.array((SIDE, _PADDED_TILE), arguments[1].dtype)
            right = cuda.shared.array((SIDE, TILE), arguments[1].dtype)
            sums = cuda.local.array((CELLS, CELLS), arguments[1].dtype)
            offsets = cuda.local.array(CELLS, int64)
            if here[HALT] == 0:
                body((left, right, sums, offsets), *arguments)

        return {"here": with_here, "room": with_room}.get(self.first_parameter, plain)

    @functools.cached_property
    def _compiled(self) -> Any:
        return cuda.jit(self.entry)

    def launch(self, grid: int, here: Any, arguments: tuple[Any, ...]) -> None:
        # The simulator's NumPy scalars warn where a GPU's numbers wrap around or become infinite.
        with warnings.catch_warnings(action="ignore") if IS_SIMULATED else contextlib.nullcontext():
            self._compiled[grid, THREADS, stream()]((here, arguments))  # it would copy a bare array


def kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(body)


def kernel_with_scratch(body: Callable[..., None]) -> Kernel:
    return Kernel(body, scratch_for_each_block=True)


@kernel
def count_step(here: Any, _: int) -> None:
    if first_item() == 0:
        here[STEP] += 1


def require_gpu() -> None:
    if not cuda.is_available():
        reason = str(cuda.cuda_error() or "").strip().splitlines()[:1]
        raise DeviceError(
            f'device="cuda" needs an NVIDIA GPU and its driver, and found none. {"".join(reason)}'.strip()
        )
    config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # small layers have small grids


def gpu_name() -> str:
    name = "the CUDA simulator" if IS_SIMULATED else cuda.get_current_device().name
    return name.decode() if isinstance(name, bytes) else name


@functools.cache
def stream() -> Any:
    return cuda.stream()


def wait() -> None:
    stream().synchronize()


def free_bytes() -> float:
    return math.inf if IS_SIMULATED else cuda.current_context().get_memory_info()[0]


@contextlib.contextmanager
def _making_room(size: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the driver's own class differs between versions
        if not isinstance(error, MemoryError) and "OUT_OF_MEMORY" not in str(error):
            raise
        raise DeviceMemoryError(
            f"The GPU has no room for {describe_bytes(size)} more. Use a smaller batch or model."
        ) from None


def shared_bytes(size: int) -> np.ndarray:
    """Zeros that the host and the GPU can both use. Each page moves to whichever touches it, and then stays there."""
    with _making_room(size):
        memory = np.empty(size, np.uint8) if IS_SIMULATED else cuda.managed_array(size, np.uint8).view(np.ndarray)
    memory[:] = 0
    return memory


class DeviceBytes:
    """Memory of the GPU's own, with a copy of `contents` if that is given."""

    def __init__(self, size: int, contents: np.ndarray | None = None) -> None:
        allocate: Callable[..., Any] = np.empty if IS_SIMULATED else cuda.device_array
        with _making_room(size):
            self._memory = allocate(max(size, 1), np.uint8)
        self.address = self._memory.ctypes.data if IS_SIMULATED else self._memory.__cuda_array_interface__["data"][0]
        if contents is not None and size and IS_SIMULATED:
            self._memory[:] = contents
        elif contents is not None and size:
            self._memory.copy_to_device(contents, stream=stream())
            wait()


def bytes_at(address: int, size: int) -> np.ndarray:
    """Of the host's memory."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)) if size else np.zeros(0, np.uint8)


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """As a kernel's argument."""
    if IS_SIMULATED:
        return bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    description = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
    return cuda.from_cuda_array_interface(description, sync=False)


def to_host(array: Any) -> np.ndarray:
    """Of anything that has `__cuda_array_interface__`."""
    return cuda.as_cuda_array(array).copy_to_host()


def recorded(launch_all: Callable[[], None]) -> Callable[[], None]:
    """The same launches as one CUDA graph. Their kernels must have been launched before."""
    from cuda.bindings import driver

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0] != driver.CUresult.CUDA_SUCCESS:
            raise DeviceError(f"A CUDA graph failed with {result[0].name}. Turn graphs off.")
        return result[-1]

    handle = driver.CUstream(stream().__cuda_stream__()[1])
    checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        launch_all()
    finally:
        graph = checked(driver.cuStreamEndCapture(handle))
    executable = checked(driver.cuGraphInstantiate(graph, 0))
    checked(driver.cuGraphDestroy(graph))

    def replay() -> None:
        checked(driver.cuGraphLaunch(executable, handle))

    weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
    return replay
