"""The tile that multiplies in the network's own type. Row k of a packed panel is row k of B."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.core.compile import helper
from jitnet.kernels import emit
from jitnet.kernels.copies import copy_transposed
from jitnet.kernels.emit import I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, RECTIFY, Arguments, Routines, Tile
from jitnet.kernels.vector import lanes, load, load_first, store

_UNROLL = 4
# Addresses that agree within a page compete for a few places in each cache. This many such lines push each other out.
_PAGE = 4096
_CROWDED = 32 * _PAGE


@helper
def pack_floats(
    source: ndarray, start: int, strides: tuple, depth: int, width: int, packed: ndarray, target: int
) -> None:
    (down, across), panel_width, step = strides, packed.shape[2], lanes(packed)
    if across == 1 and width == panel_width:
        for k in range(depth):
            for j in range(0, panel_width, step):
                store(packed, target + k * panel_width + j, load(source, start + k * down + j))
    elif across == 1:
        for j in range(0, width, step):
            for k in range(depth):
                store(packed, target + k * panel_width + j, load_first(source, start + k * down + j, width - j))
    else:
        copy_transposed(source, start, across, width, depth, packed, target, panel_width)


class FloatTile(Tile):
    pack = staticmethod(pack_floats)
    allows_skipping = True

    def address(self) -> int:
        """For kernels that never round, and call the routine themselves."""
        return FloatRoutine.address(self.dtype)

    def routines(
        self, scratch: Callable[..., Any], rows: int, depth: int, transposed: bool = False, stride: int = 0
    ) -> Routines:
        if transposed and stride and depth * math.gcd(stride * self.dtype.itemsize, _PAGE) >= _CROWDED:
            pitch = self.pitch_for(rows)
            tables = np.arange(rows), np.arange(depth) * pitch
            copying = CopyColumns.address(self.dtype), scratch(depth, pitch), *tables
        else:
            copying = 0, np.zeros((0, 0), self.dtype), np.zeros(0, np.int64), np.zeros(0, np.int64)
        return Routines(self.address(), *copying, self.no_skipping())


class OrderedTile(FloatTile):
    """It adds up every row in the same order, so a row's bits do not depend on how many others there are."""

    allows_skipping = False

    def address(self) -> int:
        return OrderedRoutine.address(self.dtype)


class CopyColumns(Routine):
    """Copies a block of a transposed matrix into scratch. At a width of 1,024, its own lines would crowd the cache."""

    pointers, integers = "dttd", 3

    def write(self) -> None:
        builder = self.builder
        a, a_rows, a_depth, room, rows, depth, pitch = builder.function.args
        corner, whole = self.at(a, self.look_up(a_rows, 0)), builder.and_(rows, I64(-self.lanes))

        def line(k: Any, _: Any) -> None:
            source, target = self.at(corner, self.look_up(a_depth, k)), self.at(room, builder.mul(k, pitch))

            def copy(count: Any, i: Any, _: Any) -> None:
                emit.store(builder, self.at(target, i), emit.load(builder, self.at(source, i), self.vector, count))

            self.loop(I64(0), whole, self.lanes, [], functools.partial(copy, None))
            self.loop(whole, rows, self.lanes, [], functools.partial(copy, builder.sub(rows, whole)))

        self.loop(I64(0), depth, 1, [], line)


class FloatRoutine(Routine):
    pointers, integers = "dttdddt", 4
    is_ordered = False

    def arguments(self) -> Arguments:
        return Arguments(*self.builder.function.args)

    def write(self) -> None:
        self.given = self.arguments()
        self.spill = self.builder.alloca(self.vector, self.unit.tile_rows(1) * self.unit.tile_vectors)
        self.for_each_width(self.given.width, self.unit.tile_vectors, self.strip)

    def firsts(self, vectors: int) -> list[Any]:
        """The column at which each vector begins."""
        return [I64(j * self.lanes) for j in range(vectors)]

    def bias(self, firsts: list[Any]) -> list[Any]:
        builder, given = self.builder, self.given
        width = builder.select(self.has(given.flags, ADD_BIAS), given.width, I64(0))
        return [emit.load(builder, self.at(given.bias, each), self.vector, builder.sub(width, each)) for each in firsts]

    def strip(self, vectors: int) -> None:
        """All rows: whole tiles straight from the registers, then ragged ones by way of the stack."""
        builder, given = self.builder, self.given
        height, firsts = self.unit.tile_rows(vectors), self.firsts(vectors)
        unroll = _UNROLL if height < 8 else 1  # LLVM's schedule for eight unrolled rows spills registers
        last_lanes: Any = builder.sub(given.width, firsts[-1])
        # The last vector can end with the strip and overlap the one before, so that it needs no mask. With three
        # vectors, that too makes LLVM spill.
        if vectors in (2, 4):
            firsts[-1], last_lanes = builder.sub(given.width, I64(self.lanes)), None
        bias = self.bias(firsts)

        def whole_tile(top: Any, _: Any) -> None:
            rows = [builder.add(top, I64(i)) for i in range(height)]
            for row in rows:  # C's lines arrive while the sums are made
                for first in range(0, vectors * self.lanes, self.lanes * emit.LINE_BITS // self.unit.bits):
                    emit.prefetch(builder, self.at(self.at(given.c, self.look_up(given.c_rows, row)), first), True)
            sums = self.sums(rows, firsts, bias, unroll)

            def finish(accumulate: bool) -> None:
                for i, row in enumerate(sums):
                    self.finish_row(builder.add(top, I64(i)), firsts, row, accumulate, None)

            self.for_either_accumulate(finish)

        has_whole_vectors = builder.icmp_signed("==", builder.sub(given.width, firsts[-1]), I64(self.lanes))
        whole_rows = builder.sub(given.rows, builder.urem(given.rows, I64(height)))
        whole_rows = builder.select(has_whole_vectors, whole_rows, I64(0))
        self.loop(I64(0), whole_rows, height, [], whole_tile)
        self.loop(
            whole_rows, given.rows, height, [], lambda top, _: self.ragged_tile(top, height, firsts, bias, last_lanes)
        )

    def ragged_tile(self, top: Any, height: int, firsts: list[Any], bias: list[Any], last_lanes: Any) -> None:
        builder, given, vectors = self.builder, self.given, len(bias)
        rows = emit.smaller(builder, builder.sub(given.rows, top), I64(height))
        last_row = builder.sub(given.rows, I64(1))
        # A repeated row saves variants. One or two rows alone would wait on the adder's latency.
        for fewer, size in ((0, 1), (1, 2), (2, 4), (4, height)):
            fits = builder.and_(builder.icmp_signed(">", rows, I64(fewer)), builder.icmp_signed("<=", rows, I64(size)))
            with builder.if_then(fits):
                chosen = [emit.smaller(builder, builder.add(top, I64(i)), last_row) for i in range(size)]
                sums = (
                    self.sums(chosen, firsts, bias, 1)
                    if size > 2 or self.is_ordered
                    else self.sums(chosen, firsts, bias, _UNROLL // size, splits_sums=True)
                )
                for index, value in enumerate(value for row in sums for value in row):
                    builder.store(value, self.at(self.spill, index))

        def finish(accumulate: bool, i: Any, _: Any) -> None:
            spilled = self.at(self.spill, builder.mul(i, I64(vectors)))
            row = [self.look_up(spilled, j) for j in range(vectors)]
            self.finish_row(builder.add(top, i), firsts, row, accumulate, last_lanes)

        self.for_either_accumulate(lambda add: self.loop(I64(0), rows, 1, [], functools.partial(finish, add)))

    def for_either_accumulate(self, body: Callable[[bool], Any]) -> None:
        with self.builder.if_else(self.has(self.given.flags, ACCUMULATE)) as branches:
            for accumulate, branch in zip((True, False), branches, strict=True):
                with branch:
                    body(accumulate)

    def sums(
        self, rows: list[Any], firsts: list[Any], bias: list[Any], unroll: int, splits_sums: bool = False
    ) -> list[list[Any]]:
        """The inner loop: one vector of sums for each of the given rows and each vector of the bias.

        With `splits_sums`, each unrolled step has sums of its own.
        """
        builder, given, vectors = self.builder, self.given, len(bias)
        row_starts = [self.at(given.a, self.look_up(given.a_rows, row)) for row in rows]
        columns = [self.at(given.b, first) for first in firsts]
        panel_width = I64(self.unit.tile_vectors * self.lanes)
        size = len(rows) * vectors

        def add_depth(count: int, first: Any, sums: list[Any]) -> list[Any]:
            for ahead in range(count):
                k = builder.add(first, I64(ahead), flags=["nsw"])
                own = itertools.count(ahead * size * splits_sums)
                b_row, offset = builder.mul(k, panel_width), self.look_up(given.a_depth, k)
                b = [emit.load(builder, self.at(column, b_row), self.vector) for column in columns]
                for start in row_starts:
                    a = emit.splat(builder, self.look_up(start, offset), self.lanes)
                    for v, index in zip(b, own, strict=False):
                        sums[index] = self.multiply_add(a, v, sums[index])
            return sums

        sums, done = bias * len(rows), I64(0)
        if unroll > 1:
            done = builder.and_(given.depth, I64(-unroll))
            others = [self.vector(None)] * size * (unroll - 1) * splits_sums
            sums = self.loop(I64(0), done, unroll, sums + others, functools.partial(add_depth, unroll))
            sums = [functools.reduce(builder.fadd, sums[index::size]) for index in range(size)]
        sums = self.loop(done, given.depth, 1, sums, functools.partial(add_depth, 1))
        return [sums[first : first + vectors] for first in range(0, len(sums), vectors)]

    def finish_row(self, row: Any, firsts: list[Any], sums: list[Any], accumulate: bool, last_lanes: Any) -> None:
        builder, rectifies = self.builder, self.has(self.given.flags, RECTIFY)
        start = self.at(self.given.c, self.look_up(self.given.c_rows, row))
        places = [(self.at(start, first), last_lanes if first is firsts[-1] else None) for first in firsts]
        if accumulate:  # all are read before any is written, since they may overlap
            before = [emit.load(builder, pointer, self.vector, count) for pointer, count in places]
            sums = list(map(builder.fadd, sums, before))
        for (pointer, count), value in zip(places, sums, strict=True):
            emit.store(builder, pointer, self.rectified(value, rectifies), count)


class OrderedRoutine(FloatRoutine):
    is_ordered = True
