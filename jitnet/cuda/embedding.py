"""Looking rows up in a table."""

from numpy import ndarray

from jitnet.cuda.runtime import add_at, all_threads, first_item, kernel


@kernel
def look_up(indices: ndarray, table: ndarray, y: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        y.flat[i] = table[int(indices.flat[i // table.shape[1]]), i % table.shape[1]]


@kernel
def add_table_gradient(indices: ndarray, dy: ndarray, gradient: ndarray) -> None:
    for i in range(first_item(), dy.size, all_threads()):
        add_at(gradient, (int(indices.flat[i // gradient.shape[1]]), i % gradient.shape[1]), dy.flat[i])
