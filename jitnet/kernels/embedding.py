"""Looking rows up in a table. The indices arrive as floats, and have been checked; one of -1 gets no gradient.

A sparse table has `used`, of (2, rows + 1). Its first row counts, and then lists, the rows in which the gradient may
not be zero. Its second has each of those rows' place in that list, and anything for the others.
"""

from numpy import ndarray

from jitnet.core.compile import helper, kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.portable import own_samples, own_values
from jitnet.kernels.steps import length_of

UNLISTED = -1  # in place of the count


@portable_kernel
def look_up(indices: ndarray, table: ndarray, y: ndarray) -> None:
    width = table.shape[1]
    for position in own_samples(indices.size):
        row = min(max(int(indices.flat[position]), 0), len(table) - 1) * width  # the caller may since have changed it
        for c in own_values(width):
            y.flat[position * width + c] = table.flat[row + c]


@helper
def _add_rows(indices: ndarray, dy: ndarray, gradient: ndarray, first: int, last: int) -> None:
    width = gradient.shape[1]
    for position in range(indices.size):
        row = int(indices.flat[position])
        if first <= row < last:
            for c in range(width):
                gradient.flat[row * width + c] += dy.flat[position * width + c]


@kernel
def add_table_gradient(indices: ndarray, dy: ndarray, gradient: ndarray) -> None:
    _add_rows(indices, dy, gradient, 0, len(gradient))


@kernel
def table_gradient_rows(here: Here, indices: ndarray, dy: ndarray, gradient: ndarray) -> None:
    """Rows `start` to `stop` of the gradient, over the whole batch."""
    for i in range(here.start * gradient.shape[1], here.stop * gradient.shape[1]):
        gradient.flat[i] = 0
    _add_rows(indices, dy, gradient, here.start, here.stop)


@kernel
def clear_used_rows(used: ndarray, gradient: ndarray) -> None:
    width, is_listed = gradient.shape[1], used[0, 0] != UNLISTED
    for place in range(used[0, 0] if is_listed else len(gradient)):
        first = (used[0, 1 + place] if is_listed else place) * width
        for i in range(first, first + width):
            gradient.flat[i] = 0
    used[0, 0] = 0


@kernel
def add_to_used_rows(
    indices: ndarray, lengths: ndarray, steps: int, dy: ndarray, used: ndarray, gradient: ndarray
) -> None:
    for sample in range(len(indices)):
        for position in range(length_of(lengths, sample, steps) * (indices.shape[1] // steps)):
            row = int(indices[sample, position])
            if 0 <= row < len(gradient) and not (used[1, row] < used[0, 0] and used[0, 1 + used[1, row]] == row):
                used[1, row], used[0, 1 + used[0, 0]] = used[0, 0], row
                used[0, 0] += 1
    _add_rows(indices, dy, gradient, 0, len(gradient))


@kernel
def list_rows(gradient: ndarray, always: int, used: ndarray) -> None:
    """Unless they are listed, find the rows that are not all zero."""
    if always or used[0, 0] == UNLISTED:
        used[0, 0] = 0
        for row in range(len(gradient)):
            is_used = False
            for c in range(gradient.shape[1]):
                is_used |= gradient[row, c] != 0
            if is_used:
                used[0, 0] += 1
                used[0, used[0, 0]] = row
