"""What a kernel call in a plan can be given, besides numbers, NumPy arrays and tuples."""

import ctypes
import math
from dataclasses import dataclass, field, replace

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.entry import Here

HERE = Here(0, 0, 0, 0, 0, 0)  # stands for the real one, which the driver fills in


@dataclass(eq=False)
class Buffer:
    """Memory for one tensor. Where it lies, and for how many samples at a time, is settled when the plan is linked."""

    size: int
    dtype: np.dtype
    array: np.ndarray | None = None  # set beforehand if Python reads or writes it
    exposures: int = 0  # how many have asked for that array
    words: list[np.ndarray] = field(default_factory=list)  # of the processor's records, which hold its address

    def move_to(self, array: np.ndarray) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # faster than `array.ctypes.data`
        for word in self.words:
            word[0] = address


@dataclass(frozen=True)
class Tensor:
    """One array of `shape` for each sample. A kernel sees it as a matrix with one row for each of its samples."""

    buffer: Buffer
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, shape: Shape) -> "Tensor":
        return replace(self, shape=shape)


@dataclass(eq=False)
class Scratch:
    """An array of a thread's own, for the length of one call."""

    shape: Shape
    dtype: np.dtype


@dataclass(eq=False)
class PerShard:
    """An array with one row for each shard. A kernel sees its shard's row, in the given shape."""

    rows: np.ndarray
    shape: Shape


@dataclass(eq=False)
class Borrowed:
    """A matrix of the caller's, which can be swapped for another between replays."""

    dtype: np.dtype
    array: np.ndarray | None = None
    shape: tuple[int, int] = (0, 0)  # as a kernel sees it
    records: list[np.ndarray] = field(default_factory=list)

    def point_at(self, array: np.ndarray | None) -> None:
        """Use `array`, whose rows are contiguous and of this dtype, or let go of the last one.

        A kernel sees the distance between the rows as their length, and so more rows where they overlap.
        """
        self.array, self.shape = array, (0, 0)
        if array is not None:
            count, length = array.shape
            distance = array.strides[0] // array.itemsize if count > 1 else length
            self.shape = (count - 1 + -(-length // max(1, distance)), distance)
        for record in self.records:
            record[:] = 0 if array is None else (array.ctypes.data, 0, 0, 0, *self.shape)
