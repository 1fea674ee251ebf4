"""The register tile: the one inner loop of every matrix product and convolution.

One call computes a strip of C, `rows` high and `width` wide, where `width` is at most one panel:

    C[c_rows[i] + j]  =  sum over k < depth of  A[a_rows[i] + a_depth[k]] * B[k, j]

A and C are reached through tables of offsets, so A can be a matrix, its transpose or the patches of an image without
being copied. B is packed: its rows are one panel apart and may be read up to the next whole vector. Nothing outside
the listed cells of A, C and the bias is touched. Rows of C may overlap; they are finished one after the other.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from jitnet.core import cpu, native
from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.vector import element_pointer

# Flags, applied in this order
ADD_BIAS = 1
ACCUMULATE = 2
RECTIFY = 4

_UNROLL = 4


class _Arguments(NamedTuple):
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


def _signature(element: ir.Type) -> ir.FunctionType:
    data, table = element.as_pointer(), I64.as_pointer()
    return ir.FunctionType(ir.VoidType(), [data, table, table, data, data, data, table, I64, I64, I64, I64])


@intrinsic
def multiply_strip(_: Any, tile: Any, places: Any, rows: Any, depth: Any, width: Any, flags: Any) -> Any:
    """Call the tile at address `tile`. `places` has an (array, offset) for A, a_rows, a_depth, B, bias, C, c_rows."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        pointers = []
        for index, (array_type, offset_type) in enumerate(places):
            array, offset = (builder.extract_value(values[1], [index, member]) for member in (0, 1))
            offset = context.cast(builder, offset, offset_type, types.int64)
            pointers.append(element_pointer(context, builder, array_type, array, offset))
        signature = _signature(context.get_data_type(places[0][0].dtype))
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), [*pointers, *values[2:]])

    return types.void(types.int64, places, *[types.int64] * 4), generate


def tile_address(dtype: np.dtype) -> int:
    """The tile for float32 or float64. Kernels call it by address, so that it is compiled once."""
    symbol = f"tile_{dtype.name}"
    return native.address_of(symbol, lambda: binding.parse_assembly(str(emit_tile(symbol, dtype, cpu.vector_unit()))))


def emit_tile(symbol: str, dtype: np.dtype, unit: cpu.VectorUnit) -> ir.Module:
    module = ir.Module(symbol)
    element = ir.FloatType() if dtype == np.float32 else ir.DoubleType()
    function = ir.Function(module, _signature(element), symbol)
    function.attributes.add("nounwind")
    emitter = _Emitter(function, ir.VectorType(element, unit.lanes(dtype.itemsize)), unit)
    builder, width = emitter.builder, emitter.given.width
    for vectors in range(1, unit.tile_vectors + 1):
        with builder.if_then(builder.icmp_signed("<=", width, I64(vectors * emitter.lanes))):
            emitter.strip(vectors)
            builder.ret_void()
    builder.ret_void()
    return module


class _Emitter:
    """Writes the tile in SSA form, so that it needs no optimiser to keep its sums in registers."""

    def __init__(self, function: ir.Function, vector: ir.VectorType, unit: cpu.VectorUnit) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.given = _Arguments(*function.args)
        self.vector, self.lanes, self.unit = vector, vector.count, unit
        self.spill = self.builder.alloca(vector, unit.tile_rows(1) * unit.tile_vectors)

    def loop(self, start: Any, stop: Any, step: int, carried: list[Any], body: Callable[..., Any]) -> list[Any]:
        """`for i in range(start, stop, step): carried = body(i, carried)`"""
        builder = self.builder
        before, inside, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", start, stop), inside, after)
        builder.position_at_end(inside)
        index, *current = phis = [builder.phi(value.type) for value in (start, *carried)]
        updated = body(index, current) or []
        following, last = builder.add(index, I64(step), flags=["nsw"]), builder.block
        builder.cbranch(builder.icmp_signed("<", following, stop), inside, after)
        builder.position_at_end(after)
        results = [builder.phi(value.type) for value in carried]
        for phi, first, later in zip(phis + results, [start, *carried * 2], [following, *updated * 2], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, last)
        return results

    def at(self, pointer: Any, index: Any) -> ir.Value:
        return self.builder.gep(pointer, [I64(index) if isinstance(index, int) else index], inbounds=True)

    def look_up(self, table: Any, index: Any) -> ir.Value:
        return self.builder.load(self.at(table, index))

    def smaller(self, left: Any, right: Any) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", left, right), left, right)

    def has(self, flag: int) -> ir.Value:
        return self.builder.icmp_signed("!=", self.builder.and_(self.given.flags, I64(flag)), I64(0))

    def strip(self, vectors: int) -> None:
        """All rows: whole tiles straight from the registers, then ragged ones by way of the stack."""
        builder, given = self.builder, self.given
        height = self.unit.tile_rows(vectors)
        bias_width = builder.select(self.has(ADD_BIAS), given.width, I64(0))
        bias = [
            emit.load(builder, self.at(given.bias, first), self.vector, builder.sub(bias_width, I64(first)))
            for first in range(0, vectors * self.lanes, self.lanes)
        ]

        def whole_tile(top: Any, _: Any) -> None:
            sums = self.sums([builder.add(top, I64(i)) for i in range(height)], bias, _UNROLL)

            def finish(accumulate: bool) -> None:
                for i, row in enumerate(sums):
                    self.finish_row(builder.add(top, I64(i)), row, accumulate, None)

            self.for_either_accumulate(finish)

        is_full_width = builder.icmp_signed("==", given.width, I64(vectors * self.lanes))
        whole_rows = builder.sub(given.rows, builder.urem(given.rows, I64(height)))
        whole_rows = builder.select(is_full_width, whole_rows, I64(0))
        self.loop(I64(0), whole_rows, height, [], whole_tile)
        self.loop(whole_rows, given.rows, height, [], lambda top, _: self.ragged_tile(top, height, bias))

    def ragged_tile(self, top: Any, height: int, bias: list[Any]) -> None:
        builder, given, vectors = self.builder, self.given, len(bias)
        rows = self.smaller(builder.sub(given.rows, top), I64(height))
        last_row = builder.sub(given.rows, I64(1))
        # A tile of few rows waits on the adder's latency, so a repeated row costs nothing and saves variants.
        for fewer, size in ((0, 2), (2, 4), (4, height)):
            fits = builder.and_(builder.icmp_signed(">", rows, I64(fewer)), builder.icmp_signed("<=", rows, I64(size)))
            with builder.if_then(fits):
                sums = self.sums([self.smaller(builder.add(top, I64(i)), last_row) for i in range(size)], bias, 1)
                for index, value in enumerate(value for row in sums for value in row):
                    builder.store(value, self.at(self.spill, index))
        last_lanes = builder.sub(given.width, I64((vectors - 1) * self.lanes))

        def finish(accumulate: bool, i: Any, _: Any) -> None:
            spilled = self.at(self.spill, builder.mul(i, I64(vectors)))
            row = [self.look_up(spilled, j) for j in range(vectors)]
            self.finish_row(builder.add(top, i), row, accumulate, last_lanes)

        self.for_either_accumulate(lambda add: self.loop(I64(0), rows, 1, [], functools.partial(finish, add)))

    def for_either_accumulate(self, body: Callable[[bool], Any]) -> None:
        with self.builder.if_else(self.has(ACCUMULATE)) as branches:
            for accumulate, branch in zip((True, False), branches, strict=True):
                with branch:
                    body(accumulate)

    def sums(self, rows: list[Any], bias: list[Any], unroll: int) -> list[list[Any]]:
        """The inner loop: one vector of sums for each of the given rows and each vector of the bias."""
        builder, given, vectors = self.builder, self.given, len(bias)
        row_starts = [self.at(given.a, self.look_up(given.a_rows, row)) for row in rows]
        panel_width = I64(self.unit.tile_vectors * self.lanes)
        multiply_add = f"llvm.fmuladd.{emit.type_suffix(self.vector)}"

        def add_depth(count: int, first: Any, sums: list[Any]) -> list[Any]:
            for k in (builder.add(first, I64(ahead), flags=["nsw"]) for ahead in range(count)):
                b_row, offset = self.at(given.b, builder.mul(k, panel_width)), self.look_up(given.a_depth, k)
                b = [emit.load(builder, self.at(b_row, j * self.lanes), self.vector) for j in range(vectors)]
                previous, sums = iter(sums), []
                for start in row_starts:
                    a = emit.splat(builder, self.look_up(start, offset), self.lanes)
                    sums += [emit.call_intrinsic(builder, multiply_add, self.vector, a, v, next(previous)) for v in b]
            return sums

        sums, done = bias * len(rows), I64(0)
        if unroll > 1:
            done = builder.and_(given.depth, I64(-unroll))
            sums = self.loop(I64(0), done, unroll, sums, functools.partial(add_depth, unroll))
        sums = self.loop(done, given.depth, 1, sums, functools.partial(add_depth, 1))
        return [sums[first : first + vectors] for first in range(0, len(sums), vectors)]

    def finish_row(self, row: Any, sums: list[Any], accumulate: bool, last_lanes: Any) -> None:
        builder, element = self.builder, self.vector.element
        start = self.at(self.given.c, self.look_up(self.given.c_rows, row))
        floor = emit.splat(builder, builder.select(self.has(RECTIFY), element(0.0), element(-np.inf)), self.lanes)
        for j, value in enumerate(sums):
            pointer, count = self.at(start, j * self.lanes), last_lanes if j == len(sums) - 1 else None
            if accumulate:
                value = builder.fadd(value, emit.load(builder, pointer, self.vector, count))
            # An ordered comparison, so that NaN passes
            emit.store(builder, pointer, builder.select(builder.fcmp_ordered(">", floor, value), floor, value), count)
