"""A kernel bound to its arguments once, so that each launch is one call of the driver.

numba-cuda's own launch types and marshals the arguments every time, which takes far longer than a small kernel does.
"""

import ctypes
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import from_dtype, types

from jitnet.cuda import card
from jitnet.cuda.runtime import IS_SIMULATED, SHARED_BYTES, THREADS, Kernel


@dataclass(frozen=True)
class DeviceArray:
    """In C order."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype


def map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply it to what nested tuples hold. Named ones keep their class."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map_members(function, member) for member in value)
    return function(value)


def _type_of(value: Any) -> types.Type:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(member) for member in value], type(value))
    element = from_dtype(value.dtype)
    return types.Array(element, len(value.shape), "C") if isinstance(value, DeviceArray) else element


def _words_of(value: Any) -> Iterator[int]:
    """Each of the kernel's parameters, as numba-cuda flattens them, in the low bytes of a word."""
    if isinstance(value, tuple):
        for member in value:
            yield from _words_of(member)
    elif isinstance(value, DeviceArray):
        shape, itemsize = value.shape, value.dtype.itemsize
        yield from (0, 0, math.prod(shape), itemsize, value.address, *shape)
        yield from (math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))
    else:
        yield int.from_bytes(value.tobytes(), "little")


@functools.cache
def _function(kernel: Kernel, given: types.Type) -> Any:
    return driver.CUfunction(int(kernel.dispatcher.compile((given,)).library.get_cufunc().handle))


def bind(kernel: Kernel, grid: int, here: DeviceArray, arguments: tuple[Any, ...]) -> Callable[[], None]:
    """The arguments are `DeviceArray`s, NumPy scalars, and tuples of those."""
    given = (here, arguments)
    if IS_SIMULATED:
        return functools.partial(_simulate, kernel, grid, map_members(_as_numpy, given))
    words = np.array(list(_words_of(given)), np.uint64)
    pointers = words.ctypes.data + words.itemsize * np.arange(len(words), dtype=np.uint64)
    shape = (grid, 1, 1, THREADS, 1, 1, SHARED_BYTES)
    function = _function(kernel, _type_of(given))
    call = functools.partial(driver.cuLaunchKernel, function, *shape, card.stream(), pointers.ctypes.data, 0)

    def launch(_alive: Any = (words, pointers)) -> None:
        card.checked(call())

    return launch


def _as_numpy(value: Any) -> Any:
    if not isinstance(value, DeviceArray):
        return value
    memory = (ctypes.c_uint8 * (math.prod(value.shape) * value.dtype.itemsize)).from_address(value.address)
    return np.frombuffer(memoryview(memory), value.dtype).reshape(value.shape)


def _simulate(kernel: Kernel, grid: int, given: tuple[Any, ...]) -> None:
    with warnings.catch_warnings(action="ignore"):  # NumPy's scalars warn where a GPU's wrap around or become infinite
        kernel.dispatcher[grid, THREADS, 0, SHARED_BYTES](given)  # in a tuple, since it would copy a bare array
