"""Kernels that are generated for a chain of element-wise operations, and keep its intermediate values in registers."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from jitnet.core import cache, cpu, native
from jitnet.core.compile import Kernel
from jitnet.core.entry import ENTRY_TYPE, Here
from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.lanes import Lanes, Writer

_WORDS = 6  # of a matrix in a record (see `core.entry`)


class Argument(NamedTuple):
    """How a sample finds its values in one of the kernel's matrices."""

    is_shared: bool = False  # one row serves all the samples
    step_width: int = 0  # if the row is a sequence, in which the sample's clock picks a step


class Load(NamedTuple):
    argument: int
    offset: int
    is_scalar: bool  # one value serves the whole sweep


class Apply(NamedTuple):
    formula: Callable[..., Any]
    operands: tuple[int, ...]  # the positions of earlier instructions
    options: tuple[float, ...] = ()


Instruction = Load | Apply | float


class Store(NamedTuple):
    argument: int
    offset: int
    value: int


class Sweep(NamedTuple):
    """A loop over `width` neighbouring values of a sample. All its loads come before its stores."""

    width: int
    instructions: Sequence[Instruction]
    stores: Sequence[Store]


class Generated(Kernel):
    """It takes the samples' clocks (see `kernels.loops`), followed by a matrix for each of the `arguments`."""

    def __init__(self, dtype: np.dtype, arguments: Sequence[Argument], sweeps: Sequence[Sweep]) -> None:
        self.name, self.family, self.is_portable = "elementwise", Generated, False
        self._dtype, self._arguments, self._sweeps, self.given = dtype, arguments, sweeps, (arguments, sweeps)
        described = [(width, list(map(_described, instructions)), stores) for width, instructions, stores in sweeps]
        text = repr((cache.source_digest(__name__), dtype.name, arguments, described))
        self._symbol = f"{self.name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def __eq__(self, other: object) -> bool:
        """Equal kernels of different plans share their compiled code on a GPU too."""
        return isinstance(other, Generated) and other._symbol == self._symbol

    def __hash__(self) -> int:
        return hash(self._symbol)

    def address(self, argument_types: tuple[Any, ...]) -> int:
        return native.address_of(self._symbol, lambda: emit.parsed(self._write(self._symbol)))

    def _write(self, symbol: str) -> ir.Module:
        function = ir.Function(ir.Module(symbol), ENTRY_TYPE, symbol)
        function.attributes.add("nounwind")
        builder, (record, *position) = ir.IRBuilder(function.append_basic_block()), function.args
        element, here = ir.FloatType() if self._dtype == np.float32 else ir.DoubleType(), Here(*position)

        def matrix(index: int, kind: ir.Type) -> tuple[ir.Value, ir.Value]:
            """Where its first row lies, and the length of a row."""
            words = builder.inttoptr(record, I64.as_pointer())
            address, *steps, _, length = (builder.load(builder.gep(words, [I64(index * _WORDS + k)])) for k in range(6))
            for count, step in zip((here.start, here.shard, here.thread), steps, strict=True):
                address = builder.add(address, builder.mul(count, step))
            return builder.inttoptr(address, kind.as_pointer()), length

        clocks, matrices = matrix(0, I64)[0], [matrix(1 + index, element) for index in range(len(self._arguments))]
        lanes = cpu.vector_unit().lanes(self._dtype.itemsize)

        def one_sample(sample: ir.Value, _: Any) -> None:
            clock, rows = builder.load(builder.gep(clocks, [sample])), []
            for (first, length), (is_shared, step_width) in zip(matrices, self._arguments, strict=True):
                offset = builder.add(builder.mul(sample, length), builder.mul(clock, I64(step_width)))
                rows.append(first if is_shared else builder.gep(first, [offset]))
            for sweep in self._sweeps:
                whole, left = sweep.width - sweep.width % lanes, sweep.width % lanes

                def vectors(i: ir.Value, _: Any, count: int = lanes, sweep: Sweep = sweep) -> None:
                    _write_sweep(builder, Writer(builder, element, count), sweep, rows, i)

                if whole:
                    emit.loop(builder, I64(0), I64(whole), lanes, [], vectors)
                if left:
                    vectors(I64(whole), None, left)

        emit.loop(builder, I64(0), builder.sub(here.stop, here.start), 1, [], one_sample)
        builder.ret(I64(0))
        return function.module


def _described(instruction: Instruction) -> Any:
    """The same in every process. Derivatives are lambdas, which their lines tell apart."""
    if not isinstance(instruction, Apply):
        return instruction
    formula = instruction.formula
    return cache.source_digest(formula.__module__), formula.__name__, formula.__code__.co_firstlineno, *instruction[1:]


def _write_sweep(builder: ir.IRBuilder, writer: Writer, sweep: Sweep, rows: Sequence[ir.Value], i: ir.Value) -> None:
    def place(argument: int, offset: int) -> ir.Value:
        return builder.gep(builder.gep(rows[argument], [i]), [I64(offset)])

    values: list[Lanes] = []
    for each in sweep.instructions:
        if isinstance(each, Apply):
            values.append(writer.apply(each.formula, *(values[k] for k in each.operands), *each.options))
        elif not isinstance(each, Load):
            values.append(writer.lanes(each, writer.floats))
        elif each.is_scalar:
            scalar = builder.load(builder.gep(rows[each.argument], [I64(each.offset)]))
            values.append(Lanes(writer, emit.splat(builder, scalar, writer.floats.count)))
        else:
            values.append(Lanes(writer, emit.load(builder, place(each.argument, each.offset), writer.floats)))
    for argument, offset, value in sweep.stores:
        emit.store(builder, place(argument, offset), values[value].value)
