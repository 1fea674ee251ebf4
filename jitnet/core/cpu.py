"""The processor that kernels are compiled for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override the host's."""

import ctypes
import functools
import os
import sys
import warnings
from dataclasses import dataclass

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class VectorUnit:
    """A processor's vector registers, and how many of them lie side by side in one row of the register tile."""

    name: str
    bits: int
    registers: int
    tile_vectors: int
    fast_masked_stores: bool = False

    def lanes(self, itemsize: int) -> int:
        return self.bits // (8 * itemsize)

    def panel_width(self, itemsize: int) -> int:
        return self.tile_vectors * self.lanes(itemsize)

    def tile_rows(self, vectors: int) -> int:
        """As many rows as leave registers for one row of B and one value of A; beyond 8, pointers would spill."""
        return min(8, (self.registers - vectors - 1) // vectors)


AVX512 = VectorUnit("AVX-512", 512, 32, 4, fast_masked_stores=True)
AVX2 = VectorUnit("AVX2", 256, 16, 2)
NEON = VectorUnit("NEON", 128, 32, 4)
BASELINE = VectorUnit("128-bit", 128, 16, 2)


def name() -> str:
    return config.CPU_NAME or binding.get_host_cpu_name()


@functools.cache
def features() -> str:
    return get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def architecture() -> str:
    """`x86_64`, `aarch64` or another first part of an LLVM triple."""
    return binding.get_process_triple().split("-")[0].replace("arm64", "aarch64")


def has(feature: str) -> bool:
    """By LLVM's name for it."""
    return f"+{feature}" in features().split(",")


@functools.cache
def vector_unit() -> VectorUnit:
    if has("avx512f"):
        return AVX512
    if has("avx2"):
        return AVX2
    return NEON if architecture() == "aarch64" else BASELINE


def has_bfloat16() -> bool:
    return vector_unit() is AVX512 and has("avx512bf16")


def is_amd() -> bool:
    return name().startswith("znver") or has("sse4a")


def has_matrix_unit() -> bool:
    """Intel's AMX, which a process may use only once Linux has agreed."""
    is_there = has_bfloat16() and has("amx-tile") and has("amx-bf16") and sys.platform == "linux"
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    if is_there and ctypes.CDLL(None, use_errno=True).syscall(*request) != 0:
        warnings.warn(
            f'Linux refused this process the matrix unit ({os.strerror(ctypes.get_errno())}), so precision="bf16" '
            "computes in float32 and gains no speed. The unit needs Linux 5.16, and a sandbox that allows it.",
            stacklevel=2,
        )
        return False
    return is_there
