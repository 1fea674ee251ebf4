"""Inner loops that are written in LLVM IR, compiled once, and called by address from any kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitnet.core import cache, cpu, native
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.vector import element_pointer


@intrinsic
def call_routine(_: Any, address: Any, places: Any, integers: Any) -> Any:
    """`places` has an (array, offset) for each of the routine's pointers, and `integers` the rest of its arguments."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        arguments = []
        for index, (array_type, offset_type) in enumerate(places):
            array, offset = (builder.extract_value(values[1], [index, member]) for member in (0, 1))
            offset = context.cast(builder, offset, offset_type, types.int64)
            arguments.append(element_pointer(context, builder, array_type, array, offset))
        for index, kind in enumerate(integers):
            arguments.append(context.cast(builder, builder.extract_value(values[2], index), kind, types.int64))
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), arguments)

    return types.void(types.int64, places, integers), generate


class Routine(ABC):
    """Writes one function in SSA form, so that it needs no optimiser to keep its sums in registers."""

    pointers: ClassVar[str]  # a letter for each: "d" to data, "t" to a table of int64, "i" to int32
    integers: ClassVar[int]

    @classmethod
    def address(cls, dtype: np.dtype, *options: int) -> int:
        """Of the variant that `write` makes of the options."""
        symbol = "_".join(map(str, (cls.__name__.lower(), dtype.name, *options, cache.source_digest(cls.__module__))))
        return native.address_of(symbol, lambda: cls(symbol, dtype, cpu.vector_unit(), *options).module)

    def __init__(self, symbol: str, dtype: np.dtype, unit: cpu.VectorUnit, *options: int) -> None:
        element = ir.FloatType() if dtype == np.float32 else ir.DoubleType()
        self.unit, self.lanes = unit, unit.lanes(dtype.itemsize)
        self.vector = ir.VectorType(element, self.lanes)
        pointers = [{"d": element, "t": I64, "i": I32}[letter].as_pointer() for letter in self.pointers]
        kinds = pointers + [I64] * self.integers
        function = ir.Function(ir.Module(symbol), ir.FunctionType(ir.VoidType(), kinds), symbol)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.write(*options)
        self.builder.ret_void()
        self.module = emit.parsed(function.module)

    @abstractmethod
    def write(self) -> None: ...

    def for_each_width(self, width: Any, most: int, body: Callable[[int], None]) -> None:
        """A variant for each number of vectors. The first that holds `width` runs, and then the function returns."""
        for vectors in range(1, most + 1):
            with self.builder.if_then(self.builder.icmp_signed("<=", width, I64(vectors * self.lanes))):
                body(vectors)
                self.builder.ret_void()

    def loop(self, start: Any, stop: Any, step: int, carried: list[Any], body: Callable[..., Any]) -> list[Any]:
        return emit.loop(self.builder, start, stop, step, carried, body)

    def at(self, pointer: Any, index: Any) -> ir.Value:
        return self.builder.gep(pointer, [I64(index) if isinstance(index, int) else index], inbounds=True)

    def look_up(self, table: Any, index: Any) -> ir.Value:
        return self.builder.load(self.at(table, index))

    def has(self, flags: Any, flag: int) -> ir.Value:
        return self.builder.icmp_signed("!=", self.builder.and_(flags, I64(flag)), I64(0))

    def rectified(self, value: Any, is_wanted: Any) -> ir.Value:
        """By an ordered comparison, so that NaN passes."""
        builder, element = self.builder, self.vector.element
        floor = emit.splat(builder, builder.select(is_wanted, element(0.0), element(-np.inf)), self.lanes)
        return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)

    def multiply_add(self, a: Any, b: Any, total: Any) -> ir.Value:
        name = f"llvm.fmuladd.{emit.type_suffix(self.vector)}"
        return emit.call_intrinsic(self.builder, name, self.vector, a, b, total)
