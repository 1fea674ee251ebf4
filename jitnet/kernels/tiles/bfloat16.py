"""The tile with bfloat16 factors and float32 sums, for processors with AVX512-BF16.

One instruction multiplies two pairs of factors in each lane, so this is the float routine on half the depth.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from jitnet.core import cpu
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.tiles.base import Arguments, Routines
from jitnet.kernels.tiles.float import FloatRoutine
from jitnet.kernels.tiles.rounding import COLUMNS, ROWS, Rounding, RoundingTile


class Bfloat16Tile(RoundingTile):
    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.row_multiple = math.lcm(self.row_multiple, self.lanes)  # a transposed A is cut between whole vectors

    @staticmethod
    def pays_here() -> bool:
        """On Intel's cores the instruction is too slow to gain anything."""
        return cpu.has_bfloat16() and cpu.is_amd()

    def routines(
        self, scratch: Callable[..., Any], rows: int, depth: int, transposed: bool = False, stride: int = 0
    ) -> Routines:
        lines, length = (self.pairs_in(depth), rows) if transposed else (rows, self.pairs_in(depth))
        pitch = self.pitch_for(length)
        tables = np.arange(lines) * pitch, np.arange(length)
        addresses = PairRoutine.address(self.dtype), Rounding.address(self.dtype, COLUMNS if transposed else ROWS)
        row_table, depth_table = tables[:: -1 if transposed else 1]
        return Routines(*addresses, scratch(lines, pitch), row_table, depth_table, self.no_skipping())


class PairRoutine(FloatRoutine):
    def arguments(self) -> Arguments:
        builder, given = self.builder, super().arguments()
        rest = builder.urem(given.depth, I64(2 * self.lanes))
        whole = builder.lshr(builder.sub(given.depth, rest), I64(1))
        return given._replace(depth=builder.add(whole, emit.smaller(builder, rest, I64(self.lanes))))

    def multiply_add(self, a: Any, b: Any, total: Any) -> ir.Value:
        pairs = (self.builder.bitcast(each, ir.VectorType(I32, self.lanes)) for each in (a, b))
        return emit.call_intrinsic(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.vector, total, *pairs)
