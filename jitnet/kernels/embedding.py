"""Looking rows up in a table. The indices arrive as floats, and have been checked."""

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here


@kernel
def look_up(indices: ndarray, table: ndarray, y: ndarray) -> None:
    width = table.shape[1]
    for position in range(indices.size):
        row = min(max(int(indices.flat[position]), 0), len(table) - 1) * width  # the caller may since have changed it
        for c in range(width):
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
