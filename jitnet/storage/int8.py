"""Weights in a file as 8-bit codes. A value is its code, times a scale for its row and one for its column.

Rows and columns are the first two axes: a layer's outputs and inputs, or a table's rows and their features.
"""

from collections.abc import Mapping

import numpy as np

from jitnet.core.errors import DataError, FileFormatError

# An earlier release finds the weight missing, and refuses the file.
_CODES, _ROWS, _COLUMNS = _PREFIXES = "@int8/", "@row_scales/", "@column_scales/"
_LARGEST_CODE = 127
_SHORTEST_SIDE = 8  # of a weight that is worth its scales


def with_codes(arrays: Mapping[str, np.ndarray], keys: set[str]) -> dict[str, np.ndarray]:
    """The arrays, with codes and scales in the place of the matrices among the `keys`."""
    result = {}
    for key, array in arrays.items():
        if key not in keys or array.ndim < 2 or min(len(array), array[0].size) < _SHORTEST_SIDE:
            result[key] = array
            continue
        cells = array.reshape(*array.shape[:2], -1)
        columns = np.sqrt(np.abs(cells).mean((0, 2)))  # half way to columns of one size, as `kernels.int8` goes
        evened = cells / np.where(columns, columns, 1)[:, None]
        rows = np.abs(evened).max((1, 2)) / _LARGEST_CODE
        if not np.isfinite(rows).all():
            raise DataError(f"{key!r} holds NaN or infinity, which int8 cannot store.")
        codes = np.rint(evened / np.where(rows, rows, 1)[:, None, None]).clip(-_LARGEST_CODE, _LARGEST_CODE)
        result |= {_CODES + key: codes.astype(np.int8).reshape(array.shape), _ROWS + key: rows, _COLUMNS + key: columns}
    return result


def without_codes(arrays: Mapping[str, np.ndarray], path: object) -> dict[str, np.ndarray]:
    """The inverse of `with_codes`, but for the rounding."""
    result = {key: array for key, array in arrays.items() if not key.startswith(_PREFIXES)}
    for key in (key.removeprefix(_CODES) for key in arrays if key.startswith(_CODES)):
        codes, rows, columns = (arrays.get(prefix + key, np.zeros(())) for prefix in _PREFIXES)
        if (rows.shape, columns.shape) != (codes.shape[:1], codes.shape[1:2]) or codes.ndim < 2:
            raise FileFormatError(f"{path} is damaged: the scales of {key!r} are missing or do not fit it.")
        result[key] = (codes.T * rows * columns[:, None]).T
    return result
