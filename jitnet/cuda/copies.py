"""Kernels that move, clear and add up data."""

from numpy import ndarray

from jitnet.cuda.runtime import STEP, all_threads, first_item, twin_of
from jitnet.kernels import copies as cpu


@twin_of(cpu.add_blocks)
def add_blocks(here: ndarray, values: ndarray, total: ndarray) -> None:
    for i in range(first_item(), len(total), all_threads()):
        total[i] += values[i]


@twin_of(cpu.move_blocks)
def move_blocks(here: ndarray, total: ndarray, scale: ndarray, values: ndarray) -> None:
    for i in range(first_item(), len(total), all_threads()):
        values[i], total[i] = scale[0] * total[i], 0


@twin_of(cpu.blend_blocks)
def blend_blocks(here: ndarray, shares: ndarray, source: ndarray, target: ndarray) -> None:
    share = shares[here[STEP]]
    for i in range(first_item(), len(target) if share else 0, all_threads()):
        target[i] = source[i] if share == 1 else target[i] + share * (source[i] - target[i])


@twin_of(cpu.clear_rows)
def clear_rows(here: ndarray, rows: ndarray) -> None:
    for i in range(first_item(), rows.size, all_threads()):
        rows.flat[i] = 0


@twin_of(cpu.sum_rows)
def sum_rows(here: ndarray, rows: ndarray, total: ndarray) -> None:
    """A GPU's plan has one shard."""
    for i in range(first_item(), len(total), all_threads()):
        total[i] = rows[0, i]


@twin_of(cpu.copy_rows)
def copy_rows(source: ndarray, source_rows: ndarray, target: ndarray, target_rows: ndarray, length: int) -> None:
    for i in range(first_item(), len(source) * len(source_rows) * length, all_threads()):
        sample, row = divmod(i // length, len(source_rows))
        target[sample, target_rows[row] + i % length] = source[sample, source_rows[row] + i % length]


@twin_of(cpu.join_rows)
def join_rows(left: ndarray, right: ndarray, rows: int, joined: ndarray) -> None:
    first, second = left.shape[1] // rows, right.shape[1] // rows
    for i in range(first_item(), joined.size, all_threads()):
        row, j = divmod(i, first + second)
        joined.flat[i] = left.flat[row * first + j] if j < first else right.flat[row * second + j - first]


@twin_of(cpu.split_rows)
def split_rows(joined: ndarray, rows: int, left: ndarray, right: ndarray) -> None:
    first, second = left.shape[1] // rows, right.shape[1] // rows
    for i in range(first_item(), joined.size, all_threads()):
        row, j = divmod(i, first + second)
        if j < first:
            left.flat[row * first + j] = joined.flat[i]
        else:
            right.flat[row * second + j - first] = joined.flat[i]


@twin_of(cpu.take_samples)
def take_samples(here: ndarray, source: ndarray, order: ndarray, batch: ndarray) -> None:
    for i in range(first_item(), batch.size, all_threads()):
        sample, j = divmod(i, batch.shape[1])
        batch.flat[i] = source.flat[order[here[STEP] * len(batch) + sample] * source.shape[1] + j]


@twin_of(cpu.keep_samples)
def keep_samples(here: ndarray, batch: ndarray, kept: ndarray) -> None:
    for i in range(first_item(), batch.size, all_threads()):
        kept.flat[here[STEP] * batch.size + i] = batch.flat[i]


@twin_of(cpu.add_to_channels)
def add_to_channels(x: ndarray, bias: ndarray, y: ndarray) -> None:
    for i in range(first_item(), x.size, all_threads()):
        y.flat[i] = x.flat[i] + bias[i % x.shape[1] % len(bias)]
