"""Looking rows up in a table."""

from numpy import ndarray

from jitnet.cuda.runtime import add_at, all_threads, first_item, helper, twin_of
from jitnet.kernels import embedding as cpu


@helper
def _row(index: float, rows: int) -> int:
    """The caller may have changed it since it was checked."""
    return min(max(int(index), 0), rows - 1)


@twin_of(cpu.add_table_gradient)
def add_table_gradient(indices: ndarray, dy: ndarray, gradient: ndarray) -> None:
    for i in range(first_item(), dy.size, all_threads()):
        position = i // gradient.shape[1]
        if indices.flat[position] >= 0:
            add_at(gradient, (_row(indices.flat[position], len(gradient)), i % gradient.shape[1]), dy.flat[i])


@twin_of(cpu.list_rows)
def list_rows(gradient: ndarray, always: int, used: ndarray) -> None:
    """Here it is `always`, and the count has been cleared."""
    for row in range(first_item(), len(gradient), all_threads()):
        for c in range(gradient.shape[1]):
            if gradient[row, c] != 0:
                used[0, 1 + add_at(used, (0, 0), 1)] = row
                break
