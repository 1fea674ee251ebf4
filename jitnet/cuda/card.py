"""The GPU as the host sees it: its memory, copies to and from it, and the stream that work is queued on.

In the simulator, its memory is another part of the host's, so a copy that is forgotten shows there too.
"""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import config, cuda

from jitnet.core.errors import DeviceError, DeviceMemoryError
from jitnet.core.memory_limit import describe_bytes
from jitnet.cuda.runtime import IS_SIMULATED

# The driver may read an upload's source at any time until the stream has been waited for. So a small source is copied
# and kept here, and a large one is waited for.
_uploading: list[np.ndarray] = []
_LARGEST_KEPT_BYTES, _MOST_KEPT = 1 << 20, 64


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


def checked(result: tuple[Any, ...]) -> Any:
    """The value of one of the driver's calls, which give their status first."""
    if result[0]:
        raise DeviceError(f"The GPU failed with {result[0].name}. It may be of no more use in this process.")
    return result[-1]


@functools.cache
def _owned_stream() -> tuple[Any, Any]:
    owner = cuda.stream()
    return owner, driver.CUstream(owner.__cuda_stream__()[1])


def stream() -> Any:
    return _owned_stream()[1]


def enter() -> None:
    """Each thread must have the GPU's context before it calls the driver."""
    cuda.current_context()


def wait() -> None:
    if not IS_SIMULATED:
        count = len(_uploading)
        checked(driver.cuStreamSynchronize(stream()))
        del _uploading[:count]


def free_bytes() -> float:
    if IS_SIMULATED:
        return math.inf
    context = cuda.current_context()
    context.deallocations.clear()  # which numba-cuda puts off
    return context.get_memory_info()[0]


class Memory:
    """Bytes of the GPU's own. Never managed memory: asking for more of that than the card has can hang it."""

    def __init__(self, size: int) -> None:
        self.size, size = size, max(size, 1)
        self._owner: Any
        try:
            self._owner = np.full(size, 0xFF, np.uint8) if IS_SIMULATED else cuda.device_array(size, np.uint8)
        except Exception as error:  # the driver's own class differs between versions
            if not isinstance(error, MemoryError) and "OUT_OF_MEMORY" not in str(error):
                raise
            raise DeviceMemoryError(
                f"The GPU has no room for {describe_bytes(size)} more. Use a smaller batch or model."
            ) from None
        self.address = self._owner.ctypes.data if IS_SIMULATED else self._owner.__cuda_array_interface__["data"][0]

    def upload(self, source: int, size: int, offset: int = 0) -> None:
        """From an address of the host's. It may be written or freed as soon as this returns."""
        if IS_SIMULATED:
            ctypes.memmove(self.address + offset, source, size)
        elif size:
            if is_kept := size <= _LARGEST_KEPT_BYTES and len(_uploading) < _MOST_KEPT:
                copy = np.frombuffer(ctypes.string_at(source, size), np.uint8)
                source = copy.ctypes.data
            checked(driver.cuMemcpyHtoDAsync(self.address + offset, source, size, stream()))
            if is_kept:
                _uploading.append(copy)
            else:
                wait()

    def download(self, target: int, size: int, offset: int = 0) -> None:
        """To an address of the host's, after the work that is queued."""
        if IS_SIMULATED:
            ctypes.memmove(target, self.address + offset, size)
        elif size:
            enter()
            checked(driver.cuMemcpyDtoHAsync(target, self.address + offset, size, stream()))
            wait()


def to_host(array: Any) -> np.ndarray:
    """Of anything that has `__cuda_array_interface__`."""
    return cuda.as_cuda_array(array).copy_to_host()


def recorded(launch_all: Callable[[], None]) -> Callable[[], None]:
    """The same launches as one CUDA graph."""
    checked(driver.cuStreamBeginCapture(stream(), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        launch_all()
    finally:
        graph = checked(driver.cuStreamEndCapture(stream()))
    executable = checked(driver.cuGraphInstantiate(graph, 0))
    checked(driver.cuGraphDestroy(graph))

    def replay() -> None:
        checked(driver.cuGraphLaunch(executable, stream()))

    weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
    return replay
