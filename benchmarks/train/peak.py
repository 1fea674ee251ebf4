"""The most multiply-adds that this machine can do: sums in registers, with nothing read from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jitnet.core import cpu, native
from jitnet.kernels import emit
from jitnet.kernels.routine import Routine

_SUMS = 12  # independent ones: enough to hide the latency of every unit
_ROUNDS = 40_000_000


class _Spin(Routine):
    pointers, integers = "d", 1

    def write(self) -> None:
        cells, rounds = self.builder.function.args
        places = [self.at(cells, index * self.lanes) for index in range(_SUMS + 1)]
        factor, *sums = (emit.load(self.builder, place, self.vector) for place in places)

        def one_round(_: Any, sums: list[Any]) -> list[Any]:
            return [self.multiply_add(factor, total, factor) for total in sums]

        for place, total in zip(places, self.loop(emit.I64(0), rounds, 1, sums, one_round), strict=False):
            emit.store(self.builder, place, total)


def peak_gflops(threads: int) -> float:
    """In float32, over all the threads at once."""
    unit, dtype = cpu.vector_unit(), np.dtype(np.float32)
    address = native.address_of("spin", lambda: _Spin("spin", dtype, unit).module, cached=False)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address)

    def one_thread(_: int) -> float:
        cells = np.full((_SUMS + 1, unit.lanes(4)), 0.5, dtype)
        began = time.perf_counter()
        spin(cells.ctypes.data, _ROUNDS)
        return 2e-9 * _ROUNDS * cells[1:].size / (time.perf_counter() - began)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(one_thread, range(threads)))
