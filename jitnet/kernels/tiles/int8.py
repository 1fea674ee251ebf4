"""The tiles that multiply 8-bit codes. Their sums are exact in 32 bits, so all of them give the same result.

A value of A is `scale × (code − zero)`, with a code from 0 to 255 and a scale and a zero point for each row. A value
of B is `scale × code`, with a code from −127 to 127 and a scale for each column. One call computes a strip of C:

    C[c_rows[i] + j]  =  bias[j]  +  sum over k of  A[i, k] * B[k, j]

The depth comes in groups of four codes. Group g of row i begins at `a_rows[i] + a_depth[g]`, and the row's scale and
zero point are at `ranges[a_ranges[i]]`. A packed panel of B is (groups, columns, 4), and neither half of a group
adds up to more than 128 in size. `columns` has a panel's scales, and then its columns' sums in int32.
"""

import itertools
from abc import abstractmethod
from typing import Any, ClassVar

from llvmlite import ir

from jitnet.core import cpu
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.base import ADD_BIAS, RECTIFY

GROUP = 4
MOST_DEPTH = 2**31 // (255 * 127)  # beyond which a sum could overflow
_I8, _I16 = ir.IntType(8), ir.IntType(16)


class Int8Tile(Routine):
    pointers, integers = "ittidtdddt", 4

    offset: ClassVar[int] = 0  # what is taken off A's codes and its zero points, for an instruction that is signed
    speed_up: ClassVar[float]  # over the float tile

    @staticmethod
    @abstractmethod
    def runs_here() -> bool: ...

    @abstractmethod
    def add_products(self, total: Any, a: Any, b: Any) -> ir.Value:
        """Each lane of `total` gains the dot product of the groups in that lane of `a` and of `b`."""

    @classmethod
    def height(cls) -> int:
        """The rows whose sums are in registers at once."""
        return cpu.vector_unit().tile_rows(cpu.vector_unit().tile_vectors)

    def write(self) -> None:
        self.words = ir.VectorType(I32, self.lanes)
        self.a, self.a_rows, self.a_depth, self.b, *rest = self.builder.function.args
        self.ranges, self.a_ranges, self.columns, self.bias, self.c, self.c_rows, *sizes = rest
        self.rows, self.groups, self.width, self.flags = sizes
        self.spill = self.builder.alloca(self.words, self.unit.tile_rows(1) * self.unit.tile_vectors)
        self.for_each_width(self.width, self.unit.tile_vectors, self.strip)

    def strip(self, vectors: int) -> None:
        builder, height = self.builder, self.height()

        def tile(top: Any, _: Any) -> None:
            count = emit.smaller(builder, builder.sub(self.rows, top), I64(height))
            last = builder.sub(self.rows, I64(1))
            for fewer, size in itertools.pairwise(sorted({0, 2, 4, height})):  # a repeated row saves variants
                fits = builder.icmp_unsigned("<", builder.sub(count, I64(fewer + 1)), I64(size - fewer))
                with builder.if_then(fits):
                    rows = [emit.smaller(builder, builder.add(top, I64(i)), last) for i in range(size)]
                    for index, total in enumerate(self.sums(rows, vectors)):
                        builder.store(total, self.at(self.spill, index))
            self.store_rows(top, count, vectors)

        self.loop(I64(0), self.rows, height, [], tile)

    def sums(self, rows: list[Any], vectors: int) -> list[Any]:
        builder, codes = self.builder, ir.VectorType(_I8, GROUP * self.lanes)
        a = builder.bitcast(self.a, _I8.as_pointer())
        starts = [self.at(a, self.look_up(self.a_rows, row)) for row in rows]
        for row in rows:  # C's lines arrive while the sums are made
            for first in range(0, vectors * self.lanes, 16):
                emit.prefetch(builder, self.at(self.at(self.c, self.look_up(self.c_rows, row)), first), True)

        def add_group(g: Any, sums: list[Any]) -> list[Any]:
            b_row = self.at(self.b, builder.mul(g, I64(self.unit.tile_vectors * self.lanes)))
            right = [emit.load(builder, self.at(b_row, j * self.lanes), codes) for j in range(vectors)]
            offset, totals = self.look_up(self.a_depth, g), iter(sums)
            cells = (builder.bitcast(self.at(start, offset), I32.as_pointer()) for start in starts)
            left = (emit.splat(builder, builder.load(cell, align=1), self.lanes) for cell in cells)
            return [self.add_products(next(totals), builder.bitcast(x, codes), w) for x in left for w in right]

        return self.loop(I64(0), self.groups, 1, [self.words(None)] * (len(rows) * vectors), add_group)

    def store_rows(self, top: Any, count: Any, vectors: int) -> None:
        builder, panel, firsts = self.builder, self.unit.tile_vectors * self.lanes, range(vectors)
        scales = [emit.load(builder, self.at(self.columns, j * self.lanes), self.vector) for j in firsts]
        totals = [emit.load(builder, self.at(self.columns, panel + j * self.lanes), self.words) for j in firsts]
        left = [builder.sub(self.width, I64(j * self.lanes)) for j in firsts]
        of_bias = [builder.select(self.has(self.flags, ADD_BIAS), each, I64(0)) for each in left]
        bias = [emit.load(builder, self.at(self.bias, j * self.lanes), self.vector, of_bias[j]) for j in firsts]
        rectifies = self.has(self.flags, RECTIFY)

        def store_row(i: Any, _: Any) -> None:
            row, spilled = builder.add(top, i), self.at(self.spill, builder.mul(i, I64(vectors)))
            own = self.at(self.ranges, self.look_up(self.a_ranges, row))
            scale = emit.splat(builder, self.look_up(own, 0), self.lanes)
            zero = emit.splat(builder, builder.fptosi(self.look_up(own, 1), I32), self.lanes)
            start = self.at(self.c, self.look_up(self.c_rows, row))
            for j in firsts:
                exact = builder.sitofp(builder.sub(self.look_up(spilled, j), builder.mul(zero, totals[j])), self.vector)
                value = self.rectified(self.multiply_add(builder.fmul(exact, scales[j]), scale, bias[j]), rectifies)
                emit.store(builder, self.at(start, j * self.lanes), value, left[j] if j == vectors - 1 else None)

        self.loop(I64(0), count, 1, [], store_row)

    def instruction(self, name: str, result: ir.Type, *operands: Any) -> ir.Value:
        return emit.call_intrinsic(self.builder, f"llvm.{name}", result, *operands)


class VnniTile(Int8Tile):
    """`vpdpbusd` adds four products of an unsigned byte and a signed one."""

    speed_up = 3.5

    @staticmethod
    def runs_here() -> bool:
        return cpu.has({512: "avx512vnni", 256: "avxvnni"}.get(cpu.vector_unit().bits, ""))

    def add_products(self, total: Any, a: Any, b: Any) -> ir.Value:
        return self.instruction(f"x86.avx512.vpdpbusd.{self.unit.bits}", self.words, total, a, b)


class DotProductTile(Int8Tile):
    """ARM's `sdot` adds four products of signed bytes."""

    offset, speed_up = 128, 3.5

    @staticmethod
    def runs_here() -> bool:
        return cpu.has("dotprod")

    def add_products(self, total: Any, a: Any, b: Any) -> ir.Value:
        return self.instruction("aarch64.neon.sdot.v4i32.v16i8", self.words, total, a, b)


class BytePairTile(Int8Tile):
    """`vpmaddubsw` adds two products in 16 bits. It would saturate beyond 255 × 128, hence the limit on B's codes."""

    speed_up = 1.8

    @staticmethod
    def runs_here() -> bool:
        return cpu.has({512: "avx512bw", 256: "avx2", 128: "ssse3"}[cpu.vector_unit().bits])

    @classmethod
    def height(cls) -> int:
        return super().height() - 1  # which frees the registers for the pairs and the ones

    def add_products(self, total: Any, a: Any, b: Any) -> ir.Value:
        of_bytes, of_pairs = {
            512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
            256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
            128: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
        }[self.unit.bits]
        halves = ir.VectorType(_I16, 2 * self.lanes)
        pairs = self.instruction(f"x86.{of_bytes}", halves, a, b)
        return self.builder.add(
            total, self.instruction(f"x86.{of_pairs}", self.words, pairs, halves([1] * halves.count))
        )


TILES: list[type[Int8Tile]] = [VnniTile, DotProductTile, BytePairTile]  # the best first
