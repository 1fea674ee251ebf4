"""The door through which users' arrays come in. Kernels check nothing, so everything is checked here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, ShapeError
from jitnet.core.extras import require

# Kernels convert these while they make a batch, so a large array of them is never copied.
_TAKEN_AS_IS = tuple(map(np.dtype, (np.float32, np.float64, np.uint8)))
_INPUTS_TAKEN_AS_IS = (*_TAKEN_AS_IS, *map(np.dtype, (np.int8, np.int16, np.uint16, np.int32, np.int64)))
_SMALL = 8192  # values, for which NumPy's BLAS wakes no threads
_SCAN_BLOCK = 1 << 16  # values; the second look at a block finds it in cache


def as_numbers(name: str, given: Any) -> np.ndarray:
    """Any array-like of real numbers, without a copy if it is an array already."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise DataError(f"{name} has masked values. Fill them or drop their rows.")
    given = given.detach() if hasattr(given, "detach") else given
    if not isinstance(given, np.ndarray) and str(getattr(given, "dtype", "")) == "torch.bfloat16":
        given = given.float()
    if hasattr(given, "__cuda_array_interface__"):
        require("numba_cuda", "cuda", "An array on a GPU")
        from jitnet.cuda.card import to_host

        given = to_host(given)
    try:
        array = np.asarray(given)
        if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # as JAX has it
            array = array.astype(np.float32)
        if array.dtype.kind == "O" and array.ndim == 1 and len(array) and np.ndim(array[0]):
            array = np.asarray(list(array))
        if array.dtype.kind == "O" and array.ndim and not any(isinstance(cell, str) for cell in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        got = {"U": "text", "S": "text", "c": "complex numbers"}.get(array.dtype.kind, f"{array.dtype} values")
        raise DataError(f"{name} must be an array of real numbers, got {got if array.ndim else type(given).__name__}.")
    return array


def as_batch(name: str, given: Any, shape: Shape) -> np.ndarray:
    """One or more samples of `shape`."""
    array = as_numbers(name, given)
    if array.ndim and len(array) == 0:
        raise DataError(f"{name} is empty: expected at least one sample, got shape {array.shape}.")
    if array.shape[1:] != shape:
        raise ShapeError(
            f"{name} must have shape {describe_batch(shape)}, got {array.shape}.{hint(array.shape, shape)}"
        )
    return array


def describe_batch(shape: Shape) -> str:
    return f"(n, {', '.join(str(size or 'steps') for size in shape)})" if shape else "(n,)"


def hint(got: Shape, sample: Shape) -> str:
    if sample and sample[0] is None:
        if got[1:] == sample[1:]:
            return " For one sequence, add the batch axis with [None]."
        sample = (got[1], *sample[1:]) if len(got) > 1 else sample
    if got == sample:
        return " For one sample, add the batch axis with [None]."
    if (*got[1:], 1) == sample:
        return " Add the last axis with [..., None]."
    if len(got) > 2 and (*got[2:], got[1]) == sample:
        return " Channels come last: use np.moveaxis(x, 1, -1)."
    return ""


def as_matrix(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """One row for each sample, in a form that kernels can read."""
    with np.errstate(over="ignore"):
        array = np.asarray(array, array.dtype if array.dtype in _TAKEN_AS_IS else dtype, order="C")
    return array.reshape(len(array), -1)


def as_rows(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Like `as_matrix`, for inputs. Their rows may lie apart or overlap, as those of a sliding window do."""
    is_in_order = array[0, ...].flags.c_contiguous and array.strides[0] >= 0 and not array.strides[0] % array.itemsize
    return (
        array.reshape(len(array), -1) if is_in_order and array.dtype in _INPUTS_TAKEN_AS_IS else as_matrix(array, dtype)
    )


def value_range(array: np.ndarray) -> tuple[float, float]:
    """The smallest and the largest value; both are NaN if any value is."""
    rows = max(1, _SCAN_BLOCK * len(array) // array.size)
    low, high = math.inf, -math.inf
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        smallest = float(block.min())
        if math.isnan(smallest):
            return math.nan, math.nan
        low, high = min(low, smallest), max(high, float(block.max()))
    return low, high


def first_of(name: str, array: np.ndarray, is_bad: np.ndarray) -> str:
    """As in "x[3, 0] is nan"."""
    index = np.unravel_index(np.argmax(is_bad), array.shape)
    return f"{name}[{', '.join(map(str, index))}] is {array[index]}"


def is_finite(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether every value is finite, and stays so in `dtype`."""
    if array.dtype.kind != "f":
        return True
    if array.dtype == dtype:  # a sum takes one pass, and is finite only if its terms are
        total = np.vdot(array, array) if array.size <= _SMALL else np.einsum(array, range(array.ndim), ())
        if math.isfinite(total):
            return True
    (low, high), largest = value_range(array), float(np.finfo(dtype).max)
    return -largest <= low <= high <= largest


def require_finite(name: str, array: np.ndarray, dtype: np.dtype) -> None:
    if not is_finite(array, dtype):
        where = first_of(name, array, ~(np.abs(array) <= np.float64(np.finfo(dtype).max)))
        raise DataError(f"{name} must hold finite {dtype} numbers, but {where}.")


def require_range(name: str, array: np.ndarray, lowest: float, highest: float, meaning: str) -> None:
    low, high = value_range(array)
    if not lowest <= low <= high <= highest:
        raise DataError(
            f"{name} must hold {meaning}, but {first_of(name, array, ~((array >= lowest) & (array <= highest)))}."
        )


def require_indices(name: str, array: np.ndarray, count: int, meaning: str) -> None:
    """Every value is a whole number from 0 to count − 1."""
    meaning = f"{meaning}, whole numbers from 0 to {count - 1}"
    require_range(name, array, 0, count - 1, meaning)
    if array.dtype.kind == "f" and (is_fraction := array != np.rint(array)).any():
        raise DataError(f"{name} must hold {meaning}, but {first_of(name, array, is_fraction)}.")


def require_same_length(named: Sequence[tuple[str, np.ndarray]]) -> None:
    (first_name, first), *others = named
    for name, array in others:
        if len(array) != len(first):
            raise ShapeError(f"{name} must have {len(first)} samples, as {first_name} has, got {len(array)}.")


def one_for_each(name: str, given: Any, count: int, what: str) -> list[tuple[str, Any]]:
    """Named members: `given` itself if `count` is one, or else those of a list of that length."""
    if count == 1:
        return [(name, given)]
    if not isinstance(given, list | tuple) or len(given) != count:
        got = f"{len(given)} of them" if isinstance(given, list | tuple) else type(given).__name__
        raise ShapeError(f"{name} must be a list with one entry for each of the network's {count} {what}, got {got}.")
    return [(f"{name}[{index}]", member) for index, member in enumerate(given)]
