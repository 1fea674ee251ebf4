"""Kernels that move, clear and add up data."""

from numpy import ndarray

from jitnet.cuda.runtime import STEP, all_threads, first_item, twin_of
from jitnet.kernels import copies as cpu


@twin_of(cpu.clear_rows)
def clear_rows(here: ndarray, rows: ndarray) -> None:
    for i in range(first_item(), rows.size, all_threads()):
        rows.flat[i] = 0


@twin_of(cpu.sum_rows)
def sum_rows(here: ndarray, rows: ndarray, total: ndarray) -> None:
    """A GPU's plan has one shard."""
    for i in range(first_item(), len(total), all_threads()):
        total[i] = rows[0, i]


@twin_of(cpu.take_samples)
def take_samples(here: ndarray, source: ndarray, order: ndarray, batch: ndarray) -> None:
    for i in range(first_item(), batch.size, all_threads()):
        sample, j = divmod(i, batch.shape[1])
        batch.flat[i] = source.flat[order[here[STEP] * len(batch) + sample] * source.shape[1] + j]
