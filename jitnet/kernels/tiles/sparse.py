"""A product of plain matrices that skips the zeros of its left operand, such as those that ReLU leaves.

It reads the float tile's panels. Where the tile holds the sums of several rows and one panel, this routine holds those
of one row and a *group* of panels, and adds a scaled row of B for each value of A that is not zero. That needs a load
for every multiply-add, so B is taken a few depths at a time, which stay in the first-level cache.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir

from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, RECTIFY

# Of a group. More would not fit AVX2's registers, and with fewer each sum would wait for its own last term.
FEWEST_VECTORS, MOST_VECTORS = 8, 12
MOST_ROWS = 256  # in one call
_CACHED_BYTES = 24 * 1024


class _Arguments(NamedTuple):
    a: Any
    b: Any
    bias: Any
    c: Any
    rows: Any
    depth: Any
    width: Any  # of any number of panels
    a_stride: Any
    panel_stride: Any
    c_stride: Any
    flags: Any  # the tile's, but ACCUMULATE leaves out the bias


class Transpose(Routine):
    """`copies.copy_transposed` for at least a square of vectors. Inlined three times, that takes seconds to compile."""

    pointers, integers = "dd", 4

    def write(self) -> None:
        builder = self.builder
        x, y, rows, columns, x_stride, y_stride = builder.function.args

        def lines(array: Any, stride: Any, row: Any, column: Any) -> list[Any]:
            corner = self.at(array, builder.add(builder.mul(row, stride), column))
            return [self.at(corner, builder.mul(stride, I64(line))) for line in range(self.lanes)]

        def square(top: Any, left: Any, _: Any) -> None:
            # The last square overlaps the one before.
            i, j = (
                emit.smaller(builder, at, builder.sub(end, I64(self.lanes)))
                for at, end in ((top, rows), (left, columns))
            )
            values = [emit.load(builder, line, self.vector) for line in lines(x, x_stride, i, j)]
            for line, value in zip(lines(y, y_stride, j, i), emit.transposed(builder, values), strict=True):
                emit.prefetch(builder, self.at(line, 2 * self.lanes), True)  # another core may hold it
                emit.store(builder, line, value)

        def band(top: Any, _: Any) -> None:
            self.loop(I64(0), columns, self.lanes, [], functools.partial(square, top))

        self.loop(I64(0), rows, self.lanes, [], band)


class SparseRoutine(Routine):
    pointers, integers = "dddd", 7

    def write(self) -> None:
        builder, given = self.builder, _Arguments(*self.builder.function.args)
        self.panel_width = self.unit.tile_vectors * self.lanes
        self.words = builder.alloca(I64, MOST_ROWS)  # for each row of A, a bit for each of the depths at hand
        self.zeros = builder.bitcast(builder.alloca(self.vector, MOST_VECTORS), given.c.type)
        for j in range(MOST_VECTORS):
            emit.store(builder, self.at(self.zeros, j * self.lanes), self.vector(None))
        step = min(I64.width, _CACHED_BYTES // (MOST_VECTORS * self.unit.bits // 8))

        def some_depths(k: Any, _: Any) -> None:
            depth = emit.smaller(builder, builder.sub(given.depth, k), I64(step))
            # The bias goes in with the first depths, and ReLU follows the last.
            is_first, is_last = (builder.icmp_signed("==", k, at) for at in (I64(0), builder.sub(given.depth, depth)))
            flags = builder.or_(given.flags, builder.select(is_first, I64(0), I64(ACCUMULATE)))
            flags = builder.and_(flags, builder.select(is_last, I64(-1), I64(~RECTIFY)))
            b = self.at(given.b, builder.mul(k, I64(self.panel_width)))
            block = given._replace(a=self.at(given.a, k), b=b, depth=depth, flags=flags)
            with builder.if_else(builder.icmp_signed("==", depth, I64(step))) as branches:
                for unrolled, branch in zip((step, 0), branches, strict=True):
                    with branch:
                        self.loop(I64(0), given.rows, 1, [], functools.partial(self.mark_row, block, unrolled))
            self.in_groups(block)

        self.loop(I64(0), given.depth, step, [], some_depths)

    def mark_row(self, given: _Arguments, unrolled: int, row: Any, _: Any) -> None:
        """Sets a bit for each value that is not zero, NaN included. `unrolled` is the depth, if that is known."""
        builder, start = self.builder, self.at(given.a, self.builder.mul(row, given.a_stride))

        def mark(count: Any, k: Any, word: list[Any]) -> list[Any]:
            values = emit.load(builder, self.at(start, k), self.vector, count)
            return [builder.or_(word[0], builder.shl(self.nonzero_lanes(values), k))]

        word = [I64(0)]
        for k in range(0, unrolled, self.lanes):
            word = mark(None, I64(k), word)
        if not unrolled:
            whole = builder.and_(given.depth, I64(-self.lanes))
            word = self.loop(I64(0), whole, self.lanes, word, functools.partial(mark, None))
            rest = functools.partial(mark, builder.sub(given.depth, whole))
            word = self.loop(whole, given.depth, self.lanes, word, rest)
        builder.store(word[0], self.at(self.words, row))

    def in_groups(self, given: _Arguments) -> None:
        builder, panels = self.builder, self.parts_of(given.width, self.panel_width)
        groups = self.parts_of(panels, MOST_VECTORS // self.unit.tile_vectors)

        def one_group(group: Any, _: Any) -> None:
            first, end = (builder.udiv(builder.mul(panels, g), groups) for g in (group, builder.add(group, I64(1))))
            column, stop = (builder.mul(panel, I64(self.panel_width)) for panel in (first, end))
            part = given._replace(
                b=self.at(given.b, builder.mul(first, given.panel_stride)),
                bias=self.at(given.bias, column),
                c=self.at(given.c, column),
                width=builder.sub(emit.smaller(builder, stop, given.width), column),
            )
            needed = self.parts_of(part.width, self.lanes)
            for vectors in range(1, MOST_VECTORS + 1):
                with builder.if_then(builder.icmp_signed("==", needed, I64(vectors))):
                    self.multiply(part, vectors)

        self.loop(I64(0), groups, 1, [], one_group)

    def multiply(self, given: _Arguments, vectors: int) -> None:
        builder, nothing = self.builder, [self.vector(None)] * vectors
        starts = [
            self.at(self.at(given.b, builder.mul(given.panel_stride, I64(panel))), j * self.lanes)
            for panel, j in (divmod(vector, self.unit.tile_vectors) for vector in range(vectors))
        ]
        counts = [*[None] * (vectors - 1), builder.sub(given.width, I64((vectors - 1) * self.lanes))]

        def add_scaled(factor: Any, k: Any, sums: list[Any]) -> list[Any]:
            offset = builder.mul(k, I64(self.panel_width))
            row = [emit.load(builder, self.at(start, offset), self.vector) for start in starts]
            return [self.multiply_add(factor, *each) for each in zip(row, sums, strict=True)]

        # Zero times infinity or NaN is NaN, so nothing is skipped if this part of B holds one.
        sums = self.loop(I64(0), given.depth, 1, nothing, functools.partial(add_scaled, self.vector(None)))
        is_finite = builder.icmp_signed("==", self.nonzero_lanes(functools.reduce(builder.fadd, sums)), I64(0))
        forced = builder.select(is_finite, I64(0), builder.lshr(I64(-1), builder.sub(I64(I64.width), given.depth)))
        bias = builder.select(self.has(given.flags, ADD_BIAS), given.bias, self.zeros)

        def one_row(row: Any, _: Any) -> None:
            values = self.at(given.a, builder.mul(row, given.a_stride))
            target = self.at(given.c, builder.mul(row, given.c_stride))
            word = builder.or_(self.look_up(self.words, row), forced)
            for j in range(0, vectors * self.lanes, self.lanes * emit.LINE_BITS // self.unit.bits):
                emit.prefetch(builder, self.at(self.at(target, given.c_stride), j), True)  # the next row of C

            def one_value(_: Any, carried: list[Any]) -> list[Any]:
                unvisited, *sums = carried
                k = builder.cttz(unvisited, emit.TRUE)
                sums = add_scaled(emit.splat(builder, self.look_up(values, k), self.lanes), k, sums)
                return [builder.and_(unvisited, builder.sub(unvisited, I64(1))), *sums]

            sums = self.loop(I64(0), builder.ctpop(word), 1, [word, *nothing], one_value)[1:]
            before, rectifies = (
                builder.select(self.has(given.flags, ACCUMULATE), target, bias),
                self.has(given.flags, RECTIFY),
            )
            for j, (value, count) in enumerate(zip(sums, counts, strict=True)):
                value = builder.fadd(value, emit.load(builder, self.at(before, j * self.lanes), self.vector, count))
                emit.store(builder, self.at(target, j * self.lanes), self.rectified(value, rectifies), count)

        self.loop(I64(0), given.rows, 1, [], one_row)

    def parts_of(self, count: Any, size: int) -> ir.Value:
        return self.builder.udiv(self.builder.add(count, I64(size - 1)), I64(size))

    def nonzero_lanes(self, values: Any) -> ir.Value:
        is_nonzero = self.builder.fcmp_unordered("!=", values, self.vector(None))
        return self.builder.zext(self.builder.bitcast(is_nonzero, ir.IntType(self.lanes)), I64)
