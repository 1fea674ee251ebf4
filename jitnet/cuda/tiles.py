"""The inner loop of every product on a GPU. A block works out a square tile of the result, a slice of depth at a time.

Each thread keeps CELLS × CELLS neighbouring sums in registers, so one vector load from shared memory brings its part of
a row of either operand. There are two buffers: the next slice comes from global memory while this one is multiplied.
"""

from collections.abc import Callable
from typing import Any

from numpy import ndarray

from jitnet.cuda.runtime import CELLS, SIDE, barrier, inlined, thread

LEFT, RIGHT = range(2)


@inlined
def own_corner() -> tuple[int, int]:
    """The first row and the first column of this thread's sums within the tile.

    The masks show the compiler that they are aligned and not negative, which it needs to make vector loads.
    """
    return (thread() // SIDE & SIDE - 1) * CELLS, (thread() & SIDE - 1) * CELLS


@inlined
def loading_place(along_depth: bool) -> tuple[int, int]:
    """The depth within a slice, and the first row or column, that this thread loads. Its others lie SIDE apart.

    Neighbouring threads must read neighbouring cells, which lie either `along_depth` or across it.
    """
    return (thread() % SIDE, thread() // SIDE) if along_depth else (thread() // SIDE, thread() % SIDE)


def _adding(depths: int) -> Callable[..., None]:
    """A function that adds this many depths to the sums, a power of two. The compiler would not unroll such a loop."""
    half: Any = _adding(depths // 2) if depths > 1 else None

    def add_halves(slices: ndarray, sums: ndarray, turn: int, row: int, column: int, first: int) -> None:
        half(slices, sums, turn, row, column, first)
        half(slices, sums, turn, row, column, first + depths // 2)

    def add_one(slices: ndarray, sums: ndarray, turn: int, row: int, column: int, first: int) -> None:
        for p in range(CELLS):
            for q in range(CELLS):
                sums[p, q] += slices[turn, LEFT, first, row + p] * slices[turn, RIGHT, first, column + q]

    return inlined(add_halves if depths > 1 else add_one)


_add_slice = _adding(SIDE)


def tile_product(left_offset: Callable[..., int], right_offset: Callable[..., int]) -> Callable[..., None]:
    """For two functions of (given, k), which say how far after its start a row or a column has its cell of depth k."""

    @inlined
    def fetch(shared: tuple, a: ndarray, b: ndarray, given: tuple, places: tuple, k: int, last: int) -> None:
        starts, fetched, zero = shared[2], shared[3], a.dtype.type(0)
        in_a, in_b = k + places[LEFT][0], k + places[RIGHT][0]
        left, right = left_offset(given, min(in_a, last - 1)), right_offset(given, min(in_b, last - 1))
        for p in range(CELLS):
            fetched[LEFT, p] = a.flat[starts[LEFT, p] + left] if in_a < last else zero
            fetched[RIGHT, p] = b.flat[starts[RIGHT, p] + right] if in_b < last else zero

    @inlined
    def multiply_tile(shared: tuple, a: ndarray, b: ndarray, given: tuple, places: tuple, depths: tuple) -> None:
        """Leaves the sums in `shared`, whose starts the caller has filled for each operand's `loading_place`.

        A start beyond the edge must repeat one within it. The whole block must call this.
        """
        slices, sums, _, fetched = shared[:4]
        (first, last), (row, column), turn = depths, own_corner(), 0
        for p in range(CELLS):
            for q in range(CELLS):
                sums[p, q] = 0
        fetch(shared, a, b, given, places, first, last)
        for k in range(first, last, SIDE):
            for p in range(CELLS):
                slices[turn, LEFT, places[LEFT][0], places[LEFT][1] + p * SIDE] = fetched[LEFT, p]
                slices[turn, RIGHT, places[RIGHT][0], places[RIGHT][1] + p * SIDE] = fetched[RIGHT, p]
            barrier()
            if k + SIDE < last:
                fetch(shared, a, b, given, places, k + SIDE, last)
            _add_slice(slices, sums, turn, row, column, 0)
            turn = (turn + 1) & 1
        barrier()

    return multiply_tile


_by_strides: Any = tile_product(inlined(lambda given, k: k * given[LEFT]), inlined(lambda given, k: k * given[RIGHT]))


@inlined
def strided_tile(shared: tuple, a: ndarray, left: tuple, b: ndarray, right: tuple, depth: int) -> None:
    """Each operand is given by its start, its count of rows or columns, their stride, and the stride of the depth."""
    places, starts = (loading_place(left[3] == 1), loading_place(right[3] == 1)), shared[2]
    for p in range(CELLS):
        starts[LEFT, p] = left[0] + min(places[LEFT][1] + p * SIDE, left[1] - 1) * left[2]
        starts[RIGHT, p] = right[0] + min(places[RIGHT][1] + p * SIDE, right[1] - 1) * right[2]
    _by_strides(shared, a, b, (left[3], right[3]), places, (0, depth))
