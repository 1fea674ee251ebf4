"""Checks of one sample or step, which must take only microseconds."""

import math
from typing import Any

import numpy as np

from jitnet.core.errors import DataError, ShapeError
from jitnet.data import arrays

_MODERATE = 1e15


def is_surely_small(array: np.ndarray) -> bool:
    """The quickest look for NaN and huge values. Only what fails it needs the exact check."""
    size = math.hypot(*array.tolist()) if array.ndim == 1 and len(array) <= 16 else np.vdot(array, array)
    return size < _MODERATE


def require_moderate(name: str, targets: np.ndarray, dtype: np.dtype) -> None:
    """A target whose squared error would overflow must be refused before a learner has moved on."""
    limit = _MODERATE if dtype == np.float32 else 1e150
    arrays.require_range(name, targets, -limit, limit, f"finite numbers of at most {limit:g} in size")


def as_one(name: str, given: Any, shape: tuple[int, ...], dtype: np.dtype, is_target: bool = False) -> np.ndarray:
    """A copy of one step or sample. A lone number will do for a shape of (1,), and the other way round."""
    array = given if type(given) is np.ndarray and given.dtype == dtype else arrays.as_numbers(name, given)
    if array.shape != shape:
        if array.size != 1 or array.ndim > 1 or len(shape) > 1 or math.prod(shape) != 1:
            raise ShapeError(
                f"{name} must have shape {shape}, without an axis for the batch or for time, got {array.shape}."
            )
        array = array.reshape(shape)
    if not is_surely_small(array):
        if is_target and np.isnan(array).all():
            raise DataError(f"{name} is NaN. For a step that has no target, pass None.")
        (require_moderate if is_target else arrays.require_finite)(name, np.atleast_1d(array), dtype)
    return array.astype(dtype)
