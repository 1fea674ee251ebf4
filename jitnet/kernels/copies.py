"""Kernels that move, clear and add up data."""

from numpy import ndarray

from jitnet.core.compile import helper, kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.portable import own_blocks, own_cells, own_samples, own_values, place_in_replay, step_of
from jitnet.kernels.vector import fetch_line, lanes, load, load_first, store, store_first, transpose

SUM_BLOCK = 512
_VALUES_AHEAD = 512  # how far ahead to prefetch, which is held to between 2 and 16 samples


@helper
def copy_transposed(
    x: ndarray, start: int, x_stride: int, rows: int, columns: int, y: ndarray, to: int, y_stride: int
) -> None:
    """The rows of a block of x become columns in y. Squares of vectors are turned in the registers."""
    step = lanes(y)
    if min(rows, columns) < step:
        for i in range(rows):
            for j in range(columns):
                y.flat[to + j * y_stride + i] = x.flat[start + i * x_stride + j]
        return
    for top in range(0, rows, step):
        for left in range(0, columns, step):
            i, j = min(top, rows - step), min(left, columns - step)  # the last square overlaps the one before
            transpose(x, start + i * x_stride + j, x_stride, y, to + j * y_stride + i, y_stride)


@portable_kernel
def clear(x: ndarray) -> None:
    for i in own_cells(x.size):
        x.flat[i] = 0


@portable_kernel
def copy(source: ndarray, target: ndarray) -> None:
    for i in own_cells(source.size):
        target.flat[i] = source.flat[i]


@portable_kernel
def fill(value: float, x: ndarray) -> None:
    for i in own_cells(x.size):
        x.flat[i] = value


@portable_kernel
def add_blocks(here: Here, values: ndarray, total: ndarray) -> None:
    """Blocks `start` to `stop` of total += values."""
    for i in own_blocks(here, SUM_BLOCK, len(total)):
        total.flat[i] += values.flat[i]


@portable_kernel
def move_blocks(here: Here, total: ndarray, scale: ndarray, values: ndarray) -> None:
    """Blocks `start` to `stop` of values = scale[0] × total, which is then cleared."""
    factor = scale[0]
    for i in own_blocks(here, SUM_BLOCK, len(total)):
        values.flat[i], total.flat[i] = factor * total.flat[i], 0


@portable_kernel
def blend_blocks(here: Here, shares: ndarray, source: ndarray, target: ndarray) -> None:
    share = shares[step_of(here)]
    for i in own_blocks(here, SUM_BLOCK, len(target) if share else 0):
        target.flat[i] = source.flat[i] if share == 1 else target.flat[i] + share * (source.flat[i] - target.flat[i])


@kernel
def clear_rows(here: Here, rows: ndarray) -> None:
    for row in range(here.start, here.stop):
        for i in range(rows.shape[1]):
            rows[row, i] = 0


@kernel
def sum_rows(here: Here, rows: ndarray, total: ndarray) -> None:
    """Blocks `start` to `stop` of the sum of the rows, which are at least as long as `total`."""
    for block in range(here.start, here.stop):
        first = block * SUM_BLOCK
        target = total[first : first + SUM_BLOCK]
        for row in range(len(rows)):
            source = rows[row, first:]
            for i in range(len(target)):
                target[i] = target[i] + source[i] if row else source[i]


@helper
def copy_cells(source: ndarray, start: int, target: ndarray, to: int, length: int) -> None:
    """Short rows are the rule, for which the compiler's own unrolling, or a call, would take longer."""
    i = 0
    while i + 4 * lanes(source) <= length:
        for _ in range(4):
            store(target, to + i, load(source, start + i))
            i += lanes(source)
    while i < length:
        if length - i >= lanes(source):
            store(target, to + i, load(source, start + i))
        else:
            store_first(target, to + i, load_first(source, start + i, length - i), length - i)
        i += lanes(source)


@portable_kernel
def copy_rows(source: ndarray, source_rows: ndarray, target: ndarray, target_rows: ndarray, length: int) -> None:
    """In each sample, copy `length` cells from each offset in `source_rows` to the one in `target_rows`."""
    for sample in own_samples(len(source)):
        for row in range(len(source_rows)):
            start = sample * source.shape[1] + source_rows[row]
            to = sample * target.shape[1] + target_rows[row]
            copy_cells(source, start, target, to, length)


@portable_kernel
def join_rows(left: ndarray, right: ndarray, rows: int, joined: ndarray) -> None:
    """Each sample has `rows` rows; those of `joined` are one of `left` and then one of `right`."""
    first, second = left.shape[1] // rows, right.shape[1] // rows
    for row in own_samples(len(joined) * rows):
        copy_cells(left, row * first, joined, row * (first + second), first)
        copy_cells(right, row * second, joined, row * (first + second) + first, second)


@portable_kernel
def split_rows(joined: ndarray, rows: int, left: ndarray, right: ndarray) -> None:
    """The inverse of `join_rows`."""
    first, second = left.shape[1] // rows, right.shape[1] // rows
    for row in own_samples(len(joined) * rows):
        copy_cells(joined, row * (first + second), left, row * first, first)
        copy_cells(joined, row * (first + second) + first, right, row * second, second)


@kernel
def take_samples(here: Here, source: ndarray, order: ndarray, batch: ndarray) -> None:
    """Fill the batch with this step's rows of the source, converted to the batch's type."""
    ahead = min(max(_VALUES_AHEAD // batch.shape[1], 2), 16)
    for sample in range(len(batch)):
        first = order[here.step * here.batch + here.start + sample] * source.shape[1]
        coming = order[min(here.step * here.batch + here.start + sample + ahead, len(order) - 1)]
        for i in range(0, min(batch.shape[1] + 15, 1024), 16):  # the processor cannot foresee shuffled rows
            fetch_line(source, coming * source.shape[1] + i)
        for i in range(batch.shape[1]):
            batch[sample, i] = source.flat[first + i]


@kernel
def take_samples_in_blocks(here: Here, source: ndarray, order: ndarray, batch: ndarray) -> None:
    """The same for a few large samples. An item is a block of each one's values."""
    first, last = here.start * SUM_BLOCK, min(here.stop * SUM_BLOCK, batch.shape[1])
    for sample in range(len(batch)):
        start, row = order[here.step * here.batch + sample] * source.shape[1] + first, batch[sample, first:last]
        for i in range(len(row)):
            row[i] = source.flat[start + i]


@portable_kernel
def keep_samples(here: Here, batch: ndarray, kept: ndarray) -> None:
    """Put this step's batch after those of the earlier steps."""
    for sample in own_samples(len(batch)):
        row = kept[place_in_replay(here, sample, len(batch))]
        for i in own_values(batch.shape[1]):
            row[i] = batch[sample, i]


@portable_kernel
def add_to_channels(x: ndarray, bias: ndarray, y: ndarray) -> None:
    """y = x + bias, where `bias` has been repeated to a length that is worth a vector loop."""
    for sample in own_samples(len(x)):
        for start in range(0, x.shape[1], len(bias)):
            source, target = x[sample, start : start + len(bias)], y[sample, start:]
            for i in own_values(len(source)):
                target[i] = source[i] + bias[i]


@portable_kernel
def repeat(here: Here, values: ndarray, repeated: ndarray) -> None:
    for i in own_cells(len(repeated)):
        repeated[i] = values[i % len(values)]
