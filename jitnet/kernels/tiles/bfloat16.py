"""The tile with bfloat16 factors and float32 sums, for processors with AVX512-BF16.

One instruction multiplies two pairs of factors in each lane. A pair is 32 bits, so it moves like a float32, and the
float routine runs on half the depth. Depth k goes with k + 16, so that making a pair takes no shuffle. B is packed as
pairs, and the routine pairs A a block at a time.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from jitnet.core import cpu
from jitnet.core.compile import helper
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, Arguments, Tile
from jitnet.kernels.tiles.float import FloatRoutine
from jitnet.kernels.vector import Vector, lanes, load_first, store, transpose

ROWS = 48  # of A at a time: whole vectors, and whole tiles
_PAIRS = 64  # of the depth at a time
_FEWEST_PAIRED = 24  # rows and columns of A, to repay rounding it


def _pairs_of(builder: ir.IRBuilder, low: Any, high: Any) -> ir.Value:
    """Of two float32 vectors, each rounded to the nearest bfloat16."""
    count = low.type.count
    bits = ir.VectorType(I32, count)
    low, high = (builder.add(builder.bitcast(each, bits), bits([0x8000] * count)) for each in (low, high))
    return builder.or_(builder.lshr(low, bits([16] * count)), builder.and_(high, bits([-0x10000] * count)))


@intrinsic
def _paired(_: Any, low: Any, high: Any) -> Any:
    return Vector(types.uint32, low.lanes)(low, high), lambda _, builder, __, values: _pairs_of(builder, *values)


@helper
def pack_pairs(
    source: ndarray, start: int, strides: tuple, depth: int, width: int, packed: ndarray, target: int
) -> None:
    """A square of pairs at a time. Columns of the source go in as its rows, and it is then turned in place."""
    (down, across), panel_width, step = strides, packed.shape[2], lanes(packed)
    for k in range(0, depth, 2 * step):
        for j in range(0, width, step):
            corner, square = start + k * down + j * across, target + k // 2 * panel_width + j
            for i in range(step):
                if across == 1:
                    low = load_first(source, corner + i * down, (width - j) * (k + i < depth))
                    high = load_first(source, corner + (step + i) * down, (width - j) * (k + step + i < depth))
                else:
                    low = load_first(source, corner + i * across, (depth - k) * (j + i < width))
                    high = load_first(source, corner + i * across + step, max(depth - k - step, 0) * (j + i < width))
                store(packed, square + i * panel_width, _paired(low, high))
            if across != 1:
                transpose(packed, square, panel_width, packed, square, panel_width)


class Bfloat16Tile(Tile):
    pack, depths_in_row, depth_multiple = staticmethod(pack_pairs), 2, 32

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.packed_dtype, self.row_multiple = np.dtype(np.uint32), ROWS

    def address(self, transposed: bool = False) -> int:
        return Bfloat16Routine.address(self.dtype, transposed)

    def suits(self, neighbours: np.ndarray, count: int) -> bool:
        """A is read a vector at a time, so no gap may fall within one."""
        has_gaps = ((np.flatnonzero(np.diff(neighbours) != 1) + 1) % self.lanes).any()
        return min(len(neighbours), count) >= _FEWEST_PAIRED and not has_gaps


class PairRoutine(FloatRoutine):
    def multiply_add(self, a: Any, b: Any, total: Any) -> ir.Value:
        pairs = (self.builder.bitcast(each, ir.VectorType(I32, self.lanes)) for each in (a, b))
        return emit.call_intrinsic(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.vector, total, *pairs)


class Bfloat16Routine(Routine):
    pointers, integers = FloatRoutine.pointers, FloatRoutine.integers

    def __init__(self, symbol: str, dtype: np.dtype, unit: cpu.VectorUnit, *options: int) -> None:
        super().__init__(symbol, dtype, unit, *options)
        self.module.link_in(PairRoutine("pair_tile", dtype, unit).module)

    def write(self, transposed: bool) -> None:  # type: ignore[override]
        builder, self.given = self.builder, Arguments(*self.builder.function.args)
        given = self.given
        tile = ir.Function(builder.module, builder.function.ftype, "pair_tile")
        self.a = builder.bitcast(builder.alloca(self.vector, ROWS * _PAIRS // self.lanes), given.a.type)
        row_stride, depth_stride = (1, ROWS) if transposed else (_PAIRS, 1)
        tables = self.multiples("rows", ROWS, row_stride), self.multiples("depth", _PAIRS, depth_stride)

        def one_block(first: Any, _: Any) -> None:
            self.first, self.depth = first, emit.smaller(builder, builder.sub(given.depth, first), I64(2 * _PAIRS))
            rest = builder.urem(self.depth, I64(2 * self.lanes))
            whole = builder.lshr(builder.sub(self.depth, rest), I64(1))
            self.pairs = builder.add(whole, emit.smaller(builder, rest, I64(self.lanes)))
            b = self.at(given.b, builder.mul(first, I64(self.unit.tile_vectors * self.lanes // 2)))
            # The bias goes in with the first block of the sum, and ReLU follows the last.
            later = builder.or_(builder.and_(given.flags, I64(~ADD_BIAS)), I64(ACCUMULATE))
            flags = builder.select(builder.icmp_signed("==", first, I64(0)), given.flags, later)
            is_last = builder.icmp_signed("==", builder.add(first, self.depth), given.depth)
            flags = builder.select(is_last, flags, builder.and_(flags, I64(ADD_BIAS | ACCUMULATE)))

            def some_rows(top: Any, _: Any) -> None:
                rows = emit.smaller(builder, builder.sub(given.rows, top), I64(ROWS))
                (self.pair_columns if transposed else self.pair_rows)(self.at(given.a_rows, top), rows)
                result = given.c, self.at(given.c_rows, top)
                builder.call(tile, [self.a, *tables, b, given.bias, *result, rows, self.pairs, given.width, flags])

            self.loop(I64(0), given.rows, ROWS, [], some_rows)

        at_least_once = builder.select(builder.icmp_signed("==", given.depth, I64(0)), I64(1), given.depth)
        self.loop(I64(0), at_least_once, 2 * _PAIRS, [], one_block)

    def multiples(self, name: str, count: int, stride: int) -> Any:
        table = ir.GlobalVariable(self.builder.module, ir.ArrayType(I64, count), name)
        table.initializer, table.global_constant = table.value_type([i * stride for i in range(count)]), True
        return self.builder.bitcast(table, I64.as_pointer())

    def halves(self, pair: Any) -> list[tuple[Any, Any]]:
        """The two depths in a pair, each with how far the block goes on from it. One that is beyond it is not used."""
        builder = self.builder
        low = builder.add(pair, builder.and_(pair, I64(-self.lanes)))
        return [
            (
                builder.add(self.first, emit.smaller(builder, k, builder.sub(self.depth, I64(1)))),
                builder.sub(self.depth, k),
            )
            for k in (low, builder.add(low, I64(self.lanes)))
        ]

    def store_pairs(self, target: Any, sources: list[tuple[Any, Any]]) -> None:
        """From two places, each with its count of values."""
        values = (emit.load(self.builder, place, self.vector, count) for place, count in sources)
        emit.store(self.builder, target, _pairs_of(self.builder, *values))

    def cell(self, row_offsets: Any, row: Any, k: Any) -> Any:
        return self.at(self.at(self.given.a, self.look_up(row_offsets, row)), self.look_up(self.given.a_depth, k))

    def pair_columns(self, offsets: Any, rows: Any) -> None:
        builder = self.builder

        def one_pair(pair: Any, _: Any) -> None:
            target, halves = self.at(self.a, builder.mul(pair, I64(ROWS))), self.halves(pair)

            def one_vector(row: Any, _: Any) -> None:
                count = builder.sub(rows, row)
                sources = [
                    (self.cell(offsets, row, k), builder.select(builder.icmp_signed(">", left, I64(0)), count, I64(0)))
                    for k, left in halves
                ]
                self.store_pairs(self.at(target, row), sources)

            self.loop(I64(0), rows, self.lanes, [], one_vector)

        self.loop(I64(0), self.pairs, 1, [], one_pair)

    def pair_rows(self, offsets: Any, rows: Any) -> None:
        def one_vector(pair: Any, _: Any) -> None:
            halves = self.halves(pair)

            def one_row(row: Any, _: Any) -> None:
                target = self.at(self.at(self.a, self.builder.mul(row, I64(_PAIRS))), pair)
                self.store_pairs(target, [(self.cell(offsets, row, k), left) for k, left in halves])

            self.loop(I64(0), rows, 1, [], one_row)

        self.loop(I64(0), self.pairs, self.lanes, [], one_vector)
