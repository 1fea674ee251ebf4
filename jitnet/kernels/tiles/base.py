"""What a tile is: the inner loop of every matrix product and convolution, with the operands that it wants.

One call of its routine computes a strip of C, `rows` high and `width` wide, where `width` is at most one panel:

    C[c_rows[i] + j]  =  sum over k < depth of  A[a_rows[i] + a_depth[k]] * B[k, j]

A and C are reached through tables of offsets, so A can be a matrix, its transpose or the patches of an image without
being copied. B is packed by the tile, and may be read up to the next whole vector. Nothing outside the listed cells of
A, C and the bias is touched. Rows of C may overlap; they are finished one after the other.

A tile may have a second routine, which copies a block of A into scratch once for all the panels that it meets.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jitnet.core import cpu
from jitnet.core.compile import Kernel, helper
from jitnet.kernels.routine import call_routine

# Flags, applied in this order
ADD_BIAS = 1
ACCUMULATE = 2
RECTIFY = 4
_PANEL_BYTES = 20 * 1024  # of B at a time, to stay in the first-level cache


class Arguments(NamedTuple):
    a: Any
    a_rows: Any
    a_depth: Any
    b: Any
    bias: Any
    c: Any
    c_rows: Any
    rows: Any
    depth: Any
    width: Any
    flags: Any


class Skipping(NamedTuple):
    """What a kernel needs to skip the zeros in a product of plain matrices."""

    routine: int  # zero if it cannot
    most_density: float  # the share of values that are not zero, up to which it pays
    # For a weight's gradient: a second routine, and scratch
    transpose: int
    left: Any
    packed: Any
    result: Any


class Routines(NamedTuple):
    """A tile as kernels take it."""

    multiply: int
    copy_left: int  # zero if A is read where it lies
    room: Any  # for a copied block of A, with the tables that reach it
    rows: np.ndarray
    depth: np.ndarray
    skipping: Skipping


@helper
def left_operand(tile: Routines, places: tuple, height: int, length: int, is_new: bool) -> tuple:
    """Where the tile is to read a block of A, given with its two tables. Unless `is_new`, it has been copied."""
    if not tile.copy_left:
        return places
    if is_new:
        sizes = height, length, tile.room.shape[1]
        call_routine(tile.copy_left, (places[0], places[1], places[2], (tile.room, 0)), sizes)
    return (tile.room, 0), (tile.rows, 0), (tile.depth, 0)


class Tile(ABC):
    # A helper, `pack(source, start, strides, depth, width, packed, target)`. It writes one panel from offset `target`
    # on, whose B[k, j] is `source.flat[start + k * strides[0] + j * strides[1]]`. One of the strides is 1.
    # It stores final values only: another thread may be predicting with the same panel.
    pack: ClassVar[Callable[..., None]]
    depths_in_row: ClassVar[int] = 1  # of a packed panel
    depth_multiple: ClassVar[int] = 1  # where a sum may be cut; it divides `product.PACKED_AT_ONCE`
    around_replay: ClassVar[tuple[Kernel, ...]] = ()  # if any, each thread runs one as it joins and one as it leaves
    speed_up: ClassVar[float] = 1  # over the float tile, when a convolution chooses its method
    allows_skipping: ClassVar[bool] = False  # whether `tiles.sparse` may stand in for it

    def __init__(self, dtype: np.dtype) -> None:
        unit = cpu.vector_unit()
        self.packed_dtype = self.dtype = dtype
        self.lanes, self.panel_width = unit.lanes(dtype.itemsize), unit.panel_width(dtype.itemsize)
        self.row_multiple = unit.tile_rows(unit.tile_vectors)  # strips this high waste nothing
        self.most_depth = max(128, _PANEL_BYTES // (self.panel_width * dtype.itemsize))  # in one call

    @abstractmethod
    def routines(
        self, scratch: Callable[..., Any], rows: int, depth: int, transposed: bool = False, stride: int = 0
    ) -> Routines:
        """For blocks of up to that size. A is `transposed` if its neighbouring cells follow `a_rows`.

        If those have no gaps, `stride` may tell how far apart the depths lie.
        """

    def no_skipping(self) -> Skipping:
        return Skipping(0, 0.0, 0, *(np.zeros((0,) * axes, self.dtype) for axes in (2, 3, 2)))

    def suits(self, neighbours: np.ndarray, count: int, columns: int) -> bool:
        """Whether it can do, and pays for, an A with that table of neighbouring cells and `count` in the other."""
        return True

    def packed_shape(self, panels: int, depth: int) -> tuple[int, int, int]:
        whole = -(-depth // self.depth_multiple) * self.depth_multiple
        return panels, whole // self.depths_in_row, self.panel_width

    def pitch_for(self, length: int) -> int:
        """An odd number of vectors, which spreads the rows over the cache's sets."""
        return (-(-length // self.lanes) | 1) * self.lanes
