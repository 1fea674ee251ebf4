"""Pieces of LLVM IR shared by the register tile and the `Vector` type."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from jitnet.core import cpu

I32, I64 = ir.IntType(32), ir.IntType(64)
TRUE = ir.IntType(1)(1)
LINE_BITS = 512  # of the cache


def call_intrinsic(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def call_for_each_lane(builder: ir.IRBuilder, name: str, vector: ir.Value) -> ir.Value:
    """Apply a scalar function of the system's."""
    for lane in map(I32, range(vector.type.count)):
        value = builder.extract_element(vector, lane)
        vector = builder.insert_element(vector, call_intrinsic(builder, name, value.type, value), lane)
    return vector


def parsed(module: ir.Module) -> binding.ModuleRef:
    return binding.parse_assembly(str(module))


def loop(
    builder: ir.IRBuilder, start: Any, stop: Any, step: int, carried: list[Any], body: Callable[..., Any]
) -> list[Any]:
    """`for i in range(start, stop, step): carried = body(i, carried)`"""
    before = builder.block
    inside = builder.append_basic_block()
    after = builder.append_basic_block()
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


def type_suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def smaller(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def beats(builder: ir.IRBuilder, candidate: ir.Value, best: ir.Value) -> ir.Value:
    """Whether the candidate is greater, or is NaN."""
    return builder.or_(builder.fcmp_ordered(">", candidate, best), builder.fcmp_unordered("uno", candidate, candidate))


def _lane_numbers(first: int, count: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, count), list(range(first, first + count)))


def transposed(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Of a square of vectors."""
    count, size = len(rows), 1
    while size < count:  # swap the off-diagonal blocks of each square of twice this size
        low = [lane - size + count if lane & size else lane for lane in range(count)]
        masks = [ir.Constant(ir.VectorType(I32, count), [lane + shift for lane in low]) for shift in (0, size)]
        rows = [builder.shuffle_vector(rows[i & ~size], rows[i | size], masks[bool(i & size)]) for i in range(count)]
        size *= 2
    return rows


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(I32, lanes), None))


def first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    count = smaller(builder, count, I64(lanes))
    return builder.icmp_signed("<", _lane_numbers(0, lanes), splat(builder, builder.trunc(count, I32), lanes))


def load(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.VectorType, count: ir.Value | None = None) -> ir.Value:
    """A vector from an unaligned address. With `count`, lanes from there on are zero and their memory is not read."""
    pointer = builder.bitcast(pointer, vector.as_pointer())
    if count is None:
        return builder.load(pointer, align=1)
    mask = first_lanes(builder, count, vector.count)
    name = f"llvm.masked.load.{type_suffix(vector)}.p0"
    return call_intrinsic(builder, name, vector, pointer, I32(1), mask, ir.Constant(vector, None))


def prefetch(builder: ir.IRBuilder, pointer: ir.Value, for_writing: bool) -> None:
    pointer, keep_close, is_data = builder.bitcast(pointer, ir.IntType(8).as_pointer()), I32(3), I32(1)
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(for_writing)), keep_close, is_data)


def store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, count: ir.Value | None = None) -> None:
    """Store a vector, or its first `count` lanes, at an unaligned address."""
    lanes = value.type.count
    if count is None:
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)
    elif cpu.vector_unit().fast_masked_stores:
        name = f"llvm.masked.store.{type_suffix(value.type)}.p0"
        target = builder.bitcast(pointer, value.type.as_pointer())
        call_intrinsic(builder, name, ir.VoidType(), value, target, I32(1), first_lanes(builder, count, lanes))
    else:
        with builder.if_else(builder.icmp_signed(">=", count, I64(lanes))) as (whole, partial):
            with whole:
                store(builder, pointer, value)
            with partial:
                _store_in_pieces(builder, pointer, value, count)


def _store_in_pieces(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, count: ir.Value) -> None:
    """One store for each set bit of `count`. NEON has no masked store, and AVX2's takes dozens of cycles on AMD."""
    half = value.type.count // 2
    if half == 0:
        return
    low, high = (builder.shuffle_vector(value, value, _lane_numbers(first, half)) for first in (0, half))
    with builder.if_else(builder.icmp_signed("!=", builder.and_(count, I64(half)), I64(0))) as (needed, unneeded):
        with needed:
            store(builder, pointer, low)
            _store_in_pieces(builder, builder.gep(pointer, [I64(half)]), high, count)
        with unneeded:
            _store_in_pieces(builder, pointer, low, count)
