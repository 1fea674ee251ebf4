"""The register tile with bfloat16 factors and float32 sums, for processors with AVX512-BF16.

One instruction multiplies two pairs of factors in each lane. A pair is 32 bits, so it moves like a float32, and the
ordinary tile runs on half the depth. Pairs are made a block at a time: depth k goes with k + lanes, so that making them
takes no shuffle.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from jitnet.core import cpu
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tile import ACCUMULATE, ADD_BIAS, Arguments, Tile

ROWS = 48  # of A at a time: whole vectors, and whole tiles
_PAIRS = 64  # of the depth at a time


class PairTile(Tile):
    def multiply_add(self, a: Any, b: Any, total: Any) -> ir.Value:
        pairs = (self.builder.bitcast(each, ir.VectorType(I32, self.lanes)) for each in (a, b))
        return emit.call_intrinsic(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.vector, total, *pairs)


class Bfloat16Tile(Routine):
    """The tile's contract, with one more demand: A must be readable a vector at a time.

    So each `lanes` offsets of `a_depth`, or if it is `transposed` of `a_rows`, must follow one another.
    """

    pointers, integers = Tile.pointers, Tile.integers

    def __init__(self, symbol: str, dtype: np.dtype, unit: cpu.VectorUnit, *options: int) -> None:
        super().__init__(symbol, dtype, unit, *options)
        self.module.link_in(PairTile("pair_tile", dtype, unit).module)

    def write(self, transposed: bool) -> None:  # type: ignore[override]
        builder, self.given = self.builder, Arguments(*self.builder.function.args)
        given = self.given
        tile = ir.Function(builder.module, builder.function.ftype, "pair_tile")
        sizes = ROWS * _PAIRS // self.lanes, _PAIRS * self.unit.tile_vectors
        self.a, self.b = (builder.bitcast(builder.alloca(self.vector, size), given.a.type) for size in sizes)
        row_stride, depth_stride = (1, ROWS) if transposed else (_PAIRS, 1)
        tables = self.multiples("rows", ROWS, row_stride), self.multiples("depth", _PAIRS, depth_stride)

        def one_block(first: Any, _: Any) -> None:
            self.first, self.depth = first, emit.smaller(builder, builder.sub(given.depth, first), I64(2 * _PAIRS))
            rest = builder.urem(self.depth, I64(2 * self.lanes))
            whole = builder.lshr(builder.sub(self.depth, rest), I64(1))
            self.pairs = builder.add(whole, emit.smaller(builder, rest, I64(self.lanes)))
            self.loop(I64(0), self.pairs, 1, [], lambda pair, _: self.pair_b(pair))
            # The bias goes in with the first block of the sum, and ReLU follows the last.
            later = builder.or_(builder.and_(given.flags, I64(~ADD_BIAS)), I64(ACCUMULATE))
            flags = builder.select(builder.icmp_signed("==", first, I64(0)), given.flags, later)
            is_last = builder.icmp_signed("==", builder.add(first, self.depth), given.depth)
            flags = builder.select(is_last, flags, builder.and_(flags, I64(ADD_BIAS | ACCUMULATE)))

            def some_rows(top: Any, _: Any) -> None:
                rows = emit.smaller(builder, builder.sub(given.rows, top), I64(ROWS))
                (self.pair_columns if transposed else self.pair_rows)(self.at(given.a_rows, top), rows)
                result = given.c, self.at(given.c_rows, top)
                builder.call(tile, [self.a, *tables, self.b, given.bias, *result, rows, self.pairs, given.width, flags])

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
        """From two places, each with its count of values. Each is rounded to the nearest bfloat16."""
        builder, bits = self.builder, ir.VectorType(I32, self.lanes)
        values = (builder.bitcast(emit.load(builder, place, self.vector, count), bits) for place, count in sources)
        low, high = (builder.add(each, bits([0x8000] * self.lanes)) for each in values)
        low = builder.lshr(low, bits([16] * self.lanes))
        high = builder.and_(high, bits([-0x10000] * self.lanes))
        emit.store(builder, target, builder.or_(low, high))

    def pair_across(self, pair: Any, place_at: Any, length: Any, target: Any) -> None:
        """For an operand whose vectors lie across the depth. `place_at` takes the depth and the place along them."""
        builder, halves = self.builder, self.halves(pair)

        def one_vector(j: Any, _: Any) -> None:
            counts = [
                builder.select(builder.icmp_signed(">", left, I64(0)), builder.sub(length, j), I64(0))
                for _, left in halves
            ]
            self.store_pairs(
                self.at(target, j), [(place_at(k, j), n) for (k, _), n in zip(halves, counts, strict=True)]
            )

        self.loop(I64(0), length, self.lanes, [], one_vector)

    def pair_b(self, pair: Any) -> None:
        builder = self.builder
        given = self.given
        width = I64(self.unit.tile_vectors * self.lanes)
        target = self.at(self.b, builder.mul(pair, width))
        self.pair_across(
            pair, lambda k, j: self.at(given.b, builder.add(builder.mul(k, width), j)), given.width, target
        )

    def cell(self, row_offsets: Any, row: Any, k: Any) -> Any:
        return self.at(self.at(self.given.a, self.look_up(row_offsets, row)), self.look_up(self.given.a_depth, k))

    def pair_columns(self, offsets: Any, rows: Any) -> None:
        def one_pair(pair: Any, _: Any) -> None:
            target = self.at(self.a, self.builder.mul(pair, I64(ROWS)))
            self.pair_across(pair, lambda k, row: self.cell(offsets, row, k), rows, target)

        self.loop(I64(0), self.pairs, 1, [], one_pair)

    def pair_rows(self, offsets: Any, rows: Any) -> None:
        def one_vector(pair: Any, _: Any) -> None:
            halves = self.halves(pair)

            def one_row(row: Any, _: Any) -> None:
                target = self.at(self.at(self.a, self.builder.mul(row, I64(_PAIRS))), pair)
                self.store_pairs(target, [(self.cell(offsets, row, k), left) for k, left in halves])

            self.loop(I64(0), rows, 1, [], one_row)

        self.loop(I64(0), self.pairs, self.lanes, [], one_vector)
