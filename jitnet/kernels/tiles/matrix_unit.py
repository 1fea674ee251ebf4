"""The tile for Intel's matrix unit (AMX), with bfloat16 factors and float32 sums.

The unit has eight registers of 16 rows, each row a vector. Four hold a block of 32 × 32 sums, two a slice of A's pairs
and two one of B's. The sums leave by way of the stack, and are finished as the float routine finishes its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitnet.core import cpu
from jitnet.core.compile import kernel
from jitnet.core.entry import Here
from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.tiles.base import Routines
from jitnet.kernels.tiles.float import FloatRoutine
from jitnet.kernels.tiles.rounding import COLUMNS_TO_ROWS, ROWS, Rounding, RoundingTile

_I8 = ir.IntType(8)
_LEFT, _RIGHT = 4, 6  # the first register of each operand


def instruction(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> None:
    emit.call_intrinsic(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


@intrinsic
def _load_configuration(_: Any) -> Any:
    """From a constant: LLVM does not see that the instruction reads all 64 bytes, and may drop stores to the stack."""

    def generate(_: Any, builder: ir.IRBuilder, *__: Any) -> None:
        settings, unit = np.zeros(64, np.uint8), cpu.vector_unit()
        settings[0], settings[16:32:2], settings[48:56] = 1, unit.bits // 8, unit.lanes(4)  # the bytes and the rows
        constant = cgutils.global_constant(builder, "configuration", cgutils.make_bytearray(settings.tobytes()))
        instruction(builder, "ldtilecfg", builder.bitcast(constant, _I8.as_pointer()))

    return types.void(), generate


@intrinsic
def _release(_: Any) -> Any:
    return types.void(), lambda _, builder, *__: instruction(builder, "tilerelease")


@kernel
def release_matrix_unit(here: Here) -> None:
    """Until then, the system saves the registers' 8 KB at each switch of threads, and the core cannot sleep deeply."""
    _release()


@kernel
def configure_matrix_unit(here: Here) -> None:
    """Other libraries configure a thread's registers in their own way, so each replay does it again."""
    _load_configuration()


class MatrixTile(RoundingTile):
    around_replay, speed_up = (configure_matrix_unit, release_matrix_unit), 3

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.row_multiple, self.most_depth = 2 * self.lanes, 512  # deep, since the sums are slow to store

    @staticmethod
    def pays_here() -> bool:
        return cpu.has_matrix_unit()

    def routines(
        self, scratch: Callable[..., Any], rows: int, depth: int, transposed: bool = False, stride: int = 0
    ) -> Routines:
        lines, pitch = -(-rows // self.lanes) * self.lanes, self.pitch_for(self.pairs_in(depth))
        rounding = Rounding.address(self.dtype, COLUMNS_TO_ROWS if transposed else ROWS)
        tables = np.arange(lines) * pitch, np.arange(pitch)
        return Routines(MatrixRoutine.address(self.dtype), rounding, scratch(lines, pitch), *tables, self.no_skipping())


class MatrixRoutine(FloatRoutine):
    """A's rows must be evenly spaced, and be there up to a multiple of 16."""

    def write(self) -> None:
        builder, side, whole = self.builder, 2 * self.lanes, self.arguments()
        self.spill = builder.alloca(self.vector, 2 * side)
        self.pitch = self.look_up(whole.a_rows, 1)

        def some_columns(left: Any, _: Any) -> None:
            width = emit.smaller(builder, builder.sub(whole.width, left), I64(side))
            moved = {name: self.at(getattr(whole, name), left) for name in ("b", "bias", "c")}
            self.given = whole._replace(width=width, **moved)
            self.for_one_or_two(width, self.strip)

        self.loop(I64(0), whole.width, side, [], some_columns)

    def for_one_or_two(self, count: Any, body: Callable[[int], None]) -> None:
        """Registers, to hold `count` rows or columns."""
        with self.builder.if_else(self.builder.icmp_signed(">", count, I64(self.lanes))) as branches:
            for registers, branch in zip((2, 1), branches, strict=True):
                with branch:
                    body(registers)

    def strip(self, vectors: int) -> None:
        builder, given, firsts = self.builder, self.given, self.firsts(vectors)
        bias, last_lanes = self.bias(firsts), builder.sub(given.width, firsts[-1])

        def some_rows(top: Any, _: Any) -> None:
            rows = emit.smaller(builder, builder.sub(given.rows, top), I64(2 * self.lanes))
            self.for_one_or_two(rows, lambda registers: self.sum_block(top, registers, vectors))

            def finish(accumulate: bool, i: Any, _: Any) -> None:
                spilled = self.at(self.spill, builder.shl(i, I64(1)))
                sums = [builder.fadd(self.look_up(spilled, j), each) for j, each in enumerate(bias)]
                self.finish_row(builder.add(top, i), firsts, sums, accumulate, last_lanes)

            self.for_either_accumulate(lambda add: self.loop(I64(0), rows, 1, [], functools.partial(finish, add)))

        self.loop(I64(0), given.rows, 2 * self.lanes, [], some_rows)

    def move(self, name: str, register: int, place: Any, stride: Any) -> None:
        """`stride` counts values."""
        pointer = self.builder.bitcast(place, _I8.as_pointer())
        instruction(self.builder, name, _I8(register), pointer, self.builder.shl(stride, I64(2)))

    def sum_block(self, top: Any, down: int, across: int) -> None:
        builder, given, lanes = self.builder, self.given, self.lanes
        quarters, panel_width = list(itertools.product(range(down), range(across))), I64(self.unit.panel_width(4))
        starts = [self.at(given.a, builder.mul(builder.add(top, I64(i * lanes)), self.pitch)) for i in range(down)]

        def add_slice(k: Any, _: Any) -> None:
            pair = builder.lshr(k, I64(1))
            b = self.at(given.b, builder.mul(pair, panel_width))
            for i, j in quarters:
                if j == 0:
                    self.move("tileloadd64", _LEFT + i, self.at(starts[i], pair), self.pitch)
                if i == 0:
                    self.move("tileloadd64", _RIGHT + j, self.at(b, j * lanes), panel_width)
                instruction(builder, "tdpbf16ps", _I8(2 * i + j), _I8(_LEFT + i), _I8(_RIGHT + j))

        for i, j in quarters:
            instruction(builder, "tilezero", _I8(2 * i + j))
        self.loop(I64(0), given.depth, 2 * lanes, [], add_slice)
        for i, j in quarters:
            self.move("tilestored64", 2 * i + j, self.at(self.spill, 2 * lanes * i + j), I64(2 * lanes))
