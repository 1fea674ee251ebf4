"""Which blocks of a product skip their zeros (see `tiles.sparse`), and how those of a weight's gradient do."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import ndarray

from jitnet.core import cpu
from jitnet.core.compile import helper
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tiles.base import Skipping, Tile
from jitnet.kernels.tiles.sparse import FEWEST_VECTORS, MOST_VECTORS, SparseRoutine, Transpose
from jitnet.kernels.vector import lanes, load_first, store

FEWEST_ROWS = 16  # to repay a pass over B
_FEWEST_DEPTHS = 32  # to repay reading and writing C
_TRANSPOSING_DEPTHS = 8  # whose products take as long as transposing C
_PROBED_ROWS = 4
_ROWS_AT_ONCE, _PACKED_BYTES = 128, 128 * 1024


def skipping_for(tile: Tile, scratch: Callable[..., Any], gradient_depth: int = 0) -> Skipping:
    """For a weight's gradient, give the depth of one block."""
    # With AVX2 the routine overtakes the tile below 0.7. Other vector units have not been timed, and get a margin.
    most_density = 0.6 if cpu.vector_unit() is cpu.AVX2 else 0.4
    skipping = tile.no_skipping()._replace(routine=SparseRoutine.address(tile.dtype), most_density=most_density)
    if not gradient_depth:
        return skipping
    width = MOST_VECTORS * tile.lanes
    width *= 2 if 2 * width * gradient_depth * tile.dtype.itemsize <= _PACKED_BYTES else 1
    return skipping._replace(
        transpose=Transpose.address(tile.dtype),
        left=scratch(_ROWS_AT_ONCE, tile.pitch_for(gradient_depth)),
        packed=scratch(*tile.packed_shape(width // tile.panel_width, gradient_depth)),
        result=scratch(_ROWS_AT_ONCE, tile.pitch_for(width)),
    )


class Block(NamedTuple):
    """Of a plain matrix."""

    array: ndarray
    start: int
    stride: int
    rows: int
    columns: int


@helper
def is_large_enough(x: ndarray, rows: int, depth: int, columns: int) -> bool:
    return rows >= FEWEST_ROWS and depth >= _FEWEST_DEPTHS and columns > (FEWEST_VECTORS - 1) * lanes(x)


@helper
def density(block: Block) -> float:
    """The share of its values that are not zero, estimated from a few rows."""
    count = 0
    for probe in range(_PROBED_ROWS):
        row = block.start + probe * block.rows // _PROBED_ROWS * block.stride
        for j in range(block.columns):
            count += block.array.flat[row + j] != 0
    return count / (_PROBED_ROWS * block.columns)


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The first and the end of one of several nearly equal parts."""
    return total * part // parts, total * (part + 1) // parts


@helper
def _pack(block: Block, column: int, width: int, packed: ndarray) -> None:
    for k in range(block.rows):
        start = block.start + k * block.stride + column
        for j in range(0, width, lanes(packed)):
            within = j & (packed.shape[2] - 1)
            target = (j - within) * packed.shape[1] + k * packed.shape[2] + within
            store(packed, target, load_first(block.array, start + j, width - j))


@helper
def gradient_skips_zeros(skipping: Skipping, x: Block, dy: Block, dw: ndarray, corner: int, flags: int) -> bool:
    """Computes a block of dW = Xᵀ dY if either factor has enough zeros. To skip those of dY, it transposes dYᵀ X."""
    depth, stride, plain_cost, swapped_cost = x.rows, dy.stride, 1.0, 1.0
    if is_large_enough(dw, x.columns, depth, dy.columns):
        plain_cost = density(x)
    if is_large_enough(dw, dy.columns, depth, x.columns):
        swapped_cost = density(dy) + _TRANSPOSING_DEPTHS / depth * (2 if flags else 1)
    if min(plain_cost, swapped_cost) > skipping.most_density:
        return False
    is_swapped, (multiply, _, transpose, left, packed, result) = swapped_cost < plain_cost, skipping
    a, b = (dy, x) if is_swapped else (x, dy)
    panel_width, pitch = packed.shape[2], result.shape[1]
    panels = -(-b.columns // panel_width)
    strips, parts = -(-a.columns // len(left)), -(-panels // len(packed))
    for strip in range(strips):
        top, bottom = share(a.columns, strip, strips)
        height = bottom - top
        call_routine(transpose, ((a.array, a.start + top), (left, 0)), (depth, height, a.stride, left.shape[1]))
        for part in range(parts):
            first, end = share(panels, part, parts)
            column = first * panel_width
            width = min(end * panel_width, b.columns) - column
            _pack(b, column, width, packed)
            operands, sizes = ((left, 0), (packed, 0), (dw, 0)), (height, depth, width, left.shape[1], packed[0].size)
            if is_swapped:
                place = corner + column * stride + top
                if flags:
                    call_routine(transpose, ((dw, place), (result, 0)), (width, height, stride, pitch))
                call_routine(multiply, (*operands, (result, 0)), (*sizes, pitch, flags))
                call_routine(transpose, ((result, 0), (dw, place)), (height, width, pitch, stride))
            else:
                call_routine(multiply, (*operands, (dw, corner + top * stride + column)), (*sizes, stride, flags))
    return True
