"""A SIMD value for kernels, where LLVM would not vectorise a plain loop: sums, and loops over a few channels.

Offsets count elements from the start of an array, whatever its rank.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from jitnet.core import cpu
from jitnet.kernels import emit


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


def _vector_for(array: types.Array) -> Vector:
    return Vector(array.dtype, cpu.vector_unit().lanes(array.dtype.bitwidth // 8))


def element_pointer(context: Any, builder: ir.IRBuilder, kind: types.Array, array: Any, offset: Any) -> ir.Value:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def checked_pointer(context: Any, builder: ir.IRBuilder, kind: Any, array: Any, offset: Any, count: Any) -> ir.Value:
    """Like `element_pointer`; under `NUMBA_BOUNDSCHECK=1` it raises unless `count` elements are there."""
    if context.enable_boundscheck:
        size = context.make_array(kind)(context, builder, array).nitems
        with builder.if_then(builder.icmp_signed(">", count, emit.I64(0))):
            for index in (offset, builder.add(offset, builder.sub(count, emit.I64(1)))):
                cgutils.do_boundscheck(context, builder, index, size)
    return element_pointer(context, builder, kind, array, offset)


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many of the array's elements a vector holds."""
    return types.int64(array), lambda *_: emit.I64(_vector_for(array).lanes)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    vector = _vector_for(array)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        pointer = checked_pointer(context, builder, array, values[0], values[1], emit.I64(vector.lanes))
        return emit.load(builder, pointer, context.get_value_type(vector))

    return vector(array, types.int64), generate


def _masked_load(kind: types.Array, vector: Vector) -> Callable[..., ir.Value]:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        array, offset, count = values[-3:]
        pointer = checked_pointer(
            context, builder, kind, array, offset, emit.smaller(builder, count, emit.I64(vector.lanes))
        )
        return emit.load(builder, pointer, context.get_value_type(vector), count)

    return generate


@intrinsic
def load_first(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """A vector of up to `count` elements, filled up with zeros."""
    return _vector_for(array)(array, types.int64, types.int64), _masked_load(array, _vector_for(array))


@intrinsic
def load_indices(_: Any, like: Any, array: Any, offset: Any, count: Any) -> Any:
    """The same from an array of int32, with as many lanes as the vectors of `like` have."""
    vector = Vector(types.int32, _vector_for(like).lanes)
    return vector(like, array, types.int64, types.int64), _masked_load(array, vector)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        emit.store(
            builder, checked_pointer(context, builder, array, values[0], values[1], emit.I64(vector.lanes)), values[2]
        )

    return (types.void(array, types.int64, vector), generate) if array.dtype == vector.dtype else None


@intrinsic
def store_first(_: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Store up to `count` elements; `count` is not negative."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        pointer = checked_pointer(
            context, builder, array, values[0], values[1], emit.smaller(builder, values[3], emit.I64(vector.lanes))
        )
        emit.store(builder, pointer, *values[2:])

    return (types.void(array, types.int64, vector, types.int64), generate) if array.dtype == vector.dtype else None


@intrinsic
def keep_first(_: Any, vector: Any, count: Any) -> Any:
    """With zeros in the lanes from `count` on."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return builder.select(emit.first_lanes(builder, values[1], vector.lanes), values[0], values[0].type(None))

    return vector(vector, types.int64), generate


@intrinsic
def splat(_: Any, array: Any, value: Any) -> Any:
    """A vector like the array's with `value` in every lane."""
    vector = _vector_for(array)
    return vector(array, array.dtype), lambda _, builder, __, values: emit.splat(builder, values[1], vector.lanes)


@intrinsic
def splat_index(_: Any, array: Any, value: Any) -> Any:
    """A vector of int32, as long as the array's vectors, with `value` in every lane."""
    vector = Vector(types.int32, _vector_for(array).lanes)
    return vector(array, types.int32), lambda _, builder, __, values: emit.splat(builder, values[1], vector.lanes)


@intrinsic
def where_greater(_: Any, candidate: Any, best: Any, chosen: Any, otherwise: Any) -> Any:
    """Lane by lane, `chosen` if `candidate` is greater than `best` or is NaN, else `otherwise`."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return builder.select(emit.beats(builder, *values[:2]), *values[2:])

    return chosen(candidate, best, chosen, otherwise), generate


@intrinsic
def where_equal(_: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """Lane by lane, for two vectors of indices."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return builder.select(builder.icmp_signed("==", *values[:2]), *values[2:])

    return chosen(left, right, chosen, otherwise), generate


@intrinsic
def bits_where(_: Any, left: Any, right: Any, values: Any) -> Any:
    """An integer with a bit for each lane in which the two indices are equal and the value is not zero."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, given: Any) -> ir.Value:
        counts = builder.fcmp_unordered("!=", given[2], given[2].type(None))
        chosen = builder.and_(builder.icmp_signed("==", *given[:2]), counts)
        return builder.zext(builder.bitcast(chosen, ir.IntType(values.lanes)), emit.I64)

    return types.int64(left, right, values), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        element = values[0].type.element
        name = f"llvm.vector.reduce.fadd.{emit.type_suffix(values[0].type)}"
        result = emit.call_intrinsic(builder, name, element, element(-0.0), values[0])
        result.fastmath.add("reassoc")
        return result

    return vector.dtype(vector), generate


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Of the lanes, or NaN if one is."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        name = f"llvm.vector.reduce.fmaximum.{emit.type_suffix(values[0].type)}"
        return emit.call_intrinsic(builder, name, values[0].type.element, values[0])

    return vector.dtype(vector), generate


def _prefetch(for_writing: bool) -> Any:
    @intrinsic
    def prefetch(_: Any, array: Any, offset: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
            emit.prefetch(builder, element_pointer(context, builder, array, *values), for_writing)

        return types.void(array, types.int64), generate

    return prefetch


# Both start to bring in the cache line at an offset, which may lie outside the array.
fetch_line = _prefetch(for_writing=False)
# A store to a line that another core has read waits for that core to give it up, and stores wait one at a time.
claim_line = _prefetch(for_writing=True)


@intrinsic
def transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, target_stride: Any) -> Any:
    """Copy a square of `lanes` rows, each a vector, so that its rows become columns."""
    vector, count = _vector_for(source), _vector_for(source).lanes

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        def row(kind: Any, place: Any, index: int) -> ir.Value:
            array, offset, stride = place
            offset = builder.add(offset, builder.mul(stride, emit.I64(index)))
            return checked_pointer(context, builder, kind, array, offset, emit.I64(count))

        rows = [emit.load(builder, row(source, values[:3], i), context.get_value_type(vector)) for i in range(count)]
        for i, value in enumerate(emit.transposed(builder, rows)):
            emit.store(builder, row(target, values[3:], i), value)

    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), generate


def _define_arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    """For two vectors, or a vector and a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
            operands = [
                each if isinstance(each.type, ir.VectorType) else emit.splat(builder, each, vector.lanes)
                for each in values
            ]
            return getattr(builder, instruction)(*operands, flags=["contract"])

        return vector(*(vector if isinstance(each, Vector) else vector.dtype for each in (left, right))), generate

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the annotations with the lambda's
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)

    for each in operators:
        overload(each, inline="always")(choose)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
