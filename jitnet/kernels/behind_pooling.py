"""A convolution's backward pass behind max pooling, where at most one gradient in each window is not zero.

Both gradients are sums of a few scaled rows. The kernels list the values that are not zero, and `RowSums` adds up the
rows. A row is a *piece* of a window: cells that lie side by side in x, filled up to whole vectors. A table of pieces
has (offset in the window, offset in the packed weights, width).
"""

import functools
from typing import Any, NamedTuple

from numpy import ndarray

from jitnet.core.compile import kernel
from jitnet.core.entry import Here
from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.routine import Routine, call_routine

MOST_VECTORS = 12


class RowSums(Routine):
    """For each list l:  out[out_rows[l] + j] += sum over i < counts[l] of  values[l, i] * source[rows[l, i] + j]

    for j below `width` rounded up to whole vectors, at most `MOST_VECTORS`. Lists are `stride` entries apart.
    """

    pointers, integers = "dttddt", 3

    def write(self) -> None:
        self.for_each_width(self.builder.function.args[-1], MOST_VECTORS, self.all_lists)

    def all_lists(self, vectors: int) -> None:
        builder = self.builder
        values, rows, counts, source, out, out_rows, lists, stride, _ = builder.function.args
        chains = 2 if vectors <= 4 else 1  # independent sums, to hide the adder's latency

        def add_entries(count: int, first: Any, sums: list[Any]) -> list[Any]:
            for chain in range(count):
                entry = builder.add(first, I64(chain))
                factor = emit.splat(builder, self.look_up(values, entry), self.lanes)
                row = self.at(source, self.look_up(rows, entry))
                for j in range(vectors):
                    cells = emit.load(builder, self.at(row, j * self.lanes), self.vector)
                    sums[chain * vectors + j] = self.multiply_add(factor, cells, sums[chain * vectors + j])
            return sums

        def one_list(index: Any, _: Any) -> None:
            first, count = builder.mul(index, stride), self.look_up(counts, index)
            middle, last = builder.add(first, builder.and_(count, I64(-chains))), builder.add(first, count)
            sums = self.loop(
                first, middle, chains, [self.vector(None)] * chains * vectors, functools.partial(add_entries, chains)
            )
            if chains > 1:
                sums = self.loop(middle, last, 1, sums, functools.partial(add_entries, 1))
            target = self.at(out, self.look_up(out_rows, index))
            for j in range(vectors):
                pointer = self.at(target, j * self.lanes)
                total = functools.reduce(builder.fadd, sums[j::vectors], emit.load(builder, pointer, self.vector))
                emit.store(builder, pointer, total)

        self.loop(I64(0), lists, 1, [], one_list)


class Lists(NamedTuple):
    """Scratch for `RowSums`."""

    values: ndarray
    rows: ndarray
    counts: ndarray


@kernel
def add_weight_gradient(
    row_sums: int, x: ndarray, dy: ndarray, winners: ndarray, origins: ndarray, taps: ndarray, pieces: ndarray,
    lists: Lists, dw: ndarray, dw_rows: ndarray,
) -> None:  # fmt: skip
    """A list for each filter. The window that won lies at `origins[pooling window] + taps[winner]` in x."""
    values, rows, counts = lists
    filters, stride = values.shape
    windows, total = len(origins), len(x) * len(origins)
    for first in range(0, total, stride):
        for f in range(filters):
            counts[f] = 0
        for index in range(first, min(first + stride, total)):
            origin = index // windows * x.shape[1] + origins[index % windows]
            for f in range(filters):
                # Written in any case and kept only if it counts: a branch here would be mispredicted half the time.
                value, count = dy.flat[index * filters + f], counts.flat[f]
                values.flat[f * stride + count] = value
                rows.flat[f * stride + count] = origin + taps.flat[winners.flat[index * filters + f]]
                counts.flat[f] = count + (value != 0)
        for piece in range(len(pieces)):
            places = ((values, 0), (rows, 0), (counts, 0), (x, pieces[piece, 0]), (dw, pieces[piece, 1]), (dw_rows, 0))
            call_routine(row_sums, places, (filters, stride, pieces[piece, 2]))


@kernel
def add_input_gradient(
    row_sums: int, dy: ndarray, winners: ndarray, origins: ndarray, pieces: ndarray, lists: Lists, packed: ndarray,
    dx: ndarray,
) -> None:  # fmt: skip
    """A list for each cell of each pooling window. `origins` (windows, cells) has their windows' offsets in dx."""
    values, rows, counts = lists
    (windows, cells), filters, stride = origins.shape, len(packed), values.shape[1]
    at_once = len(counts) // cells
    for sample in range(len(dy)):
        for first in range(0, windows, at_once):
            count = min(at_once, windows - first)
            for index in range(count * cells):
                counts[index] = 0
            # Filters outside, so that one list's count is not read straight after it was written
            for f in range(filters):
                for w in range(count):
                    at = sample * dy.shape[1] + (first + w) * filters + f
                    value, own = dy.flat[at], w * cells + winners.flat[at]
                    entry = own * stride + counts.flat[own]
                    values.flat[entry], rows.flat[entry] = value, f * packed.shape[1]
                    counts.flat[own] += value != 0
            for piece in range(len(pieces)):
                target = (dx, sample * dx.shape[1] + pieces[piece, 0])
                places = (
                    (values, 0),
                    (rows, 0),
                    (counts, 0),
                    (packed, pieces[piece, 1]),
                    target,
                    (origins, first * cells),
                )
                call_routine(row_sums, places, (count * cells, stride, pieces[piece, 2]))


@kernel
def pack(here: Here, weight: ndarray, places: ndarray, packed: ndarray) -> None:
    """Rows `start` to `stop` of weight (depth, filters) become the columns `places` of packed (filters, pieces)."""
    for k in range(here.start, here.stop):
        for f in range(len(packed)):
            packed.flat[f * packed.shape[1] + places[k]] = weight[k, f]


@kernel
def unpack_sums(here: Here, lane_sums: ndarray, places: ndarray, row_length: int, dw: ndarray) -> None:
    """Columns `start` to `stop` of dw (depth, filters), from the lanes' sums in the packed layout."""
    for f in range(here.start, here.stop):
        total = lane_sums[0, f * row_length : (f + 1) * row_length]
        for lane in range(1, len(lane_sums)):
            for i in range(row_length):
                total[i] += lane_sums.flat[lane * lane_sums.shape[1] + f * row_length + i]
        for k in range(len(dw)):
            dw[k, f] = total.flat[places[k]]
