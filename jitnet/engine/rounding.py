"""Which tile serves `precision="bf16"` on this processor."""

import functools
import warnings

import numpy as np

from jitnet.core import checks, cpu
from jitnet.core.errors import ArgumentError, DeviceError
from jitnet.engine.linker import call_once
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.operands import HERE
from jitnet.kernels import product
from jitnet.kernels.tiles.bfloat16 import Bfloat16Tile
from jitnet.kernels.tiles.matrix_unit import MatrixTile
from jitnet.kernels.tiles.rounding import RoundingTile

_TILES: list[type[RoundingTile]] = [MatrixTile, Bfloat16Tile]  # the best first
_FLOAT32 = np.dtype(np.float32)


def checked_precision(precision: str, dtype: np.dtype, device: str, *, trains: bool = False) -> str:
    if trains and precision == "int8":
        raise ArgumentError('precision="int8" is for prediction. Train in "full" or "bf16", and pass it to predict.')
    if checks.choice("precision", precision, ("full", "bf16", "int8")) == "full":
        return precision
    if dtype != np.float32 or device != "cpu":
        raise ArgumentError(f'precision="{precision}" needs a float32 network on the CPU, got {dtype} on {device}.')
    if precision == "bf16" and not cpu.has_bfloat16():
        raise DeviceError(
            f'precision="bf16" needs a processor with AVX512-BF16, such as AMD Zen 4 or Intel Sapphire Rapids. This '
            f"one, {cpu.name()}, has none, so leave precision out."
        )
    return precision


@functools.cache
def rounding_tile() -> RoundingTile | None:
    """None if every product is to stay in float32."""
    for tile in (kind(_FLOAT32) for kind in _TILES if kind.pays_here()):
        if _is_right(tile, transposed=False) and _is_right(tile, transposed=True):
            return tile
        warnings.warn(
            f"jitnet's {type(tile).__name__} gave a wrong product on {cpu.name()} and is not used. Please report it.",
            stacklevel=2,
        )
    return None


def _is_right(tile: RoundingTile, transposed: bool) -> bool:
    """Small whole numbers lose nothing to rounding, so the product must be exact. The sizes leave every edge ragged."""
    rng, (rows, depth, columns) = np.random.default_rng(0), (43, 83, 107)
    a, b = (rng.integers(-99, 100, shape).astype(_FLOAT32) for shape in ((rows, depth), (depth, columns)))
    stored, strides = (a.T.copy(), (1, rows)) if transposed else (a, (depth, 1))
    tables = np.arange(rows) * strides[0], np.arange(depth) * strides[1], np.arange(rows) * columns
    stack = product.Stack(np.zeros((1, 3), np.int64), (0, 0, 0), strides, (columns, 1), (rows, depth, columns), *tables)
    routines = tile.routines(lambda *shape: aligned_zeros(shape, _FLOAT32), rows, depth, transposed)
    packed, c = aligned_zeros(tile.packed_shape(2, depth), tile.packed_dtype), np.zeros((rows, columns), _FLOAT32)
    for kernel in tile.around_replay[:1]:
        call_once(kernel, HERE)
    call_once(product.multiply_matrices(tile.pack), routines, stored, b, stack, packed, 0, c)
    for kernel in tile.around_replay[1:]:
        call_once(kernel, HERE)
    return np.array_equal(c, np.einsum("ik,kj", a, b))
